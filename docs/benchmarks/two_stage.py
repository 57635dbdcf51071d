"""The forms in which a two-stage benchmark is built, by graphopt and by its peers.

A problem makes its data when it is constructed, so a timed call to a form holds only building and solving.
"""

import casadi as ca
import numpy as np
import pyomo.environ as pyo
from pyomo.common.gc_manager import PauseGC

from graphopt import ModelGraph

TOLERANCE = 1e-8
# The problems are well scaled, and MUMPS is faster on them without its own scaling and matching.
IPOPT_OPTIONS = {"tol": TOLERANCE, "mumps_pivot_order": 6, "mumps_permuting_scaling": 0, "mumps_scaling": 0}


class TwoStage:
    """min first_cost(x) + the mean of the scenarios' costs, with x the first stage and y a scenario's own.

    A problem sets `data`, arrays by name with a row for each scenario, and `first` and `own`, the
    (start, lower, upper) of x and y. It writes its scenario twice: in `add_scenario` and `casadi_scenario`.
    """

    #: IPOPT's count in the last CasADi solve.
    iterations = None
    ipopt_options = IPOPT_OPTIONS

    def first_cost(self, x):
        return 0

    def casadi_first_rows(self, x):
        """The first stage's constraints, as a list of (body, lower, upper)."""
        return []

    def add_scenario(self, block, x, **data):
        """Write a scenario's variables and constraints into a Pyomo block, and return its cost."""
        raise NotImplementedError

    def casadi_scenario(self, x, y, **data):
        """A scenario's cost and its list of (body, lower, upper). Each datum is a column, in C order."""
        raise NotImplementedError

    @property
    def count(self):
        return len(next(iter(self.data.values())))

    @property
    def variables(self):
        return len(self.first[0]) + self.count * len(self.own[0])

    def template(self):
        """A graph made with `add_scenarios`."""
        graph, m = ModelGraph(), pyo.ConcreteModel()
        master = graph.add_node("master")
        master.cost = pyo.Objective(expr=self._add_first_stage(master))
        for name, rows in self.data.items():
            m.add_component(name, pyo.Param(*map(range, rows.shape[1:]), mutable=True, initialize=1))
        m.x = self._copies()
        m.cost = pyo.Objective(
            expr=self.add_scenario(m, m.x, **{name: m.component(name) for name in self.data})
        )
        graph.add_scenarios("scenario", m, self.data, {"x": master.x}, np.full(self.count, 1 / self.count))
        return graph

    def nodes(self):
        """A graph made with `add_node`, from a fresh Pyomo model for each scenario."""
        graph = ModelGraph()
        master = graph.add_node("master")
        master.cost = pyo.Objective(expr=self._add_first_stage(master))
        with PauseGC():
            for index, data in enumerate(self._plain_data()):
                m = graph.add_node(f"scenario{index}", pyo.ConcreteModel())
                m.x = self._copies()
                m.cost = pyo.Objective(expr=self.add_scenario(m, m.x, **data) / self.count)
                graph.link_equal(m.x, master.x)
        return graph

    def plain(self):
        """The extensive form, as one Pyomo model."""
        with PauseGC():
            m = pyo.ConcreteModel()
            first_cost = self._add_first_stage(m)
            m.scenario = pyo.Block(range(self.count))
            costs = [
                self.add_scenario(m.scenario[n], m.x, **data) for n, data in enumerate(self._plain_data())
            ]
            m.cost = pyo.Objective(expr=first_cost + sum(costs) / self.count)
        return m

    def pyomo(self, tee=False):
        """The objective of the extensive form, by the ipopt program on PATH."""
        with PauseGC():
            m = self.plain()
            result = pyo.SolverFactory("ipopt").solve(m, options=self.ipopt_options, tee=tee)
            pyo.assert_optimal_termination(result)
            return pyo.value(m.cost)

    def casadi_sx(self):
        """The objective by CasADi, with every scenario expanded into one SX graph."""
        return self._casadi(ca.SX)

    def casadi_mapped(self):
        """The objective by CasADi, with the scenario's function mapped in an MX graph."""
        return self._casadi(ca.MX)

    def casadi_blockwise(self):
        """As `casadi_mapped`, but with one scenario's derivatives mapped and assembled by hand.

        This is an expert's form. It spares CasADi from colouring the whole problem's dense rows.
        """
        return self._casadi(ca.MX, blockwise=True)

    def _add_first_stage(self, block):
        start, lower, upper = np.array(self.first, float).tolist()
        block.x = pyo.Var(range(len(start)), initialize=start, bounds=lambda _, i: (lower[i], upper[i]))
        return self.first_cost(block.x)

    def _copies(self):
        return pyo.Var(range(len(self.first[0])), initialize=list(map(float, self.first[0])))

    def _plain_data(self):
        """Each scenario's data as Python floats, on which Pyomo is faster than on NumPy's."""

        def plain(row):
            return (
                dict(zip(np.ndindex(row.shape), row.ravel().tolist(), strict=True))
                if row.ndim > 1
                else row.tolist()
            )

        for index in range(self.count):
            yield {name: plain(rows[index]) for name, rows in self.data.items()}

    def own_upper(self):
        """The upper bounds of y, with a row for each scenario."""
        return np.tile(self.own[2], (self.count, 1))

    def _casadi(self, symbol, blockwise=False):
        count = self.count
        x, y = ca.SX.sym("x", len(self.first[0])), ca.SX.sym("y", len(self.own[0]))
        data = {name: ca.SX.sym(name, rows[0].size) for name, rows in self.data.items()}
        cost, rows = self.casadi_scenario(x, y, **data)
        body, lower, upper = _stacked(rows)
        scenario = ca.Function("scenario", [x, y, ca.vertcat(*data.values())], [cost, body], {"cse": True})
        first_body, first_lower, first_upper = _stacked(self.casadi_first_rows(x))
        first = ca.Function("first", [x], [ca.SX(self.first_cost(x)), first_body])
        table = ca.DM(np.hstack([rows.reshape(count, -1) for rows in self.data.values()]).T)

        unknowns = symbol.sym("unknowns", self.variables)
        shared, own = ca.vertsplit(unknowns, [0, x.numel(), self.variables])
        costs, bodies = scenario.map(count)(shared, ca.reshape(own, -1, count), table)
        first_cost, first_body = first(shared)
        nlp = {"x": unknowns, "f": first_cost + ca.sum2(costs) / count, "g": ca.veccat(first_body, bodies)}
        # The gradient of the Lagrangian serves only for the multipliers of parameters.
        options = {"no_nlp_grad": True, "calc_lam_p": False, "print_time": False, "error_on_fail": True}
        options["ipopt"] = self.ipopt_options | {"print_level": 0, "sb": "yes"}
        if blockwise:
            options |= _blockwise_derivatives(nlp, first, scenario, shared, own, table)
        solver = ca.nlpsol("solver", "ipopt", nlp, options)
        result = solver(
            x0=np.r_[self.first[0], np.tile(self.own[0], count)],
            lbx=np.r_[self.first[1], np.tile(self.own[1], count)],
            ubx=np.r_[self.first[2], self.own_upper().ravel()],
            lbg=np.r_[first_lower, np.tile(lower, count)],
            ubg=np.r_[first_upper, np.tile(upper, count)],
        )
        self.iterations = solver.stats()["iter_count"]
        return float(result["f"])


def _blockwise_derivatives(nlp, first, scenario, shared, own, table):
    """The options `jac_g` and `hess_lag`, as sums over the first stage and the scenarios."""
    count, n_shared, n_own = table.size2(), scenario.numel_in(0), scenario.numel_in(1)
    n_first_rows, n_rows = first.numel_out(1), scenario.numel_out(1)
    weight, duals = ca.MX.sym("weight"), ca.MX.sym("duals", nlp["g"].numel())
    first_duals, own_duals = ca.vertsplit(duals, [0, n_first_rows, duals.numel()])
    lanes = np.arange(count)[:, None]
    own_columns = np.hstack([np.arange(n_shared) + 0 * lanes, n_shared + np.arange(n_own) + n_own * lanes])
    parts = [
        (first, [shared], [weight, first_duals], np.arange(n_first_rows)[None], own_columns[:1, :n_shared]),
        (
            scenario,
            [shared, ca.reshape(own, -1, count), table],
            [weight / count, ca.reshape(own_duals, -1, count)],
            n_first_rows + np.arange(n_rows) + n_rows * lanes,
            own_columns,
        ),
    ]
    jacobians, hessians = [], []
    for function, arguments, multipliers, rows, columns in parts:
        inputs = function.sx_in()
        (cost, body), variables = function(*inputs), ca.vertcat(*inputs[:2])
        factors = [ca.SX.sym("weight"), ca.SX.sym("duals", body.numel())]
        hessian = ca.triu(ca.hessian(factors[0] * cost + ca.dot(factors[1], body), variables)[0])
        for entries, matrix, symbols, values, places in (
            (jacobians, ca.jacobian(body, variables), inputs, arguments, rows),
            (hessians, hessian, inputs + factors, arguments + multipliers, columns),
        ):
            if matrix.nnz():
                local = ca.Function("local", symbols, [ca.vec(matrix.nz[:])], {"cse": True})
                i, j = matrix.sparsity().get_triplet()
                entries.append((places[:, i], columns[:, j], local.map(len(columns))(*values)))
    x, p = nlp["x"], ca.MX.sym("p", 0)
    return {
        "jac_g": ca.Function("jac_g", [x, p], [nlp["g"], _summed(jacobians, duals.numel(), x.numel())]),
        "hess_lag": ca.Function("hess_lag", [x, p, weight, duals], [_summed(hessians, x.numel(), x.numel())]),
    }


def _summed(entries, height, width):
    """The sparse matrix of some (rows, columns, values), with repeated places added up."""
    keys = np.concatenate([(columns * height + rows).ravel() for rows, columns, _ in entries])
    places, slots = np.unique(keys, return_inverse=True)
    starts = np.searchsorted(places, height * np.arange(width + 1))
    pattern = ca.Sparsity(height, width, starts.tolist(), (places % height).tolist())
    adder = ca.DM(ca.Sparsity(len(places), len(keys), list(range(len(keys) + 1)), slots.tolist()), 1)
    return ca.MX(pattern, adder @ ca.veccat(*(values for *_, values in entries)))


def _stacked(rows):
    lower, upper = (
        np.concatenate([[], *(np.broadcast_to(row[side], row[0].numel()) for row in rows)]) for side in (1, 2)
    )
    return ca.vertcat(ca.SX(0, 1), *(ca.vec(row[0]) for row in rows)), lower, upper


def ranges(*groups):
    """The (start, lower, upper) arrays of groups of variables, each given as (size, start, lower, upper)."""
    return tuple(
        np.concatenate([np.broadcast_to(group[part], group[0]) for group in groups], dtype=float)
        for part in (1, 2, 3)
    )
