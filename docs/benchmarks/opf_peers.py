"""The AC optimal power flow in plain Pyomo and in CasADi, with graphopt's reader, equations and start.

They take polynomial costs of real power, as PGLib's cases have.
"""

import casadi as ca
import numpy as np
import pyomo.environ as pyo
from pyomo.common.gc_manager import PauseGC
from scipy.sparse import csc_matrix

from graphopt.power import read_case
from graphopt.power.network import End, PowerNetwork
from graphopt.power.start import calm_voltages


def _read(path):
    network = PowerNetwork(case := read_case(path))
    buses, units = network.buses, network.generators
    columns = {name: buses[name].to_numpy() / case.base_mva for name in ("Pd", "Qd", "Gs", "Bs")}
    columns |= {name: units[name].to_numpy() / case.base_mva for name in ("Pmin", "Pmax", "Qmin", "Qmax")}
    columns |= {name: buses[name].to_numpy() for name in ("Vmin", "Vmax")}
    costs = np.array([(0, 0, 0, *case.costs[number - 1].coefficients)[-3:] for number in units.index])
    return network, columns, costs * case.base_mva ** np.arange(2.0, -1, -1), *calm_voltages(network)


def with_pyomo(path, flow_variables):
    network, given, costs, magnitudes, angles = _read(path)
    given, m = {name: values.tolist() for name, values in given.items()}, pyo.ConcreteModel()
    buses, units = range(len(magnitudes)), range(len(costs))
    with PauseGC():
        m.v = pyo.Var(
            buses,
            bounds=lambda _, i: (given["Vmin"][i], given["Vmax"][i]),
            initialize=dict(enumerate(magnitudes.tolist())),
        )
        m.a = pyo.Var(buses, initialize=dict(enumerate(angles.tolist())))
        for kind in "PQ":
            bounds = dict(enumerate(zip(given[f"{kind}min"], given[f"{kind}max"], strict=True)))
            m.add_component(
                kind,
                pyo.Var(units, bounds=bounds, initialize={i: sum(pair) / 2 for i, pair in bounds.items()}),
            )
        for place in np.flatnonzero(network.is_reference).tolist():
            m.a[place].fix()
        m.rows, m.flows = pyo.ConstraintList(), pyo.VarList()
        real = [[given["Gs"][i] * m.v[i] ** 2] if given["Gs"][i] else [] for i in buses]
        reactive = [[-given["Bs"][i] * m.v[i] ** 2] if given["Bs"][i] else [] for i in buses]
        for unit, place in enumerate(network.generator_buses.tolist()):
            real[place].append(-m.P[unit])
            reactive[place].append(-m.Q[unit])
        admittances = np.array(network.admittances).transpose(2, 1, 0).tolist()
        for (i, j), ends, rating, (least, most) in zip(
            network.ends.T.tolist(),
            admittances,
            network.ratings.tolist(),
            network.angle_limits.T.tolist(),
            strict=True,
        ):
            product, difference = m.v[i] * m.v[j], m.a[i] - m.a[j]
            cosine, sine = product * pyo.cos(difference), product * pyo.sin(difference)
            m.rows.add((least, difference, most))
            for place, end, imaginary in (i, ends[0], sine), (j, ends[1], -sine):
                powers = list(End(*end).power(m.v[place] ** 2, cosine, imaginary))
                for kind in range(2 * flow_variables):
                    flow = m.flows.add()
                    flow.value, flow.bounds = 0.0, (-rating, rating)
                    m.rows.add(flow == powers[kind])
                    powers[kind] = flow
                real[place].append(powers[0])
                reactive[place].append(powers[1])
                m.rows.add(powers[0] ** 2 + powers[1] ** 2 <= rating**2)
        for i in buses:
            m.rows.add(sum(real[i]) == -given["Pd"][i])
            m.rows.add(sum(reactive[i]) == -given["Qd"][i])
        m.cost = pyo.Objective(
            expr=sum(a * m.P[i] ** 2 + b * m.P[i] + c for i, (a, b, c) in enumerate(costs.tolist()))
        )
    pyo.assert_optimal_termination(pyo.SolverFactory("ipopt").solve(m))
    return m.cost()


def _casadi_rows(network, given, costs, v, a, P, Q):
    """The cost; and the balances less the loads, the angles across the branches, and the squared flows."""
    n, (first, second) = len(network.buses), network.ends.tolist()

    def at_buses(places, values):
        return (
            ca.DM(csc_matrix((np.ones(len(places)), (places, np.arange(len(places)))), (n, len(places))))
            @ values
        )

    product, difference = v[first] * v[second], a[first] - a[second]
    cosine, sine = product * ca.cos(difference), product * ca.sin(difference)
    real = given["Gs"] * v**2 - at_buses(network.generator_buses, P)
    reactive, squares = -given["Bs"] * v**2 - at_buses(network.generator_buses, Q), []
    for side, (places, imaginary) in enumerate([(first, sine), (second, -sine)]):
        into = End(*(ca.DM(part[side]) for part in network.admittances)).power(
            v[places] ** 2, cosine, imaginary
        )
        real, reactive = real + at_buses(places, into[0]), reactive + at_buses(places, into[1])
        squares.append(into[0] ** 2 + into[1] ** 2)
    cost = ca.sum1(costs[:, 0] * P**2 + costs[:, 1] * P + costs[:, 2])
    return cost, ca.vertcat(real, reactive, difference, *squares)


def _casadi_bounds(network, given, angles):
    """The lower and the upper bounds on v, a, P and Q, and those on the rows."""
    free, squares = np.where(network.is_reference, 0, np.inf), np.tile(network.ratings**2, 2)
    variables = [
        np.concatenate([given[f"V{side}"], angles + sign * free, given[f"P{side}"], given[f"Q{side}"]])
        for side, sign in (("min", -1), ("max", 1))
    ]
    loads = -np.append(given["Pd"], given["Qd"])
    rows = np.hstack([[loads, loads], network.angle_limits, [-np.inf * squares, squares]])
    return np.array(variables), rows


def _casadi_solved(problem, expand, start, variables, rows):
    options = {"expand": expand, "print_time": False, "ipopt": {"print_level": 0, "sb": "yes"}}
    solver = ca.nlpsol("opf", "ipopt", problem, options)
    found = solver(x0=start, lbx=variables[0], ubx=variables[1], lbg=rows[0], ubg=rows[1])
    assert solver.stats()["success"]
    return found


def with_casadi(path, expand):
    network, given, costs, magnitudes, angles = _read(path)
    n = len(magnitudes)
    x = [ca.MX.sym("x", size) for size in (n, n, len(costs), len(costs))]
    cost, rows = _casadi_rows(network, given, costs, *x)
    bounds = _casadi_bounds(network, given, angles)
    start = np.concatenate([magnitudes, angles, bounds[0][:, 2 * n :].mean(axis=0)])
    return float(_casadi_solved({"x": ca.vertcat(*x), "f": cost, "g": rows}, expand, start, *bounds)["f"])


def stochastic_with_casadi(path, scenarios, ramps, shed_price, expand=False):
    """`StochasticOPF`'s problem in one piece, for equally likely scenarios of load."""
    network, given, costs, magnitudes, angles = _read(path)
    n, base, count = len(magnitudes), network.case.base_mva, len(scenarios.Pd)
    units, moves = network.generators.index.get_indexer(ramps.index).tolist(), ramps.to_numpy() / base
    loaded = np.flatnonzero((scenarios.Pd > 0).any(axis=0))
    schedule, limits = ca.MX.sym("schedule", len(units)), np.array([given["Pmin"], given["Pmax"]])[:, units]
    # Each list has a part for the schedule, and then those of the scenarios.
    variables, starts, bounds, rows, sides, total = [schedule], [limits.mean(axis=0)], [limits], [], [], 0
    slacks = []
    for Pd, Qd in zip(scenarios.Pd / base, scenarios.Qd / base, strict=True):
        x = [ca.MX.sym("x", size) for size in (n, n, len(costs), len(costs), len(loaded), len(units))]
        cost, own = _casadi_rows(network, given, costs, *x[:4])
        places = np.append(loaded, n + loaded), np.tile(np.arange(len(loaded)), 2)
        relief = np.append(np.ones(len(loaded)), Qd[loaded] / Pd[loaded])
        own -= ca.DM(csc_matrix((relief, places), (own.shape[0], len(loaded)))) @ x[4]
        box, ranges = _casadi_bounds(network, given | {"Pd": Pd, "Qd": Qd}, angles)
        most = np.append(Pd[loaded], np.full(len(units), np.inf))
        variables += x
        starts += [magnitudes, angles, box[:, 2 * n :].mean(axis=0), np.zeros(len(most))]
        bounds += [box, [np.zeros(len(most)), most]]
        rows += [own, x[2][units] + x[5] - schedule]
        sides += [ranges, [-moves, moves]]
        slacks += x[4:]
        total += cost / count
    x, slack, price = ca.vertcat(*variables), ca.vertcat(*slacks), shed_price * base / count
    problem = {"x": x, "f": total + price * ca.sum1(slack), "g": ca.vertcat(*rows)}
    found = _casadi_solved(problem, expand, np.concatenate(starts), np.hstack(bounds), np.hstack(sides))
    # IPOPT relaxes each bound by 1e-8, and at this price a slack below zero would earn a visible sum.
    return float(ca.Function("cost", [x], [total + price * ca.sum1(ca.fmax(slack, 0))])(found["x"]))
