"""Graph-based optimisation for Pyomo."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import (
    CheckpointError,
    EvaluationError,
    GraphoptError,
    InfeasibleError,
    LimitError,
    ModelError,
    NoControllerError,
    SolveError,
    UnboundedError,
)

if TYPE_CHECKING:
    from .compile.expressions.extra_functions import LookupTable, atan2, maximum, minimum
    from .graph import ModelGraph, Progress, Scenarios, Solution, Topology

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "EvaluationError",
    "GraphoptError",
    "InfeasibleError",
    "LimitError",
    "LookupTable",
    "ModelError",
    "ModelGraph",
    "NoControllerError",
    "Progress",
    "Scenarios",
    "Solution",
    "SolveError",
    "Topology",
    "UnboundedError",
    "atan2",
    "maximum",
    "minimum",
]

# In a checkout, the subpackages `models` and `solvers` lie beside this folder.
_checkout = Path(__file__).parents[1]
if (_checkout / "solvers" / "schur.py").exists():
    __path__.append(str(_checkout))


def __getattr__(name: str) -> Any:
    # Deferred, so that `graphopt --help` does not load the numerical stack.
    if name in ("LookupTable", "atan2", "maximum", "minimum"):
        return getattr(import_module(".compile.expressions.extra_functions", __name__), name)
    if name in __all__:
        return getattr(import_module(".graph", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
