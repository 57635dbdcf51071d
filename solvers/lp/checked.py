"""Runs a linear solver until its answer passes the independent check, or cannot be made to."""

from dataclasses import replace

import numpy as np

from ..check.optimality import TOLERANCE
from ..interface import SOLVED, Result, Status
from ..nlp import Units
from .attempt import Attempt, Run
from .integers import solve_with_integers
from .program import NO_MULTIPLIERS, LinearPoint, LinearProgram
from .scaling import IDLE, INFINITE, first_units, power_of_two, units_at, without_far_bounds

_MOST_REPAIRS = 3
# A solver cannot see gains of less than about 1e-7 of the objective's unit, so the terms must sum to this.
_SMALLEST_TERMS = 0.1


def solve_linear(program: LinearProgram, run: Run, tolerance: float = TOLERANCE) -> Result:
    """Solve in suitable units. The result is "optimal" only if the check agrees. It is collective.

    A solver says "acceptable" if it stopped at a gap that its user allows. That stands if the gap is open.
    """
    program = _tidied(program)
    return _CheckedSolve(program, run, tolerance).run()


def _tidied(program: LinearProgram) -> LinearProgram:
    """Without entries that are zero, and with whole bounds on the integers."""
    matrix, integer = program.matrix.copy(), program.integer
    matrix.eliminate_zeros()
    lower = np.where(integer, np.ceil(program.lower - TOLERANCE), program.lower)
    upper = np.where(integer, np.floor(program.upper + TOLERANCE), program.upper)
    return replace(program, matrix=matrix, lower=lower, upper=upper)


class _CheckedSolve:
    def __init__(self, program: LinearProgram, run: Run, tolerance: float) -> None:
        self._program, self._run, self._tolerance = program, run, tolerance
        self._far, self._iterations = IDLE, 0

    def run(self) -> Result:
        program, units = self._program, first_units(self._program)
        if program.comm.any(bool((program.lower > program.upper).any())):
            return program.unsolved(Status.INFEASIBLE, "an integer variable's bounds leave it no value")
        best: Result | None = None
        for repair in range(_MOST_REPAIRS + 1):
            attempt, result = self._solve(units, is_strict=repair > 0)
            result, is_final = self._judged(attempt, result)
            if result.status not in (*SOLVED, Status.FAILED) and best and best.status in SOLVED:
                # A repair cannot take back a point that is known to be feasible.
                break
            best = result if best is None or best.status not in SOLVED or result.status in SOLVED else best
            if is_final:
                break
            units = self._units_for_repair(units, result, refits=repair > 0)
        assert best is not None
        return replace(best, iterations=self._iterations)

    def _solve(self, units: Units, is_strict: bool) -> tuple[Attempt, Result]:
        """Solve without the bounds that seem idle, and then with them if they are not."""
        model = without_far_bounds(self._program, units, self._far)
        attempt = Attempt(model.in_units(units), model, units, self._tolerance, is_strict)
        result = solve_with_integers(attempt, self._counted) if model.has_integers else self._counted(attempt)
        if self._far == IDLE and self._needs_more_bounds(attempt, result):
            self._far = INFINITE
            return self._solve(units, is_strict)
        return attempt, result

    def _counted(self, attempt: Attempt) -> Result:
        result = self._run(attempt)
        self._iterations += result.iterations
        return result

    def _needs_more_bounds(self, attempt: Attempt, result: Result) -> bool:
        model, point = attempt.model, attempt.point(result.x)
        full = without_far_bounds(self._program, attempt.units, INFINITE)
        # With its far bounds, the model may be bounded after all.
        anywhere = result.status is Status.UNBOUNDED
        sides = (
            (model.lower < full.lower, point.x < full.lower),
            (model.upper > full.upper, point.x > full.upper),
            (model.row_lower < full.row_lower, point.constraints < full.row_lower),
            (model.row_upper > full.row_upper, point.constraints > full.row_upper),
        )
        return model.comm.any(any(bool((left_out & (passed | anywhere)).any()) for left_out, passed in sides))

    def _judged(self, attempt: Attempt, result: Result) -> tuple[Result, bool]:
        """The result in the model's units with the status that it earns, and whether to leave it at that."""
        program, x, unit = self._program, result.x, attempt.units.objective
        has_duals = result.status in SOLVED and not program.has_integers
        y = result.multipliers if has_duals and len(result.multipliers) == len(program.row_lower) else None
        point = LinearPoint(program, program.rounded(attempt.point(x).x))
        answer = replace(
            result,
            x=point.x,
            multipliers=NO_MULTIPLIERS if y is None else attempt.multipliers(y),
            bound=None if result.bound is None else unit * result.bound,
        )
        if result.status not in SOLVED:
            return answer, result.status is not Status.FAILED
        errors = replace(attempt, model=program).errors(x, y)
        if not errors.are_acceptable()[0]:
            return replace(answer, status=Status.FAILED, detail=errors.describe()), False
        passes = bool(errors.worst[0] <= 1)
        if y is None:
            gap = 0.0 if answer.bound in (None, -np.inf) else point.objective - answer.bound
            if gap > unit * attempt.allowed_gap(x):
                return replace(answer, status=Status.ACCEPTABLE), result.status is Status.ACCEPTABLE
            passes = passes and not 0 < self._terms(point) < _SMALLEST_TERMS * unit
        return replace(answer, status=Status.OPTIMAL if passes else Status.ACCEPTABLE), passes

    def _terms(self, point: LinearPoint) -> float:
        return self._program.total(np.abs(point.gradient * point.x))

    def _units_for_repair(self, last: Units, failed: Result, refits: bool) -> Units:
        """Tighter tolerances come first, and then the units that the answer itself suggests."""
        program = self._program
        units = units_at(program, failed.x) if refits else last
        if 0 < (terms := self._terms(LinearPoint(program, failed.x))) < units.objective:
            return units._replace(objective=float(power_of_two(np.array(terms))))
        return units
