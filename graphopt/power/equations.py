"""The equations and limits of an AC optimal power flow, as terms for `link_sums` on any Pyomo variables."""

from collections.abc import Sequence
from functools import partial
from operator import sub
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo
from numpy.typing import NDArray

from ..solvers.arrays import Floats
from .costs import Cost
from .network import End, PowerNetwork


class Limits(NamedTuple):
    """The arguments of `link_sums` for one kind of limit. Each side has a number for each key."""

    terms: list[Any]
    lower: dict[Any, float]
    upper: dict[Any, float]


class NetworkEquations:
    """`outputs` has the P of every source, followed by the Q of every source."""

    def __init__(
        self, network: PowerNetwork, magnitudes: Sequence[Any], angles: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        self._network = network
        self._magnitudes, self._angles, self._outputs = map(_objects, (magnitudes, angles, outputs))
        self._own, other = network.ends.ravel(), network.ends[::-1].ravel()
        # These are the arguments of `_into_branch`, for the from ends and then the to ends.
        self._voltages = [
            part[end] for part in (self._magnitudes, self._angles) for end in (self._own, other)
        ]
        self._admittances = End(*(part.ravel() for part in network.admittances))

    def balances(self) -> list[Any]:
        """Return the terms of what each bus has left for its load, by the keys (bus, "P") and (bus, "Q")."""
        network, (own_g, own_b, other_g, other_b) = self._network, self._admittances
        buses, terms = network.buses.index.tolist(), []
        # A bus's shunt and its own share of each branch make one term.
        shunts = network.shunts + [np.bincount(self._own, part, len(buses)) for part in (own_g, -own_b)]
        for place, (kind, outputs) in enumerate(zip("PQ", np.split(self._outputs, 2), strict=True)):
            keys = _objects([(bus, kind) for bus in buses])
            terms += [
                (keys, lambda magnitude, drawn: drawn * magnitude**2, self._magnitudes, -shunts[place]),
                (keys[self._own], partial(_from_other_end, place), *self._voltages, other_g, other_b),
                (keys[network.source_buses], lambda output: output, outputs),
            ]
        return terms

    def limits(self) -> dict[str, Limits]:
        """Return the branches' ratings and angles, and the couplings between outputs."""
        network, couplings = self._network, self._network.couplings
        numbers, ratings = network.branches.index, np.tile(network.ratings, 2)
        rated = ratings < np.inf
        ends = _objects([(number, side) for side in ("from", "to") for number in numbers.tolist()])[rated]
        # The flows are in units of the rating.
        flows = [part[rated] for part in self._voltages]
        flows += [part[rated] / ratings[rated] for part in self._admittances]
        limited = np.isfinite(network.angle_limits).any(axis=0)
        angles = self._angles[network.ends[:, limited]]
        pairs = self._outputs[couplings.dependent], self._outputs[couplings.independent], couplings.slopes
        return {
            "rating": _limits((ends, _apparent_square, *flows), -np.inf, 1.0),
            "angle": _limits((numbers[limited].tolist(), sub, *angles), *network.angle_limits[:, limited]),
            "coupling": _limits((couplings.keys, _coupled, *pairs), couplings.lower, couplings.upper),
        }


def priced(block: Any, cost: Cost, power: Any) -> Any:
    """Return the cost of a power in MW or MVAr. A piecewise one adds a variable and rows to the block."""
    if not cost.lines:
        return sum(
            factor * power**degree if degree else factor
            for degree, factor in enumerate(reversed(cost.coefficients))
            if factor
        )
    if not hasattr(block, "piecewise_cost"):
        block.piecewise_cost, block.generation = pyo.VarList(), pyo.ConstraintList(starting_index=0)
    above = block.piecewise_cost.add()
    for slope, intercept in cost.lines:
        block.generation.add(above - slope * power >= intercept)
    return above


def _objects(items: Sequence[Any]) -> NDArray[np.object_]:
    return np.fromiter(items, object, len(items))


def _limits(term: tuple[Any, ...], lower: Floats | float, upper: Floats | float) -> Limits:
    keys = term[0]
    sides = (
        dict(zip(keys, np.broadcast_to(side, len(keys)).tolist(), strict=True)) for side in (lower, upper)
    )
    return Limits([term], *sides)


def _into_branch(own: Any, other: Any, here: Any, there: Any, *admittances: Any) -> tuple[Any, Any]:
    """Return P and Q, from the magnitudes and the angles at this end and at the other."""
    product, difference = own * other, here - there
    return End(*admittances).power(own**2, product * pyo.cos(difference), product * pyo.sin(difference))


def _from_other_end(kind: int, own: Any, other: Any, here: Any, there: Any, g: Any, b: Any) -> Any:
    return -_into_branch(own, other, here, there, 0, 0, g, b)[kind]


def _apparent_square(*arguments: Any) -> Any:
    P, Q = _into_branch(*arguments)
    return P**2 + Q**2


def _coupled(dependent: Any, independent: Any, slope: Any) -> Any:
    return dependent - slope * independent
