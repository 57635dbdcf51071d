"""Which variables a proxy's network gives, and which the power flow completes."""

from typing import NamedTuple

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Bools, Floats
from .problem import ProxyProblem

#: In a correction, a change of a voltage by at most this counts as much as one of `power_scale`.
_VOLTAGE_SCALE = 0.1
#: It is less at a bus where that would drive more than so many times `power_scale` into the branches.
#: Corrections would else take large reactive flows for free, and swing to and fro across a rating.
_MOST_FLOW = 10.0
#: A source with no more room than this, per unit, is at its limit.
_LEAST_ROOM = 1e-3


class Division(NamedTuple):
    """Each member has an entry for each variable of y. What is neither given nor completed is constant."""

    is_completed: Bools
    #: The change that counts as 1 in a correction, or 0 for a variable that the network does not give.
    scale: Floats


def division_at(problem: ProxyProblem, optimum: Floats) -> Division:
    """Give the outputs that are at their limits in this optimum, and complete those with the most room.

    A limit on a given variable costs a correction next to nothing, and one on a completed variable a solve.
    """
    network, (lower, upper) = problem.network, problem.bounds
    rooms = np.minimum(optimum - lower, upper - optimum)
    is_completed = _completed(problem, rooms, _LEAST_ROOM)
    admittances = np.hypot(network.admittances.other_g, network.admittances.other_b)
    stiffness = np.bincount(network.ends.ravel(), admittances.ravel(), len(network.buses))
    power = problem.power_scale(optimum)
    return _scaled(
        problem, is_completed, power, 1 / np.maximum(1 / _VOLTAGE_SCALE, stiffness / _MOST_FLOW / power)
    )


def division_of_version_1(problem: ProxyProblem, optimum: Floats) -> Division:
    """Return the one that a proxy.json of that version implies."""
    is_completed = _completed(problem, problem.bounds[1] - problem.bounds[0], 0.0)
    return _scaled(problem, is_completed, problem.power_scale(optimum), _VOLTAGE_SCALE)


def _scaled(problem: ProxyProblem, is_completed: Bools, power: float, voltage: Floats | float) -> Division:
    is_given = ~is_completed & (problem.bounds[0] < problem.bounds[1])
    if not is_given.any():
        # A feeder with one source leaves nothing to decide, but a layer needs a partial answer.
        is_given[is_completed.argmin()] = True
    angles, magnitudes, *_ = problem.places
    scale = np.full(len(is_given), power)
    scale[angles], scale[magnitudes] = _VOLTAGE_SCALE, voltage
    return Division(is_completed, scale * is_given)


def _completed(problem: ProxyProblem, rooms: Floats, least_room: float) -> Bools:
    """A bus's Q is balanced by its source with most room, or else by its voltage; an island's P likewise."""
    network, (angles, magnitudes, real, reactive) = problem.network, problem.places
    marks, can_move = np.zeros(len(rooms), bool), problem.bounds[0] < problem.bounds[1]
    marks[angles] = marks[magnitudes] = marks[problem.tied] = True
    for island in np.unique(network.islands):
        buses = np.flatnonzero(network.islands == island)
        if not len(units := real[np.flatnonzero(network.islands[network.generator_buses] == island)]):
            raise ModelError(f"The island of bus {network.buses.index[buses[0]]} has no generator")
        marks[buses[network.is_reference[buses]][0]], marks[units[rooms[units].argmax()]] = False, True
    held_islands = set()
    for unit in np.argsort(-rooms[reactive], kind="stable"):
        output, bus = reactive[unit], network.source_buses[unit]
        voltage, island = magnitudes[bus], network.islands[bus]
        # Some voltage in each island must be given, and so should one that is constant.
        is_wanted = rooms[output] > least_room or island not in held_islands or not can_move[voltage]
        if is_wanted and marks[voltage] and not marks[output] and can_move[output]:
            marks[voltage], marks[output] = False, True
            held_islands.add(island)
    return marks
