"""Solvers for block-structured programs. Numerics only: nothing here knows Pyomo models."""

from .interface import Iteration, Result, Solver, Status
from .ipopt import IpoptSolver
from .kernel_cache import cached_njit
from .lp.benders import BendersSolver
from .lp.highs import HighsSolver
from .schur import SchurSolver
from .schwarz import SchwarzSolver

__all__ = [
    "BendersSolver",
    "HighsSolver",
    "IpoptSolver",
    "Iteration",
    "Result",
    "SchurSolver",
    "SchwarzSolver",
    "Solver",
    "Status",
    "cached_njit",
]
