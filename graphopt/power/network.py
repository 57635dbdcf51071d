"""The part of a case that is in service, per unit and in radians, and the equations of its branches."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ..io.labels import Labelled, in_order
from .case import ISOLATED, REFERENCE, Case


class End(NamedTuple):
    """A branch as one of its ends sees it: the admittances to its own voltage, and to the other end's."""

    own_g: Any
    own_b: Any
    other_g: Any
    other_b: Any

    def power(self, own_square: Any, real: Any, imaginary: Any) -> tuple[Any, Any]:
        """P and Q into the branch, given |V|² here and V times the conjugate of the other end's.

        It takes Pyomo expressions, arrays or tensors.
        """
        return (
            self.own_g * own_square + self.other_g * real + self.other_b * imaginary,
            -self.own_b * own_square - self.other_b * real + self.other_g * imaginary,
        )

    def powers(self, magnitudes: Any, angles: Any, ends: Any, xp: Any = np) -> tuple[Any, Any]:
        """P and Q by (..., end, branch), for voltages by (..., bus). `xp` is NumPy or PyTorch."""
        own, _, real, imaginary = _products(magnitudes, angles, ends, xp)
        return self.power(own**2, real, imaginary)

    def slopes(self, magnitudes: Any, angles: Any, ends: Any, xp: Any = np) -> list[tuple[Any, Any]]:
        """Of `powers`: by the angle here less the other end's, by the magnitude here, and by the other's."""
        own, other, real, imaginary = _products(magnitudes, angles, ends, xp)
        return [
            self.power(0.0, -imaginary, real),
            self.power(2 * own, real / own, imaginary / own),
            self.power(0.0, real / other, imaginary / other),
        ]


def _products(magnitudes: Any, angles: Any, ends: Any, xp: Any) -> tuple[Any, Any, Any, Any]:
    own, here = magnitudes[..., ends], angles[..., ends]
    other, difference = xp.flip(own, (-2,)), here - xp.flip(here, (-2,))
    product = own * other
    return own, other, product * xp.cos(difference), product * xp.sin(difference)


class PowerNetwork:
    """Its tables are rows of the case's. Arrays follow them, and buses go by their places."""

    def __init__(self, case: Case) -> None:
        self.case, self.buses = case, case.buses[case.buses["type"] != ISOLATED]
        place: Any = self.buses.index.get_indexer
        generators, branches = case.generators, case.branches
        self.generators = generators[(generators["status"] > 0) & generators["bus"].isin(self.buses.index)]
        connected = branches["from_bus"].isin(self.buses.index) & branches["to_bus"].isin(self.buses.index)
        self.branches = branches = branches[(branches["status"] != 0) & connected]
        self.generator_buses = place(self.generators["bus"])
        p_min, p_max, q_min, q_max = self.generators[["Pmin", "Pmax", "Qmin", "Qmax"]].to_numpy().T
        #: As in MATPOWER, dispatchable loads keep their power factors: their places, and their Q / P.
        self.tied = np.flatnonzero((p_min < 0) & (p_max == 0) & ((q_min == 0) != (q_max == 0)))
        self.tied_ratios = (q_min[self.tied] + q_max[self.tied]) / p_min[self.tied]
        #: The most real power that the loads can take, dispatchable ones included.
        self.demand = (
            float(self.buses["Pd"].abs().sum() - p_min[(p_min < 0) & (p_min > -np.inf)].sum()) / case.base_mva
        )
        #: From and to, by branch.
        self.ends = np.array([place(branches["from_bus"]), place(branches["to_bus"])])

        r, x, b, tap, shift, rating, least, most = (
            branches[["r", "x", "b", "tap", "shift", "rateA", "angmin", "angmax"]].to_numpy().T
        )
        series, ratio = 1 / (r + 1j * x), np.where(tap == 0, 1, tap) * np.exp(1j * np.radians(shift))
        own = np.array([(series + 0.5j * b) / np.abs(ratio) ** 2, series + 0.5j * b])
        other = np.array([-series / ratio.conj(), -series / ratio])
        #: Each array has a row for the from ends, and one for the to ends.
        self.admittances = End(own.real, own.imag, other.real, other.imag)
        #: The P and the Q that each bus's shunt draws at a voltage of 1.
        self.shunts = self.buses[["Gs", "Bs"]].to_numpy().T * [[1], [-1]] / case.base_mva
        self.ratings = np.where(rating == 0, np.inf, rating) / case.base_mva
        unlimited = (least == 0) & (most == 0)
        self.angle_limits = np.radians(
            [
                np.where(unlimited | (least <= -360), -np.inf, least),
                np.where(unlimited | (most >= 360), np.inf, most),
            ]
        )

        joined = coo_array((np.ones(len(branches)), tuple(self.ends)), (len(self.buses),) * 2)
        self.islands = connected_components(joined, directed=False)[1]
        #: The buses whose angles are given: the case's references, or else an island's first.
        self.is_reference = (self.buses["type"] == REFERENCE).to_numpy().copy()
        firsts = np.unique(self.islands, return_index=True)[1]
        self.is_reference[firsts[np.bincount(self.islands, self.is_reference) == 0]] = True

    def by_bus(self, name: str, given: Any) -> Any:
        """Put data that is labelled by bus in the order of `buses`. Those out of service are left out."""
        return in_order(given, name, self.buses.index.tolist(), spare=self.case.buses.index.tolist())

    def loads_in_order(self, Pd: Any, Qd: Any) -> tuple[Any, Any]:
        """Put loads by bus, or by (sample, bus), in the order of `buses`. The samples are in Pd's order."""
        buses, spare = self.buses.index.tolist(), self.case.buses.index.tolist()
        real, reactive = Labelled.by_column(Pd, "Pd", buses), Labelled.by_column(Qd, "Qd", buses)
        samples = real.axes[0] if len(real.axes) == 2 else None
        reactive = reactive.ordered("The samples of Qd", samples, None)
        real, reactive = real.ordered("Pd", buses, spare=spare), reactive.ordered("Qd", buses, spare=spare)
        return real.values, reactive.values

    def by_generator(self, name: str, given: Any) -> Any:
        """Put data that is labelled by generator in the order of `generators`, likewise."""
        return in_order(
            given, name, self.generators.index.tolist(), spare=self.case.generators.index.tolist()
        )
