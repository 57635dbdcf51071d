"""A charge for coming near the limits that a controller has been seen to break.

A network keeps its limits from the starts that it was trained on, and misses them a little in between. A
wider hard margin would cover that, but some starts cannot keep one, and some limits are dear to stay away
from. So a *buffer* is soft. Like a barrier, it gains much room where that is cheap, and little where it is
not.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyomo.environ as pyo

from ...compile.expressions.extra_functions import maximum
from ...solvers.arrays import Floats
from ..model.lifetime import runs_for_ever
from ..model.plant import plant_of
from ..model.problem import ControlProblem
from ..policy.controller import Controller
from .lookahead import Lookahead

# A buffer is so many times as wide as the excess that was seen, since other starts may show more.
_WIDTH_OVER_EXCESS = 4.0
_NARROWEST = 0.03  # of the limit's scale. A narrower buffer would act on too few steps
_WIDEST = 0.3  # a wider one would reshape runs that are nowhere near the limit
# The charge grows as the logarithm of the room, down to this share of the width.
_SHARPNESS = 0.1
# The present controller is charged this share of its cost. That bounds the price, which is usually a quarter.
_CHARGE_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class Buffers:
    #: For each limit, in its scale. Zero means none.
    widths: Floats
    #: The factor on the squared depths.
    weight: float

    def charge(self, rows: list[tuple[int, Any]]) -> Any:
        """Return the charge on some limits' numbers, each with an expression for its scaled excess."""
        widths = self.widths.tolist()
        depths = (
            _depth(excess / widths[limit], pyo.asinh, maximum) for limit, excess in rows if widths[limit]
        )
        return self.weight * sum(depth**2 for depth in depths)


def widened(
    buffers: Buffers | None, lookahead: Lookahead, controller: Controller, excesses: Floats
) -> Buffers | None:
    """Return buffers that cover these excesses, in the limits' scales. Minus infinity asks for none."""
    problem = lookahead.problem
    wanted = np.clip(_WIDTH_OVER_EXCESS * excesses, _NARROWEST, _WIDEST) * (excesses > -np.inf)
    run = plant_of(problem).run(controller, lookahead.starts, lookahead.steps)
    seen = np.nan_to_num(run.excesses / problem.limits.scales, nan=-np.inf, neginf=-np.inf)
    widths = np.minimum(wanted, _room_at_rest(problem, seen[-1]))
    if buffers is not None:
        widths = np.maximum(widths, buffers.widths)
    if not (is_buffered := widths > 0).any() or (buffers and np.array_equal(widths, buffers.widths)):
        return buffers
    depths = _depth(np.minimum(seen[:, :, is_buffered], 0) / widths[is_buffered], np.arcsinh, np.maximum)
    # Even if no run comes near a limit, the weight must be finite. So each is taken to touch one once.
    charge = lookahead.weights @ (depths**2).sum(axis=(0, 2)) + np.arcsinh(1 / _SHARPNESS) ** 2
    costs = np.abs(np.nan_to_num(run.stage_costs, posinf=0, neginf=0).sum(axis=0))
    return Buffers(widths, _CHARGE_SHARE * float(lookahead.weights @ costs or problem.scales.cost) / charge)


def _depth(excess: Any, asinh: Any, greater: Any) -> Any:
    """Return how far an excess, in widths, is into its buffer. It is zero outside."""
    return greater(float(np.arcsinh(1 / _SHARPNESS)) + asinh(excess / _SHARPNESS), 0.0)


def _room_at_rest(problem: ControlProblem, last_excesses: Floats) -> Floats:
    """Return the widths that leave alone where the runs settle, unless that is at the limit anyway."""
    rooms = -last_excesses.max(axis=0)
    return np.where((rooms > _NARROWEST) & runs_for_ever(problem), rooms, np.inf)
