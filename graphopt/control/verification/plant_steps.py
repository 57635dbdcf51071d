"""Records a plant's equations, its limits and its integrator on a builder."""

import numpy as np

from ...compile.expressions.code import Objects
from ..model.integrators import integrator_named
from ..model.problem import ControlProblem
from ..model.user_functions import objects
from .algebraic import completed
from .enclosure import Builder


def rates(builder: Builder, problem: ControlProblem, x: Objects, u: Objects, p: Objects) -> Objects:
    """Return what `dynamics` gives."""
    _model, xs, us, ps = problem.symbols()
    whole = completed(builder, problem, objects(map(builder.stored, x)), u, p)
    return builder.traced(problem.rates(xs, us, ps), [*xs, *us, *ps], [*whole, *u, *p])


def limit_values(builder: Builder, problem: ControlProblem, x: Objects, u: Objects, p: Objects) -> Objects:
    """Return the functions of the path constraints and of the terminal set, which must not be positive."""
    _model, xs, us, ps = problem.symbols()
    rows = [excess for _, excess in problem.stage(xs, us, us, ps).excesses + problem.end(xs, us, ps).excesses]
    return (
        builder.traced(rows, [*xs, *us, *ps], [*completed(builder, problem, x, u, p), *u, *p])
        if rows
        else x[:0]
    )


def measurements(builder: Builder, problem: ControlProblem, x: Objects, p: Objects) -> Objects:
    """Return what the sensors read."""
    _model, xs, _, ps = problem.symbols()
    return builder.traced(list(problem.measured(xs, ps).values()), [*xs[: len(x)], *ps], [*x, *p])


def integrated(builder: Builder, problem: ControlProblem, x: Objects, u: Objects, p: Objects) -> Objects:
    """Take a step of the problem's integrator. Return any inner stages, and then the next states."""
    integrator, scales = integrator_named(problem.integrator), problem.scales.states.scale
    length = problem.dt if integrator.continuous else 1.0
    guesses = [*zip(x, scales, strict=True)] * len(integrator.implicit_matrix)
    stages = objects(builder.unknown(guess, scale) for guess, scale in guesses)
    values: Objects = integrator.equations(lambda at: rates(builder, problem, at, u, p) * length, x, stages)
    for stage, residual in zip(stages, stages - values if integrator.implicit else (), strict=True):
        builder.equate(stage, residual)
    return np.asarray(stages if integrator.implicit else values)
