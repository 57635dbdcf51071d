"""Runs the descent in rounds, each of which ends in a better warm start.

Far from a solution, Newton steps on all the variables leave the blocks' equalities so badly that they
diverge or stall. Near one they do better than the descent, so it hands over as soon as it slows down.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..arrays import Floats
from ..interface import Result
from ..monitor import Monitor
from ..nlp import BlockNLP
from ..start import WarmStart, push_inside
from .descent import Descent, is_finite
from .space import ReducedSpace


class _Round(NamedTuple):
    exact: bool
    most_steps: int
    #: The round ends when no recent step promised more than this, relative to the objective's scale.
    slow: float


_ROUNDS = (_Round(False, 100, 2e-6), _Round(True, 300, 1e-7), _Round(True, 300, 1e-9))
_RECENT, _NEGLIGIBLE, _MOST_EXTENSIONS = 15, 1e-12, 4
# A start is poor while it is this infeasible or its steps promise this much.
_POOR_VIOLATION, _POOR_PROMISE = 5e-3, 1e-3
# A solve from a feasible start has lost its way once the objective is this much worse.
_ASTRAY = 3e-3


def warm_starts(
    nlp: BlockNLP, x: Floats, monitor: Monitor, firm_margin: float | None = None
) -> Iterator[WarmStart | Result]:
    """Nothing if the blocks are not simulations. A result, last of all, if the monitor ends the solve."""
    rounds = _rounds(nlp, x, monitor, firm_margin)
    while True:
        with nlp.stopwatch("feasible path"):
            if (found := next(rounds, None)) is None:
                return
        yield found


def _rounds(
    nlp: BlockNLP, x: Floats, monitor: Monitor, firm_margin: float | None
) -> Iterator[WarmStart | Result]:
    space = ReducedSpace.find(nlp, x)
    if space is None:
        return
    point = space.simulate(x, push_inside(x, nlp.lower, nlp.upper, 1e-4)[: space.size])
    if not is_finite(point):
        return
    descent = Descent(space, point, firm_margin)
    for exact, most_steps, slow in _ROUNDS:
        descent.exact = exact
        promises = deque([np.inf], _RECENT)
        stuck = False
        for step in range(most_steps * _MOST_EXTENSIONS):
            if status := monitor.report("reduced", descent.point):
                yield Result(status, descent.point.x, descent.warm_start().multipliers, monitor.iterations)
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
