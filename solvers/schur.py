"""The structured interior-point solver."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from .arrays import Floats
from .comm import Communicator
from .interface import SETBACKS, SOLVED, ParallelSolver, Result, Solver, Status
from .ipm.driver import interior_point
from .kkt.interface import KKTSystem
from .kkt.schur import Method, SchurSystem
from .monitor import Monitor
from .nlp import BlockNLP, Point
from .reduced.rounds import warm_starts
from .start import WarmStart, off_zero, restart, starting_point

_METHODS = get_args(Method)
# The most iterations from one start, while another is left to try or a nearly feasible point is in hand.
_PATIENCE = 250
# From so many bounds on, a few of them block each step after a sharp cut of the barrier.
_MANY_BOUNDS = 300


class SchurSolver(ParallelSolver, Solver):
    """A primal-dual interior-point method that factors each block apart, serially or over MPI ranks.

    Args:
        method: How the Schur matrix is solved with. "explicit" forms and factors it. "clustering" and "lbfgs"
            use conjugate gradients with that preconditioner. "auto" chooses by the estimated work.
        tol: The largest scaled KKT error that counts as optimal, as in IPOPT.
        max_iter: The most iterations, over all phases.
        time_limit: The most seconds.
        comm: An mpi4py communicator. By default, all the ranks of the launch.
        reduced_start: Where each block's equalities determine its variables from the shared ones,
            first optimise over the shared ones alone, simulating the blocks.
        kkt_system: Your own `KKTSystem` class, to be called with the `BlockNLP`. It replaces `method`.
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
        kkt_system: Callable[[BlockNLP], KKTSystem] | None = None,
    ) -> None:
        super().__init__(max_iter, time_limit, tol, comm)
        if method not in _METHODS:
            raise ValueError(f"method must be one of {_METHODS}, not {method!r}")
        if kkt_system is not None and method != "auto":
            raise ValueError("kkt_system replaces method, so give only one of them")
        self.method, self.reduced_start, self.kkt_system = method, reduced_start, kkt_system

    def _system_for(self, nlp: BlockNLP, resumed: bool) -> KKTSystem:
        """Take over the last solve's system if it can go on to these numbers, or else make a new one."""
        kept, nlp.analysis = nlp.analysis, None
        if self.kkt_system is not None:
            return self.kkt_system(nlp)
        if (
            self.method in ("auto", "explicit")
            and isinstance(kept, SchurSystem)
            and kept.is_explicit_for(nlp)
            and (resumed or not kept.is_strained)
        ):
            return kept
        return SchurSystem(nlp, self.method)

    def solve(self, nlp: BlockNLP, monitor: Monitor) -> Result:
        def attempt(
            start: Floats | WarmStart, patience: float, adaptive: bool, resumed: bool = False
        ) -> Result:
            kkt = self._system_for(nlp, resumed)
            result = interior_point(nlp, kkt, start, self.tol, monitor, patience, adaptive).checked(nlp)
            return replace(result, analysis=kkt) if result.status in SOLVED else result

        adaptive = has_many_bounds(nlp)
        # Warm starts and the adaptive barrier are only shortcuts: they must not lose a problem that the plain
        # method solves.
        if earlier := restart(nlp, bold=not adaptive):
            with monitor.on_trial():
                if (result := attempt(earlier, np.inf, adaptive, resumed=True)).status not in SETBACKS:
                    return result
        cold = starting_point(nlp)
        feasible: WarmStart | None = None
        for warm in (
            warm_starts(nlp, cold, monitor, self.firm_margin, self.method) if self.reduced_start else ()
        ):
            if isinstance(warm, Result):
                return warm
            feasible = warm if warm.ceiling < np.inf else feasible
            if (
                result := attempt(warm, _PATIENCE if feasible else _PATIENCE / 2, False)
            ).status not in SETBACKS:
                return result

        patience = np.inf if feasible is None else _PATIENCE
        for is_adaptive in [False] if feasible else cold_barriers(adaptive):
            result = attempt(cold, 2 * _PATIENCE if is_adaptive else patience, is_adaptive)
            if result.status is not Status.FAILED:
                break
        beside = off_zero(nlp, result.x) if result.status in SETBACKS else None
        # A solve that failed at a feasible point may need no more than fresh multipliers.
        if beside is None and result.status is Status.FAILED and feasible is None:
            beside = result.x if Point(nlp, result.x).violation < 1e-6 else None
        if beside is not None:
            second = attempt(beside, patience, False)
            result = result if second.status in SETBACKS else second
        if feasible is None or result.status not in SETBACKS:
            return result
        detail = "no KKT point was found near the best simulation, as happens where a model is not smooth"
        return Result(Status.FAILED, feasible.x, feasible.multipliers, monitor.iterations, detail)


class SerialSchurSolver(SchurSolver):
    """It involves no other rank, so that each may solve problems of its own."""

    def communicator(self) -> Communicator:
        return Communicator()


def cold_barriers(many_bounds: bool) -> list[bool]:
    """Whether the barrier is adaptive, for each run from a cold start in turn."""
    return [True, False] if many_bounds else [False]


def has_many_bounds(nlp: BlockNLP) -> bool:
    """With few, IPOPT's rule for the barrier takes as few steps as the adaptive one, and cheaper ones."""
    bounded = np.isfinite(nlp.lower) | np.isfinite(nlp.upper)
    inequalities = nlp.row_lower != nlp.row_upper
    return (
        nlp.comm.sum(bounded[nlp.owned_variables].sum() + inequalities[nlp.owned_constraints].sum())
        >= _MANY_BOUNDS
    )
