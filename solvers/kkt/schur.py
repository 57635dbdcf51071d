"""The KKT system as an arrowhead, with the choice of a method for its Schur matrix."""

from typing import Literal

from ..arrays import Floats, largest
from ..nlp import BlockNLP, Point
from .arrowhead import Arrowhead
from .clustered import Clustered
from .explicit import ExplicitSchur, explicit_seconds
from .implicit import GiveUp, ImplicitSchur, product_seconds
from .interface import Effort, NegativeCurvature
from .lbfgs import LimitedMemory

Method = Literal["auto", "explicit", "lbfgs", "clustering"]

# Iterations are tried where forming the matrix would cost more than this many of them.
_WORTHWHILE_ITERATIONS, _SMALL_BORDER = 30, 200
# An iterative method that was asked for gives way only once its steps cost this much.
_ASKED_FOR_FACTOR, _ASKED_FOR_SECONDS = 3.0, 1.0


class SchurSystem:
    def __init__(self, nlp: BlockNLP, method: Method) -> None:
        self._arrowhead = Arrowhead(nlp)
        self._method = method if nlp.n_border_variables else "explicit"
        self._border: ExplicitSchur | ImplicitSchur
        self._started = False
        self._unreported = 0
        self.allowance = 0.0

    def load(self, point: Point, multipliers: Floats, objective_factor: float) -> None:
        self._arrowhead.load(point, multipliers, objective_factor)
        if not self._started:
            with self._arrowhead.nlp.stopwatch("analysis"):
                self._arrowhead.choose_pivots()
                self._start()
            self._started = True

    def _start(self) -> None:
        arrowhead, n = self._arrowhead, self._arrowhead.nlp.n_border_variables
        explicit = explicit_seconds(arrowhead)
        budget = max(_ASKED_FOR_FACTOR * explicit, _ASKED_FOR_SECONDS)
        if self._method == "auto":
            worthwhile = n > _SMALL_BORDER and explicit > _WORTHWHILE_ITERATIONS * product_seconds(arrowhead)
            self._method, budget = "clustering" if worthwhile else "explicit", explicit
        if self._method == "explicit":
            self._use_explicit()
        else:
            preconditioner = Clustered(arrowhead) if self._method == "clustering" else LimitedMemory(n)
            self._border = ImplicitSchur(arrowhead, preconditioner, budget)

    def _use_explicit(self) -> None:
        self._count_iterations()
        self._method, self._arrowhead.transient = "explicit", self._arrowhead.nlp.transient
        with self._arrowhead.nlp.stopwatch("analysis"):
            self._border = ExplicitSchur(self._arrowhead)

    def _count_iterations(self) -> None:
        if self._started and isinstance(self._border, ImplicitSchur):
            self._unreported += self._border.iterations
            self._border.iterations = 0

    def factor(self, p: Floats, d: Floats) -> int | None:
        self._arrowhead.diagonals = p, -d
        try:
            self._negative = self._border.factor()
        except GiveUp:
            self._use_explicit()
            self._negative = self._border.factor()
        return self._negative

    def solve(self, rx: Floats, ry: Floats) -> tuple[Floats, Floats]:
        with self._arrowhead.nlp.stopwatch("solves"):
            if isinstance(self._border, ImplicitSchur):
                try:
                    border = self._border.solve(self._arrowhead.condense(rx, ry), self.allowance)
                    return self._arrowhead.expand(rx, ry, border)
                except GiveUp:
                    self._use_explicit()
                    if self._border.factor() != self._negative:
                        raise NegativeCurvature from None
            assert isinstance(self._border, ExplicitSchur)
            return self._arrowhead.expand(rx, ry, self._border.solve(self._arrowhead.condense(rx, ry)))

    def residual(self, rx: Floats, ry: Floats, dx: Floats, dy: Floats) -> tuple[Floats, Floats]:
        with self._arrowhead.nlp.stopwatch("solves"):
            x, y = self._arrowhead.residual(rx, ry, dx, dy)
        shared = x[: self._arrowhead.nlp.n_border_variables]
        if isinstance(self._border, ImplicitSchur) and largest(shared) <= 2 * self.allowance:
            shared[:] = 0.0
        return x, y

    def pivot_more_carefully(self) -> bool:
        if isinstance(self._border, ImplicitSchur):
            if not self._arrowhead.pivot_more_carefully():
                self._use_explicit()
            return True
        solvers = [getattr(blocks, "solver", None) for blocks in self._arrowhead.batches]
        changed = self._arrowhead.pivot_more_carefully() | self._border.pivot_more_carefully()
        replaced = solvers != [getattr(blocks, "solver", None) for blocks in self._arrowhead.batches]
        if self._arrowhead.nlp.comm.any(replaced):
            # Another solver gives its Schur term in another pattern.
            self._use_explicit()
        return changed

    def report(self) -> Effort:
        self._count_iterations()
        iterations, self._unreported = self._unreported, 0
        preconditioner = getattr(self._border, "preconditioner", None) if self._started else None
        compression = preconditioner.compression if isinstance(preconditioner, Clustered) else None
        return Effort(self._method if self._started else None, iterations, compression)
