"""`link_sums`, against the same links written one by one and solved by IPOPT."""

import pickle

import numpy as np
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphopt import ModelError, ModelGraph
from graphopt.solvers import IpoptSolver


def flow(here, there, conductance):
    return conductance * pyo.tanh(here - there)


class Pipes:
    """A ring with chords and loops, whose junctions balance and whose pipes are limited."""

    def __init__(self, seed, summed, count=6):
        random, graph = np.random.default_rng(seed), ModelGraph()
        self.graph, self.nodes = graph, list(graph.add_nodes("junction", range(count)).values())
        for node, price in zip(self.nodes, random.uniform(1, 5, count).tolist(), strict=True):
            node.head, node.supply = pyo.Var(initialize=0), pyo.Var(bounds=(0, None))
            node.demand = pyo.Param(mutable=True, initialize=random.uniform(0.2, 1))
            node.cost = pyo.Objective(expr=price * node.supply + node.supply**2 + node.head**2)
        starts = np.append(np.arange(count), random.integers(count, size=3))
        stops = np.append(np.roll(np.arange(count), 1), random.integers(count, size=3))
        conductances = random.uniform(1, 2, len(starts))
        pipes = [[self.nodes[at].head for at in end] for end in (starts, stops)] + [conductances]
        demands = {at: node.demand for at, node in enumerate(self.nodes)}
        if summed:
            terms = [
                (range(count), lambda supply: supply, [node.supply for node in self.nodes]),
                (stops, flow, *pipes),
                (starts, lambda *pipe: -flow(*pipe), *pipes),
            ]
            self.balances = graph.link_sums("balance", terms, equals=demands)
            self.limits = graph.link_sums(
                "limit", [(range(len(starts)), flow, *pipes)], lower=-0.05, upper=0.08
            )
            return
        flows = [flow(here, there, float(number)) for here, there, number in zip(*pipes, strict=True)]
        inflows = [0] * count
        for start, stop, item in zip(starts, stops, flows, strict=True):
            inflows[start] = inflows[start] - item
            inflows[stop] = inflows[stop] + item
        self.balances = graph.link(
            {at: node.supply + inflows[at] == demands[at] for at, node in enumerate(self.nodes)}, "balance"
        )
        self.limits = graph.link({at: (-0.05, item, 0.08) for at, item in enumerate(flows)}, "limit")


def agree(ours, theirs):
    found, expected = ours.graph.solve(), theirs.graph.solve(IpoptSolver())
    assert found.objective == pytest.approx(expected.objective, rel=1e-6)
    assert found.dual(ours.balances) == pytest.approx(expected.dual(theirs.balances), abs=1e-4)
    return found


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_the_optimum_and_the_duals_are_those_of_plain_links(seed):
    ours = Pipes(seed, True)
    objective = agree(ours, Pipes(seed, False)).objective
    for link, node in zip(ours.balances.values(), ours.nodes, strict=True):
        assert link.equality and pyo.value(link.body) == pytest.approx(node.demand.value, abs=1e-6)
    graph = Pipes(seed, True).graph
    for other in (
        graph.partition(2),
        graph.aggregate(),
        graph.copy(),
        ModelGraph.from_model(graph.flatten(copy=True)),
    ):
        assert other.solve().objective == pytest.approx(objective, rel=1e-6)


def test_no_edit_is_missed():
    def tighten(pipes):
        pipes.limits[0].set_value(pipes.nodes[0].head - pipes.nodes[1].head == 0.01)

    both = Pipes(1, True), Pipes(1, False)
    last = agree(*both).objective
    for edit, compilation in (
        (lambda pipes: pipes.nodes[2].demand.set_value(3.0), "none"),
        (tighten, "full"),
        (lambda pipes: [pipes.limits[at].deactivate() for at in range(1, 9)], "full"),
        (lambda pipes: pipes.graph.remove(pipes.limits[0]), "full"),
        (lambda pipes: [pipes.limits[at].activate() for at in range(1, 9)], "full"),
    ):
        for pipes in both:
            edit(pipes)
            pipes.graph["balance"].pprint()
        found = agree(*both)
        assert found.compilation == compilation and abs(found.objective - last) > 1e-4
        last = found.objective


def test_copies_are_independent():
    pipes = Pipes(0, True)
    copies, objective = (
        (pipes.graph.copy(), pickle.loads(pickle.dumps(pipes.graph))),
        pipes.graph.solve().objective,
    )
    pipes.nodes[0].demand = 9
    for graph in copies:
        assert graph.solve().objective == pytest.approx(objective)
        graph["junction[0]"].demand = 9
        assert graph.solve().objective == pytest.approx(pipes.graph.solve().objective)


def test_the_topology_is_that_of_plain_links():
    ours, theirs = (Pipes(3, summed).graph.topology().ends for summed in (True, False))
    assert ours == theirs


@pytest.mark.parametrize("solver", [None, "appsi_highs"])
def test_a_formula_may_name_variables_parameters_and_expressions(solver):
    graph = ModelGraph()
    hub, units = graph.add_node("hub"), graph.add_node("units")
    hub.size, hub.margin = pyo.Var(), pyo.Expression(expr=1.0)
    units.output, units.weight = pyo.Var("ab", bounds=(2, 5)), pyo.Param("ab", mutable=True, initialize=2)
    hub.cost = pyo.Objective(expr=hub.size)
    term = (
        ["a", "b"],
        lambda output, weight: weight * output + hub.margin - hub.size,
        units.output,
        units.weight,
    )
    graph.link_sums("fits", [term], upper={"a": 0, "b": -1})
    assert graph.solve(solver).objective == pytest.approx(6)
    hub.margin, units.weight["b"] = 3.0, 4
    assert graph.solve(solver).objective == pytest.approx(12)


def test_bad_input_leaves_the_graph_as_it_was():
    graph, stranger = (pipes := Pipes(0, True)).graph, Pipes(0, True).nodes[0].head
    heads, count = [node.head for node in pipes.nodes[:2]], graph.num_links
    for cause, term, bounds in (
        ("either equals", ([0, 1], abs, heads), {}),
        (r"must be \(keys", (heads, heads), {"upper": 1}),
        ("lengths 2", ([0], abs, heads), {"upper": 1}),
        ("sequences", ([0, 1], flow, heads, heads, 2.0), {"upper": 1}),
        ("only variables in its column 1", ([0, 1], abs, [heads[0], 1.0]), {"upper": 1}),
        ("must give an expression", ([0, 1], lambda head: head <= 1, heads), {"upper": 1}),
        ("not a variable on a node", ([0], abs, [stranger]), {"upper": 1}),
        ("not a variable on a node", ([0, 1], lambda head: head * stranger, heads), {"upper": 1}),
        ("no bound for the key 1", ([0, 1], abs, heads), {"upper": {0: 1}}),
        ("the key 2, but no term", ([0, 1], abs, heads), {"equals": {0: 1, 1: 1, 2: 1}}),
        ("They have no values", ([0, 1], lambda x, w: x * pyo.value(w), heads, [2, 3]), {"upper": 1}),
        ("another order", ([0, 1], lambda x, w: x * w, heads, {1: 2, 0: 3}), {"upper": 1}),
        ("bounds 2 and 1", ([0, 1], abs, heads), {"lower": 2, "upper": 1}),
        ("bounds None and None", ([0, 1], abs, heads), {"equals": {0: 1, 1: None}}),
        ("must be a number", ([0, 1], abs, heads), {"lower": heads[0]}),
    ):
        with pytest.raises(ModelError, match=cause):
            graph.link_sums("new", [term], **bounds)
    assert graph.num_links == count and "new" not in graph
    graph.link_sums("new", [([0, 1], flow, heads, heads[::-1], [1.0, np.nan])], upper=1)
    with pytest.raises(ModelError, match=r"new\[1\].*NaN"):
        graph.solve()


@pytest.mark.parametrize("accessor", ["lb", "ub", "equality", "body", "lower", "upper", "slack", "__call__"])
def test_whichever_accessor_comes_first_agrees_with_a_plain_link(accessor):
    def first_look(pipes):
        pipes.nodes[0].head.value = 0.3
        found = getattr(pipes.limits[0], accessor)
        return pyo.value(found() if callable(found) else found)

    assert first_look(Pipes(2, True)) == pytest.approx(first_look(Pipes(2, False)))


def test_an_expression_first_made_in_a_copy_reads_the_copys_variables():
    pipes = Pipes(2, True)
    twin = pipes.graph.copy()
    twin.twin_of(pipes.nodes[0].head).value = 0.3
    plain = Pipes(2, False)
    plain.nodes[0].head.value = 0.3
    assert twin["limit"][0]() == pytest.approx(plain.limits[0]()) != pipes.limits[0]()
