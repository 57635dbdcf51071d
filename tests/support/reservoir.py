"""A reservoir over a scenario tree, stated twice: as sets of scenarios, and with a plain node for each."""

from types import SimpleNamespace

import numpy as np
import pyomo.environ as pyo

from graphopt import ModelGraph

TAIL = 0.3


def period(curvature, inflow=0.0, price=1.0):
    model = pyo.ConcreteModel()
    model.inflow = pyo.Param(mutable=True, initialize=inflow)
    model.price = pyo.Param(mutable=True, initialize=price)
    model.size, model.before, model.spent = pyo.Var(), pyo.Var(), pyo.Var()
    model.level, model.spent_after = pyo.Var(bounds=(0, None)), pyo.Var()
    model.release, model.bought = pyo.Var(bounds=(0, 4)), pyo.Var(bounds=(0, None))
    model.threshold, model.excess = pyo.Var(), pyo.Var(bounds=(0, None))
    model.loss = pyo.Expression(expr=model.price * model.bought + 0.5)
    model.water = pyo.Constraint(expr=model.level + model.release - model.before <= model.inflow)
    model.room = pyo.Constraint(expr=model.level - model.size <= 0)
    model.demand = pyo.Constraint(expr=model.release + model.bought >= 3)
    model.account = pyo.Constraint(expr=model.spent_after - model.spent - model.loss == 0)
    model.tail = pyo.Constraint(expr=model.excess + model.threshold - model.spent_after >= 0)
    wear = curvature * (model.release**2 + model.bought**2 + (model.level - 1) ** 2) if curvature else 0
    model.cost = pyo.Objective(expr=model.loss + wear + 0.01 * model.excess)
    return model


def stages(counts, seed):
    """For each stage, with parents in no order and families of unequal size: data, parents and weights."""
    rng, above, found = np.random.default_rng(seed), np.ones(1), []
    for count in counts:
        parents = rng.permutation(
            np.append(np.arange(len(above)), rng.integers(len(above), size=count - len(above)))
        )
        above = above[parents] / np.bincount(parents)[parents]
        found.append(
            ({"inflow": rng.uniform(0, 5, count), "price": rng.uniform(1, 3, count)}, parents, above)
        )
    return found


def with_dam():
    graph = ModelGraph()
    dam = graph.add_node("dam")
    dam.size, dam.level, dam.spent = pyo.Var(bounds=(0, 20)), pyo.Var(bounds=(0, None)), pyo.Var(initialize=0)
    dam.threshold = pyo.Var(bounds=(0, 50))
    dam.spent.fix()
    dam.room = pyo.Constraint(expr=dam.level <= dam.size)
    dam.cost = pyo.Objective(expr=0.4 * dam.size + 1.5 * dam.level)
    return graph, dam


def as_sets(counts=(2, 5, 9), curvature=0.05, limit=3.0, seed=0, built=False):
    """The conditional value at risk of all that is spent must stay within the limit."""
    (graph, dam), sets = with_dam(), []
    template = (lambda number: period(curvature)) if built else period(curvature)
    for stage, (data, parents, weights) in enumerate(stages(counts, seed)):
        last = sets[-1] if sets else {"level": dam.level, "spent_after": dam.spent, "size": dam.size}
        links = {"before": last["level"], "spent": last["spent_after"], "size": last["size"]}
        links["threshold"] = dam.threshold
        sets.append(
            graph.add_scenarios(
                f"s{stage}", template, data, links, weights, parents=parents if sets else None
            )
        )
    risk = graph.link(dam.threshold + sets[-1].total("excess") / TAIL <= limit, name="risk")
    return SimpleNamespace(graph=graph, dam=dam, sets=sets, risk=risk)


def as_nodes(counts=(2, 5, 9), curvature=0.05, limit=3.0, seed=0):
    (graph, dam), layers, ties = with_dam(), [], []
    for stage, (data, parents, weights) in enumerate(stages(counts, seed)):
        nodes, ties = [], []
        for number, (inflow, price, parent, weight) in enumerate(
            zip(*data.values(), parents, weights, strict=True)
        ):
            nodes.append(node := graph.add_node(f"s{stage}_{number}", period(curvature, inflow, price)))
            node.cost.expr = float(weight) * node.cost.expr
            above = layers[-1][parent] if layers else dam
            ties.append(graph.link(node.before - above.level == 0))
            graph.link([node.spent == (above.spent_after if layers else dam.spent), node.size == dam.size])
            graph.link(node.threshold == dam.threshold)
        layers.append(nodes)
    excess = sum(float(weight) * node.excess for weight, node in zip(weights, nodes, strict=True))
    risk = graph.link(dam.threshold + excess / TAIL <= limit)
    return SimpleNamespace(graph=graph, dam=dam, layers=layers, risk=risk, last_ties=ties)
