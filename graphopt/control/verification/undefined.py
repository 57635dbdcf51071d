"""Names the expression that overflows, or leaves its domain, in a run of the closed loop."""

from collections.abc import Sequence
from textwrap import shorten
from typing import Any

import casadi as ca
import numpy as np
import pyomo.environ as pyo

from ...compile.expressions.constant_steps import build
from ...compile.expressions.trace import trace
from ...solvers.arrays import Floats
from ..model.integrators import integrator_named
from ..model.plant import Trajectories
from ..model.problem import ControlProblem

# An expression is written out to this depth, and cut at so many characters.
_DEPTH = 4
_MOST_CHARACTERS = 120  # of an expression in a message: about one line


def explain_undefined(problem: ControlProblem, run: Trajectories, lane: int) -> tuple[int, str]:
    """Return the first step at which this lane of the run is undefined, from 1, and the cause in words."""
    states, excesses = run.states[:, lane], run.excesses[:, lane]
    failed = ~np.isfinite(states[1:]).all(axis=1) | ~(excesses < np.inf).all(axis=1)
    index = int(failed.argmax())
    # A run on a finer integrator has several states for each input.
    substeps = len(excesses) // len(run.inputs)
    step = index // substeps
    held = np.append(run.inputs[step, lane], run.signals[step, lane])
    if not np.isfinite(held).all():
        return step + 1, "the controller's output is not finite"
    _model, x, u, p = problem.symbols()
    names = [*problem.states, *problem.algebraic_system.unknowns, *problem.inputs, *problem.ranges]
    if not np.isfinite(states[index + 1]).all():
        labels = [f"the dynamics of {name}" for name in problem.states]
        dynamics = _Expressions(
            labels, problem.rates(x, u, p), [*x, *u, *p], names, problem.algebraic_system.unknowns
        )
        return step + 1, _cause_in_step(problem, dynamics, states[index], held, substeps)
    rows = [excess for _, excess in problem.stage(x, u, u, p).excesses + problem.end(x, u, p).excesses]
    constraints = _Expressions(
        problem.limits.names[problem.limits.n_bounds :],
        rows,
        [*x, *u, *p],
        names,
        problem.algebraic_system.unknowns,
    )
    constraints.evaluate(_point(problem, states[index + 1], held))
    return step + 1, constraints.cause or "a constraint is not finite"


def _point(problem: ControlProblem, x: Floats, held: Floats) -> Floats:
    """Return the values of the variables of `problem.symbols`."""
    point = np.append(x, held)
    if not problem.algebraic_system.unknowns:
        return point
    return np.insert(point, len(x), problem.roots.solve(point[:, None])[:, 0])


def _cause_in_step(
    problem: ControlProblem, dynamics: _Expressions, x: Floats, held: Floats, substeps: int
) -> str:
    integrator = integrator_named(problem.integrator)
    if substeps > 1:
        integrator = integrator_named(integrator.finer or problem.integrator)
    length = np.float64(problem.dt) / substeps if integrator.continuous else 1.0

    def change(at: Floats) -> Any:
        return dynamics.evaluate(_point(problem, at, held)) * length

    with np.errstate(all="ignore"):
        stages = integrator.equations(change, x, np.tile(x, len(integrator.implicit_matrix)))
        if not integrator.implicit:
            return dynamics.cause or "the next state is not finite"
        # An implicit step heads for these stages.
        integrator.equations(change, x, stages)
    unsolved = f"Newton's method finds no solution of the {integrator.label} step"
    return f"{unsolved}, on whose way {dynamics.cause}" if dynamics.cause else unsolved


class _Expressions:
    """Evaluates expressions an operation at a time, and keeps the first cause of one that is not finite."""

    def __init__(
        self,
        labels: Sequence[str],
        expressions: Any,
        variables: list[Any],
        names: list[str],
        unknowns: Sequence[str],
    ) -> None:
        self._labels, self._names, self._unknowns = labels, names, unknowns
        self._code, self._leaves = trace(expressions, literal_powers=True)
        self._places = {id(variable): place for place, variable in enumerate(variables)}
        self.cause = ""

    def evaluate(self, point: Floats) -> Floats:
        steps, roots = self._code.steps, self._code.roots
        # As in the code, leaf i has the index ~i.
        values = [np.nan] * len(steps) + [
            float(point[self._places[id(leaf)]] if id(leaf) in self._places else pyo.value(leaf))
            for leaf in reversed(self._leaves)
        ]
        for index, (name, *operands) in enumerate(steps):
            values[index] = float(build(name, [ca.DM(values[operand]) for operand in operands]))
        for label, root in zip(self._labels, roots, strict=True):
            if not self.cause and self._fails(root, values):
                self.cause = self._blame(label, root, values)
        return np.array([values[root] for root in roots])

    def _fails(self, index: int, values: list[float]) -> bool:
        """Of the leaves, only an algebraic unknown can."""
        is_unknown = index < 0 and self._text(index, 0) in self._unknowns
        return (index >= 0 or is_unknown) and not np.isfinite(values[index])

    def _blame(self, label: str, index: int, values: list[float]) -> str:
        """Descend to the operation that makes NaN or infinity of finite operands."""
        while True:
            if index < 0:
                return f"Newton's method finds no solution of the equations for {self._text(index, 0)}"
            name, *operands = self._code.steps[index]
            if name == "if":
                operands = [operands[1] if values[operands[0]] else operands[2]]
            failed = [operand for operand in operands if self._fails(operand, values)]
            if not failed:
                break
            index = failed[0]
        arguments = [values[operand] for operand in operands]
        # A pole at zero gives infinity too.
        overflows = np.isinf(values[index]) and all(arguments)
        text = shorten(self._text(index, _DEPTH), _MOST_CHARACTERS, placeholder=" ...")
        return (
            f"{text} {'overflows' if overflows else 'leaves its domain'} in {label}, "
            f"where it is given {' and '.join(f'{value:.3g}' for value in arguments[:2])}"
        )

    def _text(self, index: int, depth: int) -> str:
        if index < 0:
            leaf = self._leaves[~index]
            return self._names[self._places[id(leaf)]] if id(leaf) in self._places else f"{pyo.value(leaf):g}"
        if depth == 0:
            return "..."
        name, *operands = self._code.steps[index]
        texts = [self._text(operand, depth - 1) for operand in operands]
        wrapped = [
            f"({text})" if operand >= 0 and self._code.steps[operand][0] in ("+", "*", "/") else text
            for operand, text in zip(operands, texts, strict=True)
        ]
        match name:
            case "+":
                return " + ".join(texts).replace("+ -", "- ")
            case "*" | "/" | "**" | "==" | "!=":
                return str(name).join(wrapped)
            case "neg":
                return f"-{wrapped[0]}"
            case "**", exponent:
                return f"{wrapped[0]}**{exponent:g}"
            case "<=", _:
                return " <= ".join(texts)
        return f"{name}({', '.join(texts)})"
