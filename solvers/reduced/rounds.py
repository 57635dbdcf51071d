"""Runs the descent in rounds, each of which ends in a better warm start.

Far from a solution, Newton steps on all the variables leave the blocks' equalities so badly that they
diverge or stall. Near one they do better than the descent, so it hands over as soon as it slows down.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..arrays import Floats
from ..interface import Result, Solver, Status
from ..monitor import Monitor
from ..nlp import BlockNLP
from ..start import WarmStart, push_inside, starting_point
from .descent import Descent, is_finite
from .lifting import is_too_large_for_newton
from .space import ReducedSpace


class _Round(NamedTuple):
    exact: bool
    most_steps: int
    #: The round ends when no recent step promised more than this, relative to the objective's scale.
    slow: float


_ROUNDS = (_Round(False, 100, 2e-6), _Round(True, 300, 1e-7), _Round(True, 300, 1e-9))
# So many steps count as recent, since one short step does not show that the descent has slowed.
_RECENT = 15
# But one that promises less than this ends the round at once.
_NEGLIGIBLE = 1e-12
# A round may take this many times its steps while its start is poor.
_MOST_EXTENSIONS = 4
# A start is poor while it is this infeasible,
_POOR_VIOLATION = 5e-3
# or while its steps promise this much.
_POOR_PROMISE = 1e-3
# A solve from a feasible start has lost its way once the objective is this much worse.
_ASTRAY = 3e-3


def warm_starts(
    nlp: BlockNLP, x: Floats, monitor: Monitor, firm_margin: float | None = None, method: str = "auto"
) -> Iterator[WarmStart | Result]:
    """Nothing if the blocks are not simulations. A result, last of all, if the monitor ends the solve."""
    with nlp.stopwatch("feasible path"):
        space = ReducedSpace.find(nlp, x, method)
        descent = space and _descent_from(space, space.guess(x), firm_margin)
    rounds = _rounds(descent, monitor, _ROUNDS) if descent else iter(())
    while True:
        with nlp.stopwatch("feasible path"):
            if (found := next(rounds, None)) is None:
                return
        yield found


def solve_without_newton(solver: Solver, nlp: BlockNLP, monitor: Monitor) -> Result | None:
    """Run the descent alone, if the solver asks for that or if the Hessian would not fit in memory.

    None if neither is so, or if the blocks are not simulations. No KKT point is claimed.
    """
    sizes = [(batch.model, batch.lanes) for batch in nlp.batches]
    if not solver.reduced_start or not (solver.reduced_only or nlp.comm.any(is_too_large_for_newton(sizes))):
        return None
    with nlp.stopwatch("feasible path"):
        x = np.clip(np.nan_to_num(nlp.start), nlp.lower, nlp.upper)
        if (space := ReducedSpace.find(nlp, x)) is None or not (space.is_matrix_free or solver.reduced_only):
            return None
        for weights in chain.from_iterable(space.lifting.weights):
            weights.load(x)
        guess = space.guess(starting_point(space.nlp)[space.lifting.variables])
        if (descent := _descent_from(space, guess, solver.firm_margin)) is None:
            return Result(Status.EVALUATION_ERROR, x, np.zeros(len(nlp.row_lower)))
        best: Result | None = None
        for found in _rounds(descent, monitor, _ROUNDS[: 1 if solver.reduced_only else 2]):
            if isinstance(found, Result):
                return found
            # A later round has a smaller margin, and may end just beyond a limit.
            if descent.keeps_limits():
                best = Result(Status.STALLED, found.x, found.multipliers)
        detail = "no simulation was found that keeps the limits, and the model is too large for Newton steps"
        last = best or Result(Status.FAILED, found.x, found.multipliers, detail=detail)
        return replace(last, iterations=monitor.iterations)


def _descent_from(space: ReducedSpace, x: Floats, firm_margin: float | None) -> Descent | None:
    """None if the model is undefined there."""
    point = space.simulate(x, push_inside(x, space.nlp.lower, space.nlp.upper, 1e-4)[: space.size])
    return Descent(space, point, firm_margin) if is_finite(point) else None


def _rounds(descent: Descent, monitor: Monitor, rounds: Sequence[_Round]) -> Iterator[WarmStart | Result]:
    for exact, most_steps, slow in rounds:
        # The second derivatives of dense layers are not at hand.
        descent.exact = exact and not descent.space.has_networks
        promises = deque([np.inf], _RECENT)
        stuck = False
        for step in range(most_steps * _MOST_EXTENSIONS):
            if status := monitor.report("reduced", descent.space.lifting.shown(descent.point)):
                last = descent.warm_start()
                yield Result(status, last.x, last.multipliers, monitor.iterations)
                return
            slowed = max(promises) < slow or promises[-1] < _NEGLIGIBLE
            spent = step >= most_steps and np.median(promises) < _POOR_PROMISE
            if (slowed and descent.violation < 2 * descent.margin) or (
                spent and descent.violation < _POOR_VIOLATION
            ):
                break
            if stuck := not descent.advance():
                break
            promises.append(descent.promise)
            monitor.iterations += 1
        feasible = descent.violation < _POOR_VIOLATION
        ceiling = descent.point.objective + _ASTRAY * descent.scale if feasible else np.inf
        yield replace(descent.warm_start(), ceiling=ceiling)
        if stuck or not feasible:
            return
        descent.margin /= 10
