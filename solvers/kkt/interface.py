"""What the interior-point loop asks of a KKT system:

┌ H + diag(p)   Jᵀ       ┐ ┌ dx ┐   ┌ rx ┐
└ J             −diag(d) ┘ └ dy ┘ = └ ry ┘
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ..arrays import Floats
from ..nlp import Point


class LinearSolveReport(NamedTuple):
    """How the systems since the last report were solved, as in `Iteration`."""

    method: str | None = None
    krylov_iterations: int = 0
    compression: float | None = None


class KKTSystem(ABC):
    """A way to solve the Newton system of the interior-point method, for `SchurSolver(kkt_system=...)`.

    The matrix is [[H + diag(p), Jᵀ], [J, −diag(d)]]. The loop calls `load` once for each iterate, `factor`
    until the inertia is right, and then `solve` and `residual` in turn to refine a step. Under MPI, every
    method is called on all ranks together, with each rank's share of the vectors.
    """

    #: An iterative method may leave errors up to this size in the first block of rows. The loop sets it.
    tolerance = 0.0

    @property
    def counts_exactly(self) -> bool:
        """Whether `factor` finds every negative eigenvalue. If not, a solution's curvature is probed."""
        return False

    @abstractmethod
    def load(self, point: Point, multipliers: Floats, objective_factor: float) -> None:
        """Take J, and the Hessian H of objective_factor × f + multipliersᵀc, from this point."""

    @abstractmethod
    def factor(self, p: Floats, d: Floats) -> int | None:
        """Return the number of negative eigenvalues as far as it is known, or None for a singular matrix."""

    @abstractmethod
    def solve(self, rx: Floats, ry: Floats) -> tuple[Floats, Floats]:
        """Return new arrays dx and dy. Raise `NegativeCurvature` on finding that `factor` counted too few."""

    @abstractmethod
    def residual(self, rx: Floats, ry: Floats, dx: Floats, dy: Floats) -> tuple[Floats, Floats]:
        """Return the right side minus the matrix times the step, without errors within `tolerance`."""

    def pivot_more_carefully(self) -> bool:
        """Trade speed for accuracy in later factorisations. Return False if there is nothing to trade."""
        return False

    def report(self) -> LinearSolveReport:
        """Say, for the log, how the systems since the last report were solved."""
        return LinearSolveReport(type(self).__name__)


class NegativeCurvature(Exception):
    """An iterative method has met a direction that shows the matrix to have the wrong inertia."""
