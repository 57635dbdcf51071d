"""Counts the iterations of a run, and shows each to the `Monitor`, if there is one."""

from ..interface import Measured
from ..jit.structs import Struct, in_python
from ..monitor import Monitor
from .loop import BarrierLoop
from .termination import FAILED, GOES_ON, STATUSES


class Progress(Struct):
    """Without a monitor it needs no Python, and the run fails once it has used up its patience."""

    iterations: int
    #: The run fails if it needs more iterations.
    patience: float
    _is_monitored: bool

    def __init__(self, monitor: Monitor | None, patience: float) -> None:
        self._monitor, self._is_monitored, self.patience = monitor, monitor is not None, patience
        self._first_iteration = monitor.iterations if monitor else 0

    def report(self, loop: BarrierLoop, violation: float) -> int:
        """Returns the reason to take no further step, if there is one."""
        if self._is_monitored:
            return self._report(loop, violation)
        return FAILED if self.iterations > self.patience else GOES_ON

    @in_python
    def _report(self, loop: BarrierLoop, violation: float) -> int:
        monitor, now, newton = self._monitor, loop.steps.now, loop.steps.newton
        assert monitor is not None
        monitor.iterations = self._first_iteration + self.iterations
        status = monitor.report(
            "restoration" if loop.problem.is_elastic else "interior",
            loop.problem.functions.point_for(now.point)
            if monitor.unscaled
            else Measured(now.x.copy(), float(now.point.objective), float(violation)),
            dual_error=float(now.errors.dual),
            barrier=float(loop.barrier.mu),
            regularisation=float(newton.shift),
            step_length=float(loop.step_length),
            **newton.system.kkt.report()._asdict(),
        )
        return STATUSES.index(status)
