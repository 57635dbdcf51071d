"""Learned proxies for AC optimal power flow, whose answers are checked against the true constraints."""

from ... import layers  # noqa: F401  It names the extra to install if PyTorch is missing.
from ..loads import Loads, read_loads
from ..sampling import sample_loads
from .prediction import Assessment, Prediction
from .proxy import Proxy
from .training import TrainingProgress, train

__all__ = [
    "Assessment",
    "Loads",
    "Prediction",
    "Proxy",
    "TrainingProgress",
    "read_loads",
    "sample_loads",
    "train",
]
