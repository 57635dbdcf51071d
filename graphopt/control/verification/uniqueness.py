"""Shows that the solution which a proof encloses of an implicit step is the one that a simulation takes.

The stages Y of a step from x solve G(Y) = Y − x − A·h·f(Y) = 0, and there may be several solutions. A
simulation runs Newton's method, with shortened steps where need be, from Y = x. It reaches no other solution
if there is only one anywhere, or if it cannot leave a region that holds only one.
"""

import numpy as np
from scipy.linalg import block_diag, eigh
from scipy.sparse.csgraph import connected_components

from ...solvers.arrays import Bools, Floats
from ..model.integrators import integrator_named
from ..model.problem import ControlProblem
from .affine import PAD, Affine
from .program import EnclosureProgram

# "Anywhere" is within so many of a state's scales. Rounding leaves nothing of a step that ends further away.
_ANYWHERE = 1e18
# The room that is left below the limit on the logarithmic norm, for its rounding.
_NORM_MARGIN = 1e-6
# Newton's iterates are first assumed to miss the solution by this share of a state's scale.
_FIRST_MISS = 1e-9
_INFLATION = 1.3  # the next miss that is assumed, as a multiple of what the last pass needed
_PASSES = 6  # after which the step counts as undefined, and its box is split


class Uniqueness:
    """Both tests work in the states' scales, on bounds of the Jacobian of h·f."""

    def __init__(self, problem: ControlProblem) -> None:
        self._butcher = np.array(integrator_named(problem.integrator).implicit_matrix)
        self._scales = problem.scales.states.scale
        _model, x, u, p = problem.symbols()
        self._change = EnclosureProgram(problem.rates(x, u, p) * problem.dt, [*x, *p, *u], jumps=False)
        with np.errstate(all="ignore"):
            self._everywhere = self._is_unique_everywhere(problem)

    def holds(self, x: Affine, held: Affine, stages: Affine) -> Bools:
        """For each box, return whether a simulation from x reaches no solution but that in `stages`.

        `held` has the signals and then the inputs.
        """
        enclosed = np.isfinite(stages.upper).all(axis=0)
        if not self._everywhere and enclosed.any():
            enclosed[enclosed] = self._confines_newton(
                *(part.of_boxes(enclosed) for part in (x, held, stages))
            )
        return np.asarray(enclosed)

    def _jacobians(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """Return lower and upper bounds on the scaled Jacobian, each as (boxes, states, states)."""
        slopes = self._change.slopes(lower, upper, self._scales) / self._scales
        n = len(self._scales)
        low, high = (side.reshape(n, n, -1).transpose(2, 0, 1) for side in (slopes.lower, slopes.upper))
        return low, high

    def _is_unique_everywhere(self, problem: ControlProblem) -> bool:
        """Compare the Jacobian's logarithmic norm with the coercivity of the method.

        Two solutions that differ by Δ have A⁻¹Δ = h·Δf. In a weighted inner product with Δ, the left side is
        at least the coercivity times |Δ|², and the right side at most the norm times |Δ|².
        """
        states, inputs = problem.scales.states, problem.scales.inputs
        least, _, greatest = np.array(list(problem.ranges.values())).reshape(-1, 3).T
        reach, input_reach = _ANYWHERE * states.scale, _ANYWHERE * inputs.unit
        lower = np.concatenate([states.center - reach, least, np.maximum(inputs.lower, -input_reach)])
        upper = np.concatenate([states.center + reach, greatest, np.minimum(inputs.upper, input_reach)])
        (low,), (high,) = self._jacobians(lower[:, None], upper[:, None])
        if not np.isfinite(high).all():
            return False
        # States that only feed others are solved for first, so just the loops among states count.
        loop = connected_components((low != 0) | (high != 0), connection="strong")[1]
        majorant = np.maximum(high, -low) * (loop[:, None] == loop)
        np.fill_diagonal(majorant, high.diagonal())
        # Any positive weights serve. These, b / c, are the best for Radau IIA.
        weights = np.diag(np.abs(self._butcher[-1] / self._butcher.sum(axis=1)))
        weighted = weights @ np.linalg.inv(self._butcher)
        coercivity = eigh((weighted + weighted.T) / 2, weights, eigvals_only=True)[0]
        # Some scaling of the states brings the norm below the coercivity if this is an M-matrix. That is
        # shown by a positive vector that it maps to a positive one.
        gap = (coercivity - _NORM_MARGIN) * np.eye(len(loop)) - majorant
        vector = _inverses(gap[None])[0].sum(axis=1)
        return bool(((vector > 0) & (gap @ vector > len(loop) * PAD * np.abs(gap) @ vector)).all())

    def _confines_newton(self, x: Affine, held: Affine, stages: Affine) -> Bools:
        """Look for a *miss* m such that a full Newton step from anywhere in a region lands within Y* ± m.

        The region is the box about x and Y* ± m, so shortened steps stay in it too. Let |I − C·G′| ≤ E
        there, for some matrix C. From a distance d, a step's error e has |e| ≤ E·|e| + 2·E·d. So
        E·m + 2·E·d < m is enough. It also makes every G′ in the region regular, so that it holds only one
        solution.
        """
        count = len(self._butcher)
        first, scales = Affine.concatenate([x] * count), np.tile(self._scales, count)[:, None]
        move = stages - first
        distance = np.maximum(-move.lower, move.upper) / scales
        miss, identity = np.full(distance.shape, _FIRST_MISS), np.eye(len(stages))
        confined, trying = np.zeros(miss.shape[1], bool), np.arange(miss.shape[1])
        for _ in range(_PASSES):
            reach = miss * scales * (1 + PAD) + PAD * stages.size
            region = (
                np.minimum(first.lower, stages.lower - reach),
                np.maximum(first.upper, stages.upper + reach),
            )
            spread = self._spread(*(side[:, trying] for side in (*region, held.lower, held.upper)))
            assumed, farthest = (part.T[trying, :, None] for part in (miss, np.maximum(distance, miss)))
            pushed = 2 * spread @ farthest
            confined[trying] = ((spread @ assumed + pushed) * (1 + len(stages) * PAD) < assumed).all(
                axis=(1, 2)
            )
            needed = (_inverses(identity - spread) @ (pushed + _FIRST_MISS))[:, :, 0]
            miss[:, trying] = _INFLATION * needed.T
            # Where E is too large, no positive miss solves that system.
            trying = trying[~confined[trying] & (needed > 0).all(axis=1)]
            if not len(trying):
                break
        return confined

    def _spread(self, lower: Floats, upper: Floats, held_lower: Floats, held_upper: Floats) -> Floats:
        """Return E for each box of stages, with C the inverse of the middle of G′."""
        count, n = len(self._butcher), len(self._scales)
        # Each stage is evaluated as a box of its own.
        sides = (
            np.vstack([np.hstack(np.split(side, count)), np.tile(others, count)])
            for side, others in ((lower, held_lower), (upper, held_upper))
        )
        is_block = block_diag(*[np.ones((n, n))] * count)
        low, high = (
            np.tile(np.concatenate(np.split(side, count), axis=1), count) * is_block
            for side in self._jacobians(*sides)
        )
        mixing, identity = np.kron(self._butcher, np.eye(n)), np.eye(count * n)
        middle = (low + high) / 2
        slopes = identity - mixing @ middle
        inverse = _inverses(slopes)
        rounding = count * n * PAD * np.abs(inverse) @ (identity + np.abs(mixing) @ np.maximum(-low, high))
        spread = np.abs(identity - inverse @ slopes) + np.abs(inverse @ mixing) @ ((high - low) / 2)
        return np.asarray(spread + rounding)


def _inverses(matrices: Floats) -> Floats:
    """Invert each matrix. One that is singular or not finite gives NaN."""
    usable = np.isfinite(np.linalg.slogdet(matrices)[1])[:, None, None]
    inverses = np.linalg.inv(np.where(usable, matrices, np.eye(matrices.shape[1])))
    return np.where(usable, inverses, np.nan)
