"""The KKT system as an arrowhead, with the choice of a method for its Schur matrix."""

from functools import cached_property
from typing import Literal

from ..arrays import Floats, largest
from ..nlp import BlockNLP, Point
from .adaptive import Adaptive
from .arrowhead import Arrowhead
from .direct import DirectSystem
from .explicit import ExplicitSchur, explicit_seconds
from .implicit import GiveUp, ImplicitSchur, Preconditioner, product_seconds
from .interface import KKTSystem, LinearSolveReport, NegativeCurvature
from .lbfgs import LimitedMemory

Method = Literal["auto", "explicit", "lbfgs", "clustering"]

# Iterations are tried where forming the matrix would cost more than this many of them,
_WORTHWHILE_ITERATIONS = 30
# unless the border has at most so many variables, which leaves little to gain.
_SMALL_BORDER = 200
# An iterative method that was asked for gives way only once its steps cost this many explicit ones,
_ASKED_FOR_FACTOR = 3.0
# and at least so many estimated seconds.
_ASKED_FOR_SECONDS = 1.0
# After trouble, the slower method or pivots serve for this many iterates.
_FIRST_DETOUR = 2
# Each relapse makes that this many times longer, so that few factorisations are wasted.
_DETOUR_GROWTH = 4


class SchurSystem(KKTSystem):
    """Factors the blocks apart, and joins them through the Schur matrix of the border.

    Where an iterative method or the fixed pivots fail, it takes a *detour* by the explicit method or by
    MUMPS, and then tries the fast way again.
    """

    def __init__(self, nlp: BlockNLP, method: Method) -> None:
        self._nlp = nlp
        self._method = method if nlp.n_border_variables else "explicit"
        self._border: ExplicitSchur | ImplicitSchur | None = None
        #: None unless an iterative method has been chosen. That method may cost `_budget` seconds a step.
        self._preconditioner: Preconditioner | None = None
        self._budget = 0.0
        #: In iterates.
        self._detour_left, self._next_detour = 0, _FIRST_DETOUR
        self._unreported = 0
        #: Whether it has left its first pivots for slower ones.
        self.is_strained = False
        #: For an NLP that has `tapes`, the barrier loop uses a system that needs no Python, and keeps it
        #: here.
        self.direct: DirectSystem | None = None
        self.may_be_direct = True

    @cached_property
    def _arrowhead(self) -> Arrowhead:
        return Arrowhead(self._nlp)

    def leave_direct_system(self) -> None:
        """Go on with MUMPS, since that one is not accurate enough. This one must have been loaded."""
        self.direct, self.may_be_direct = None, False
        if self._arrowhead.leave_fixed_pivots():
            self._use_explicit()

    @property
    def counts_exactly(self) -> bool:
        return self.direct is not None or isinstance(self._border, ExplicitSchur)

    def is_explicit_for(self, nlp: BlockNLP) -> bool:
        """Then it can go on to other numbers. A preconditioner would have to be learnt again."""
        return self._nlp is nlp and self.counts_exactly and self._preconditioner is None

    def load(self, point: Point, multipliers: Floats, objective_factor: float) -> None:
        self._arrowhead.load(point, multipliers, objective_factor)
        if self._border is None:
            with self._arrowhead.nlp.stopwatch("analysis"):
                self._arrowhead.choose_pivots()
                self._choose_method()
            self._use_chosen_method()
        elif self._detour_left:
            self._detour_left -= 1
            if not self._detour_left and (self._arrowhead.return_to_fixed_pivots() or self._preconditioner):
                self._use_chosen_method()

    def _choose_method(self) -> None:
        arrowhead, nlp = self._arrowhead, self._arrowhead.nlp
        explicit, product = explicit_seconds(arrowhead), product_seconds(arrowhead)
        self._budget = max(_ASKED_FOR_FACTOR * explicit, _ASKED_FOR_SECONDS)
        if (
            self._method == "auto"
            and nlp.n_border_variables > _SMALL_BORDER
            and explicit > _WORTHWHILE_ITERATIONS * product
            # An iteration needs all the derivatives at once.
            and not nlp.comm.any(bool(nlp.transient))
        ):
            self._method, self._budget = "clustering", explicit
        if self._method == "lbfgs":
            self._preconditioner = LimitedMemory(nlp.n_border_variables)
        elif self._method == "clustering":
            self._preconditioner = Adaptive(arrowhead, product)

    def _use_chosen_method(self) -> None:
        if self._preconditioner is None:
            self._use_explicit()
        else:
            with self._arrowhead.nlp.stopwatch("analysis"):
                self._border = ImplicitSchur(self._arrowhead, self._preconditioner, self._budget)

    def _take_detour(self) -> ExplicitSchur:
        if not self._detour_left:
            self._detour_left, self._next_detour = self._next_detour, _DETOUR_GROWTH * self._next_detour
        return self._use_explicit()

    def _use_explicit(self) -> ExplicitSchur:
        self._count_iterations()
        self._arrowhead.transient = self._arrowhead.nlp.transient
        with self._arrowhead.nlp.stopwatch("analysis"):
            self._border = ExplicitSchur(self._arrowhead)
        return self._border

    def _count_iterations(self) -> None:
        if isinstance(self._border, ImplicitSchur):
            self._unreported += self._border.iterations
            self._border.iterations = 0

    def factor(self, p: Floats, d: Floats) -> int | None:
        assert self._border is not None
        self._arrowhead.diagonals = p, -d
        try:
            self._negative = self._border.factor()
        except GiveUp:
            self._negative = self._take_detour().factor()
        return self._negative

    def solve(self, rx: Floats, ry: Floats) -> tuple[Floats, Floats]:
        assert self._border is not None
        with self._arrowhead.nlp.stopwatch("solves"):
            try:
                border = self._border.solve(self._arrowhead.condense(rx, ry), self.tolerance)
            except GiveUp:
                if self._take_detour().factor() != self._negative:
                    raise NegativeCurvature from None
                return self.solve(rx, ry)
            return self._arrowhead.expand(rx, ry, border)

    def residual(self, rx: Floats, ry: Floats, dx: Floats, dy: Floats) -> tuple[Floats, Floats]:
        with self._arrowhead.nlp.stopwatch("solves"):
            x, y = self._arrowhead.residual(rx, ry, dx, dy)
        shared = x[: self._arrowhead.nlp.n_border_variables]
        if isinstance(self._border, ImplicitSchur) and largest(shared) <= 2 * self.tolerance:
            shared[:] = 0.0
        return x, y

    def pivot_more_carefully(self) -> bool:
        if self._arrowhead.shrink_shifts():
            return True
        self.is_strained = True
        # MUMPS gives its Schur terms in another pattern, so the explicit method begins anew with it.
        if not isinstance(self._border, ExplicitSchur) or self._arrowhead.leave_fixed_pivots():
            self._take_detour()
            return True
        return self._arrowhead.raise_pivot_thresholds() | self._border.pivot_more_carefully()

    def report(self) -> LinearSolveReport:
        self._count_iterations()
        iterations, self._unreported = self._unreported, 0
        if not isinstance(self._border, ImplicitSchur):
            return LinearSolveReport("explicit" if self.counts_exactly else None, iterations)
        return LinearSolveReport(self._method, iterations, self._border.preconditioner.compression)
