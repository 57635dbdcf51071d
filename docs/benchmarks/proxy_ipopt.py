"""IPOPT on a case's optimal power flow, built once in CasADi with the loads as parameters."""

import time

import casadi as ca
import numpy as np

from graphopt.power.network import End

_QUIET = {"print_level": 0, "sb": "yes", "max_iter": 100}
_LOOSE = {"tol": 1e-6, "min_refinement_steps": 0, "mumps_pivot_order": 0, "warm_start_init_point": "yes"}
_SMALL_PUSHES = {f"warm_start_{name}_push": 1e-6 for name in ("bound", "mult_bound", "slack_bound")}
#: The warm ones start at the mean's optimum. Which is quickest depends on the case and the loads.
_SETTINGS = {
    "defaults": {},
    "warm, adaptive": _LOOSE | {"mu_strategy": "adaptive"},
    "warm, monotone": _LOOSE
    | {"mu_init": 1e-2, "fast_step_computation": "yes", "mumps_scaling": 0, "mumps_permuting_scaling": 0},
    "warm, close": _LOOSE | _SMALL_PUSHES | {"mu_init": 1e-4},
}


class Ipopt:
    """Polar voltages and no variables for flows, which is the smallest model. Costs are polynomials."""

    settings = tuple(_SETTINGS)

    def __init__(self, network):
        base, buses, units = network.case.base_mva, network.buses, network.generators
        angles, magnitudes, Pd, Qd = (ca.SX.sym(name, len(buses)) for name in ("a", "v", "Pd", "Qd"))
        P, Q = (ca.SX.sym(name, len(units)) for name in "PQ")
        real = Pd + buses["Gs"].to_numpy() / base * magnitudes**2
        reactive = Qd - buses["Bs"].to_numpy() / base * magnitudes**2
        cost, rows = 0, []
        for unit, (number, bus) in enumerate(zip(units.index, network.generator_buses, strict=True)):
            real[bus] -= P[unit]
            reactive[bus] -= Q[unit]
            cost += ca.polyval(ca.SX(network.case.costs[number - 1].coefficients), base * P[unit])
        for branch, (i, j) in enumerate(network.ends.T):
            product, difference = magnitudes[i] * magnitudes[j], angles[i] - angles[j]
            cosine, sine = product * ca.cos(difference), product * ca.sin(difference)
            for side, bus in enumerate((i, j)):
                end = End(*(float(values[side, branch]) for values in network.admittances))
                p, q = end.power(magnitudes[bus] ** 2, cosine, -sine if side else sine)
                real[bus] += p
                reactive[bus] += q
                if np.isfinite(rating := network.ratings[branch]):
                    rows.append((-np.inf, p**2 + q**2, rating**2))
            if np.isfinite(limits := network.angle_limits[:, branch]).any():
                rows.append((limits[0], difference, limits[1]))
        rows += [(0, row, 0) for row in ca.vertsplit(ca.vertcat(real, reactive))]
        lower, bodies, upper = zip(*rows, strict=True)
        bounds = np.hstack(
            [
                np.where(network.is_reference, np.radians(buses["Va"]), [[-np.inf], [np.inf]]),
                buses[["Vmin", "Vmax"]].T,
                units[["Pmin", "Pmax"]].T / base,
                units[["Qmin", "Qmax"]].T / base,
            ]
        )
        nlp = {
            "x": ca.vertcat(angles, magnitudes, P, Q),
            "p": ca.vertcat(Pd, Qd),
            "f": cost,
            "g": ca.vertcat(*bodies),
        }
        self._base = base
        self._fixed = {"lbx": bounds[0], "ubx": bounds[1], "lbg": lower, "ubg": upper}
        self._fixed = {name: ca.DM(values) for name, values in self._fixed.items()}
        self._solvers = {
            name: ca.nlpsol(
                "opf", "ipopt", nlp, {"print_time": False, "calc_lam_p": False, "ipopt": _QUIET | options}
            )
            for name, options in _SETTINGS.items()
        }
        flat = np.concatenate(
            [np.zeros(len(buses)), np.ones(len(buses)), bounds[:, 2 * len(buses) :].mean(0)]
        )
        self._starts = {"defaults": {"x0": ca.DM(flat)}}

    def anchor(self, Pd, Qd):
        """Warm starts begin at the optimum of these loads, with its multipliers."""
        found = self._solvers["defaults"](
            p=np.append(Pd, Qd) / self._base, **self._fixed, **self._starts["defaults"]
        )
        warm = {"x0": found["x"], "lam_x0": found["lam_x"], "lam_g0": found["lam_g"]}
        self._starts = dict.fromkeys(_SETTINGS, warm) | self._starts

    def solve(self, Pd, Qd, setting="defaults"):
        """For each row of loads: the optimal cost, or NaN, and the seconds of CPU time."""
        solver, costs, seconds = self._solvers[setting], [], []
        for loads in np.hstack([Pd, Qd]) / self._base:
            began = time.process_time()
            found = solver(p=loads, **self._fixed, **self._starts[setting])
            seconds.append(time.process_time() - began)
            costs.append(float(found["f"]) if solver.stats()["success"] else np.nan)
        return np.array(costs), np.array(seconds)
