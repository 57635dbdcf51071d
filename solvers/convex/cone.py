"""The nearest x to y with ‖Ax + b‖ ≤ cᵀx + d, and the adjoint of that map.

With a multiplier μ ≥ 0 and a vector w no longer than μ, the solution outside the set meets

    x − y + Aᵀw − μc = 0,    Ax + b = τw,    cᵀx + d = τμ,    and ‖w‖ = μ, or τ = 0 at the apex.

Along the singular vectors of A, the first two give x and w outright. For any μ, τ then solves the secular
equation of a trust region (Moré and Sorensen, 1983), and the violation falls as μ grows. So two nested
searches in one variable find the solution, however unequal the set's axes are.
"""

import math
from typing import NamedTuple

import numpy as np

from ..arrays import Floats, Ints
from .codes import INFEASIBLE, NOT_FINITE, SOLVED, UNSOLVED
from .factors import kernel, lean_kernel
from .judging import faults
from .quadratic import Quadratic

# What is below this share of the numbers that it came from is their rounding.
_NOISE = 1e-15
# A set counts as empty if every point misses it by this share of the terms.
_CLEARLY = 1e-12
# The multiplier μ grows by this factor until the violation ends.
_GROWTH = 8.0
# So many growths cover 90 orders of magnitude.
_MOST_GROWTHS = 100
_BISECTIONS = 56  # narrow that last factor to the rounding of μ
# Newton's method on the secular equation rises steadily to its root, so this limit is only a safeguard.
_MOST_NEWTON_STEPS = 100


class Cones(NamedTuple):
    """A batch of problems. Each array has a first axis as long as the batch, or of 1 if all share it."""

    y: Floats
    A: Floats
    b: Floats
    c: Floats
    d: Floats


class _Diagonal(NamedTuple):
    """One problem or a batch, along the singular vectors. Zeros pad all the vectors to one length."""

    sigma: Floats
    y: Floats
    b: Floats
    c: Floats


class ConeSolution:
    """The projections of a batch. An entry has the code `SOLVED` only if it passed the independent check."""

    def __init__(self, cones: Cones, batch: int) -> None:
        finite = np.ones(batch, bool)
        for array in cones:
            finite &= np.isfinite(array).all(axis=tuple(range(1, array.ndim)))
        if not finite.all():
            cones = Cones._make(np.nan_to_num(array, posinf=0.0, neginf=0.0) for array in cones)
        y, A, b, c, d = cones
        self._left, sigma, self._right = np.linalg.svd(A)
        self._shape = batch, max(A.shape[1:])
        sigma = self._padded(sigma)
        sigma[sigma <= _NOISE * sigma[:, :1]] = 0.0
        # These are b and c along the singular vectors. Rounding must not open a direction that A ignores.
        along = self._padded(np.vecmat(b, self._left)), self._padded(np.matvec(self._right, c))
        for vectors in along:
            vectors[(sigma == 0) & (np.abs(vectors) <= _NOISE * _lengths(vectors))] = 0.0
        self._diagonal = _Diagonal(sigma, self._padded(np.matvec(self._right, y)), *along)

        outside = finite & (_lengths(np.matvec(A, y) + b)[:, 0] > np.vecdot(c, y) + d)
        self.codes, x, self._w, self._mu, self._tau = _project(self._diagonal, d, np.flatnonzero(outside))
        self.codes[~finite] = NOT_FINITE
        self._moved = outside & (self.codes == SOLVED)
        self.x = np.where(self._moved[:, None], np.vecmat(x[:, : y.shape[1]], self._right), y)
        w = np.matvec(self._left, self._w[:, : b.shape[1]])
        #: Why entries failed the check.
        self.faults = self._faults(cones, w)
        self.codes[list(self.faults)] = UNSOLVED
        #: (μ, −w), the multiplier of (cᵀx + d, Ax + b).
        self.multipliers = np.hstack([self._mu[:, None], -w])

    def _padded(self, vectors: Floats) -> Floats:
        padded = np.zeros(self._shape)
        padded[:, : vectors.shape[1]] = vectors
        return padded

    def _faults(self, cones: Cones, w: Floats) -> dict[int, str]:
        """Put the projections to the check for QPs, and return why each that fails does so.

        The set lies in the half-space uᵀ(Ax + b) ≤ cᵀx + d for each u of length 1 or less. So x is right if
        it is the projection onto the one for u = w / μ, and is inside the one for the u along Ax + b.
        That is a QP with two rows.
        """
        (y, A, b, c, d), x, mu = cones, self.x, self._mu[:, None]
        image, n = np.matvec(A, x) + b, x.shape[1]
        with np.errstate(all="ignore"):
            u = np.nan_to_num(np.stack([w / np.maximum(mu, _lengths(w)), image / _lengths(image)], axis=1))
        G, h = u @ A - c[:, None], d[:, None] - np.matvec(u, b)
        problem = Quadratic(np.eye(n)[None], -y, G, h, np.empty((1, 0, n)), np.empty((1, 0)), False, 0.0)
        return faults(problem, x, np.hstack([mu, 0 * mu]), self._moved, _lengths(x) + _lengths(y))

    def adjoint(self, of_x: Floats) -> tuple[Floats, Floats]:
        """Return a loss's gradients by y and by (d, b), given its gradient by x.

        The gradient by (c, A) is then (by (d, b)) xᵀ + `multipliers` (by y)ᵀ.
        """
        (sigma, _, _, c), w, mu, tau = self._diagonal, self._w, self._mu, self._tau
        g = self._padded(np.matvec(self._right, of_x))
        with np.errstate(all="ignore"):
            inverse = _ratio(1.0, tau[:, None] + sigma**2)
            kept, coupled = np.where(sigma > 0, tau[:, None] * inverse, 1.0), sigma * w * inverse
            # Eliminating x and w leaves two equations, for the adjoints of μ and of τ.
            first, second = tau - np.vecdot(c * kept, c), np.vecdot(w * inverse, w)
            mixed, sides = mu - np.vecdot(c, coupled), (np.vecdot(c * kept, g), np.vecdot(coupled, g))
            determinant = first * second - mixed**2
            of_mu = np.where(
                tau > 0, _ratio(second * sides[0] - mixed * sides[1], determinant), _ratio(sides[0], first)
            )[:, None]
            of_tau = np.where(tau > 0, _ratio(first * sides[1] - mixed * sides[0], determinant), 0.0)[:, None]
            g += c * of_mu
            of_y, of_b = kept * g + coupled * of_tau, (w * of_tau - sigma * g) * inverse
        of_y = np.vecmat(of_y[:, : of_x.shape[1]], self._right)
        of_b = np.matvec(self._left, of_b[:, : self._left.shape[1]])
        moved = (self._moved & (self.codes == SOLVED))[:, None]
        return np.where(moved, of_y, of_x), np.where(moved, np.hstack([of_mu, of_b]), 0.0)


def _lengths(vectors: Floats) -> Floats:
    lengths: Floats = np.sqrt(np.vecdot(vectors, vectors))
    return lengths[:, None]


def _ratio(numerator: Floats | float, denominator: Floats) -> Floats:
    """Divide, with zero where the denominator is zero, as when the multiplier at the apex is not unique."""
    return np.where(denominator == 0, 0.0, numerator / denominator)


@lean_kernel
def _at(p: _Diagonal, d: float, mu: float, x: Floats, w: Floats) -> tuple[float, float]:
    """Set x and w for this μ. Return τ, and the violation beyond rounding."""
    tau, length = 0.0, 0.0
    for i in range(len(x)):
        x[i] = p.sigma[i] * (p.y[i] + mu * p.c[i]) + p.b[i]
        tau = max(tau, abs(x[i]) / mu - p.sigma[i] ** 2)
    # 1 / ‖w‖ is concave in τ, so Newton's method rises to the root from this lower bound.
    for _ in range(_MOST_NEWTON_STEPS):
        square, slope = 0.0, 0.0
        for i in range(len(x)):
            inverse = 1 / (tau + p.sigma[i] ** 2) if x[i] != 0 else 0.0
            w[i] = x[i] * inverse
            square += w[i] ** 2
            slope += w[i] ** 2 * inverse
        length = math.sqrt(square)
        step = (length / mu - 1) * square / slope
        if not step > 0.1 * _NOISE * tau:
            break
        tau += step
    violation, terms = tau * length - d, abs(d)
    for i in range(len(x)):
        x[i] = p.y[i] + mu * p.c[i]
        if p.sigma[i] > 0:
            x[i] = (tau * x[i] - p.sigma[i] * p.b[i]) / (tau + p.sigma[i] ** 2)
        violation -= p.c[i] * x[i]
        terms += abs(p.c[i] * x[i])
    return tau, violation - _NOISE * terms


@lean_kernel
def _is_empty(p: _Diagonal, d: float) -> bool:
    """Return whether some u of length 1 or less has Aᵀu = c and uᵀb > d, which no x can then meet."""
    used, reached, rest, terms = 0.0, 0.0, 0.0, abs(d)
    for i in range(len(p.sigma)):
        if p.sigma[i] > 0:
            u = p.c[i] / p.sigma[i]
            used += u**2
            reached += u * p.b[i]
            terms += abs(u * p.b[i])
        elif p.c[i] != 0:
            return False
        else:
            rest += p.b[i] ** 2
    return used <= 1 + _NOISE and reached + math.sqrt(max(0.0, 1 - used) * rest) - d > _CLEARLY * terms


@lean_kernel
def _multiplier(p: _Diagonal, d: float, x: Floats, w: Floats) -> float:
    """Return the least μ that leaves no violation, or the largest that was tried."""
    image, steepness = 0.0, 0.0
    for i in range(len(x)):
        image += (p.sigma[i] * p.y[i] + p.b[i]) ** 2 + (p.c[i] * p.y[i]) ** 2
        steepness += p.sigma[i] ** 2 + p.c[i] ** 2
    # A smaller μ than this would not change the constraint by more than its rounding.
    low = high = 0.01 * _NOISE * math.sqrt(image + d**2) / steepness
    for _ in range(_MOST_GROWTHS):
        if not _at(p, d, high, x, w)[1] > 0:
            break
        low, high = high, _GROWTH * high
    for _ in range(_BISECTIONS):
        middle = 0.5 * (low + high)
        low, high = (middle, high) if _at(p, d, middle, x, w)[1] > 0 else (low, middle)
    return high


@kernel
def _project(batch: _Diagonal, d: Floats, outside: Ints) -> tuple[Ints, Floats, Floats, Floats, Floats]:
    """Return the codes, x, w, μ and τ. The last four are zero unless y is `outside` a set with points."""
    count = len(batch.y)
    codes, x, w = np.full(count, SOLVED), np.zeros(batch.y.shape), np.zeros(batch.y.shape)
    mu, tau = np.zeros(count), np.zeros(count)
    for entry in outside:
        p = _Diagonal(batch.sigma[entry], batch.y[entry], batch.b[entry], batch.c[entry])
        offset = d[entry % len(d)]
        if _is_empty(p, offset):
            codes[entry] = INFEASIBLE
        else:
            mu[entry] = _multiplier(p, offset, x[entry], w[entry])
            tau[entry] = _at(p, offset, mu[entry], x[entry], w[entry])[0]
    return codes, x, w, mu, tau
