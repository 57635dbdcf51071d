"""Graphs of Pyomo models."""

from ..solvers.process import paused_collection

# Importing makes many objects and no garbage, and the collector would take a tenth of its time.
with paused_collection:
    from . import scipy_import as scipy_import
    from .model_graph import ModelGraph
    from .regroup.topology import Topology
    from .results.solution import Progress, Solution
    from .store.scenarios import Scenarios

__all__ = ["ModelGraph", "Progress", "Scenarios", "Solution", "Topology"]
