"""The part of a case that is in service, per unit and in radians, and the equations of its branches."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ..io.labels import Labelled, in_order
from ..solvers.arrays import Floats
from .case import FURTHER_BRANCH_COLUMNS, ISOLATED, REFERENCE, Case
from .sources import couplings_of, sources_of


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
        own, here = magnitudes[..., ends], angles[..., ends]
        product, difference = own * xp.flip(own, (-2,)), here - xp.flip(here, (-2,))
        return self.power(own**2, product * xp.cos(difference), product * xp.sin(difference))


class PowerNetwork:
    """The buses, generators, branches and DC lines of a case that are in service, with their admittances.

    Its tables are rows of the case's. Its arrays are in their order, and number the buses from 0.
    A branch is MATPOWER's: an ideal transformer at the from end, in front of a π.
    """

    def __init__(self, case: Case) -> None:
        self.case, self.buses = case, case.buses[case.buses["type"] != ISOLATED]
        place: Any = self.buses.index.get_indexer

        def connected(table: pd.DataFrame) -> pd.DataFrame:
            return table[table["from_bus"].isin(self.buses.index) & table["to_bus"].isin(self.buses.index)]

        generators = case.generators
        self.generators = generators[(generators["status"] > 0) & generators["bus"].isin(self.buses.index)]
        self.branches = branches = connected(case.branches[case.branches["status"] != 0])
        self.dc_lines = connected(case.dc_lines[case.dc_lines["status"] > 0])
        #: The generators, followed by the terminals of the DC lines.
        self.sources = sources_of(self.generators, self.dc_lines)
        self.source_buses = place(self.sources["bus"])
        self.generator_buses = self.source_buses[: len(self.generators)]
        #: The lower and the upper limits on the P of every source, followed by those on each one's Q.
        self.output_limits: Floats = (
            np.hstack([self.sources[[f"{kind}min", f"{kind}max"]].to_numpy().T for kind in "PQ"])
            / case.base_mva
        )
        self.couplings = couplings_of(case, self.generators, self.dc_lines)
        p_min = self.generators["Pmin"].to_numpy()
        #: The most real power that the loads can take, dispatchable ones included.
        self.demand = (
            float(self.buses["Pd"].abs().sum() - p_min[(p_min < 0) & (p_min > -np.inf)].sum()) / case.base_mva
        )
        #: From and to, by branch.
        self.ends = np.array([place(branches["from_bus"]), place(branches["to_bus"])])

        r, x, b, tap, shift, rating, least, most = (
            branches[["r", "x", "b", "tap", "shift", "rateA", "angmin", "angmax"]].to_numpy().T
        )
        g, r_asym, x_asym, g_asym, b_asym = (
            branches.reindex(columns=FURTHER_BRANCH_COLUMNS, fill_value=0.0).to_numpy().T
        )
        ratio = np.where(tap == 0, 1, tap) * np.exp(1j * np.radians(shift))
        turns = np.array([np.abs(ratio) ** 2, np.ones(len(ratio))])
        #: By end and branch: the series impedance, and the admittance to ground as the end's bus sees it.
        self.impedances = np.array([r + 1j * x, r + r_asym + 1j * (x + x_asym)])
        self.charging = np.array([g + 1j * b, g + g_asym + 1j * (b + b_asym)]) / (2 * turns)
        own = 1 / (self.impedances * turns) + self.charging
        other = -1 / (self.impedances * [ratio.conj(), ratio])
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

    def following_reactive_loads(self, Pd: Floats) -> Floats:
        """Return the Qd at which each bus keeps its power factor. One with no real load keeps its Qd."""
        P, Q = self.buses[["Pd", "Qd"]].to_numpy().T
        return np.asarray(Q * np.divide(Pd, P, out=np.ones_like(Pd), where=P != 0))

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
