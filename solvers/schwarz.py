"""Overlapping Schwarz decomposition (Shin, Zavala and Anitescu, 2020), with Anderson acceleration."""

from collections import deque
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from .arrays import Floats
from .check.optimality import Errors
from .interface import SOLVED, Measured, ParallelSolver, Result, Solver, Status
from .monitor import Monitor
from .nlp import Units
from .schur import SchurSolver

# The overlap starts at so many links,
_LEAST_OVERLAP = 2
# and doubles at once while that enlarges the subproblems by less than this factor.
_CHEAP_GROWTH = 1.15
# The acceleration remembers so many sweeps.
_MEMORY = 12
# Later the overlap doubles unless so many sweeps
_TRIAL_SWEEPS = 4
# divide the error by this much.
_GOOD_PROGRESS = 10.0
# With an overlap that the user chose, so many sweeps must halve it.
_PATIENCE = 40
_RETRIED = Status.STALLED, Status.FAILED, Status.INFEASIBLE


class SchwarzErrors(NamedTuple):
    objective: float
    violation: float
    #: What the independent check says.
    check: Errors


class Domains(Protocol):
    """A problem, cut into parts. Every call is collective."""

    @property
    def units(self) -> Units:
        """The natural sizes of the variables, the rows and the objective's terms."""

    def growth(self, overlap: int) -> float:
        """The subproblems' nodes in all, over the graph's."""

    def cover(self, overlap: int, penalty: float) -> bool:
        """Widen each part into a subproblem. Returns whether there is just one, which is the whole."""

    def start(self) -> tuple[Floats, Floats]: ...

    def sweep(self, x: Floats, y: Floats) -> Result:
        """Solve every subproblem with these values outside it, and take each part from its own."""

    def measure(self, x: Floats, y: Floats, tolerance: float) -> SchwarzErrors: ...

    def confirm(self, claim: Result) -> Result:
        """Check an answer on the whole problem, with its curvature, and repair it there if need be."""


class SchwarzSolver(ParallelSolver):
    """Solves overlapping subgraphs by themselves, and exchanges values and duals until they agree.

    Args:
        parts: Into how many parts to cut the graph. By default its subgraphs, or if it has none,
            one for each rank and at least 4.
        overlap: By how many links' distance each part is widened. By default, as much as proves necessary.
        penalty: The weight on the squared violation of a link that leaves a subproblem, in natural units.
        inner: For the subproblems; `SchurSolver(tol=1e-9)` by default.
        tol: The largest relative error in the KKT conditions of the whole graph that counts as optimal.
        max_iter: The most sweeps.
        time_limit: The most seconds, checked after each sweep.
        comm: An mpi4py communicator. By default, all the ranks of the launch.
    """

    def __init__(
        self,
        parts: int | None = None,
        *,
        overlap: int | None = None,
        penalty: float = 1.0,
        inner: Solver | None = None,
        tol: float = 1e-6,
        max_iter: int = 500,
        time_limit: float | None = None,
        comm: Any = None,
    ) -> None:
        super().__init__(max_iter, time_limit, tol, comm)
        for name, count in ("parts", parts), ("overlap", overlap):
            if count is not None and not (isinstance(count, int | np.integer) and count >= 1):
                raise ValueError(f"{name} must be a whole number, at least 1, not {count!r}")
        if not 0 < penalty < np.inf:
            raise ValueError(f"penalty must be a positive number, not {penalty!r}")
        if inner is not None and not isinstance(inner, Solver):
            raise ValueError(f"inner must be a SchurSolver() or an IpoptSolver(), not {inner!r}")
        self.parts, self.overlap, self.penalty = parts, overlap, penalty
        self.inner = inner or SchurSolver(tol=min(1e-9, tol / 100))

    def solve(self, domains: Domains, monitor: Monitor) -> Result:
        """Solve the overlapping subproblems in turn, until they agree."""
        overlap, (x, y) = self.overlap or _LEAST_OVERLAP, domains.start()
        while not self.overlap and domains.growth(overlap) < domains.growth(2 * overlap) <= _CHEAP_GROWTH:
            overlap *= 2
        while True:
            whole = domains.cover(overlap, self.penalty)
            # Sweeps that did not settle may have strayed, and the whole needs no help.
            x, y = domains.start() if whole else (x, y)
            result = self._iterate(domains, x, y, overlap, whole, monitor)
            if result.status in SOLVED and not whole:
                # A point can be a minimum of every subproblem, and a saddle of the whole.
                return replace(domains.confirm(result), iterations=monitor.iterations)
            if whole or self.overlap is not None or result.status not in _RETRIED:
                return result
            overlap *= 2
            if result.status is Status.STALLED:
                x, y = result.x, result.multipliers

    def _iterate(
        self, domains: Domains, x: Floats, y: Floats, overlap: int, whole: bool, monitor: Monitor
    ) -> Result:
        window, gain = (_TRIAL_SWEEPS, _GOOD_PROGRESS) if self.overlap is None else (_PATIENCE, 2.0)
        units = domains.units
        mixer = _Anderson(np.append(units.variables, units.objective / units.rows))
        least, best, is_acceptable = [np.inf], (x, y), False
        while True:
            swept = domains.sweep(x, y)
            monitor.iterations += 1
            found, errors = (
                (swept.x, swept.multipliers),
                domains.measure(swept.x, swept.multipliers, self.tol),
            )
            point = Measured(swept.x, errors.objective, errors.violation)
            dual_error, error = self.tol * float(errors.check.optimality[0]), float(errors.check.worst[0])
            stop = monitor.report("schwarz", point, dual_error=dual_error, overlap=overlap)
            if error < least[-1]:
                best, is_acceptable = found, bool(errors.check.are_acceptable()[0])
            least.append(min(least[-1], error))
            if error <= 1 and swept.status in SOLVED:
                return Result(Status.OPTIMAL, *found, monitor.iterations)
            if whole or stop:
                return Result(
                    stop if stop and not whole else swept.status, *found, monitor.iterations, swept.detail
                )
            if swept.status not in SOLVED:
                status = Status.INFEASIBLE if swept.status is Status.INFEASIBLE else Status.FAILED
                detail = f"a subproblem ended as {swept.status}, with an overlap of {overlap}"
                return Result(status, *found, monitor.iterations, detail)
            if len(least) > window + 1 and least[-1] * gain > least[-1 - window]:
                if is_acceptable:
                    # The subproblems' own accuracy is the limit, and more overlap would not help.
                    return Result(Status.OPTIMAL, *best, monitor.iterations)
                if self.overlap is None:
                    return Result(Status.STALLED, *best, monitor.iterations)
                detail = f"the parts do not come to agree with an overlap of {overlap}, so raise it"
                return Result(Status.FAILED, *best, monitor.iterations, detail)
            x, y = np.split(mixer(np.append(x, y), np.concatenate(found)), [len(x)])


class _Anderson:
    """Extrapolates a fixed-point iteration from its last steps."""

    def __init__(self, sizes: Floats) -> None:
        self._sizes = sizes
        self._history: deque[tuple[Floats, Floats]] = deque(maxlen=_MEMORY)

    def __call__(self, before: Floats, after: Floats) -> Floats:
        residual = (after - before) / self._sizes
        # A step that grows marks a change of the active bounds, after which the past misleads.
        if self._history and np.linalg.norm(residual) > 2 * np.linalg.norm(self._history[-1][0]):
            self._history.clear()
        self._history.append((residual, after))
        residuals, images = (np.diff(np.array(part), axis=0) for part in zip(*self._history, strict=True))
        if not len(residuals):
            return after
        mixed: Floats = after - np.linalg.lstsq(residuals.T, residual, rcond=1e-8)[0] @ images
        return mixed
