"""The blocks that the Pyomo plug-in finds change neither values nor duals."""

import io
import re

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.dae import ContinuousSet, DerivativeVar, Integral

import graphopt.plugin  # noqa: F401

SCENARIOS, HOURS = 40, 6


def blocks_found(model, solver=None, **options):
    solver, log = solver or pyo.SolverFactory("graphopt"), io.StringIO()
    pyo.assert_optimal_termination(solver.solve(model, tee=log, options=options))
    return int(found[1]) if (found := re.search(r"in (\d+) blocks", log.getvalue())) else 0


def two_stage(form, seed=0):
    """A capacity, and scenarios in which a store is run. It is strictly convex."""
    rng, m = np.random.default_rng(seed), pyo.ConcreteModel()
    m.dual, m.rc = pyo.Suffix(direction=pyo.Suffix.IMPORT), pyo.Suffix(direction=pyo.Suffix.IMPORT)
    m.size, m.price = pyo.Var(bounds=(0, 9), initialize=1), pyo.Var(initialize=0.5)
    m.price.fix()
    m.all, m.rows = pyo.VarList(), pyo.ConstraintList()
    m.group = pyo.Block()
    m.group.scenario = pyo.Block(range(SCENARIOS))
    costs, totals, previous = [m.size**2], [], m.size
    for block in m.group.scenario.values():
        if form.startswith("flat"):
            own, rows = [m.all.add() for _ in range(HOURS + 1)], m.rows
        else:
            block.x, block.rows = pyo.Var(range(HOURS + 1)), pyo.ConstraintList()
            own, rows = list(block.x.values()), block.rows
        size, copy, flows = m.size, own[0], own[1:]
        if form == "copies":
            m.rows.add(copy == m.size)
            size = copy
        elif form == "chain of copies":
            m.rows.add(copy == previous)
            size = previous = copy
        elif form == "flat with a shared term":
            # The row looks like a mere copy, and its term is needed elsewhere.
            negated = -copy
            rows.add((m.size + negated, 0))
            rows.add(pyo.exp(negated) + flows[1] <= 1.2)
            size = copy
        else:
            costs.append((copy - m.price * m.size) ** 2 / SCENARIOS)
            rows.add(copy + flows[0] >= -5)
        for flow, demand in zip(flows, rng.uniform(0, 3, HOURS).tolist(), strict=True):
            flow.setlb(0.3)
            rows.add(flow + 0.1 * flow**2 <= size)
            costs.append(m.price * (flow - demand) ** 2 / SCENARIOS)
        rows.add(sum(flows) <= 4)
        totals.append(flows[0])
    m.mean = pyo.Constraint(expr=sum(totals) / SCENARIOS <= 0.4)
    m.gain = pyo.Objective(expr=-sum(costs), sense=pyo.maximize)
    return m


def numbers(m):
    variables = [item for item in m.component_data_objects(pyo.Var) if not item.fixed]
    rows = m.component_data_objects(pyo.Constraint)
    return [*(item.value for item in variables), *map(m.rc.get, variables), *map(m.dual.get, rows)]


@pytest.mark.parametrize(
    ("seed", "form"),
    list(enumerate(["nested", "copies", "chain of copies", "flat", "flat with a shared term"])),
)
def test_scenarios_are_found_however_they_are_written(form, seed):
    split, whole = two_stage(form, seed), two_stage(form, seed)
    assert blocks_found(split, tol=1e-10) == SCENARIOS
    assert blocks_found(whole, tol=1e-10, structure="no") == 0
    assert numbers(split) == pytest.approx(numbers(whole), abs=2e-5)
    assert split.dual[split.mean] > 0.01


def test_the_blocks_follow_what_is_fixed():
    m, solver = two_stage("copies"), pyo.SolverFactory("graphopt")
    m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    m.scaling_factor[m.mean] = 10
    for fixed in True, False:
        m.size.fixed, m.size.value = fixed, 0.9
        whole = m.clone()
        # One limit is only just active, so after a warm start the error falls with the root of `tol`.
        assert blocks_found(m, solver, tol=1e-11) == SCENARIOS
        blocks_found(whole, tol=1e-11, structure="no")
        assert numbers(m) == pytest.approx(numbers(whole), abs=2e-5)


def test_a_long_horizon_is_cut_in_time():
    """With x' = u and the cost ∫ x² + u² over one second, the least cost from x = 1 is tanh 1."""
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 1))
    m.x, m.u = pyo.Var(m.t), pyo.Var(m.t)
    m.dx = DerivativeVar(m.x)
    m.moves = pyo.Constraint(m.t, rule=lambda m, t: m.dx[t] == m.u[t])
    m.x[0].fix(1)
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, nfe=3400)
    m.effort = Integral(m.t, wrt=m.t, rule=lambda m, t: m.x[t] ** 2 + m.u[t] ** 2)
    m.cost = pyo.Objective(expr=m.effort)
    assert blocks_found(m) > 30
    assert pyo.value(m.cost) == pytest.approx(np.tanh(1), rel=1e-3)


def test_lone_variables_are_not_made_blocks():
    m = pyo.ConcreteModel()
    m.x = pyo.Var(range(300))
    m.total = pyo.Constraint(expr=sum(m.x.values()) == 300)
    m.cost = pyo.Objective(expr=sum(item**2 for item in m.x.values()))
    assert blocks_found(m) == 0 and pyo.value(m.cost) == pytest.approx(300)


def test_a_mesh_stays_in_one_piece():
    m, side = pyo.ConcreteModel(), range(16)
    m.row = pyo.Block(side)
    for block in m.row.values():
        block.u = pyo.Var(side)
    u = {(i, j): m.row[i].u[j] for i in side for j in side}
    around = (1, 0), (-1, 0), (0, 1), (0, -1)
    m.heat = pyo.Constraint(
        side, side, rule=lambda _, i, j: 4 * u[i, j] == sum(u.get((i + a, j + b), 1) for a, b in around)
    )
    assert blocks_found(m) == 0
    assert [item.value for item in u.values()] == pytest.approx([1] * len(u))
