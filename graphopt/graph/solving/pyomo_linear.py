"""Runs a Pyomo solver on a linear graph's arrays, with the units and repairs that HighsSolver has."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.expr import LinearExpression

from ...compile.decompose.exact_rows import solve_exactly
from ...compile.decompose.linear_program import LinearGraph
from ...solvers import HighsSolver, Result, Status
from ...solvers.arrays import Floats
from ...solvers.lp.attempt import Attempt
from ...solvers.lp.checked import solve_linear
from ...solvers.lp.highs import tolerances
from ...solvers.lp.program import NO_MULTIPLIERS, LinearProgram
from ...solvers.monitor import numerical_setting
from ...solvers.process import paused_collection
from .pyomo_solvers import FRACTION, PyomoSolver


class LinearRun:
    """One solve, which may run the solver several times."""

    def __init__(self, external: PyomoSolver, linear: LinearGraph, verbose: bool) -> None:
        self._external, self._linear, self._verbose = external, linear, verbose
        self._failure: Result | None = None

    def __call__(self) -> Result:
        linear = self._linear
        if linear.program.has_integers:
            self._external.require_integers(linear.variable(int(linear.program.integer.argmax())))
        with numerical_setting():
            return solve_exactly(linear, partial(solve_linear, run=self._run))

    def _run(self, attempt: Attempt) -> Result:
        program = attempt.program
        # Pyomo has no common way to tighten a solver, and its solvers need a row.
        if (attempt.is_strict and not program.has_integers and not self._failure) or _is_trivial(program):
            return HighsSolver().run(attempt, None, False, np.inf)
        # A solver that has failed may have been stopped by Ctrl-C.
        return self._failure or self._solve(attempt)

    def _solve(self, attempt: Attempt) -> Result:
        program, external = attempt.program, self._external
        with paused_collection:
            model = _model_of(program)
        with self._tolerances(attempt.is_strict) as closes_gap:
            status, detail, results = external.solve(model, self._verbose)
        if results is None:
            if status is Status.FAILED and detail.endswith("infeasibleOrUnbounded"):
                if not program.cost.any():
                    return program.unsolved(Status.INFEASIBLE)
                status = self._solve(replace(attempt, program=replace(program, cost=0 * program.cost))).status
                return program.unsolved(
                    Status.INFEASIBLE if status is Status.INFEASIBLE else Status.UNBOUNDED
                )
            self._failure = program.unsolved(status, detail) if status is Status.FAILED else None
            return program.unsolved(status, detail)
        x = np.array([variable.value for variable in model.x.values()], float)
        # A variable that the solver never saw keeps its value.
        x = np.where(np.isnan(x), program.rounded(self._linear.initial_values / attempt.units.variables), x)
        if not program.has_integers:
            y = np.zeros(len(program.row_lower))
            y[list(model.rows)] = [-model.dual.get(row, 0.0) for row in model.rows.values()]
            return Result(status, x, y, detail=detail)
        fractions = np.abs(x - x.round()) * program.integer
        if fractions.max() > FRACTION:
            raise external.relaxation_error(self._linear.variable(int(fractions.argmax())))
        if status is Status.OPTIMAL and not closes_gap:
            status = Status.ACCEPTABLE
        return Result(status, x, NO_MULTIPLIERS, detail=detail, bound=results.problem.lower_bound)

    @contextmanager
    def _tolerances(self, is_strict: bool) -> Iterator[bool]:
        """Give HiGHS our tolerances where the user set none. Yields whether the solver must close the gap."""
        solver = self._external.solver
        config = vars(solver).get("config") or vars(solver).get("_config")
        has_gap = any(getattr(config, name, None) is not None for name in ("mip_gap", "rel_gap", "abs_gap"))
        ours = tolerances(is_strict) if "highs" in self._external.name.lower() else {}
        has_gap = has_gap or "mip_rel_gap" in solver.options or "mip_abs_gap" in solver.options
        added = [name for name in ours if name not in solver.options and not (has_gap and "gap" in name)]
        try:
            for name in added:
                solver.options[name] = ours[name]
            yield "mip_rel_gap" in added
        finally:
            for name in added:
                del solver.options[name]


def _is_trivial(program: LinearProgram) -> bool:
    """Whether no row binds a variable, or a row without any is violated."""
    empty = np.diff(program.matrix.indptr) == 0
    bounded = np.isfinite(program.row_lower) | np.isfinite(program.row_upper)
    violated = (program.row_lower > 0) | (program.row_upper < 0)
    return not (bounded & ~empty).any() or bool((empty & violated).any())


def _model_of(program: LinearProgram) -> Any:
    model, matrix = pyo.ConcreteModel("graph"), program.matrix
    model.x = pyo.Var(range(len(program.cost)))
    x = list(model.x.values())
    for variable, bounds in zip(x, _pairs(program.lower, program.upper), strict=True):
        variable.bounds = bounds
    for column in np.flatnonzero(program.integer).tolist():
        x[column].domain = pyo.Integers

    terms = [slope * x[at] for slope, at in zip(matrix.data.tolist(), matrix.indices.tolist(), strict=True)]
    model.rows = pyo.Constraint(pyo.Any)
    rows = zip(pairwise(matrix.indptr.tolist()), _pairs(program.row_lower, program.row_upper), strict=True)
    for row, ((start, end), (lower, upper)) in enumerate(rows):
        if start < end and (lower, upper) != (None, None):
            body = LinearExpression(terms[start:end])
            model.rows[row] = body == lower if lower == upper else (lower, body, upper)
    costs = [cost * variable for cost, variable in zip(program.cost.tolist(), x, strict=True) if cost]
    model.objective = pyo.Objective(expr=LinearExpression([program.offset, *costs]))
    model.dual = pyo.Suffix(direction=pyo.Suffix.LOCAL if program.has_integers else pyo.Suffix.IMPORT)
    return model


def _pairs(lower: Floats, upper: Floats) -> list[tuple[float | None, float | None]]:
    """Bounds as Pyomo takes them."""
    pairs = zip(lower.tolist(), upper.tolist(), strict=True)
    return [(None if low == -np.inf else low, None if high == np.inf else high) for low, high in pairs]
