"""Outages with no power flow. The largest part of one that has a flow shows how far it is from a cure."""

from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats, Ints
from ..flow.state import ANGLE, MAGNITUDE
from .aftermath import Aftermath
from .attack import Attack
from .flow import PowerFlow

#: Bisection finds the share that collapses to within 1%.
_HALVINGS = 7
#: The excess at the very edge of a collapse.
_EDGE = 0.03


class Collapse(NamedTuple):
    """The power flow at the largest share of an outage that has one."""

    aftermath: Aftermath
    #: The share of the outage that is left to go.
    left: float
    #: The magnitude or angle that moves fastest there, by its number in `aftermath`, and its slope by share.
    limit: int
    slope: float

    @property
    def shortfall(self) -> float:
        """How far the outage is from having a power flow, in the units of an excess."""
        return self.left + _EDGE

    @property
    def excess(self) -> float:
        """What stands for the outage's excess: the shortfall, and any excess that its part has already."""
        return max(float(self.aftermath.excesses.max()), 0.0) + self.shortfall


def lost_in(flow: PowerFlow, outage: Ints) -> Floats:
    """Return the share of each device that an outage takes out: 1 or 0."""
    y = np.zeros(flow.n_devices)
    y[outage[outage >= 0]] = 1
    return y


def collapse_of(flow: PowerFlow, attack: Attack, outage: Ints) -> Collapse:
    """Find by bisection how much of an outage the network can take."""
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
