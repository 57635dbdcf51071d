"""AC optimal power flow in PyTorch, in the form that `DC3Layer` takes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ...errors import ModelError
from ...layers import DC3Layer, SparseJacobian
from ...solvers.arrays import Bools, Floats, Ints
from ..network import End, PowerNetwork
from ..sources import costs_of
from ..tables import OperatingPoint, dc_line_columns

#: A feasible point meets its equalities and its limits within these, per unit.
EQUALITIES, LIMITS = 1e-6, 1e-4
#: In a correction, this change of a voltage counts as much as one of `power_scale`.
_VOLTAGE_SCALE = 0.1
#: Half the width given to equal bounds of a variable that must be completed.
_HAIR = 1e-8


class _Pairs(NamedTuple):
    """Rows that are linear in two entries of y. The places and the factors are by (entry, row)."""

    places: Ints
    factors: Tensor
    sides: Tensor

    @property
    def rows(self) -> Ints:
        """The row of each of the flattened places."""
        return np.tile(np.arange(len(self.sides)), 2)

    def at(self, y: Tensor) -> Tensor:
        return y[:, self.places[0]] * self.factors[0] + y[:, self.places[1]] * self.factors[1] - self.sides


def _factors(slopes: Floats) -> Floats:
    """Return those of the first entry less a slope times the second."""
    return np.array([np.ones(len(slopes)), -slopes])


class ProxyProblem:
    """Per unit and in radians. y holds the angles, the magnitudes, and the sources' P and Q; x Pd and Qd."""

    def __init__(self, network: PowerNetwork, device: torch.device) -> None:
        self.network, self.device = network, device
        buses, units = network.buses, network.sources
        self.sizes = [len(buses)] * 2 + [len(units)] * 2
        self._places = np.split(np.arange(sum(self.sizes)), np.cumsum(self.sizes[:3]))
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
        first_output, couplings = 2 * len(buses), network.couplings
        pairs = first_output + np.array([couplings.dependent, couplings.independent])
        is_tie = ~couplings.is_curve
        self._ties = _Pairs(
            pairs[:, is_tie], *map(tensor, (_factors(couplings.slopes[is_tie]), couplings.lower[is_tie]))
        )
        # Limits on angles and capability curves are both linear in two entries of y.
        pairs = np.hstack([network.ends, pairs[:, ~is_tie]])
        factors = _factors(np.append(np.ones(len(network.branches)), couplings.slopes[~is_tie]))
        limits = np.hstack([network.angle_limits, [couplings.lower[~is_tie], couplings.upper[~is_tie]]])
        side, rows = np.nonzero(np.isfinite(limits))
        # A lower limit is an upper one on the opposite sum.
        signs = 2 * side - 1
        self._linear_limits = _Pairs(
            pairs[:, rows], tensor(signs * factors[:, rows]), tensor(signs * limits[side, rows])
        )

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
        return torch.hstack([(_apparent(P, Q) - self._ratings).flatten(1), self._linear_limits.at(y)])

    def errors(self, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """For each entry, the largest mismatch of the equalities, and the largest violation of any limit."""
        lower, upper = y.new_tensor(self.bounds)
        beyond = torch.hstack([self.inequalities(y, x), lower - y, y - upper]).clamp(min=0)
        return self.equalities(y, x).abs().amax(dim=1), beyond.amax(dim=1)

    def layer(self, start: Floats) -> DC3Layer:
        """It takes the generators' P and their buses' voltages, less what the power flow decides."""
        is_completed, (lower, upper) = self._completed(), self.bounds
        is_free = is_completed | (lower < upper)
        if (is_free == is_completed).all():
            # A feeder with one source leaves nothing to decide, but a layer needs a partial answer.
            is_free[is_free.argmin()] = True
        widened, partial = _HAIR * (is_free & (lower == upper)), np.flatnonzero(is_free & ~is_completed)
        return DC3Layer(
            self.equalities,
            self.inequalities,
            partial,
            start,
            "mask",
            bounds=(lower - widened, upper + widened),
            scale=np.where(partial < 2 * self.sizes[0], _VOLTAGE_SCALE, self.power_scale(start)),
            tol=LIMITS / 10,
            jacobians=(self._of_equalities(), self._of_inequalities()),
        )

    def power_scale(self, start: Floats) -> float:
        """A third of a generator's range. Files give sources with no real limit such figures as 9999."""
        real = self._places[2]
        ranges = np.minimum(np.diff(self.bounds[:, real], axis=0), np.abs(start[real]).sum())
        return float(ranges[ranges > 0].mean() / 3) if (ranges > 1e-6).any() else 1.0

    def _completed(self) -> Bools:
        """A bus's Q is balanced by its widest generator, or else by its voltage; an island's P likewise."""
        network, (angles, magnitudes, real, reactive) = self.network, self._places
        widths, marks = self.bounds[1] - self.bounds[0], np.zeros(sum(self.sizes), bool)
        marks[angles] = marks[magnitudes] = marks[self._ties.places[0]] = True
        for island in np.unique(network.islands):
            buses = np.flatnonzero(network.islands == island)
            if not len(units := real[np.flatnonzero(network.islands[network.generator_buses] == island)]):
                raise ModelError(f"The island of bus {network.buses.index[buses[0]]} has no generator")
            marks[buses[network.is_reference[buses]][0]], marks[units[widths[units].argmax()]] = False, True
        for unit in np.argsort(-widths[reactive], kind="stable"):
            voltage = magnitudes[network.source_buses[unit]]
            if marks[voltage] and not marks[reactive[unit]] and widths[reactive[unit]] > 0:
                marks[voltage], marks[reactive[unit]] = False, True
        return marks

    def _by_voltages(self, ends: Ints) -> Ints:
        """The columns of `_stacked`."""
        return np.ravel([ends, ends[::-1], self.sizes[0] + ends, self.sizes[0] + ends[::-1]])

    def _of_equalities(self) -> SparseJacobian:
        network, (_, magnitudes, real, reactive), n = self.network, self._places, self.sizes[0]
        ends, sites = np.tile(network.ends.ravel(), 4), network.source_buses
        constants = torch.hstack([self._shunts.new_full((2 * len(sites),), -1), self._ties.factors.ravel()])

        def values(y: Tensor, x: Tensor) -> Tensor:
            angles, magnitudes, *_ = torch.split(y, self.sizes, dim=1)
            of_P, of_Q = zip(*self._admittances.slopes(magnitudes, angles, self._ends, torch), strict=True)
            shunts = (2 * self._shunts * magnitudes[:, None]).flatten(1)
            return torch.hstack([*_stacked(*of_P), *_stacked(*of_Q), shunts, constants.expand(len(y), -1)])

        rows = [ends, n + ends, np.arange(2 * n), sites, n + sites, 2 * n + self._ties.rows]
        columns = [self._by_voltages(network.ends)] * 2 + [magnitudes, magnitudes, real, reactive]
        return SparseJacobian(np.hstack(rows), np.hstack([*columns, self._ties.places.ravel()]), values)

    def _of_inequalities(self) -> SparseJacobian:
        flows, constants = np.arange(2 * len(self._rated)), self._linear_limits.factors.ravel()

        def values(y: Tensor, x: Tensor) -> Tensor:
            angles, magnitudes, *_ = torch.split(y, self.sizes, dim=1)
            P, Q = self._rated_admittances.powers(magnitudes, angles, self._rated_ends, torch)
            slopes = self._rated_admittances.slopes(magnitudes, angles, self._rated_ends, torch)
            apparent = _apparent(P, Q)
            found = _stacked(*((P * of_P + Q * of_Q) / apparent for of_P, of_Q in slopes))
            return torch.hstack([*found, constants.expand(len(y), -1)])

        return SparseJacobian(
            np.append(np.tile(flows, 4), len(flows) + self._linear_limits.rows),
            np.append(self._by_voltages(self.network.ends[:, self._rated]), self._linear_limits.places),
            values,
        )


def _apparent(P: Tensor, Q: Tensor) -> Tensor:
    """With a slope where a branch carries nothing."""
    return (P * P + Q * Q + 1e-24).sqrt()


def _stacked(by_difference: Tensor, by_own: Tensor, by_other: Tensor) -> list[Tensor]:
    return [slope.flatten(1) for slope in (by_difference, -by_difference, by_own, by_other)]
