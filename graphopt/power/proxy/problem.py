"""AC optimal power flow in PyTorch, in the form that `DC3Layer` takes."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ...errors import ModelError
from ...layers import DC3Layer, SparseJacobian
from ...solvers.arrays import Bools, Floats, Ints
from ..network import End, PowerNetwork
from ..results import OPFResult

#: A feasible point meets its equalities and its limits within these, per unit.
EQUALITIES, LIMITS = 1e-6, 1e-4
#: In a correction, this change of a voltage counts as much as one of `power_scale`.
_VOLTAGE_SCALE = 0.1
#: Half the width given to equal bounds of a variable that must be completed.
_HAIR = 1e-8


class ProxyProblem:
    """Per unit and in radians. y holds the angles, the magnitudes, Pg and Qg; x holds Pd and Qd."""

    def __init__(self, network: PowerNetwork, device: torch.device) -> None:
        self.network, self.device, base = network, device, network.case.base_mva
        buses, units = network.buses, network.generators
        self.sizes = [len(buses)] * 2 + [len(units)] * 2
        self._places = np.split(np.arange(sum(self.sizes)), np.cumsum(self.sizes[:3]))
        angles = np.where(network.is_reference, np.radians(buses["Va"]), [[-np.inf], [np.inf]])
        self.bounds = np.hstack(
            [
                angles,
                buses[["Vmin", "Vmax"]].T,
                units[["Pmin", "Pmax"]].T / base,
                units[["Qmin", "Qmax"]].T / base,
            ]
        )

        def tensor(values: Floats | Ints) -> Tensor:
            return torch.tensor(np.array(values), device=device)

        self._ends, self._sites = tensor(network.ends), tensor(network.generator_buses)
        self._admittances = End(*map(tensor, network.admittances))
        self._shunts = tensor(network.shunts)
        self._rated = np.flatnonzero(np.isfinite(network.ratings))
        self._rated_ends = self._ends[:, self._rated]
        self._rated_admittances = End(*(values[:, self._rated] for values in self._admittances))
        self._ratings = tensor(network.ratings[self._rated])
        side, branches = np.nonzero(np.isfinite(network.angle_limits))
        # A lower limit is an upper one on the opposite difference.
        self._angle_ends = network.ends[[1 - side, side], branches]
        self._angle_limits = tensor(network.angle_limits[side, branches] * (2 * side - 1))
        self._tied, self._ratios = network.tied, tensor(network.tied_ratios)

        costs = [
            given[number - 1]
            for given in (network.case.costs, network.case.reactive_costs)
            if given
            for number in units.index
        ]
        degree, pieces = (max(1, *map(len, parts)) for parts in zip(*costs, strict=True))
        self._coefficients = tensor(
            np.array([(0.0,) * (degree - len(cost.coefficients)) + cost.coefficients for cost in costs]).T
        )
        self._lines = tensor(
            np.array([((cost.lines or ((0.0, 0.0),)) * pieces)[:pieces] for cost in costs]).T
        )

    def point(self, result: OPFResult) -> Floats:
        outputs = result.generators[["Pg", "Qg"]].to_numpy().T / self.network.case.base_mva
        return np.hstack([np.radians(result.buses["Va"]), result.buses["Vm"], *outputs])

    def quantities(self, y: Floats) -> dict[str, Floats]:
        """In the units of a result's tables."""
        (Va, Vm, Pg, Qg), base = (y[..., places] for places in self._places), self.network.case.base_mva
        return {"Vm": Vm, "Va": np.degrees(Va), "Pg": base * Pg, "Qg": base * Qg}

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
        """The shortfall of P and of Q at each bus, and the power factors of dispatchable loads."""
        angles, magnitudes, *outputs = torch.split(y, self.sizes, dim=1)
        flows = self._admittances.powers(magnitudes, angles, self._ends, torch)
        balances = [
            (load + shunt * magnitudes**2)
            .index_add(1, self._ends.ravel(), flow.flatten(1))
            .index_add(1, self._sites, -output)
            for load, shunt, flow, output in zip(x.chunk(2, dim=1), self._shunts, flows, outputs, strict=True)
        ]
        return torch.hstack([*balances, outputs[1][:, self._tied] - self._ratios * outputs[0][:, self._tied]])

    def inequalities(self, y: Tensor, x: Tensor) -> Tensor:
        """The excess of apparent power at both ends of each rated branch, and of the angle differences."""
        angles, magnitudes, *_ = torch.split(y, self.sizes, dim=1)
        P, Q = self._rated_admittances.powers(magnitudes, angles, self._rated_ends, torch)
        differences = angles[:, self._angle_ends[0]] - angles[:, self._angle_ends[1]]
        return torch.hstack([(_apparent(P, Q) - self._ratings).flatten(1), differences - self._angle_limits])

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
        marks[angles] = marks[magnitudes] = marks[reactive[self._tied]] = True
        for island in np.unique(network.islands):
            buses = np.flatnonzero(network.islands == island)
            if not len(units := real[network.islands[network.generator_buses] == island]):
                raise ModelError(f"The island of bus {network.buses.index[buses[0]]} has no generator")
            marks[buses[network.is_reference[buses]][0]], marks[units[widths[units].argmax()]] = False, True
        for unit in np.argsort(-widths[reactive], kind="stable"):
            voltage = magnitudes[network.generator_buses[unit]]
            if marks[voltage] and not marks[reactive[unit]] and widths[reactive[unit]] > 0:
                marks[voltage], marks[reactive[unit]] = False, True
        return marks

    def _by_voltages(self, ends: Ints) -> Ints:
        """The columns of `_stacked`."""
        return np.ravel([ends, ends[::-1], self.sizes[0] + ends, self.sizes[0] + ends[::-1]])

    def _of_equalities(self) -> SparseJacobian:
        network, (_, magnitudes, real, reactive), n = self.network, self._places, self.sizes[0]
        ends, sites, ties = (
            np.tile(network.ends.ravel(), 4),
            network.generator_buses,
            np.arange(len(self._tied)),
        )
        constants = torch.hstack(
            [self._ratios.new_full((2 * len(sites),), -1), -self._ratios, torch.ones_like(self._ratios)]
        )

        def values(y: Tensor, x: Tensor) -> Tensor:
            angles, magnitudes, *_ = torch.split(y, self.sizes, dim=1)
            of_P, of_Q = zip(*self._admittances.slopes(magnitudes, angles, self._ends, torch), strict=True)
            shunts = (2 * self._shunts * magnitudes[:, None]).flatten(1)
            return torch.hstack([*_stacked(*of_P), *_stacked(*of_Q), shunts, constants.expand(len(y), -1)])

        rows = [ends, n + ends, np.arange(2 * n), sites, n + sites, 2 * n + ties, 2 * n + ties]
        columns = [self._by_voltages(network.ends)] * 2 + [magnitudes, magnitudes, real, reactive]
        return SparseJacobian(
            np.hstack(rows), np.hstack([*columns, real[self._tied], reactive[self._tied]]), values
        )

    def _of_inequalities(self) -> SparseJacobian:
        flows, n_angles = np.arange(2 * len(self._rated)), len(self._angle_limits)
        constants = self._angle_limits.new_tensor([1, -1]).repeat_interleave(n_angles)

        def values(y: Tensor, x: Tensor) -> Tensor:
            angles, magnitudes, *_ = torch.split(y, self.sizes, dim=1)
            P, Q = self._rated_admittances.powers(magnitudes, angles, self._rated_ends, torch)
            slopes = self._rated_admittances.slopes(magnitudes, angles, self._rated_ends, torch)
            apparent = _apparent(P, Q)
            found = _stacked(*((P * of_P + Q * of_Q) / apparent for of_P, of_Q in slopes))
            return torch.hstack([*found, constants.expand(len(y), -1)])

        return SparseJacobian(
            np.append(np.tile(flows, 4), np.tile(len(flows) + np.arange(n_angles), 2)),
            np.append(self._by_voltages(self.network.ends[:, self._rated]), self._angle_ends),
            values,
        )


def _apparent(P: Tensor, Q: Tensor) -> Tensor:
    """With a slope where a branch carries nothing."""
    return (P * P + Q * Q + 1e-24).sqrt()


def _stacked(by_difference: Tensor, by_own: Tensor, by_other: Tensor) -> list[Tensor]:
    return [slope.flatten(1) for slope in (by_difference, -by_difference, by_own, by_other)]
