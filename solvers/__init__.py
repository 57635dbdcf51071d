"""Solvers for block-structured nonlinear programs. Numerics only: nothing here knows Pyomo models."""

from .interface import Iteration, Result, Solver, Status
from .ipopt import IpoptSolver
from .schur import SchurSolver

__all__ = ["IpoptSolver", "Iteration", "Result", "SchurSolver", "Solver", "Status"]
