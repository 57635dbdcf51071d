"""graphopt as a solver for plain Pyomo models: `pyo.SolverFactory("graphopt")`."""

from .. import scipy_import as scipy_import
from .graphopt_pyomo_hook import register as _register
from .interface import GraphoptSolver
from .legacy_interface import LegacyGraphoptSolver
from .replacement import replace_ipopt

__all__ = ["GraphoptSolver", "LegacyGraphoptSolver", "replace_ipopt"]

# For an installation whose start-up files Python does not read, such as a folder on PYTHONPATH.
_register()
