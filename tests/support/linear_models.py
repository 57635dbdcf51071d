"""Linear graphs whose optimum is known by enumeration or by a rule. Each comes with that optimum."""

from itertools import combinations, permutations

import numpy as np
import pyomo.environ as pyo
from scipy.sparse.csgraph import minimum_spanning_tree

from graphopt import ModelGraph


def newsvendor(count, weight=1.0):
    """Stock is bought at 1, and what is short at 4. The weights sum to `weight`."""
    demand, graph, day = np.random.default_rng(0).uniform(1, 100, count), ModelGraph(), pyo.ConcreteModel()
    store = graph.add_node("store")
    store.stock = pyo.Var(bounds=(0, None))
    store.cost = pyo.Objective(expr=store.stock)
    day.demand = pyo.Param(mutable=True, initialize=0)
    day.stock, day.short = pyo.Var(), pyo.Var(bounds=(0, None))
    day.cover = pyo.Constraint(expr=day.stock + day.short >= day.demand)
    day.cost = pyo.Objective(expr=4 * day.short)
    graph.add_scenarios(
        "day", day, {"demand": demand}, {"stock": store.stock}, np.full(count, weight / count)
    )
    return graph, min(x + 4 * weight * np.maximum(demand - x, 0).mean() for x in [0, *demand])


def depots(big, unit=1.0, count=5):
    """Depots with a fixed charge serve two towns in three scenarios, which see copies of the binaries."""
    rng, graph, day = np.random.default_rng(1), ModelGraph(), pyo.ConcreteModel()
    charges, prices, demand = (
        rng.uniform(10, 40, count),
        rng.uniform(1, 10, (count, 2)),
        rng.uniform(1, 9, (3, 2)),
    )
    plan = graph.add_node("plan")
    plan.open = pyo.Var(range(count), domain=pyo.Binary)
    plan.cost = pyo.Objective(expr=sum(charges[i] * plan.open[i] for i in range(count)))
    day.demand = pyo.Param(range(2), mutable=True, initialize=0)
    day.open, day.sent = pyo.Var(range(count)), pyo.Var(range(count), range(2), bounds=(0, None))
    day.limit = pyo.Constraint(
        range(count), rule=lambda _, i: sum(day.sent[i, :]) <= big * unit * day.open[i]
    )
    day.cover = pyo.Constraint(range(2), rule=lambda _, j: sum(day.sent[:, j]) >= day.demand[j])
    day.cost = pyo.Objective(expr=sum(prices[key] / unit * sent for key, sent in day.sent.items()))
    graph.add_scenarios("day", day, {"demand": unit * demand}, {"open": plan.open}, np.full(3, 1 / 3))
    choices = (list(chosen) for size in range(count) for chosen in combinations(range(count), size + 1))
    return graph, min(
        charges[chosen].sum() + prices[chosen].min(axis=0) @ demand.mean(axis=0) for chosen in choices
    )


def one_machine(big, unit=1.0, count=4):
    """Each pair of jobs runs in one order or the other. The best order is by duration over weight."""
    rng, graph = np.random.default_rng(2), ModelGraph()
    durations, weights = unit * rng.uniform(1, 9, count), rng.uniform(1, 5, count) / unit
    shop, pairs = graph.add_node("shop"), list(combinations(range(count), 2))
    shop.start, shop.swap = pyo.Var(range(count), bounds=(0, None)), pyo.Var(pairs, domain=pyo.Binary)
    shop.apart = pyo.ConstraintList()
    for (i, j), swap in shop.swap.items():
        shop.apart.add(shop.start[i] + durations[i] <= shop.start[j] + big * unit * swap)
        shop.apart.add(shop.start[j] + durations[j] <= shop.start[i] + big * unit * (1 - swap))
    shop.cost = pyo.Objective(expr=sum(weights[i] * shop.start[i] for i in range(count)))
    order = np.argsort(durations / weights)
    return graph, weights[order] @ (np.cumsum(durations[order]) - durations[order])


def pipes(big, unit=1.0, count=3):
    """Flow is free and may circle, so nothing bounds it. The cheapest pipes form a spanning tree."""
    lengths, graph = np.random.default_rng(3).uniform(1, 9, (count, count)), ModelGraph()
    lengths, net, arcs = lengths + lengths.T, graph.add_node("net"), list(permutations(range(count), 2))
    net.flow, net.laid = pyo.Var(arcs, bounds=(0, None)), pyo.Var(arcs, domain=pyo.Binary)
    net.limit = pyo.Constraint(arcs, rule=lambda _, *arc: net.flow[arc] <= big * unit * net.laid[arc])
    net.use = pyo.Constraint(
        range(1, count), rule=lambda _, i: sum(net.flow[:, i]) - sum(net.flow[i, :]) == unit
    )
    net.cost = pyo.Objective(expr=sum(lengths[arc] * net.laid[arc] for arc in arcs))
    return graph, minimum_spanning_tree(lengths).sum()


def knapsack():
    """Its optimum is by dynamic programming."""
    values, weights = np.random.default_rng(4).integers(10, 99, (2, 30)).tolist()
    bag = (graph := ModelGraph()).add_node("bag")
    bag.x = pyo.Var(range(30), domain=pyo.Binary)
    bag.value = pyo.Objective(expr=sum(values[i] * x for i, x in bag.x.items()), sense=pyo.maximize)
    bag.fits = pyo.Constraint(expr=sum(weights[i] * x for i, x in bag.x.items()) <= 700)
    best = np.zeros(701)
    for value, weight in zip(values, weights, strict=True):
        best[weight:] = np.maximum(best[weight:], best[:-weight] + value)
    return graph, best[-1]
