"""Solvers for block-structured programs. Numerics only: nothing here knows Pyomo models."""

from .comm import Communicator
from .interface import Iteration, Result, Solver, Status
from .ipopt import IpoptSolver
from .kernel_cache import cached_njit
from .kkt.interface import KKTSystem, NegativeCurvature
from .lp.benders import BendersSolver
from .lp.highs import HighsSolver
from .monitor import Monitor
from .nlp import BlockNLP, Point
from .pynumero import FlatNLP
from .schur import SchurSolver
from .schwarz import SchwarzSolver

__all__ = [
    "BendersSolver",
    "BlockNLP",
    "FlatNLP",
    "HighsSolver",
    "IpoptSolver",
    "Iteration",
    "KKTSystem",
    "Monitor",
    "NegativeCurvature",
    "Point",
    "Result",
    "SchurSolver",
    "SchwarzSolver",
    "Solver",
    "Status",
    "cached_njit",
    "rank",
]


def rank() -> int:
    """This process's rank in the launch. In a serial run it is 0, and MPI need not be installed."""
    return Communicator.world().rank
