"""Records the unknowns of algebraic equations, such that a proof holds only where they have one solution."""

import numpy as np

from ...compile.expressions.code import Objects
from ...compile.expressions.formulas import Formulas
from ...solvers.arrays import Floats
from ..model.problem import ControlProblem
from ..model.user_functions import objects
from .enclosure import Builder, Value
from .enclosure.enclosure import inverses
from .enclosure.program import Program
from .enclosure.rounding import PAD
from .taylor import derivatives_by

# A missing bound is put so many scales away. Rounding leaves nothing of a solution that lies further.
_ANYWHERE = 1e18


def completed(builder: Builder, problem: ControlProblem, x: Objects, u: Objects, p: Objects) -> Objects:
    """Return the states with the unknowns at their end. Those are undefined unless unique in their bounds.

    Let M be a loop's Jacobian, times a fixed matrix. If M is diagonally dominant all over the bounds, and
    strictly so at one solution, then so is its mean along the way to any other point. That is no solution.
    """
    system = problem.algebraic_system
    if not system.unknowns:
        return x
    roots, (_model, xs, us, ps) = problem.roots, problem.symbols()
    residuals = Formulas(system.residuals(xs, us, ps), [*xs, *us, *ps])
    z = objects(map(builder.unknown, roots.center.tolist(), roots.scale.tolist(), strict=True))
    for unknown, residual in zip(z, residuals([*x, *z, *u, *p], builder.apply), strict=True):
        builder.equate(unknown, residual)
    lower, upper = _bounds(problem)
    checks = [*(z - lower)[np.isfinite(system.lower)], *(upper - z)[np.isfinite(system.upper)]]
    guard = sum(0 * check.into("sqrt") for check in checks)
    for loop in system.loops:
        block = np.ix_(loop, loop)
        anywhere = z.copy()
        anywhere[loop] = list(map(builder.noise, lower[loop].tolist(), upper[loop].tolist(), strict=True))
        preconditioner = inverses(roots.jacobian[block] * roots.scale[loop])
        # The root of a margin is defined if that is at least zero, and its logarithm if it is above zero.
        for at, test in (anywhere, "sqrt"), (z, "log"):
            columns = [
                derivatives_by(builder, residuals, [*x, *at, *u, *p], len(x) + index) for index in loop
            ]
            jacobian = np.array(columns, object).T[loop] * roots.scale[loop]
            guard += sum(0 * margin.into(test) for margin in _margins(builder, preconditioner @ jacobian))
    return np.array([*x, *(z + builder.stored(guard))], object)


def _margins(builder: Builder, matrix: Objects) -> list[Value]:
    """Return by how much each diagonal entry passes the sizes of the others in its row."""
    return [
        builder.apply("+", row[index], *(-builder.apply("abs", entry) for entry in np.delete(row, index)))
        for index, row in enumerate(matrix)
    ]


def reduced_jacobian(problem: ControlProblem, lower: Floats, upper: Floats) -> Floats:
    """Bound the Jacobian of dt × the rates by the states, as the unknowns follow them within their bounds.

    The box is of the states, the signals and the inputs. The unknowns are eliminated in interval arithmetic,
    so the bounds hold for a mean Jacobian between two solutions too. They are NaN if a pivot may be zero.
    """
    builder, (_model, xs, us, ps), n = Builder(), problem.symbols(), len(problem.states)
    expressions = [*problem.rates(xs, us, ps) * problem.dt, *problem.algebraic_system.residuals(xs, us, ps)]
    values = builder.traced(expressions, [*xs, *ps, *us], builder.inputs(len(xs) + len(ps) + len(us)))
    rows = list(map(builder.row_of, values))
    box = np.insert([lower, upper], [n], _bounds(problem), axis=1)
    program = Program(builder.atoms, builder.input_rows, rows, jumps=False)
    matrix = np.concatenate(program.jacobians(box[:1], box[1:], len(xs)))
    while matrix.shape[1] > n:
        pivot = matrix[:, -1, -1]
        inverse = 1 / pivot if pivot[0] > 0 or pivot[1] < 0 else np.full(2, np.nan)
        products = np.einsum("ai,bj,c->abcij", matrix[:, :-1, -1], matrix[:, -1, :-1], inverse)
        taken, matrix = (
            np.array([products.max(axis=(0, 1, 2)), products.min(axis=(0, 1, 2))]),
            matrix[:, :-1, :-1],
        )
        matrix = matrix - taken + np.array([-PAD, PAD])[:, None, None] * (np.abs(matrix) + np.abs(taken))
    return matrix


def _bounds(problem: ControlProblem) -> Floats:
    """Return a row of the unknowns' lower bounds, and one of their upper bounds."""
    system, reach = problem.algebraic_system, _ANYWHERE * problem.roots.scale
    return np.asarray(np.clip([system.lower, system.upper], -reach, reach))
