"""AC optimal power flow in PyTorch, in the form that `DC3Layer` takes."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ...errors import ModelError
from ...layers import DC3Layer, SparseJacobian
from ...layers.transforms import as_floats, is_tracked, like
from ...solvers.arrays import Bools, Floats, Ints
from ...solvers.linear.lu import SparseRows
from ..flow.state import in_rows
from ..network import End, PowerNetwork
from ..sources import costs_of
from ..tables import OperatingPoint, dc_line_columns
from . import kernels

#: A feasible point meets its equalities within this, per unit,
EQUALITIES = 1e-6
#: and its limits within this, which is 0.01 MVA on the usual base.
LIMITS = 1e-4
#: Half the width given to equal bounds of a variable that must be completed.
_HAIR = 1e-8


class _Pairs:
    """Rows that are linear in two entries of y. The places and the factors are by (entry, row)."""

    def __init__(self, places: Ints, factors: Floats, sides: Floats) -> None:
        self.places, self.factors, self.sides = places, in_rows(factors), sides
        #: The row of each of the flattened places.
        self.rows = np.tile(np.arange(len(sides)), 2)
        self._pattern = SparseRows.of(self.rows, places.ravel(), len(sides))

    def at(self, y: Tensor) -> Tensor:
        return (y[:, self.places] * like(self.factors, y)).sum(dim=1) - like(self.sides, y)

    def quickly_at(self, y: Floats) -> Floats:
        return self._pattern.times(self.factors.reshape(1, -1), np.zeros(len(y), int), y) - self.sides


def _factors(slopes: Floats) -> Floats:
    """Return those of the first entry less a slope times the second."""
    return np.array([np.ones(len(slopes)), -slopes])


class ProxyProblem:
    """Per unit and in radians. y holds the angles, the magnitudes, and the sources' P and Q; x Pd and Qd."""

    def __init__(self, network: PowerNetwork, device: torch.device) -> None:
        self.network, self.device = network, device
        buses, units = network.buses, network.sources
        self.sizes = [len(buses)] * 2 + [len(units)] * 2
        #: Those in y of the angles, the magnitudes, the real outputs and the reactive ones.
        self.places = np.split(np.arange(sum(self.sizes)), np.cumsum(self.sizes[:3]))
        angles = np.where(network.is_reference, np.radians(buses["Va"]), [[-np.inf], [np.inf]])
        self.bounds = np.hstack([angles, buses[["Vmin", "Vmax"]].T, network.output_limits])

        def tensor(values: Floats | Ints) -> Tensor:
            return torch.tensor(np.array(values), device=device)

        self._ends, self._sites = tensor(network.ends), tensor(network.source_buses)
        self._admittances = End(*map(tensor, network.admittances))
        self._shunts = tensor(network.shunts)
        self._rated = np.flatnonzero(np.isfinite(network.ratings))
        self._rated_ends = self._ends[:, self._rated]
        self._rated_admittances = End(*(values[:, self._rated] for values in self._admittances))
        self._ratings = tensor(network.ratings[self._rated])
        ends, admittances = network.ends.astype(np.uint32), np.array(network.admittances).T
        self._branches, self._rated_branches = (
            kernels.Branches(np.ascontiguousarray(ends[:, chosen]), in_rows(admittances[chosen]), len(buses))
            for chosen in (slice(None), self._rated)
        )
        self._shunt_rows, self._site_places = (
            in_rows(network.shunts.T),
            np.array(network.source_buses, np.int64),
        )
        first_output, couplings = 2 * len(buses), network.couplings
        pairs = first_output + np.array([couplings.dependent, couplings.independent])
        is_tie = ~couplings.is_curve
        self._ties = _Pairs(pairs[:, is_tie], _factors(couplings.slopes[is_tie]), couplings.lower[is_tie])
        #: The places of the outputs that other outputs decide.
        self.tied = self._ties.places[0]
        # Limits on angles and capability curves are both linear in two entries of y.
        pairs = np.hstack([network.ends, pairs[:, ~is_tie]])
        factors = _factors(np.append(np.ones(len(network.branches)), couplings.slopes[~is_tie]))
        limits = np.hstack([network.angle_limits, [couplings.lower[~is_tie], couplings.upper[~is_tie]]])
        side, rows = np.nonzero(np.isfinite(limits))
        # A lower limit is an upper one on the opposite sum.
        signs = 2 * side - 1
        self._linear_limits = _Pairs(pairs[:, rows], signs * factors[:, rows], signs * limits[side, rows])

        costs = costs_of(network.case, units)[: None if network.case.reactive_costs else len(units)]
        degree, pieces = (max(1, *map(len, parts)) for parts in zip(*costs, strict=True))
        self._coefficients = tensor(
            np.array([(0.0,) * (degree - len(cost.coefficients)) + cost.coefficients for cost in costs]).T
        )
        self._lines = tensor(
            np.array([((cost.lines or ((0.0, 0.0),)) * pieces)[:pieces] for cost in costs]).T
        )

    def y_of(self, point: OperatingPoint) -> Floats:
        return np.concatenate([point.angles, point.magnitudes, point.outputs])

    def point_of(self, y: Floats) -> OperatingPoint:
        angles, magnitudes, outputs = np.split(y, [self.sizes[0], 2 * self.sizes[0]], axis=-1)
        return OperatingPoint(magnitudes, angles, outputs)

    def quantities(self, y: Floats) -> dict[str, Any]:
        """Return the members of a `Prediction`, in the units of a result's tables."""
        network, (Vm, Va, outputs) = self.network, self.point_of(y)
        Pg, Qg = (
            part[..., : len(network.generators)] for part in np.split(network.case.base_mva * outputs, 2, -1)
        )
        return {
            "Vm": Vm,
            "Va": np.degrees(Va),
            "Pg": Pg,
            "Qg": Qg,
            "dc_lines": dc_line_columns(network, outputs),
        }

    def loads(self, Pd: ArrayLike, Qd: ArrayLike) -> Floats:
        """x, from MW and MVAr by bus, or by sample and bus."""
        Pd, Qd = self.network.loads_in_order(Pd, Qd)
        try:
            loads = np.array([np.atleast_2d(Pd), np.atleast_2d(Qd)], float)
        except TypeError, ValueError:
            raise ModelError("Pd and Qd must be arrays of numbers with the same shape") from None
        if loads.shape[2:] != (self.sizes[0],) or not loads.size:
            raise ModelError(
                f"Pd and Qd need a column for each of the {self.sizes[0]} buses in service, "
                f"and not the shape {loads.shape[1:]}"
            )
        for kind, sample, bus in np.argwhere(~np.isfinite(loads)):
            name = self.network.buses.index[bus]
            raise ModelError(f"{'PQ'[kind]}d at bus {name} is not finite in sample {sample}")
        return np.hstack(tuple(loads / self.network.case.base_mva))

    def cost(self, y: Tensor, x: Tensor) -> Tensor:
        """In $/h."""
        outputs = self.network.case.base_mva * y[:, 2 * self.sizes[0] :][:, : self._lines.shape[2]]
        total = torch.zeros_like(outputs)
        for coefficients in self._coefficients:
            total = total * outputs + coefficients
        return (total + (self._lines[0] * outputs[:, None] + self._lines[1]).amax(dim=1)).sum(dim=1)

    def equalities(self, y: Tensor, x: Tensor) -> Tensor:
        """The shortfall of P and of Q at each bus, the power factors of loads and the losses of DC lines."""
        angles, magnitudes, *outputs = torch.split(y, self.sizes, dim=1)
        flows = self._admittances.powers(magnitudes, angles, self._ends, torch)
        balances = [
            (load + shunt * magnitudes**2)
            .index_add(1, self._ends.ravel(), flow.flatten(1))
            .index_add(1, self._sites, -output)
            for load, shunt, flow, output in zip(x.chunk(2, dim=1), self._shunts, flows, outputs, strict=True)
        ]
        return torch.hstack([*balances, self._ties.at(y)])

    def inequalities(self, y: Tensor, x: Tensor) -> Tensor:
        """The excess of apparent power at both ends of each rated branch, and those of the linear limits."""
        angles, magnitudes, *_ = torch.split(y, self.sizes, dim=1)
        P, Q = self._rated_admittances.powers(magnitudes, angles, self._rated_ends, torch)
        apparent = (P * P + Q * Q + kernels.LEAST_SQUARE).sqrt()
        return torch.hstack([(apparent - self._ratings).flatten(1), self._linear_limits.at(y)])

    def errors(self, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """For each entry, the largest mismatch of the equalities, and the largest violation of any limit."""
        lower, upper = y.new_tensor(self.bounds)
        beyond = torch.hstack([self.inequalities(y, x), lower - y, y - upper]).clamp(min=0)
        return self.equalities(y, x).abs().amax(dim=1), beyond.amax(dim=1)

    def layer(self, start: Floats, is_completed: Bools, scale: Floats) -> DC3Layer:
        """Return the layer for the members of a `Division`."""
        (lower, upper), partial = self.bounds, np.flatnonzero(scale > 0)
        widened = _HAIR * ((is_completed | (scale > 0)) & (lower == upper))
        return DC3Layer(
            self._quick_equalities,
            self._quick_inequalities,
            partial,
            start,
            "mask",
            bounds=(lower - widened, upper + widened),
            scale=scale[partial],
            tol=LIMITS / 10,
            jacobians=(self._of_equalities(), self._of_inequalities()),
        )

    def power_scale(self, start: Floats) -> float:
        """A third of a generator's range. Files give sources with no real limit such figures as 9999."""
        real = self.places[2]
        ranges = np.minimum(np.diff(self.bounds[:, real], axis=0), np.abs(start[real]).sum())
        return float(ranges[ranges > 0].mean() / 3) if (ranges > 1e-6).any() else 1.0

    def _quick_equalities(self, y: Tensor, x: Tensor) -> Tensor:
        """The kernels are several times as fast as PyTorch, but have no gradients."""
        if is_tracked(y) or is_tracked(x):
            return self.equalities(y, x)
        points, found = _rows(y), np.empty((len(y), x.shape[1] + len(self._ties.sides)))
        kernels.balances(*self._branches, self._shunt_rows, self._site_places, _rows(x), points, found)
        found[:, x.shape[1] :] = self._ties.quickly_at(points)
        return like(found, y)

    def _quick_inequalities(self, y: Tensor, x: Tensor) -> Tensor:
        if is_tracked(y):
            return self.inequalities(y, x)
        points, n_flows = _rows(y), 2 * len(self._rated)
        found = np.empty((len(y), n_flows + len(self._linear_limits.sides)))
        kernels.overloads(*self._rated_branches, self.network.ratings[self._rated], points, found)
        found[:, n_flows:] = self._linear_limits.quickly_at(points)
        return like(found, y)

    def _of_equalities(self) -> SparseJacobian:
        network, (buses, _, real, reactive), n = self.network, self.places, self.sizes[0]
        sites = network.source_buses
        own, other = (np.append(buses, ends.T)[:, None] for ends in (network.ends, network.ends[::-1]))
        constants = np.append(np.full(2 * len(sites), -1.0), self._ties.factors)

        def values(y: Tensor, x: Tensor) -> Tensor:
            found = np.empty((len(y), 4 * len(own) + len(constants)))
            found[:, 4 * len(own) :] = constants
            kernels.balance_slopes(*self._branches, self._shunt_rows, _rows(y), found)
            return like(found, y)

        rows = [(own + n * np.array([0, 0, 1, 1])).ravel(), sites, n + sites, 2 * n + self._ties.rows]
        columns = [(other + n * np.array([0, 1, 0, 1])).ravel(), real, reactive, self._ties.places.ravel()]
        return SparseJacobian(np.hstack(rows), np.hstack(columns), values)

    def _of_inequalities(self) -> SparseJacobian:
        flows, constants = np.arange(2 * len(self._rated)), self._linear_limits.factors.ravel()
        ends, n = self.network.ends[:, self._rated], self.sizes[0]

        def values(y: Tensor, x: Tensor) -> Tensor:
            found = np.empty((len(y), 4 * len(flows) + len(constants)))
            found[:, 4 * len(flows) :] = constants
            kernels.overload_slopes(*self._rated_branches, _rows(y), found)
            return like(found, y)

        return SparseJacobian(
            np.append(np.repeat(flows, 4), len(flows) + self._linear_limits.rows),
            np.append(np.stack([ends, n + ends, ends[::-1], n + ends[::-1]], -1), self._linear_limits.places),
            values,
        )


def _rows(values: Tensor) -> Floats:
    return np.require(as_floats(values), float, ["C", "W"])
