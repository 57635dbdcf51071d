"""Subgraphs, indexed nodes, named links, queries and topology."""

import networkx as nx
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from known_problems import farmer
from pyomo.core.expr import identify_variables
from random_graphs import nested_graph

from graphopt import ModelError, ModelGraph


def pulled(node, target):
    node.x = pyo.Var()
    node.cost = pyo.Objective(expr=(node.x - target) ** 2)


@pytest.fixture
def plant():
    """Four nodes that want 0, 1, 2 and 9. All but the last are tied together."""
    graph = ModelGraph()
    area = graph.add_subgraph("area")
    units = area.add_subgraph("line").add_nodes("unit", range(2), rule=pulled)
    pulled(tank := area.add_node("tank"), 2)
    pulled(market := graph.add_node("market"), 9)
    graph["area.line"].link(units[0].x - units[1].x == 0, name="same")
    area.link({"feed": units[1].x - tank.x == 0}, name="pipes")
    graph.link(market.x - tank.x <= 4, name="cap")
    return graph


def test_a_graph_a_subgraph_and_a_node_each_solve(plant):
    assert plant["area.line"].solve().objective == pytest.approx(0.5)
    assert plant["area"].solve().value(plant["area.tank"].x) == pytest.approx(1)
    assert plant.induced("market").solve().value(plant["market"].x) == pytest.approx(9)
    solution = plant.solve()
    assert solution.value(plant["area.line.unit"][:].x) == pytest.approx([2, 2])
    assert solution.dual([plant["cap"], plant["area.pipes"]["feed"]]) == pytest.approx([-6, 6])
    assert plant.flatten().area.line.unit[1].x.name == "area.line.unit[1].x"


def test_a_subgraphs_objective_replaces_its_nodes_alone(plant):
    plant["area"].set_objective((plant["area.tank"].x - 3) ** 2)
    assert plant.solve().objective == pytest.approx(2)
    assert plant["area.line"].solve().objective == pytest.approx(0.5)
    plant["area"].set_objective(-plant["area.tank"].x, pyo.maximize)
    with pytest.raises(ModelError, match=r"objective area\.objective maximises and node market minimises"):
        plant.solve()


def test_queries(plant):
    counts = {
        "nodes": (1, 4),
        "links": (1, 3),
        "subgraphs": (1, 2),
        "variables": (1, 4),
        "constraints": (0, 0),
    }
    for kind, expected in counts.items():
        assert (getattr(plant, f"num_local_{kind}"), getattr(plant, f"num_{kind}")) == expected
        assert (len(getattr(plant, f"local_{kind}")), len(getattr(plant, f"all_{kind}"))) == expected
    assert plant.all_subgraphs == [plant.subgraphs["area"], plant["area"]["line"]]
    assert plant.node_of(plant["area.tank"].x) is plant["area"].nodes["tank"]
    assert "area.line.unit[0]" in plant and "tank" not in plant
    harvests = farmer("template").graph
    assert (harvests.num_nodes, harvests.num_scenario_sets, len(harvests.all_nodes)) == (4, 1, 1)


def test_the_summary_counts_all_below_each_line(plant):
    plant.add_nodes("<b>", range(50), rule=pulled)
    lines = [line.split() for line in str(plant.summary()).splitlines()]
    assert lines[:2] == [["nodes", "links", "variables", "constraints"], ["graph", "54", "3", "54", "0"]]
    assert ["area/", "3", "2", "3", "0"] in lines and len(lines) < 20
    assert "&lt;b&gt;[0]" in plant._repr_html_() and "<b>" not in plant._repr_html_()


def failing_rule(node, index):
    pulled(node, 1 / index)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda g, other: g.link([g["market"].x >= 0, g["market"].x == other.x]), "not a variable on a node"),
        (lambda g, _: g["area"].link(g["market"].x == g["area.tank"].x), "Add it to a graph above"),
        (lambda g, _: g.add_node("market"), "already has a node named market"),
        (lambda g, _: g.add_nodes("area", range(2)), "already has a subgraph named area"),
        (lambda g, _: g["area.line"].add_node("unit[1]"), r"already has a node named unit\[1\]"),
        (lambda g, _: g.add_node("area.tank"), "seem to be in the subgraph area"),
        (lambda g, _: g.link(g["market"].x >= 20, name="cap"), "already has a link named cap"),
        (lambda g, _: g.add_nodes("more", 3), "need index sets"),
        (lambda g, _: g.add_nodes("more", [1, 0], rule=failing_rule), "division by zero"),
        (lambda g, _: g["area.line"].add_subgraph("all", g), "cycle of subgraphs"),
        (lambda g, _: g.add_subgraph("self", g), "cycle of subgraphs"),
        (lambda g, _: g.add_subgraph("again", g["area.line"]), "already a subgraph"),
        (lambda g, _: g.add_subgraph("shared", g.induced("market")), "shares the node market"),
        (lambda g, other: g.remove("cap", other), "not a node, a link"),
        (lambda g, _: g.remove("market", "nothing"), "nothing named nothing"),
        (lambda g, _: g.partition({"market": 0}), "area.tank is in no part"),
        (lambda g, _: g.partition([["market", g["area"]], ["area.tank"]]), "area.tank is in two parts"),
        (lambda g, _: g.partition(5), "from 1 to 4"),
    ],
)
def test_a_refused_edit_leaves_the_graph_as_it_was(plant, edit, cause):
    pulled(other := ModelGraph().add_node("other"), 0)
    before = str(plant.summary()), plant.solve().objective
    with pytest.raises((ModelError, ZeroDivisionError), match=cause):
        edit(plant, other)
    solution = plant.solve()
    assert (str(plant.summary()), solution.objective) == pytest.approx(before)
    assert solution.compilation == "none" and "more" not in vars(plant.flatten())


def test_a_graph_can_be_adopted_with_its_links_and_grown_afterwards(plant):
    site = ModelGraph()
    assert site.add_subgraph("plant", plant) is plant is site["plant"]
    pulled(late := plant["area.line"].add_node("late"), 0)
    site.link(late.x == plant["market"].x)
    assert site.solve().value(late.x) == pytest.approx(4.5)


def test_subgraphs_nest_deeply():
    top = graph = ModelGraph()
    for level in range(150):
        pulled(graph.add_node("n"), level)
        graph = graph.add_subgraph("below")
    top.link(node.x == top["n"].x for node in top.all_nodes[1:])
    assert top.solve().value(top["n"].x) == pytest.approx(74.5)


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(0, 3))
def test_topology_agrees_with_networkx_and_with_the_links_themselves(seed, distance):
    graph = nested_graph(seed)
    topology, clique = graph.topology(), graph.to_networkx("clique")
    ends = {link: {graph.node_of(x) for x in identify_variables(link.expr)} for link in graph.all_links}
    assert all(set(topology.nodes_of(link)) == nodes for link, nodes in ends.items())
    name = topology.names[seed % topology.n_plain]
    near = set(topology.neighborhood(name, distance))
    assert near == {clique.nodes[each]["item"] for each in nx.ego_graph(clique, name, distance)}
    assert set(topology.neighbors(graph[name])) == {graph[each] for each in clique[name]}
    assert topology.induced_links(near) == [link for link, nodes in ends.items() if nodes <= near]
    assert topology.incident_links(near) == [
        link for link, nodes in ends.items() if nodes & near and nodes - near
    ]
    if not graph.scenarios:
        assert topology.expand(name, distance).all_links == topology.induced_links(near)
    bipartite, hypergraph = topology.bipartite(), topology.hypergraph()
    assert all({graph[each] for each in bipartite[link]} == nodes for link, nodes in ends.items())
    for names, links in topology.hyperedges.items():
        assert set(hypergraph[names]) == names and hypergraph.nodes[names]["links"] == links
        assert all(ends[link] == {graph[each] for each in names} for link in links if link in ends)
    assert sum(map(len, topology.hyperedges.values())) == len(ends) + len(graph.scenarios)
