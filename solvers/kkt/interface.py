"""What the interior-point loop asks of a KKT system:

┌ H + diag(p)   Jᵀ       ┐ ┌ dx ┐   ┌ rx ┐
└ J             −diag(d) ┘ └ dy ┘ = └ ry ┘
"""

from typing import NamedTuple, Protocol

from ..arrays import Floats
from ..nlp import Point


class LinearSolveReport(NamedTuple):
    """How the systems since the last report were solved, as in `Iteration`."""

    method: str | None = None
    krylov_iterations: int = 0
    compression: float | None = None


class KKTSystem(Protocol):
    """Every method is collective."""

    #: An iterative method may leave errors up to this size in the first block of rows.
    tolerance: float

    def load(self, point: Point, multipliers: Floats, objective_factor: float) -> None:
        """Take J, and the Hessian H of the Lagrangian, from this point."""

    def factor(self, p: Floats, d: Floats) -> int | None:
        """The number of negative eigenvalues as far as it is known, or None if the matrix is singular."""

    def solve(self, rx: Floats, ry: Floats) -> tuple[Floats, Floats]:
        """Raises `NegativeCurvature` on finding that `factor` counted too few."""

    def residual(self, rx: Floats, ry: Floats, dx: Floats, dy: Floats) -> tuple[Floats, Floats]:
        """What is left of the right side, apart from errors that are allowed."""

    def pivot_more_carefully(self) -> bool:
        """Trade speed for accuracy in later factorisations. False if there is nothing left to trade."""

    def report(self) -> LinearSolveReport: ...


class NegativeCurvature(Exception):
    pass
