"""The errors that graphopt raises. Every layer of the package imports them, so they import none."""

from typing import Any


class GraphoptError(Exception):
    """The base of all errors that graphopt raises about a model, a file or a solve."""


class ModelError(GraphoptError, ValueError):
    """A model, its data or a file is not valid. The message names the part at fault."""


class CheckpointError(ModelError):
    """A checkpoint is damaged, or is of another problem or other settings."""


class SolveError(GraphoptError):
    """A solve ended without a solution. `solution` is the `Solution` at the last iterate, or None."""

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution


class InfeasibleError(SolveError):
    """No nearby point meets the constraints. In a nonconvex model, a distant one might."""


class NoControllerError(InfeasibleError):
    """Training found no controller that keeps the limits. Both arrays have a row for each failing start."""

    def __init__(self, message: str, solution: Any, hopeless: Any, savable: Any) -> None:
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
