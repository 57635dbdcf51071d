"""Puts a batch of dense QPs to the independent check."""

from functools import cached_property, partial

import numpy as np

from ..arrays import Bools, Floats, Ints
from ..check.evaluation import Bounds, JacobianEntries
from ..check.optimality import ROUNDING, TOLERANCE, Errors, Judgement
from ..check.units import find_units
from ..nlp import Units
from ..threads import in_threads, pieces
from .batches import PASS_SECONDS, n_entries
from .factors import kernel
from .quadratic import Quadratic

# Where the solution is zero, the cost's size is this share of what it could gain with no constraints.
_UNREACHED = 1e-4
# A row that is this far from zero most likely stands for "no limit", and says nothing of the units.
_IDLE = 1e9


class QuadraticPoint:
    """The `Evaluation` of some QPs, with a column for each. The equalities come first among the rows."""

    def __init__(self, Q: Floats, linear: Floats, rows: Floats, bounds: Bounds, x: Floats) -> None:
        self.Q, self.linear, self.rows, self.nlp, self.x = Q, linear, rows, bounds, x

    @classmethod
    def of(cls, p: Quadratic, z: Floats) -> QuadraticPoint:
        """Return the evaluation at z, which has a row for each QP."""
        q, h, b = (np.broadcast_to(vectors, (len(z), vectors.shape[1])).T for vectors in (p.q, p.h, p.b))
        count, free = max(len(p.A), len(p.G)), np.full(q.shape, np.inf)
        rows = np.hstack([np.broadcast_to(part, (count, *part.shape[1:])) for part in (p.A, p.G)])
        bounds = Bounds(-free, free, np.vstack([b, np.full(h.shape, -np.inf)]), np.vstack([b, h]))
        return cls((p.Q + p.Q.mT) / 2, q, rows, bounds, z.T)

    @cached_property
    def constraints(self) -> Floats:
        return _times(self.rows, self.x)

    @cached_property
    def gradient(self) -> Floats:
        return _times(self.Q, self.x) + self.linear

    @property
    def objective(self) -> Floats:
        return np.asarray(((self.gradient + self.linear) * self.x).sum(axis=0) / 2)

    def moved_to(self, x: Floats) -> QuadraticPoint:
        return QuadraticPoint(self.Q, self.linear, self.rows, self.nlp, x)

    def jacobian_transpose(self, y: Floats, absolute: bool = False) -> Floats:
        return _times((np.abs(self.rows) if absolute else self.rows).mT, y)

    def term_sizes(self, sizes: Floats) -> Floats:
        return _times(np.abs(self.rows), sizes)

    def felt_moves(self, y: Floats) -> Floats:
        """Return how far each variable can move before the cost feels it, which serves as its size."""
        x, curvatures = np.abs(self.x), np.diagonal(self.Q, axis1=1, axis2=2).T
        slopes = np.abs(self.linear) + _times(np.abs(self.Q), x)
        gains = np.where(curvatures > 0, self.linear**2 / curvatures, 0.0)
        cost = (slopes * x + _UNREACHED * gains).sum(axis=0)
        slopes += self.jacobian_transpose(np.abs(y), absolute=True)
        moves = np.fmin(cost / slopes, np.sqrt(cost / curvatures))
        return np.where(np.isfinite(moves), moves, 1.0)


def _times(matrices: Floats, columns: Floats) -> Floats:
    """Return each column times its own matrix, or times the only one. A single vector is a column too."""
    return np.asarray(matrices[0] @ columns if len(matrices) == 1 else np.matvec(matrices, columns.T).T)


def faults(p: Quadratic, z: Floats, y: Floats, solved: Bools, units: Floats | None = None) -> dict[int, str]:
    """Check the QPs that are said to be `solved`, and return by number why each that fails does so.

    A point that is optimal to rounding needs no closer look, and an active-set method finds few others.

    Args:
        z, y: A row of variables and a row of multipliers for each QP.
        units: The variables' sizes, if they are known.
    """
    parts = in_threads(
        lambda piece: _are_exact(p.take(piece), z[piece], y[piece], ROUNDING),
        pieces(len(z), len(z) * n_entries(p) * PASS_SECONDS),
    )
    doubtful = np.flatnonzero(solved & ~np.concatenate(list(parts)))
    if not len(doubtful):
        return {}
    point, multipliers = QuadraticPoint.of(p.take(doubtful), z[doubtful]), y[doubtful].T
    with np.errstate(all="ignore"):
        if units is None:
            sizes, largest = point.felt_moves(multipliers), 1.0
        else:
            sizes, largest = units[doubtful].T, np.inf
        rounding = max(ROUNDING, 2 * p.blur)
        judged = partial(
            Judgement,
            point,
            multipliers,
            tolerance=max(TOLERANCE, rounding),
            rounding=rounding,
            doubts_units=False,
        )
        # Large sizes would excuse a violation, and small ones a variable that should have moved far.
        errors = Errors(*np.maximum(judged(sizes).errors(), judged(np.minimum(sizes, largest)).errors()))
    return {
        int(doubtful[place]): errors.describe(place) for place in np.flatnonzero(errors.worst > 1).tolist()
    }


@kernel
def _are_exact(p: Quadratic, z: Floats, y: Floats, share: float) -> Bools:
    """Return for each QP whether every KKT condition holds to this share of its own terms."""
    batch, n = z.shape
    n_equal, exact, residuals, terms = p.b.shape[1], np.ones(batch, np.bool_), np.empty(n), np.empty(n)
    for entry in range(batch):
        Q, x, holds = p.Q[entry % len(p.Q)], z[entry], True
        for i in range(n):
            residuals[i] = p.q[entry % len(p.q), i]
            terms[i] = abs(residuals[i])
        # Q may not be symmetric, so half of its product is taken by rows and half by columns.
        for i in range(n):
            total, size, half = 0.0, 0.0, 0.5 * x[i]
            for j in range(n):
                total += Q[i, j] * x[j]
                size += abs(Q[i, j] * x[j])
                residuals[j] += Q[i, j] * half
            residuals[i] += 0.5 * total
            terms[i] += size
        for rows, bounds, first, both_sides in (p.A, p.b, 0, True), (p.G, p.h, n_equal, False):
            matrix, limits = rows[entry % len(rows)], bounds[entry % len(bounds)]
            for row in range(len(limits)):
                total, size, multiplier = 0.0, 0.0, y[entry, first + row]
                for j in range(n):
                    total += matrix[row, j] * x[j]
                    size += abs(matrix[row, j] * x[j])
                excess = abs(total - limits[row]) if both_sides or multiplier != 0 else total - limits[row]
                holds = holds and excess <= share * size and (both_sides or multiplier >= 0)
                if multiplier != 0:
                    for j in range(n):
                        residuals[j] += matrix[row, j] * multiplier
                        terms[j] += abs(matrix[row, j] * multiplier)
        for i in range(n):
            holds = holds and abs(residuals[i]) <= share * terms[i] < np.inf
        exact[entry] = holds
    return exact


def natural_units(p: Quadratic) -> Units:
    """Return the units in which the numbers of the first QP are nearest to 1.

    The equations Qz + q = 0 join the rows for the fit, as they too relate the sizes.
    """
    Q, q, h, b = (p.Q[0] + p.Q[0].T) / 2, p.q[0], p.h[0], p.b[0]
    rows, upper = np.vstack([p.A[0], p.G[0], Q]), np.concatenate([b, h, -q])
    lower, free = np.concatenate([b, np.full(len(h), -np.inf), -q]), np.full(len(q), np.inf)
    point = QuadraticPoint(Q[None], q, rows[None], Bounds(-free, free, lower, upper), np.zeros(len(q)))
    places: tuple[Ints, ...] = np.nonzero(rows)
    entries = JacobianEntries(places[0], places[1], rows[places], np.ones(len(places[0]), bool))
    with np.errstate(all="ignore"):
        # Each variable by itself would go no further than its nearest row.
        distances = np.abs(upper[:, None] / rows)
        is_idle = (lower < upper) & (distances.min(axis=1) >= _IDLE) & (upper > 0)
        expected = np.where((distances > 0) & ~is_idle[:, None], distances, np.inf).min(axis=0)
        units = find_units(point, entries, (0, 0), expected)
    # The fit's size for the cost is that of its linear part, which may be absent.
    curvature = (np.diagonal(Q) * units.variables**2).max()
    cost = max(curvature, (np.abs(q) * units.variables).max()) or 1.0
    return Units(units.variables, units.rows[: -len(q)], float(np.exp2(np.round(np.log2(cost)))))
