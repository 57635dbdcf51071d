"""The errors that graphopt raises."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .graph import Solution
    from .solvers.arrays import Floats


class GraphoptError(Exception):
    pass


class ModelError(GraphoptError, ValueError):
    """A model, its data or a file is not valid. The message names the part at fault."""


class CheckpointError(ModelError):
    """A checkpoint is damaged, or is of another problem or other settings."""


class SolveError(GraphoptError):
    """A solve ended without a solution. `solution` holds the last iterate."""

    def __init__(self, message: str, solution: "Solution | None" = None) -> None:
        super().__init__(message)
        self.solution = solution


class InfeasibleError(SolveError):
    """No nearby point meets the constraints. In a nonconvex model, a distant one might."""


class NoControllerError(InfeasibleError):
    """Training found no controller that keeps the limits. Both arrays have a row for each failing start."""

    def __init__(self, message: str, solution: "Solution", hopeless: "Floats", savable: "Floats") -> None:
        super().__init__(message, solution)
        #: No sequence of inputs was found that keeps the limits from these.
        self.hopeless = hopeless
        #: From these one was, so only the network fails.
        self.savable = savable


class UnboundedError(SolveError):
    """The variables grew without limit."""


class LimitError(SolveError):
    """The iteration limit or the time limit was reached."""


class EvaluationError(SolveError, ModelError):
    """A function or a derivative is NaN or infinite where the solver must start."""
