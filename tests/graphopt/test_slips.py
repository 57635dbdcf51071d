"""What a newcomer is likely to write either works, or gives an error that says what to write instead."""

import pandas as pd
import pyomo.environ as pyo
import pytest

from graphopt import ModelError, ModelGraph

DEMAND = pd.Series({"mon": 1.0, "tue": 2.0, "wed": 6.0})


def planning():
    graph, day = ModelGraph(), pyo.ConcreteModel()
    plant = graph.add_node("plant")
    plant.size = pyo.Var()
    day.size, day.short, day.demand = pyo.Var(), pyo.Var(), pyo.Param(mutable=True)
    day.served = pyo.Constraint(expr=day.size + day.short - day.demand == 0)
    day.cost = pyo.Objective(expr=day.short**2)
    return graph, day, graph.add_scenarios("day", day, {"demand": DEMAND}, {"size": plant.size}, 1 / 3)


def test_one_weight_serves_all_scenarios():
    graph, _, _ = planning()
    assert graph.solve().objective == pytest.approx(DEMAND.var(ddof=0))


def test_scenarios_are_read_by_their_labels():
    graph, _, days = planning()
    solution = graph.solve()
    assert solution.value(days["short"], "wed") == pytest.approx(3)
    assert solution.value(days["short"], ["tue", "mon"]) == pytest.approx([-1, -2])
    assert solution.dual(days["served"], DEMAND.index[::-1]) == pytest.approx([2, -2 / 3, -4 / 3])
    assert solution.load_scenario(days, "tue").demand.value == 2
    with pytest.raises(ModelError, match="'sun' is not among them"):
        solution.value(days["short"], "sun")


def test_a_value_needs_a_component_of_the_solve():
    graph, day, _ = planning()
    solution = graph.solve()
    with pytest.raises(ModelError, match=r"'plant\.size' is neither"):
        solution.value("plant.size")
    with pytest.raises(ModelError, match=r"scenarios\['short'\]"):
        solution.value(day.short)


@pytest.mark.parametrize(
    "write", [lambda a, x: a <= 1, lambda a, x: x <= a, lambda a, x: 2 * a, lambda a, x: x - a]
)
def test_a_component_of_all_scenarios_is_no_expression(write):
    graph, _, days = planning()
    with pytest.raises(ModelError, match=r"day\.total\('short'\)"):
        write(days["short"], graph["plant"].size)


@pytest.mark.parametrize("is_bound", [True, False])
def test_a_parameter_without_data_is_named(is_bound):
    graph, day = ModelGraph(), pyo.ConcreteModel()
    day.x, day.price, day.demand = pyo.Var(), pyo.Param(mutable=True), pyo.Param(mutable=True)
    day.served = pyo.Constraint(expr=day.price * day.x == day.demand)
    given, forgotten = ("price", "demand") if is_bound else ("demand", "price")
    graph.add_scenarios("day", day, {given: [1, 2]})
    with pytest.raises(ModelError, match=f"has no value: {forgotten}$"):
        graph.solve()


def test_a_generator_of_links_can_be_removed():
    graph, _, _ = planning()
    links = graph.link(graph["plant"].size <= limit for limit in (1, 2, 5))
    graph.remove(link for link in links if link.ub < 3)
    assert graph.links == links[2:]
