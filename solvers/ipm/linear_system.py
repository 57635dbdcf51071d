"""The KKT system as the barrier loop uses it, with iterative refinement.

A small block is factored by its `DirectSystem`, for as long as that is accurate. All else goes to a
`KKTSystem`.
"""

import numpy as np

from ..arrays import Floats
from ..jit.structs import Struct, Vector, in_python
from ..jit.vectors import assign, each
from ..kkt.direct import SINGULAR, DirectSystem
from ..kkt.interface import KKTSystem, NegativeCurvature
from ..kkt.schur import SchurSystem
from .functions import Functions, ModelPoint

#: In place of a residual.
NEGATIVE_CURVATURE = -1.0
_REFINED = 1e-10  # the relative residual at which refinement ends
# This is IPOPT's `max_refinement_steps`.
_MOST_REFINEMENTS = 10
# Large multipliers must not hide that a step misses the constraints. So what it leaves of their violation
# counts too, with this weight.
_CONSTRAINT_WEIGHT = 1e-5
# The violation is taken to be at least this share of the step,
_STEP_SHARE = 1e-5
# and at least this much, since a feasible point has none to compare with.
_SMALLEST_VIOLATION = 1e-7
# No softened row is stiffer than this, which leaves six digits of a curvature of 1 beside it.
_LARGEST_STIFFNESS = 1e10


class Pair(Struct):
    """A vector of the KKT system, and its parts for the variables and for the rows."""

    whole: Vector
    x: Vector
    y: Vector

    def __init__(self, n: int, m: int) -> None:
        self.whole = np.empty(n + m)
        self.x, self.y = self.whole[:n], self.whole[n:]


class LinearSystem(Struct):
    """The caller fills in `multipliers` for `load`, `diagonal` for `factor` and `side` for `solve`."""

    functions: Functions
    multipliers: Vector
    #: p and −d, in the terms of `KKTSystem`.
    diagonal: Pair
    side: Pair
    step: Pair
    #: As in `KKTSystem`.
    tolerance: float
    #: Whether the factors are those of softened rows. See `factor`.
    softens_rows: bool
    is_direct: bool
    _direct: DirectSystem
    _has_pivots: bool
    _loaded: ModelPoint
    _objective_factor: float
    _candidate: Pair
    _work: Pair
    _scaled: Vector
    #: What softening took off the rows' diagonal.
    _softening: Vector

    def __init__(self, functions: Functions, kkt: KKTSystem) -> None:
        n, m = len(functions.lower), len(functions.row_lower)
        self.functions, self.kkt = functions, kkt
        self.multipliers, self._scaled, self._softening = np.empty((3, m))
        self.diagonal, self.side, self.step, self._candidate, self._work = (Pair(n, m) for _ in range(5))
        self._schur = kkt if isinstance(kkt, SchurSystem) and functions.has_tapes else None
        if self._schur and self._schur.may_be_direct:
            self.is_direct, self._has_pivots = True, self._schur.direct is not None
            self._direct = self._schur.direct or DirectSystem(functions.nlp)

    def load(self, at: ModelPoint, objective_factor: float) -> None:
        """The point must have been differentiated."""
        self._loaded, self._objective_factor = at, objective_factor
        if self.is_direct and not self._has_pivots:
            self._choose_pivots(at)
        if self.is_direct:
            self.functions.tapes.hessian(at.x, self.multipliers, objective_factor, self._direct.hessian)
            self._direct.load(at.jacobian)
        else:
            self._load(at)

    @in_python
    def _choose_pivots(self, at: ModelPoint) -> None:
        assert self._schur is not None
        self._has_pivots = self.is_direct = self._schur.may_be_direct = self._direct.choose_pivots(
            at.jacobian
        )
        self._schur.direct = self._direct if self.is_direct else None

    @in_python
    def _load(self, at: ModelPoint) -> None:
        self.kkt.load(self.functions.point_for(at), self.multipliers.copy(), float(self._objective_factor))

    def factor(self) -> int:
        """Return the number of negative eigenvalues, or `SINGULAR`.

        To eliminate a row with the gradient a and the diagonal −d adds a aᵀ / d to the Hessian. Near a
        solution that can be so large that rounding spoils the rest, and with it the inertia. With
        `softens_rows`, d is raised for the factors alone, and refinement makes up for it. The test of the
        inertia then only gets stricter.
        """
        if self.softens_rows:
            softening, rows = self._softening, self.diagonal.y
            self.functions.row_gradient_norms(self._loaded, softening)
            for j in each(rows):
                softening[j] = np.maximum(softening[j] * softening[j] / _LARGEST_STIFFNESS + rows[j], 0.0)
                rows[j] -= softening[j]
        return self._direct.factor(self.diagonal.whole) if self.is_direct else self._factor()

    @in_python
    def _factor(self) -> int:
        self.kkt.tolerance = float(self.tolerance)
        negative = self.kkt.factor(self.diagonal.x.copy(), -self.diagonal.y)
        return SINGULAR if negative is None else int(negative)

    def pivot_more_carefully(self) -> bool:
        """As in `KKTSystem`."""
        return self._leave_pivots(self._loaded) if self.is_direct else self._pivot_more_carefully()

    @in_python
    def _leave_pivots(self, loaded: ModelPoint) -> bool:
        assert self._schur is not None
        if not self._direct.shrink_shifts():
            self._schur.is_strained = True
            if not self._direct.leave_fixed_pivots():
                self.is_direct = False
                self._load(loaded)
                self._schur.leave_direct_system()
        return True

    @in_python
    def _pivot_more_carefully(self) -> bool:
        return bool(self.kkt.pivot_more_carefully())

    def solve(self, scales: Floats, refines: bool) -> float:
        """Find the most accurate `step` that the factors give. Returns its residual, or `NEGATIVE_CURVATURE`.

        The residual is relative, and counts the rows in these scales. Unless it `refines`, it is taken for
        zero.
        """
        assign(self._work.whole, self.side.whole)
        if not self._solve_in_place():
            return NEGATIVE_CURVATURE
        assign(self.step.whole, self._work.whole)
        if not refines:
            return 0.0
        violation = self._row_norm(self.side.y, scales)
        given = np.maximum(self.functions.ranks.norm(self.side.x), violation)
        error, before = self._error_of(self.step, scales, given, violation), np.inf
        for _ in range(_MOST_REFINEMENTS - 1):
            if error <= _REFINED or error > before / 2 or not error < np.inf:
                break
            if not self._solve_in_place():
                return NEGATIVE_CURVATURE
            candidate, step, correction = self._candidate, self.step, self._work
            for i in each(candidate.whole):
                candidate.whole[i] = step.whole[i] + correction.whole[i]
            refined = self._error_of(candidate, scales, given, violation)
            if not refined < error:
                break
            self.step, self._candidate, error, before = candidate, self.step, refined, error
        return error if error < np.inf else np.inf

    def _error_of(self, step: Pair, scales: Floats, given: float, violation: float) -> float:
        """It leaves the residual in `_work`."""
        ranks, left = self.functions.ranks, self._work
        if self.is_direct:
            self._direct.residual(self.diagonal.whole, self.side.whole, step.whole, left.whole)
        else:
            self._residual(step)
        if self.softens_rows:
            for j in each(left.y):
                left.y[j] -= self._softening[j] * step.y[j]
        for j in each(scales):
            self._scaled[j] = step.y[j] / scales[j]
        length = ranks.norm(step.x)
        size = min(max(length, ranks.norm(self._scaled)), 1e3 * given) + given + 1e-300
        row_size = min(size, (violation + _STEP_SHARE * length + _SMALLEST_VIOLATION) / _CONSTRAINT_WEIGHT)
        error: float = np.maximum(ranks.norm(left.x) / size, self._row_norm(left.y, scales) / row_size)
        return error

    def _row_norm(self, values: Floats, scales: Floats) -> float:
        for j in each(scales):
            self._scaled[j] = values[j] * scales[j]
        return self.functions.ranks.norm(self._scaled)

    def _solve_in_place(self) -> bool:
        if not self.is_direct:
            return self._solve()
        self._direct.solve(self._work.whole)
        return True

    @in_python
    def _solve(self) -> bool:
        work, self.kkt.tolerance = self._work, float(self.tolerance)
        try:
            work.x[:], work.y[:] = self.kkt.solve(work.x, work.y)
        except NegativeCurvature:
            return False
        return True

    @in_python
    def _residual(self, step: Pair) -> None:
        self._work.x[:], self._work.y[:] = self.kkt.residual(self.side.x, self.side.y, step.x, step.y)
