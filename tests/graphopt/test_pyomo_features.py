"""Less common but legal Pyomo."""

import numpy as np
import pyomo.environ as pyo
import pytest
from checks import kkt_error
from collection import flat_with_duals
from known_problems import SOLVERS, farmer
from pyomo.core.base.matrix_constraint import MatrixConstraint
from pyomo.dae import ContinuousSet, DerivativeVar
from pyomo.gdp import Disjunction

from graphopt import ModelError, ModelGraph
from graphopt.solvers import Point, SchurSolver


@pytest.fixture
def single():
    graph = ModelGraph()
    node = graph.add_node("a")
    node.x = pyo.Var(bounds=(-9, 9), initialize=1)
    node.cost = pyo.Objective(expr=(node.x - 2) ** 2)
    return graph, node


def in_a_matrix(node):
    node.row = MatrixConstraint([1.0], [0], [0, 1], [3.0], [None], [node.x])


def referenced_from_an_inactive_block(node):
    node.off = pyo.Block()
    node.off.row = pyo.Constraint(expr=node.x >= 3)
    node.off.deactivate()
    node.row = pyo.Reference(node.off.row)


def in_a_transformed_disjunction(node):
    node.either = Disjunction(expr=[[node.x <= 0], [node.x >= 3]])
    pyo.TransformationFactory("gdp.bigm").apply_to(node)
    for disjunct, chosen in zip(node.either.disjuncts, (0, 1), strict=True):
        disjunct.binary_indicator_var.fix(chosen)


@pytest.mark.parametrize(
    "state", [in_a_matrix, referenced_from_an_inactive_block, in_a_transformed_disjunction]
)
def test_a_constraint_holds_however_it_is_stated(single, state):
    graph, node = single
    state(node)
    assert graph.solve().value(node.x) == pytest.approx(3)


def test_a_discretised_differential_equation():
    graph, m = ModelGraph(), pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 1))
    m.y = pyo.Var(m.t)
    m.rate = DerivativeVar(m.y)
    m.decay = pyo.Constraint(m.t, rule=lambda m, t: m.rate[t] == -m.y[t])
    pyo.TransformationFactory("dae.collocation").apply_to(m, nfe=5, ncp=3)
    m.y[0].fix(1)
    graph.add_node("decay", m)
    assert graph.solve().value(m.y[1]) == pytest.approx(np.exp(-1))


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_zero_parameter_under_a_root(solver):
    graph, template = ModelGraph(), pyo.ConcreteModel()
    template.on, template.x = pyo.Param(mutable=True, initialize=1), pyo.Var(bounds=(1, 5))
    template.cost = pyo.Objective(expr=(template.on * template.x**2) ** 0.6 + template.x)
    graph.add_scenarios("unit", template, {"on": [1, 0]})
    assert graph.solve(solver()).objective == pytest.approx(3)


def test_scenarios_whose_indices_come_in_different_orders():
    def build(number):
        m = pyo.ConcreteModel()
        m.x = pyo.Var(["A", "B"][:: 1 - 2 * number])
        m.cost = pyo.Objective(expr=sum({"A": 1.5, "B": 10.5}[name] * m.x[name] for name in m.x))
        return m

    graph = ModelGraph()
    node = graph.add_node("a")
    node.x = pyo.Var(["A", "B"], bounds={"A": (1, 1), "B": (5, 5)})
    scenarios = graph.add_scenarios("s", build, links={"x": node.x}, count=2)
    solution = graph.solve()
    assert (solution.objective, *solution.value(scenarios["x[A]"])) == pytest.approx((108, 1, 1))


@pytest.mark.parametrize("as_function", [False, True])
def test_new_starting_values_replace_the_last_solution(as_function):
    def build(_=None):
        m = pyo.ConcreteModel()
        m.y = pyo.Var()
        m.cost = pyo.Objective(expr=(m.y**2 - 1) ** 2)
        return m

    graph = ModelGraph()
    scenarios = graph.add_scenarios("s", build if as_function else build(), {"y": [2]})
    assert graph.solve().value(scenarios["y"]) == pytest.approx([1])
    scenarios.set_data(y=[-2])
    assert graph.solve().value(scenarios["y"]) == pytest.approx([-1])


def test_iterators_stand_for_lists(single):
    graph, node = single
    node.v = pyo.Var(range(2))
    node.rows = pyo.Constraint(range(2), rule=lambda n, i: n.v[i] == i)
    solution = graph.solve()
    assert solution.value(node.v.values()) == pytest.approx([0, 1])
    assert solution.dual(node.rows.values()) == pytest.approx([0, 0])


def test_the_view_shows_the_nodes_own_components(single):
    graph, node = single
    assert graph.flatten().a.x is node.x


def test_a_refused_edit_changes_nothing(single):
    graph, node = single
    node.u, node.v = pyo.Var([1, 2], "abc"), pyo.Var("abc", [1, 2])
    graph.set_objective((node.x - 4) ** 2)
    for edit, cause in [
        (lambda: graph.set_objective(node.x >= 1), "scalar expression"),
        (lambda: graph.set_objective(node.u), "scalar expression"),
        (lambda: graph.link([node.x == 1, node.x > 3]), "strict"),
        (lambda: graph.link_equal(node.u, node.v), "shapes"),
        (lambda: graph.add_scenarios("s", pyo.AbstractModel(), count=2), "ConcreteModel"),
        (lambda: graph.add_scenarios("s", pyo.ConcreteModel(), count=2.5), "whole number"),
        (lambda: graph.add_scenarios("s", pyo.ConcreteModel(), [1, 2]), "dictionaries"),
    ]:
        with pytest.raises(ModelError, match=cause):
            edit()
    assert graph.solve().value(node.x) == pytest.approx(4)


@pytest.mark.parametrize("as_template", [False, True])
def test_units(as_template):
    m, units = pyo.ConcreteModel(), pyo.units
    m.flow, m.power = pyo.Var(units=units.kg / units.s), pyo.Var(units=units.kW, bounds=(0, 2 * units.MW))
    m.heat = pyo.Param(mutable=True, initialize=4000, units=units.J / units.kg)
    m.balance = pyo.Constraint(expr=m.power == units.convert(m.heat * m.flow, units.kW))
    m.most = pyo.Objective(expr=m.flow, sense=pyo.maximize)
    graph = ModelGraph()
    flow = graph.add_scenarios("s", m, count=1)["flow"] if as_template else graph.add_node("n", m).flow
    assert graph.solve().value(flow) == pytest.approx(500)


def tiny_and_huge(scaled):
    """Its optima are (2e-9, 3e9) and (3e-9, 2e9)."""
    m = pyo.ConcreteModel()
    m.x, m.y = pyo.Var(bounds=(0, None), initialize=1e-9), pyo.Var(initialize=2e9)
    m.product = pyo.Constraint(expr=1e-12 * m.x * m.y <= 6e-12)
    m.cost = pyo.Objective(expr=1e-10 * ((1e9 * m.x - 5) ** 2 + (1e-9 * m.y - 5) ** 2))
    if scaled:
        m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
        m.scaling_factor.update([(m.x, 1e9), (m.y, 1e-9), (m.product, 1e12), (m.cost, 1e10)])
    return m


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("form", ["node", "template", "split"])
def test_scaling_factors_are_used_and_the_results_are_unscaled(form, solver):
    def solved(scaled):
        m = tiny_and_huge(scaled)
        graph, x, product = ModelGraph.from_model(m, 2) if form == "split" else ModelGraph(), m.x, m.product
        if form == "node":
            graph.add_node("n", m)
        elif form == "template":
            scenarios = graph.add_scenarios("s", m, count=1)
            x, product = scenarios["x"], scenarios["product"]
        solution = graph.solve(solver(), check=False)
        found = 1e10 * solution.objective, 1e9 * solution.value(x), solution.dual(product)
        return np.hstack(found), solution

    # Along the edge x·y = 6 the cost is least where x + y = 5, with a slope of −2 by the product.
    for scaled in True, False:
        (objective, x, dual), solution = solved(scaled)
        assert (objective, x * (5 - x), dual) == pytest.approx((13, 6, -200), rel=1e-5)
        assert solution.log[-1].objective == pytest.approx(solution.objective) and solution.violation < 1e-18


def test_a_solver_sees_the_model_times_its_scaling_factors():
    class Watching(SchurSolver):
        def solve(self, nlp, monitor):
            point = Point(nlp, nlp.start)
            seen.append([*nlp.start, *point.constraints, point.objective])
            return super().solve(nlp, monitor)

    graph, seen = ModelGraph(), []
    graph.add_node("n", tiny_and_huge(scaled=True))
    graph.solve(Watching())
    assert seen[0] == pytest.approx([1, 2, 2, 25])


@pytest.mark.parametrize("style", ["nodes", "template"])
def test_scaling_linked_variables_changes_no_answer(style):
    graph = farmer(style).graph
    expected, master = graph.solve().duals_table(), graph["master"]
    master.scaling_factor = pyo.Suffix()
    for factor in 0.01, 0.1:
        master.scaling_factor.update([(master.acres, factor), (master.land, 3), (master.cost, 0.5)])
        solution = graph.solve()
        assert solution.value(master.acres) == pytest.approx([170, 80, 250])
        assert solution.duals_table().dual[0] == pytest.approx(expected.dual[0])
        assert kkt_error(*flat_with_duals(graph, solution)) < 1e-3
    assert solution.compilation == "none"
    assert graph.flatten().scaling_factor[master.land] == 3
    master.scaling_factor[master.land] = 0
    with pytest.raises(ModelError, match=r"scaling factor of constraint master\.land"):
        graph.solve()
