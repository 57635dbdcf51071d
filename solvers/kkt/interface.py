"""What the interior-point loop asks of a KKT system:

┌ H + diag(p)   Jᵀ       ┐ ┌ dx ┐   ┌ rx ┐
└ J             −diag(d) ┘ └ dy ┘ = └ ry ┘
"""

from typing import Protocol

from ..arrays import Floats
from ..nlp import Point


class KKTSystem(Protocol):
    """Every method is collective."""

    def load(self, point: Point, multipliers: Floats, objective_factor: float) -> None:
        """Take J, and the Hessian H of the Lagrangian, from this point."""

    def factor(self, p: Floats, d: Floats) -> int | None:
        """The number of negative eigenvalues, or None if the matrix is singular."""

    def solve(self, rx: Floats, ry: Floats) -> tuple[Floats, Floats]: ...

    def multiply(self, dx: Floats, dy: Floats) -> tuple[Floats, Floats]: ...

    def pivot_more_carefully(self) -> bool:
        """Trade speed for accuracy in later factorisations. False if there is nothing left to trade."""
