"""Newton steps: condense the extra variables, correct the inertia, refine the solution."""

from collections.abc import Iterator

import numpy as np

from ..arrays import Floats, unequal_steps
from ..kkt.interface import KKTSystem, NegativeCurvature
from ..nlp import Point
from .problem import BarrierProblem
from .refinement import Step, refined

_USABLE = 1e-6  # the largest relative residual of a step
_FIRST_SHIFT, _SMALLEST_SHIFT, _LARGEST_SHIFT = 1e-4, 1e-20, 1e20
_LARGEST_ROW_SHIFT = 1e-4
# A small weight on a step's length keeps its multipliers small, so that shifts of the rows do no harm.
_STEP_WEIGHT = 1e-8
_INVERSE_ITERATIONS = 6
_LARGEST_MISS = 0.01  # the share of the violation that a shift of the rows may leave
_SMALLEST_MISS = 1e-7  # which is always allowed


class NewtonSystem:
    """The system

    ┌ H + Σ + δ_w   Aᵀ   ┐ ┌ dw ┐   ┌ rw ┐
    └ A             −δ_c ┘ └ dy ┘ = └ rc ┘

    with δ_w large enough that H + Σ + δ_w is positive definite on the null space of A. The rows' scales
    are moved onto the diagonal, so that the KKT system works on the model's own derivatives.
    """

    def __init__(self, problem: BarrierProblem, kkt: KKTSystem) -> None:
        self._problem = problem
        self.kkt = kkt
        self.n_rows = problem.nlp.comm.sum(int(problem.nlp.owned_constraints.sum()))
        # Elastic variables need no shift, and one would let the multipliers outgrow their cost.
        self._shifted = np.append(np.ones(problem.n, bool), problem.extra_costs == 0)
        #: The δ_w of the last step, and the last that was not zero.
        self.shift = self._last_shift = 0.0
        #: In any step so far. A shift may also be due to a singular matrix.
        self.met_negative_curvature = False
        self._singular_streak = 0

    def load(self, point: Point, y: Floats, sigma: Floats, mu: float) -> None:
        problem = self._problem
        self.kkt.load(point, problem.row_scales * y, problem.objective_scale)
        # A step misses the constraints by δ_c dy, so δ_c must shrink where multipliers are large.
        self._sigma, self._row_shift = sigma, 1e-8 * mu**0.25 / max(1.0, problem.nlp.comm.norm(y) / 10)

    def load_jacobian(self, point: Point, mu: float) -> None:
        """Load the system for a shortest step that meets the linearised constraints."""
        self.kkt.load(point, np.zeros(len(self._problem.target)), 0.0)
        self._sigma, self._row_shift = np.full(len(self._problem.lower), _STEP_WEIGHT), 1e-8 * mu**0.25

    def step(self, rw: Floats, rc: Floats, refine: bool = True) -> Step | None:
        """Factor and solve. None if no regularisation gives a usable step."""
        while True:
            step = self._regularised_step(rw, rc, refine)
            if step is not None or not self.kkt.pivot_more_carefully():
                return step
            self._singular_streak = 0

    def again(self, rw: Floats, rc: Floats) -> Step | None:
        """Solve with the last step's factors. None if the result is not usable."""
        found = self._solve(rw, rc, refine=True)
        return found[0] if found and found[1] <= _USABLE else None

    def lowest_curvature(self, sizes: Floats) -> tuple[Floats, float]:
        """A direction along the constraints whose curvature λ is about the lowest, and 1 / (δ_w + λ).

        It comes from inverse iteration with the last step's factors, and is at most `sizes` long.
        """
        direction, growth = unequal_steps(sizes), 0.0
        for _ in range(_INVERSE_ITERATIONS):
            if (step := self.again(direction, np.zeros(len(self._problem.target)))) is None:
                break
            growth = self._problem.nlp.comm.norm(step[0] / sizes)
            direction = step[0] / growth
        return direction, growth

    def factor_for_least_squares(self, point: Point) -> bool:
        """Put the identity in place of H + Σ. False if that fails."""
        self.kkt.load(point, np.zeros(len(self._problem.target)), 0.0)
        return self._factor(np.ones(len(self._problem.lower)), 1e-10) == self.n_rows

    def _regularised_step(self, rw: Floats, rc: Floats, refine: bool) -> Step | None:
        sigma, row_shift = self._sigma, self._row_shift
        # After three singular matrices in a row, take the constraints to be dependent.
        dependent = self._singular_streak >= 3
        inaccurate = 0
        shifts = self._shifts()
        shift = next(shifts)
        while shift <= _LARGEST_SHIFT:
            negative = self._factor(sigma + shift * self._shifted if shift else sigma, row_shift * dependent)
            found = self._solve(rw, rc, refine) if negative == self.n_rows else None
            if negative == self.n_rows and found is None:
                negative += 1
            self.met_negative_curvature |= negative is not None and negative > self.n_rows
            if found is not None:
                step, error = found
                # Unstable pivots look like dependent rows, but shifting those rows then spoils the step.
                is_spoilt = error <= _USABLE and dependent and self._misses(row_shift * step[1], rc)
                if is_spoilt and self.kkt.pivot_more_carefully():
                    self._singular_streak = 0
                    return self._regularised_step(rw, rc, refine)
                if error <= _USABLE:
                    self.shift = shift
                    self._singular_streak = (self._singular_streak + 1) * dependent
                    self._last_shift = shift or self._last_shift
                    return step
                inaccurate += 1
                if inaccurate == 2 and self.kkt.pivot_more_carefully():
                    return self._regularised_step(rw, rc, refine)
            if not dependent and (negative is None or negative <= self.n_rows):
                dependent = True
                continue
            shift = next(shifts)
            if negative is None or negative < self.n_rows or inaccurate > 2:
                # The rows still look dependent, so their shift may be lost in rounding.
                row_shift = min(100 * row_shift, _LARGEST_ROW_SHIFT)
        return None

    def _misses(self, left: Floats, rc: Floats) -> bool:
        """Whether a step leaves much of the constraints' violation, even in their linearisation."""
        norm = self._problem.nlp.comm.norm
        return norm(left) > max(_LARGEST_MISS * norm(rc), _SMALLEST_MISS)

    def _shifts(self) -> Iterator[float]:
        yield 0.0
        shift = max(_SMALLEST_SHIFT, self._last_shift / 3) if self._last_shift else _FIRST_SHIFT
        while True:
            yield shift
            shift *= 8 if 1e5 * self._last_shift > shift else 100

    def _factor(self, diagonal: Floats, row_shift: float) -> int | None:
        problem = self._problem
        self._extra_diagonal = np.maximum(diagonal[problem.n :], 1e-20)
        rows = problem.extras.add_to(np.full(len(problem.target), row_shift), 1.0, self._extra_diagonal, None)
        rows /= np.square(problem.row_scales)
        return self.kkt.factor(diagonal[: problem.n], rows)

    def _solve(self, rw: Floats, rc: Floats, refine: bool) -> tuple[Step, float] | None:
        """Also returns the relative residual. None at negative curvature."""
        problem = self._problem
        rx, extras = rw[: problem.n], rw[problem.n :]
        ry = problem.extras.add_to(rc.copy(), extras, self._extra_diagonal)
        ry /= problem.row_scales
        try:
            (dx, dy), error = refined(problem, self.kkt, rx, ry) if refine else (self.kkt.solve(rx, ry), 0.0)
        except NegativeCurvature:
            return None
        dy /= problem.row_scales
        extras = problem.extras.times(dy, extras)
        extras /= self._extra_diagonal
        return (np.append(dx, extras), dy), error
