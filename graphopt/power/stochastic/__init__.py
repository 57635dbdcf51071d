"""Two-stage stochastic AC optimal power flow, over scenarios of load and renewable output."""

from .problem import StochasticOPF
from .reading import read_scenarios
from .results import StochasticResult
from .scenarios import PowerScenarios, sample_scenarios

__all__ = ["PowerScenarios", "StochasticOPF", "StochasticResult", "read_scenarios", "sample_scenarios"]
