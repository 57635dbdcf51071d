"""Outages with no power flow. The largest part of one that has a flow shows how far it is from a cure."""

from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats, Ints
from ..flow.state import ANGLE, MAGNITUDE
from .aftermath import Aftermath
from .attack import Attack
from .flow import PowerFlow

_HALVINGS = 7
#: The excess at the very edge of a collapse.
_EDGE = 0.03


class Collapse(NamedTuple):
    aftermath: Aftermath
    #: The share of the outage that is left to go.
    left: float
    #: The magnitude or angle that moves fastest there, by its number in `aftermath`, and its slope by share.
    limit: int
    slope: float

    @property
    def shortfall(self) -> float:
        return self.left + _EDGE

    @property
    def excess(self) -> float:
        return max(float(self.aftermath.excesses.max()), 0.0) + self.shortfall


def lost_in(flow: PowerFlow, outage: Ints) -> Floats:
    y = np.zeros(flow.n_devices)
    y[outage[outage >= 0]] = 1
    return y


def collapse_of(flow: PowerFlow, attack: Attack, outage: Ints) -> Collapse:
    y = lost_in(flow, outage)
    share, reached = 0.0, [flow.relaxed(0 * y)] * 2
    for more in 0.5 ** np.arange(1, _HALVINGS + 1):
        if (partial := flow.relaxed(attack.share_lost((share + more) * y))) is not None:
            share, reached = share + more, [reached[1], partial]
    earlier, aftermath = reached
    assert earlier is not None and aftermath is not None
    moves = np.abs(aftermath.state.voltages - earlier.state.voltages)
    limit = len(flow.rules.ratings) + int(moves.T[[MAGNITUDE, ANGLE]].argmax())
    slopes = -aftermath.by_service(np.array([limit]), np.ones(1)) * attack.stretch(share * y)
    return Collapse(aftermath, 1 - share, limit, float(slopes @ y))
