"""The dispatch case study, in the template form and the CasADi forms."""

import casadi as ca
import numpy as np
from two_stage import IPOPT_OPTIONS, TwoStage, ranges

from graphopt.models import dispatch


class Dispatch(TwoStage):
    # Here METIS orders far better than QAMD, and IPOPT's default would reserve ten times the memory.
    ipopt_options = IPOPT_OPTIONS | {"mumps_pivot_order": 5, "mumps_mem_percent": 20}

    def __init__(self, scenarios=200, seed=0, buses=700):
        self.grid, self.wind = grid, wind = dispatch.synthetic_case(buses, scenarios, seed)
        self.data = {"wind": wind}
        units = (len(grid.capacity), grid.capacity / 2, 0, grid.capacity)
        self.first = ranges(units)
        # Outputs, angles but for the reference, shedding, and spill, whose upper bound is the wind.
        self._groups = (
            units,
            (buses - 1, 0, -np.inf, np.inf),
            (len(grid.short_buses), 0, 0, grid.load[grid.short_buses]),
            (len(grid.farm_bus), 0, 0, np.inf),
        )
        self.own = ranges(*self._groups)

    def template(self):
        return dispatch.graph(case=(self.grid, self.wind))

    def nodes(self):
        raise NotImplementedError("Dispatch has only the template form and the CasADi forms")

    pyomo = nodes

    def own_upper(self):
        upper = super().own_upper()
        upper[:, -len(self.grid.farm_bus) :] = self.wind
        return upper

    def first_cost(self, x):
        return ca.dot(self.grid.fuel_price + self.grid.curvature * x, x)

    def casadi_first_rows(self, x):
        return [(ca.sum1(x), self.grid.load.sum() - self.wind.mean(axis=0).sum(), np.inf)]

    def casadi_scenario(self, x, y, wind):
        grid = self.grid

        def at(buses):
            """The matrix that sums items into their buses."""
            pattern = ca.Sparsity.triplet(
                len(grid.load), len(buses), list(map(int, buses)), range(len(buses))
            )
            return ca.DM(pattern, 1)

        output, angle, shed, spill = ca.vertsplit(y, np.cumsum([0, *(g[0] for g in self._groups)]).tolist())
        incidence = at(grid.ends[:, 0]) - at(grid.ends[:, 1])
        across = incidence.T @ ca.vertcat(0, angle)
        supply = at(grid.unit_bus) @ output + at(grid.farm_bus) @ (wind - spill) + at(grid.short_buses) @ shed
        balance = supply - incidence @ (grid.susceptance * ca.sin(across))
        change = output - x
        cost = ca.dot(grid.deviation_price * change + grid.fuel_price, change)
        rows = [(balance, grid.load, grid.load), (across, -grid.angle_limit, grid.angle_limit)]
        return cost + dispatch.SHEDDING_PRICE * ca.sum1(shed), rows
