"""Seeded graphs of varied shape. Each is built around a feasible point, and is bounded below."""

import math

import numpy as np
import pyomo.environ as pyo

from graphopt import ModelGraph


def random_graph(seed):
    """Strictly convex, so that every solver must find the same optimum."""
    rng = np.random.default_rng(seed)
    graph, variables, feasible = ModelGraph(), [], pyo.ComponentMap()

    def add_row(add, chosen):
        slopes = rng.normal(size=len(chosen))
        body = sum(float(slope) * x for slope, x in zip(slopes, chosen, strict=True))
        level = float(slopes @ [feasible[x] for x in chosen])
        kind = rng.integers(4)
        if kind == 0:
            add(body == level)
        elif kind == 1:
            add(body >= level - 0.1)
        elif kind == 2:
            add(pyo.inequality(level - 0.2, body, level + 0.1))
        else:
            add(pyo.exp(body - level) <= 1.3)

    for index in range(rng.integers(2, 8)):
        node = graph.add_node(f"n{index}")
        node.x = pyo.Var(range(rng.integers(2, 6)))
        own = list(node.x.values())
        for x in own:
            feasible[x] = float(rng.integers(-1, 2))
            x.bounds = [(None, None), (feasible[x] - rng.random(), None), (-1.2, 1 + rng.random())][
                rng.integers(3)
            ]
        if rng.random() < 0.2:
            own[0].fix(feasible[own[0]])
        node.rows = pyo.ConstraintList()
        add_row(node.rows.add, own)
        node.cost = pyo.Objective(expr=sum((x - 2 * rng.normal()) ** 2 + 0.1 * pyo.exp(x) for x in own))
        variables += own
    for _ in range(rng.integers(1, 8)):
        chosen = [variables[i] for i in rng.choice(len(variables), rng.integers(2, 4), replace=False)]
        if feasible[chosen[0]] == feasible[chosen[1]]:
            graph.link(chosen[0] == chosen[1])
        else:
            add_row(graph.link, chosen)
    return graph


def _mesh(size, _):
    width = math.isqrt(size)
    return [(i - 1, i) for i in range(size) if i % width] + [(i - width, i) for i in range(width, size)]


#: Functions from a number of nodes and a random generator to the pairs of nodes to link.
SHAPES = {
    "star": lambda size, _: [(0, i) for i in range(1, size)],
    "chain": lambda size, _: [(i - 1, i) for i in range(1, size)],
    "tree": lambda size, rng: [(int(rng.integers(i)), i) for i in range(1, size)],
    "mesh": _mesh,
}

TRAITS = (
    "nonconvex",
    "repeated_rows",
    "dependent_links",
    "no_interior",
    "singular_blocks",
    "badly_scaled",
    "uneven",
    "coupled_objective",
    "nonlinear_links",
)


class _Draft:
    """Adds the parts of a shaped graph. Its rows hold at a hidden point, and the start is elsewhere."""

    def __init__(self, seed, traits):
        self.graph, self.rng, self.traits = ModelGraph(), np.random.default_rng(seed), set(traits)
        self.feasible, self.natural = pyo.ComponentMap(), pyo.ComponentMap()
        self.cost_unit, self.shared_value = self.unit(), self.rng.uniform(-1, 1)

    def unit(self):
        return 10 ** self.rng.uniform(-4, 4) if "badly_scaled" in self.traits else 1

    def pick(self, node, count):
        """Some of a node's variables, other than the one that its neighbours copy."""
        return [node.x[int(i)] for i in 1 + self.rng.choice(len(node.x) - 1, count, replace=False)]

    def row(self, variables, curved=False):
        """A body over the variables, its value at the hidden point, and its unit."""
        slopes, unit = self.rng.normal(size=len(variables) + 2).tolist(), self.unit()

        def body(x):
            total = sum(slope * item for slope, item in zip(slopes, x, strict=False))
            if curved:
                total += slopes[-2] * x[0] * x[-1] + slopes[-1] * pyo.sin(x[1])
            return unit * total

        return body([self.natural[x] for x in variables]), body([self.feasible[x] for x in variables]), unit

    def add_node(self, index):
        rng, traits, node = self.rng, self.traits, self.graph.add_node(f"n{index}")
        count = (4, 90, 5, 4, 25)[index % 5] if "uneven" in traits else 7
        node.x, node.rows, cost = pyo.Var(range(count)), pyo.ConstraintList(), 0
        for i, x in node.x.items():
            unit, value = self.unit(), rng.uniform(-1, 1) if i else self.shared_value
            self.feasible[x], self.natural[x] = value, x if unit == 1 else x / unit
            x.value = unit * rng.uniform(-1.5, 1.5)
            if "singular_blocks" in traits and i in (1, 2):
                continue
            if rng.random() < 0.5:
                x.bounds = unit * (value - 0.1 - rng.random()), unit * (value + 0.1 + 2 * rng.random())
            natural, target = self.natural[x], rng.normal()
            if "nonconvex" in traits:
                cost += (natural**2 - 1) ** 2 + target * natural * self.natural[node.x[0]]
            else:
                cost += (natural - 2 * target) ** 2 + 0.1 * pyo.exp(natural)
        for _ in range(count // 4):
            body, level, _ = self.row(self.pick(node, 3), "nonconvex" in traits)
            node.rows.add(body == level)
            if "repeated_rows" in traits:
                node.rows.add(body == level), node.rows.add(-3 * body == -3 * level)
            body, level, unit = self.row(self.pick(node, 3), "nonconvex" in traits)
            for _ in range(1 + ("repeated_rows" in traits)):
                node.rows.add(body <= level + 0.2 * unit)
        if "no_interior" in traits:
            body, level, _ = self.row(self.pick(node, 2))
            node.rows.add(body <= level), node.rows.add(body >= level)
        if "singular_blocks" in traits:
            self.make_singular(node)
        node.cost = pyo.Objective(expr=self.cost_unit * cost)
        return node

    def make_singular(self, node):
        """Two rows settle one private variable, so they are dependent once the shared ones are given."""
        node.y = pyo.Var()
        for x in node.x[0], node.x[3]:
            node.rows.add(node.y == self.natural[x] - self.feasible[x])

    def add_edge(self, a, b):
        graph, traits = self.graph, self.traits
        if self.rng.random() < 0.5 or "singular_blocks" in traits:
            graph.link(self.natural[a.x[0]] == self.natural[b.x[0]])
        if "singular_blocks" in traits:
            # x[1] and x[2] have no cost and no bounds, so only links can settle them.
            graph.link(
                self.natural[a.x[i]] - self.feasible[a.x[i]] == self.natural[b.x[j]] - self.feasible[b.x[j]]
                for i, j in ((3, 3), (1, 2))
            )
        body, level, unit = self.row(self.pick(a, 2) + self.pick(b, 2), "nonlinear_links" in traits)
        equal = self.rng.random() < 0.5 or "dependent_links" in traits
        graph.link(body == level if equal else pyo.inequality(level - 0.3 * unit, body, level + 0.1 * unit))
        return body, level


def shaped_graph(shape, *traits, size=12, seed=0):
    """`size` nodes joined in one of the `SHAPES`. It is convex and regular, but for any `TRAITS` given."""
    if unknown := set(traits) - set(TRAITS):
        raise ValueError(f"Unknown traits: {sorted(unknown)}")
    draft = _Draft(seed, traits)
    graph, natural, nodes = draft.graph, draft.natural, [draft.add_node(index) for index in range(size)]
    edges = SHAPES[shape](size, draft.rng)
    rows = [draft.add_edge(nodes[i], nodes[j]) for i, j in edges]
    if "dependent_links" in traits:
        for (first, first_level), (second, second_level) in zip(rows[::2], rows[1::2], strict=False):
            graph.link(first - 2 * second == first_level - 2 * second_level)
    if "no_interior" in traits:
        pinned = [node.x[1] for node in nodes[::3]]
        for x in pinned:
            x.setlb(draft.feasible[x] * x.value / pyo.value(natural[x]))
        graph.link(sum(natural[x] for x in pinned) <= sum(draft.feasible[x] for x in pinned))
    if "coupled_objective" in traits:
        coupling = pyo.log(sum(pyo.exp(natural[node.x[4 % len(node.x)]]) for node in nodes)) ** 2 + sum(
            pyo.sqrt(1 + (natural[nodes[i].x[3]] * natural[nodes[j].x[3]] - 1) ** 2) for i, j in edges
        )
        graph.set_objective(sum(node.cost.expr for node in nodes) + 3 * draft.cost_unit * coupling)
    return graph


def two_stage_graph(size=30, seed=0, shared=6, convex=True):
    """A master with `shared` variables, and `size` scenarios of one template that copy them."""
    rng, graph, m = np.random.default_rng(seed), ModelGraph(), pyo.ConcreteModel()
    master, items = graph.add_node("master"), range(shared)
    master.x = pyo.Var(items, bounds=(0, 3), initialize=1)
    master.budget = pyo.Constraint(expr=sum(master.x.values()) <= shared)
    master.cost = pyo.Objective(expr=sum(rng.uniform(0.2, 1) * x for x in master.x.values()))
    m.demand, m.gain = pyo.Param(items, mutable=True, default=1), pyo.Param(items, mutable=True, default=1)
    m.x, m.y = pyo.Var(items), pyo.Var(items, bounds=(0, None), initialize=1)
    m.cover = pyo.Constraint(
        items,
        rule=lambda m, i: (
            m.gain[i] * m.x[i] + m.y[i] + 0.3 * m.y[(i + 1) % shared] * (1 if convex else m.x[i])
            >= m.demand[i]
        ),
    )
    m.cost = pyo.Objective(expr=sum(y**2 + (y if convex else pyo.sin(3 * y)) for y in m.y.values()))
    data = {"demand": rng.uniform(0.5, 3, (size, shared)), "gain": rng.uniform(0.5, 1.5, (size, shared))}
    graph.add_scenarios("s", m, data, {"x": master.x}, rng.dirichlet(np.full(size, 5)))
    return graph


def nested_graph(seed):
    """Strictly convex, in subgraphs of any depth. It may have a scenario set, and may maximise."""
    rng = np.random.default_rng(seed)
    graphs, nodes, sense = [graph := ModelGraph()], [], rng.choice([1, -1])
    for index in range(rng.integers(0, 4)):
        graphs.append(graphs[rng.integers(len(graphs))].add_subgraph(f"g{index}"))

    def fill(node):
        node.target = pyo.Param(mutable=True, initialize=2 * rng.normal())
        node.x = pyo.Var(range(3), bounds=(-1 - rng.random(), 1 + rng.random()))
        node.row = pyo.Constraint(expr=pyo.exp(node.x[0]) + rng.normal() * node.x[1] <= 1.2)
        cost = sum((x - node.target - rng.normal()) ** 2 for x in node.x.values())
        node.cost = pyo.Objective(expr=sense * cost, sense=pyo.minimize if sense > 0 else pyo.maximize)
        return node

    for index in range(rng.integers(3, 9)):
        nodes.append(fill(graphs[rng.integers(len(graphs))].add_node(f"n{index}")))
    for index in range(1, len(nodes)):
        a, b, c = nodes[index], nodes[rng.integers(index)], nodes[rng.integers(index)]
        relation = [
            a.x[2] == b.x[2],
            a.x[0] + rng.normal() * b.x[1] == 0,
            a.x[1] + rng.normal() * b.x[0] + rng.normal() * c.x[1] >= -0.1,
        ][rng.integers(3)]
        homes = [each for each in graphs if all(each.node_of(node.x) for node in (a, b, c))]
        homes[rng.integers(len(homes))].link(relation, name=f"tie{index}" if rng.random() < 0.3 else None)
    for subgraph in graphs[1:]:
        if subgraph.all_nodes and rng.random() < 0.3:
            own = subgraph.all_nodes
            total = sum(node.cost.expr for node in own) + sense * (own[0].x[0] - own[-1].x[1]) ** 2
            subgraph.set_objective(total, own[0].cost.sense)
    if rng.random() < 0.4:
        data = {"target": rng.normal(size=3)}
        graph.add_scenarios("s", fill(pyo.ConcreteModel()), data, {"x[1]": nodes[0].x[1]}, [0.2, 0.3, 0.5])
    return graph


def linear_tree(seed, integers=False, cycles=False):
    """Costs of both signs, free variables, and children that some choices of the parent make infeasible.

    Each row holds at a hidden point, and the costs come from hidden duals, so that the optimum is finite.
    """
    rng, graph = np.random.default_rng(seed), ModelGraph()
    hidden, costs, nodes = pyo.ComponentMap(), pyo.ComponentMap(), []
    sense = rng.choice([1, -1])

    def add_row(add, chosen):
        slopes, kind = rng.normal(size=len(chosen)), rng.integers(3)
        body = sum(float(slope) * x for slope, x in zip(slopes, chosen, strict=True))
        level, room = float(slopes @ [hidden[x] for x in chosen]), rng.random()
        add([body == level, body >= level - room, pyo.inequality(level - room, body, level + 0.3)][kind])
        dual = rng.random() if kind == 1 else rng.normal()
        for slope, x in zip(slopes, chosen, strict=True):
            costs[x] += dual * slope

    def some(node, count):
        return [node.x[int(i)] for i in rng.choice(len(node.x), count, replace=False)]

    for index in range(rng.integers(2, 10)):
        nodes.append(node := graph.add_node(f"n{index}"))
        node.x, node.rows = pyo.Var(range(rng.integers(3, 6))), pyo.ConstraintList()
        for i, x in node.x.items():
            hidden[x], kind = float(rng.integers(-2, 3)), rng.integers(3)
            if integers and not index and i < 2:
                x.domain, kind = pyo.Integers, 2
            x.bounds = [(None, None), (hidden[x] - 1, None), (hidden[x] - 2, hidden[x] + 3)][kind]
            costs[x] = [0.0, rng.random(), rng.normal()][kind]
        for _ in range(rng.integers(1, 3)):
            add_row(node.rows.add, some(node, 2))
        for _ in range(1 + cycles if index else 0):
            parent = nodes[rng.integers(index)]
            for _ in range(rng.integers(1, 3)):
                add_row(graph.link, some(node, 2) + some(parent, rng.integers(1, 3)))
    for node in nodes:
        cost = sum(float(costs[x]) * x for x in node.x.values()) - 7
        node.cost = pyo.Objective(expr=sense * cost, sense=pyo.minimize if sense > 0 else pyo.maximize)
    return graph
