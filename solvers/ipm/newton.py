"""Newton steps: condense the extra variables, and correct the inertia."""

import numpy as np

from ..arrays import unequal_steps
from ..jit.structs import Struct, Vector, in_python
from ..jit.vectors import add_at, assign, each, fill, smallest, where
from .functions import ModelPoint
from .linear_system import NEGATIVE_CURVATURE, LinearSystem
from .problem import BarrierProblem, Joined

_USABLE = 1e-6  # the largest relative residual of a step
# The Hessian's first shift δ_w is IPOPT's `first_hessian_perturbation`.
_FIRST_SHIFT = 1e-4
# Later ones start from a third of the last, but no lower than this,
_SMALLEST_SHIFT = 1e-20
# and past this there is no step.
_LARGEST_SHIFT = 1e20
# A larger shift δ_c of the rows would make the step ignore the constraints.
_LARGEST_ROW_SHIFT = 1e-4
_HARMLESS_ROW_SHIFT = 1e-8  # up to which it is raised before the Hessian is shifted
# A small weight on a step's length keeps its multipliers small, so that shifts of the rows do no harm.
_STEP_WEIGHT = 1e-8
_INVERSE_ITERATIONS = 6  # since a direction of clearly negative curvature need not be the best one
_LARGEST_MISS = 0.01  # the share of the violation that a shift of the rows may leave
_SMALLEST_MISS = 1e-7  # which is always allowed
# From this entry of Σ on, rounding in the factors can look like negative curvature or a singular matrix.
# Steep rows magnify it by the square of their slopes.
_STIFF = 1e8
# A step of the multipliers that is this many times their size and the right side's suggests a zero pivot.
_LARGEST_JUMP = 30.0
# Early steps may be so large in earnest. So it counts only once μ has brought δ_c down to this.
_LATE_ROW_SHIFT = 1e-9
_FOUND, _NOT_FOUND, _PIVOTS_CHANGED = range(3)


class NewtonSystem(Struct):
    """The system

    ┌ H + Σ + δ_w   Aᵀ   ┐ ┌ dw ┐   ┌ rw ┐
    └ A             −δ_c ┘ └ dy ┘ = └ rc ┘

    with δ_w large enough that H + Σ + δ_w is positive definite on the null space of A. The rows' scales
    are moved onto the diagonal, so that the KKT system works on the model's own derivatives. The caller fills
    in `sigma`, `rw` and `rc`.
    """

    problem: BarrierProblem
    system: LinearSystem
    sigma: Joined
    rw: Joined
    rc: Vector
    dw: Joined
    dy: Vector
    #: The δ_w of the last step.
    shift: float
    #: In any step so far. A shift may also be due to a singular matrix.
    met_negative_curvature: bool
    #: Whether the run began near a solution. It then has had no early steps in which to find dependent rows.
    is_warm: bool
    n_rows: int
    #: The δ_c to begin with, if the rows turn out to need one.
    row_shift: float
    #: The last δ_w that was not zero.
    _last_shift: float
    _singular_streak: int
    #: The inverse of the extra variables' diagonal.
    _compliance: Vector

    def __init__(self, problem: BarrierProblem, system: LinearSystem) -> None:
        self.problem, self.system, self.n_rows = problem, system, int(problem.functions.rows.count)
        self.sigma, self.rw, self.dw = (Joined(*problem.sizes) for _ in range(3))
        self.rc, self.dy = np.empty((2, len(problem.target)))
        self._compliance = np.empty(len(self.sigma.extras))

    def forget_shifts(self) -> None:
        self.shift, self._last_shift, self._singular_streak, self.met_negative_curvature = 0.0, 0.0, 0, False
        self.system.softens_rows = False

    def load(self, point: ModelPoint, y: Vector, mu: float) -> None:
        problem, multipliers = self.problem, self.system.multipliers
        for j in each(y):
            multipliers[j] = problem.row_scales[j] * y[j]
        self.system.load(point, problem.objective_scale)
        # A step misses the constraints by δ_c dy, so δ_c must shrink where multipliers are large.
        self.row_shift = 1e-8 * mu**0.25 / max(1.0, problem.functions.ranks.norm(y) / 10)

    def load_jacobian(self, point: ModelPoint, mu: float) -> None:
        """Load the system for a shortest step that meets the linearised constraints."""
        fill(self.system.multipliers, 0.0)
        self.system.load(point, 0.0)
        fill(self.sigma.w, _STEP_WEIGHT)
        self.row_shift = 1e-8 * mu**0.25

    def factors_for_least_squares(self, point: ModelPoint) -> bool:
        """Put the identity in place of H + Σ. False if that fails."""
        self.load_jacobian(point, 0.0)
        fill(self.sigma.w, 1.0)
        return self.factor(0.0, 1e-10) == self.n_rows

    def finds_step(self, refines: bool) -> bool:
        """Factor and solve. False if no regularisation gives a usable step."""
        while True:
            outcome = self._try_shifts(refines)
            if outcome == _NOT_FOUND and self.system.pivot_more_carefully():
                self._singular_streak = 0
            elif outcome != _PIVOTS_CHANGED:
                return outcome == _FOUND

    def solves_again(self) -> bool:
        """Solve with the last step's factors. False if the result is not usable."""
        return 0 <= self.solve(True) <= _USABLE

    def find_lowest_curvature(self, sizes: Vector) -> float:
        """Put a direction along the constraints whose curvature λ is about the lowest in `rw`.

        It comes from inverse iteration with the last step's factors, and is at most `sizes` long. Returns
        1 / (δ_w + λ).
        """
        direction, growth, scratch = self.rw.w, 0.0, self.problem.scratch.w
        assign(direction, sizes)
        self._vary_direction()
        fill(self.rc, 0.0)
        for _ in range(_INVERSE_ITERATIONS):
            if not self.solves_again():
                break
            for i in each(sizes):
                scratch[i] = self.dw.w[i] / sizes[i]
            growth = self.problem.functions.ranks.norm(scratch)
            for i in each(sizes):
                direction[i] = self.dw.w[i] / growth
        return growth

    @in_python
    def _vary_direction(self) -> None:
        self.rw.w[:] = unequal_steps(self.rw.w)

    def _try_shifts(self, refines: bool) -> int:
        shift, row_shift, inaccurate, n_rows = 0.0, self.row_shift, 0, self.n_rows
        # After three singular matrices in a row, take the constraints to be dependent.
        dependent = self._singular_streak >= 3
        may_soften, may_doubt, is_in_doubt = not self.system.softens_rows, True, False
        while shift <= _LARGEST_SHIFT:
            negative = self.factor(shift, row_shift if dependent else 0.0)
            error = self.solve(refines) if negative == n_rows else NEGATIVE_CURVATURE
            if negative == n_rows and error == NEGATIVE_CURVATURE:
                negative += 1
            is_usable = negative == n_rows and error <= _USABLE
            if is_usable and not dependent and may_doubt and self._multipliers_jump():
                dependent, is_in_doubt, may_doubt = True, True, False
                continue
            if is_usable and is_in_doubt and self._misses_the_rows(row_shift):
                # The jump was in earnest, as it is where the rows contradict each other.
                dependent, is_in_doubt = False, False
                continue
            if not is_usable and self._switches_softening(may_soften, negative == n_rows):
                may_soften = False
                continue
            if negative > n_rows:
                self.met_negative_curvature = True
            if is_usable:
                # Unstable pivots look like dependent rows, but shifting those rows then spoils the step.
                if dependent and self._misses_the_rows(row_shift) and self.system.pivot_more_carefully():
                    self._singular_streak = 0
                    return _PIVOTS_CHANGED
                self._singular_streak = self._singular_streak + 1 if dependent else 0
                self.shift, self._last_shift = shift, shift if shift else self._last_shift
                return _FOUND
            if negative == n_rows:
                inaccurate += 1
                if inaccurate == 2 and self.system.pivot_more_carefully():
                    return _PIVOTS_CHANGED
            if not dependent and negative <= n_rows:
                dependent = True
                continue
            # With its rows shifted, the matrix truly has a negative eigenvalue for each. Fewer are due to
            # rounding, which a larger shift of the rows may outweigh, and else to unstable pivots.
            is_short = 0 <= negative < n_rows
            if is_short and row_shift >= _HARMLESS_ROW_SHIFT and self.system.pivot_more_carefully():
                return _PIVOTS_CHANGED
            if not (is_short and 0 < row_shift < _HARMLESS_ROW_SHIFT):
                shift = self._shift_after(shift)
            if negative < n_rows or inaccurate > 2:
                # The rows still look dependent, so their shift may be lost in rounding.
                row_shift = min(100 * row_shift, _LARGEST_ROW_SHIFT)
        return _NOT_FOUND

    def _multipliers_jump(self) -> bool:
        """Whether dependent rows may have passed for independent ones, thanks to rounding.

        Their huge multipliers would hide all other errors. If the rows are independent after all, a shift
        hardly changes the step.
        """
        if not self.is_warm or self.row_shift > _LATE_ROW_SHIFT:
            return False
        ranks = self.problem.functions.ranks
        usual = 1 + ranks.norm(self.system.multipliers) + ranks.norm(self.rw.w) + ranks.norm(self.rc)
        return ranks.norm(self.dy) > _LARGEST_JUMP * usual

    def _switches_softening(self, may_soften: bool, has_right_inertia: bool) -> bool:
        """After a failure, soften the rows of a stiff matrix, or stop if refinement could not undo that."""
        system = self.system
        if system.softens_rows:
            system.softens_rows = not has_right_inertia
            return has_right_inertia
        if may_soften:
            ranks = self.problem.functions.ranks
            steepness = max(1.0, ranks.max(1 / smallest(self.problem.row_scales)))
            system.softens_rows = ranks.norm(self.sigma.w) * steepness * steepness > _STIFF
        return system.softens_rows

    def _misses_the_rows(self, row_shift: float) -> bool:
        """Whether the step leaves much of the constraints' violation, even in their linearisation."""
        ranks = self.problem.functions.ranks
        return row_shift * ranks.norm(self.dy) > max(_LARGEST_MISS * ranks.norm(self.rc), _SMALLEST_MISS)

    def _shift_after(self, shift: float) -> float:
        if shift == 0:
            return max(_SMALLEST_SHIFT, self._last_shift / 3) if self._last_shift else _FIRST_SHIFT
        return shift * (8.0 if 1e5 * self._last_shift > shift else 100.0)

    def factor(self, shift: float, row_shift: float) -> int:
        """With this δ_w and δ_c. Returns as `LinearSystem.factor` does."""
        problem, sigma, diagonal = self.problem, self.sigma, self.system.diagonal
        for i in each(sigma.x):
            diagonal.x[i] = sigma.x[i] + shift
        costs = problem.costs.extras
        for k in each(sigma.extras):
            # Elastic variables need no shift, and one would let the multipliers outgrow their cost.
            shifted = sigma.extras[k] + where(costs[k] == 0, shift, 0.0)
            self._compliance[k] = 1 / np.maximum(shifted, 1e-20)
        fill(diagonal.y, row_shift)
        add_at(diagonal.y, problem.extras.indices, self._compliance)
        for j in each(diagonal.y):
            diagonal.y[j] /= -(problem.row_scales[j] * problem.row_scales[j])
        return self.system.factor()

    def solve(self, refines: bool) -> float:
        """Fill in `dw` and `dy`. Returns as `LinearSystem.solve` does."""
        problem, system, rw, dw = self.problem, self.system, self.rw, self.dw
        scales, side = problem.row_scales, system.side
        assign(side.x, rw.x)
        assign(side.y, self.rc)
        for k in each(dw.extras):
            dw.extras[k] = rw.extras[k] * self._compliance[k]
        problem.extras.add_to(side.y, 1.0, dw.extras)
        for j in each(scales):
            side.y[j] /= scales[j]
        error = system.solve(scales, refines)
        step = system.step
        assign(dw.x, step.x)
        for j in each(scales):
            self.dy[j] = step.y[j] / scales[j]
        problem.extras.times(self.dy, dw.extras)
        for k in each(dw.extras):
            dw.extras[k] = (dw.extras[k] + rw.extras[k]) * self._compliance[k]
        return error
