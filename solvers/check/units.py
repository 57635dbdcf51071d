"""Finds the sizes that a model's variables, rows and objective have by nature, whatever their units.

Each entry of the Jacobian suggests that |J_ij| × (size of x_j) is about the size of row i. Starting values,
violations and bounds say how large things are outright. The logarithms of the sizes are fitted to all of
that, as by Curtis and Reid (1972), so a change of units changes the sizes by just the same factors. The fit
is a quantile regression, which ignores terms that are negligible and bounds that are idle.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from ..arrays import Floats, scatter
from ..nlp import Units, excess
from .evaluation import Evaluation, JacobianEntries

# Each round fits by least squares, and then weights the evidence anew by how far it is from the fit.
_ROUNDS = 5
_ITERATIONS = 20  # of conjugate gradients in a round
_OUTLYING = 2.0  # the misfit, in powers of two, beyond which evidence pulls no harder
# Something may be small by chance, but not large. So a fit pays less for lying above these than below them.
_ABOVE_A_COEFFICIENT = 0.5
# A starting value is weaker evidence than a coefficient.
_ABOVE_A_VALUE = 0.2
_ABOVE_A_SLOPE = 0.05  # for all the varying slopes of a variable together, as in a saturated network
# This is the weight of the evidence that a variable's size does not exceed its bounds,
_BOUNDS = 2.0
# and this of the evidence that a row's size does not exceed the room that it leaves.
_ROOM = 0.2
_GIVEN_UNITS = 1e-3  # the weight of all the model's own units together, which settle what nothing else does


class _Evidence(NamedTuple):
    """A target for the logarithm of each size, and what it costs to lie below it and above it."""

    targets: Floats
    below: Floats
    above: Floats

    @classmethod
    def of(cls, sizes: Floats, below: Floats | float, above: Floats | float) -> _Evidence:
        known = np.isfinite(sizes) & (sizes > 0)
        return cls(np.log2(np.where(known, sizes, 1.0)), known * below, known * above)

    def weights(self, fitted: Floats) -> Floats:
        misfit = fitted - self.targets
        return np.where(misfit < 0, self.below, self.above) / np.maximum(np.abs(misfit), _OUTLYING)


def find_units(
    point: Evaluation, entries: JacobianEntries, n_shared: tuple[int, int], expected: Floats | float = 0.0
) -> Units:
    """The sizes that one program seems to have at a point, as powers of two. It is collective.

    Args:
        point: The program, at the user's starting values or at a solver's result.
        entries: Its Jacobian there.
        n_shared: How many of the first variables and rows all ranks hold alike.
        expected: A size that each variable is likely to reach, where one is known.
    """
    nlp, x, rows = point.nlp, np.abs(point.x), point.constraints
    n, m, comm = len(x), len(rows), point.nlp.comm
    # The unknowns are those of the variables, then the rows', and last the objective's.
    shared = np.concatenate([np.arange(n_shared[0]), n + np.arange(n_shared[1]), [n + m]])
    owned = np.ones(n + m + 1)
    owned[shared] = comm.rank == 0

    def completed(parts: Floats) -> Floats:
        parts[shared] = comm.add_up(parts[shared])
        return parts

    def dot(a: Floats, b: Floats) -> float:
        return comm.sum(float((a * owned) @ b))

    costed = np.flatnonzero(point.gradient * owned[:n])
    tails = np.append(entries.columns, costed)
    heads = np.append(n + entries.rows, np.full(len(costed), n + m))
    constant = np.append(entries.constant, np.zeros(len(costed), bool))
    slopes = np.abs(np.append(entries.values, point.gradient[costed]))
    n_varying = completed(scatter(tails, (~constant).astype(float), n + m + 1))
    # These targets are for log(size of the row) − log(size of the variable).
    terms = _Evidence.of(
        slopes, 1.0, np.where(constant, _ABOVE_A_COEFFICIENT, _ABOVE_A_SLOPE / n_varying[tails])
    )

    violations = np.abs(excess(rows, nlp.row_lower, nlp.row_upper))
    room = np.minimum(rows - nlp.row_lower, nlp.row_upper - rows)
    # A nonlinear inequality may be flat where it is idle. Its room then speaks for the model's own units.
    is_curved = completed(scatter(heads, (~constant).astype(float), n + m + 1))[n:-1] > 0
    idle = np.where(is_curved, np.minimum(room, 1.0), 0.0)
    # In a narrow box that is far from zero, only the width matters.
    widths = np.where(nlp.lower < nlp.upper, nlp.upper - nlp.lower, np.inf)
    seen = np.concatenate([np.minimum(np.maximum(x, expected), widths), np.maximum(violations, idle), [0.0]])
    values = _Evidence.of(seen, 1.0, _ABOVE_A_VALUE)
    widest = np.minimum(np.maximum(np.abs(nlp.lower), np.abs(nlp.upper)), widths)
    caps = _Evidence.of(
        np.concatenate([widest, np.where(room > 0, room + point.term_sizes(x), 0.0), [0.0]]),
        0.0,
        np.repeat([_BOUNDS, _ROOM], [n, m + 1]),
    )
    prior = _GIVEN_UNITS / comm.sum(owned.sum()) / _OUTLYING

    logs: Floats = np.zeros(n + m + 1)
    of_terms, of_values = np.where(constant, terms.below, np.sqrt(terms.below * terms.above)), values.below
    for _ in range(_ROUNDS):
        of_caps = caps.weights(logs) * _OUTLYING
        links = scipy.sparse.coo_array((of_terms, (heads, tails)), (n + m + 1, n + m + 1))
        pulls = of_terms * terms.targets
        anchors = of_values + of_caps + prior
        diagonal = anchors + completed(
            scatter(heads, of_terms, n + m + 1) + scatter(tails, of_terms, n + m + 1)
        )
        anchored = of_values * values.targets + of_caps * caps.targets
        right_side = anchored + completed(scatter(heads, pulls, n + m + 1) - scatter(tails, pulls, n + m + 1))
        # The terms cannot tell if all sizes are off by one factor, and conjugate gradients find that slowly.
        logs += dot(anchored - anchors * logs, owned) / dot(anchors, owned)
        both = (links + links.T).tocsr()
        logs = _conjugate_gradients(
            lambda v, diagonal=diagonal, both=both: diagonal * v - completed(both @ v),
            right_side,
            diagonal,
            logs,
            dot,
        )
        of_terms = terms.weights(logs[heads] - logs[tails]) * _OUTLYING
        of_values = values.weights(logs) * _OUTLYING
    sizes = np.exp2(logs.round().clip(-300, 300))
    return Units(sizes[:n], sizes[n:-1], float(sizes[-1]))


def _conjugate_gradients(
    product: Callable[..., Floats],
    right_side: Floats,
    diagonal: Floats,
    solution: Floats,
    dot: Callable[[Floats, Floats], float],
) -> Floats:
    """A few iterations with Jacobi's preconditioner. SciPy's cannot take a dot product over ranks."""
    residual = right_side - product(solution)
    direction = residual / diagonal
    size = dot(residual, direction)
    for _ in range(_ITERATIONS):
        if size < 1e-12:
            break
        image = product(direction)
        length = size / dot(direction, image)
        solution, residual = solution + length * direction, residual - length * image
        size, before = dot(residual, residual / diagonal), size
        direction = residual / diagonal + size / before * direction
    return solution
