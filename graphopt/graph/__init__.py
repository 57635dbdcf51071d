"""Graphs of Pyomo models."""

from .model_graph import ModelGraph
from .regroup.topology import Topology
from .results.solution import Progress, Solution
from .store.scenarios import Scenarios

__all__ = ["ModelGraph", "Progress", "Scenarios", "Solution", "Topology"]
