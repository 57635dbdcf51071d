"""What puts power into a bus: generators, and the two terminals of each DC line, as in MATPOWER."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ..solvers.arrays import Bools, Floats, Ints
from .case import Case
from .costs import Cost

GENERATOR, DC_LINE = "generator", "dc_line"
#: A curve cuts into a generator's limits if it does so by more than this many MVAr, which is above rounding.
_SLACK = 1e-9


class Couplings(NamedTuple):
    """Linear limits on pairs of outputs: lower ≤ dependent − slope × independent ≤ upper, per unit.

    The outputs go by their places among the P of every source, followed by the Q of every source.
    """

    #: Each is a kind, such as "curve_max", and the number of its generator or DC line.
    keys: list[tuple[str, int]]
    dependent: Ints
    independent: Ints
    slopes: Floats
    lower: Floats
    upper: Floats

    @property
    def is_curve(self) -> Bools:
        """Mark the sides of capability curves. The others are equalities."""
        return self.lower < self.upper

    def where(self, chosen: Bools) -> Couplings:
        keys = [self.keys[place] for place in np.flatnonzero(chosen)]
        return Couplings._make([keys, *(column[chosen] for column in self[1:])])


def sources_of(generators: pd.DataFrame, dc_lines: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each generator, then each from terminal, then each to terminal, in the file's units.

    P and Q flow into the bus, so a from terminal's P is the opposite of the line's flow.
    """
    least, most = dc_lines["Pmin"], dc_lines["Pmax"]
    # A limit holds at the end that sends the power: the from end if it is positive, and else the to end.
    senders = {
        "bus": dc_lines["from_bus"],
        "Pg": -dc_lines["Pf"],
        "Qg": dc_lines["Qf"],
        "Vg": dc_lines["Vf"],
        "Pmin": (-most).where(most >= 0, -np.inf),
        "Pmax": (-least).where(least >= 0, np.inf),
        "Qmin": dc_lines["QminF"],
        "Qmax": dc_lines["QmaxF"],
    }
    receivers = {
        "bus": dc_lines["to_bus"],
        "Pg": (1 - dc_lines["loss1"]) * dc_lines["Pf"] - dc_lines["loss0"],
        "Qg": dc_lines["Qt"],
        "Vg": dc_lines["Vt"],
        "Pmin": least.where(least < 0, -np.inf),
        "Pmax": most.where(most < 0, np.inf),
        "Qmin": dc_lines["QminT"],
        "Qmax": dc_lines["QmaxT"],
    }
    parts = [generators[list(senders)].assign(element=GENERATOR, end="g")]
    if len(dc_lines):
        parts += [
            pd.DataFrame(columns).assign(element=DC_LINE, end=end)
            for columns, end in ((senders, "f"), (receivers, "t"))
        ]
    return pd.concat(parts).rename_axis("number").reset_index()


def costs_of(case: Case, sources: pd.DataFrame) -> list[Cost]:
    """Return the cost of each source's P, followed by that of each one's Q."""
    real, reactive = [], []
    for number, end in zip(sources["number"].tolist(), sources["end"].tolist(), strict=True):
        if end == "g":
            real.append(case.costs[number - 1] if case.costs else Cost())
        else:
            is_priced = end == "f" and case.dc_line_costs
            real.append(case.dc_line_costs[number - 1].mirrored() if is_priced else Cost())
        reactive.append(case.reactive_costs[number - 1] if end == "g" and case.reactive_costs else Cost())
    return real + reactive


def couplings_of(case: Case, generators: pd.DataFrame, dc_lines: pd.DataFrame) -> Couplings:
    """Return the power factors of dispatchable loads, the losses of DC lines, and the capability curves."""
    base, n_lines = case.base_mva, len(dc_lines)
    n_sources = len(generators) + 2 * n_lines
    rows: list[tuple[tuple[str, int], int, int, float, float, float]] = []

    numbers = generators.index.tolist()
    p_min, p_max, q_min, q_max = generators[["Pmin", "Pmax", "Qmin", "Qmax"]].to_numpy().T
    # As in MATPOWER, a dispatchable load keeps its power factor.
    for unit in np.flatnonzero((p_min < 0) & (p_max == 0) & ((q_min == 0) != (q_max == 0))).tolist():
        ratio = (q_min[unit] + q_max[unit]) / p_min[unit]
        rows.append((("power_factor", numbers[unit]), n_sources + unit, unit, ratio, 0.0, 0.0))

    losses = zip(dc_lines.index, dc_lines["loss0"] / base, dc_lines["loss1"], strict=True)
    for sender, (number, fixed, share) in enumerate(losses, len(generators)):
        rows.append((("losses", number), sender + n_lines, sender, share - 1, -fixed, -fixed))

    curves = case.capability_curves[case.capability_curves.index.isin(numbers)]
    for unit, curve in zip(
        generators.index.get_indexer(curves.index).tolist(), curves.to_dict("records"), strict=True
    ):
        for side, sign, bound in ("min", -1, q_min[unit]), ("max", 1, q_max[unit]):
            slope = (curve[f"Qc2{side}"] - curve[f"Qc1{side}"]) / (curve["Pc2"] - curve["Pc1"])
            at_zero = curve[f"Qc1{side}"] - slope * curve["Pc1"]
            # A straight line is tightest at an end of the range of P.
            at_ends = [at_zero + (slope * P if slope else 0.0) for P in (p_min[unit], p_max[unit])]
            if any(sign * (bound - Q) > _SLACK for Q in at_ends):
                limits = sorted([at_zero / base, -sign * np.inf])
                rows.append(((f"curve_{side}", numbers[unit]), n_sources + unit, unit, slope, *limits))  # type: ignore[arg-type]

    columns = np.array([row[1:] for row in rows], float).reshape(-1, 5).T
    return Couplings([row[0] for row in rows], *columns[:2].astype(int), *columns[2:])
