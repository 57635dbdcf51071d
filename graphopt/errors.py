"""The errors that graphopt raises."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .graph import Solution


class GraphoptError(Exception):
    pass


class ModelError(GraphoptError, ValueError):
    """A model, its data or a file is not valid. The message names the part at fault."""


class SolveError(GraphoptError):
    """A solve ended without a solution. `solution` holds the last iterate."""

    def __init__(self, message: str, solution: "Solution | None" = None) -> None:
        super().__init__(message)
        self.solution = solution


class InfeasibleError(SolveError):
    """No nearby point meets the constraints. In a nonconvex model, a distant one might."""


class UnboundedError(SolveError):
    """The variables grew without limit."""


class LimitError(SolveError):
    """The iteration limit or the time limit was reached."""


class EvaluationError(SolveError, ModelError):
    """A function or a derivative is NaN or infinite where the solver must start."""
