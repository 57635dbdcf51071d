"""Graphs of Pyomo models."""

import os

from ..solvers.process import paused_collection

# Importing makes many objects and no garbage, and the collector would take a tenth of its time.
with paused_collection:
    from .. import scipy_import as scipy_import
    from ..solvers.jit.kernels import load_the_rest
    from .model_graph import ModelGraph
    from .regroup.topology import Topology
    from .results.solution import Progress, Solution
    from .store.scenarios import Scenarios

# A child would wait for ever for a module that another thread was importing, and each would pay for the rest.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=load_the_rest)

__all__ = ["ModelGraph", "Progress", "Scenarios", "Solution", "Topology"]
