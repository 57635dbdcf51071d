"""Graphs that share another's nodes and links, and group them otherwise."""

from collections.abc import Hashable, Iterable
from numbers import Integral, Number
from typing import Any

import numpy as np
import pyomo.environ as pyo

from ...compile.reading.contents import Contents, Holder
from ...errors import ModelError
from ...io.labels import labels_of
from ..store.components import attach
from ..store.editing import check_name
from ..store.graph_data import GraphData
from ..store.origins import Derived
from .partitioning import balanced_labels
from .topology import Topology


def part_name(label: Hashable) -> str:
    """Return the name of the node or the subgraph for a user's label."""
    return label if isinstance(label, str) else f"part{label}"


def node_labels(topology: Topology, parts: Any, imbalance: float) -> list[Hashable]:
    """Return a label for each plain node, from `parts` in any form that `ModelGraph.partition` takes."""
    nodes = topology.nodes[: topology.n_plain]
    if isinstance(parts, Number):
        sizes = np.array(
            [len(held.variables) + len(held.constraints) for held in map(Contents, nodes)], float
        )
        return list(balanced_labels(topology.incidence[:, : len(nodes)], sizes, parts, imbalance).tolist())  # type: ignore[arg-type]
    if callable(parts):
        return list(map(parts, nodes))
    if not isinstance(parts, Iterable) or isinstance(parts, str):
        raise ModelError(
            f"A partition is a number of parts, labels, a function or lists of nodes, not {parts!r}"
        )
    listed = list(parts)
    if isinstance(labels_of(parts), list):
        pairs = list(parts.items())  # type: ignore[attr-defined]
    elif all(label is None or isinstance(label, Integral | str) for label in listed):
        if len(listed) != len(nodes):
            raise ModelError(f"The graph has {len(nodes)} nodes, and {len(listed)} labels were given")
        return listed
    else:
        pairs = [(members, label) for label, members in enumerate(listed)]
    labels: dict[int, Hashable] = {}
    for members, label in pairs:
        for number in topology.numbers(members):
            if labels.setdefault(number, label) != label:
                raise ModelError(f"The node {topology.names[number]} is in two parts")
    for number in range(len(nodes)):
        if number not in labels:
            raise ModelError(
                f"The node {topology.names[number]} is in no part. A label of None leaves it at the top."
            )
    return [labels[number] for number in range(len(nodes))]


def partitioned(source: GraphData, topology: Topology, labels: list[Hashable]) -> GraphData:
    """Return a graph with a subgraph for each label. A link goes into one if all its nodes do."""
    top = GraphData(Derived(source))
    top.inherited = source.overriding()
    graphs: dict[Hashable, GraphData] = {None: top}
    for label in labels:
        if not isinstance(label, Hashable):
            raise ModelError(f"A label must be a number or a string, not {label!r}")
        if label not in graphs:
            check_name(top, part_name(label))
            top.add_subgraph(part_name(label), graphs.setdefault(label, GraphData(top.origin)))

    def home(ends: Iterable[int]) -> GraphData:
        """Return the graph for what joins these nodes. If one is a scenario set, that is the top."""
        found = {labels[number] if number < topology.n_plain else None for number in ends}
        return graphs[found.pop()] if len(found) == 1 else top

    # A set of scenarios follows the nodes that it is linked to. It is the last of its own ends.
    homes = [
        *map(graphs.__getitem__, labels),
        *(home(ends[:-1]) for ends in topology.ends[len(topology.links) :]),
    ]
    for number, graph_data in enumerate(homes):
        check_name(graph_data, topology.names[number])
        topology.place(number, graph_data)
    for link, ends in zip(topology.links, topology.ends, strict=False):
        home(ends).links[link] = None
    return top


def aggregated(source: GraphData, depth: int) -> GraphData:
    """Return a graph in which each subgraph at this depth has become one node."""
    if not isinstance(depth, Integral) or depth < 0:
        raise ModelError(f"The depth must be a whole number, zero or more, not {depth!r}")
    top = GraphData(Derived(source))
    top.inherited = source.overriding()
    pending = [(source, top, depth)] if depth else []
    if not depth:
        _merge(source, top, "aggregate", "")
    while pending:
        old, new, levels = pending.pop()
        for name, node in old.nodes.items():
            new.add_node(name, node)
        new.scenarios |= old.scenarios
        new.links |= old.links
        for name, child in old.subgraphs.items():
            if levels == 1:
                _merge(child, new, name, f"{name}.")
            else:
                new.add_subgraph(name, twin := GraphData(top.origin))
                pending.append((child, twin, levels - 1))
    return top


def _merge(old: GraphData, new: GraphData, name: str, prefix: str) -> None:
    """Add all the nodes and links of `old` to `new` as one node.

    Scenario sets stay as they are, since a node would need an object for each scenario.
    """
    new.scenarios |= {prefix + key: item for key, item in old.all_scenarios().items()}
    if nodes := old.all_nodes():
        while new.has(name):
            name += "_"
        node = attach(new.root, name, Holder(concrete=True))
        node.nodes = pyo.Reference(nodes, ctype=pyo.Block)
        node.links = pyo.Reference(old.all_links(), ctype=pyo.Constraint)
        new.add_node(name, node)
