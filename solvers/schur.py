"""The structured interior-point solver."""

from typing import Any, get_args

import numpy as np

from .arrays import Floats
from .comm import Communicator
from .interface import SETBACKS, Result, Solver, Status
from .ipm.driver import interior_point
from .kkt.schur import Method, SchurSystem
from .monitor import Monitor
from .nlp import BlockNLP
from .reduced.rounds import warm_starts
from .start import WarmStart, off_zero, restart, starting_point

_METHODS = get_args(Method)
# The most iterations from one start, once a nearly feasible point is in hand.
_PATIENCE = 250


class SchurSolver(Solver):
    """A primal-dual interior-point method that factors each block apart, serially or over MPI ranks.

    Args:
        method: How Newton systems are solved. "auto" means "explicit", the explicit Schur complement.
        tol: The largest scaled KKT error that counts as optimal, as in IPOPT.
        max_iter: The most iterations, over all phases.
        time_limit: The most seconds.
        comm: An mpi4py communicator. By default, all the ranks of the launch.
        reduced_start: Where each block's equalities determine its variables from the shared ones,
            first optimise over the shared ones alone, simulating the blocks.
    """

    def __init__(
        self,
        method: Method = "auto",
        *,
        tol: float = 1e-8,
        max_iter: int = 3000,
        time_limit: float | None = None,
        comm: Any = None,
        reduced_start: bool = True,
    ) -> None:
        super().__init__(reduced_start, max_iter, time_limit)
        if method not in _METHODS:
            raise ValueError(f"method must be one of {_METHODS}, not {method!r}")
        if not 0 < tol < 1:
            raise ValueError(f"tol must lie between 0 and 1, not {tol!r}")
        self.method = method
        self.tol = tol
        self.comm = comm

    def communicator(self) -> Communicator:
        return Communicator.world() if self.comm is None else Communicator(self.comm)

    def solve(self, nlp: BlockNLP, monitor: Monitor) -> Result:
        if (earlier := restart(nlp)) is not None:
            result = self._interior_point(nlp, earlier, monitor, _PATIENCE)
            if result.status not in SETBACKS:
                return result
        cold = starting_point(nlp)
        feasible: WarmStart | None = None
        patience = np.inf
        for warm in warm_starts(nlp, cold, monitor) if self.reduced_start else ():
            if isinstance(warm, Result):
                return warm
            if warm.ceiling < np.inf:
                feasible, patience = warm, _PATIENCE
            result = self._interior_point(nlp, warm, monitor, patience)
            if result.status not in SETBACKS:
                return result
        # Warm starts are only shortcuts: they must not lose a problem that the plain method solves.
        result = self._interior_point(nlp, cold, monitor, patience)
        if result.status in SETBACKS and (beside := off_zero(nlp, result.x)) is not None:
            second = self._interior_point(nlp, beside, monitor, patience)
            result = result if second.status in SETBACKS else second
        if feasible is None or result.status not in SETBACKS:
            return result
        detail = "no KKT point was found near the best simulation, as happens where a model is not smooth"
        return Result(Status.FAILED, feasible.x, feasible.multipliers, monitor.iterations, detail)

    def _interior_point(
        self, nlp: BlockNLP, start: Floats | WarmStart, monitor: Monitor, patience: float
    ) -> Result:
        return interior_point(nlp, SchurSystem(nlp, self.method), start, self.tol, monitor, patience)
