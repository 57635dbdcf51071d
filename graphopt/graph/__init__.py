"""Graphs of Pyomo models."""

from .model_graph import ModelGraph
from .scenarios import Scenarios
from .solution import Progress, Solution
from .topology import Topology

__all__ = ["ModelGraph", "Progress", "Scenarios", "Solution", "Topology"]
