"""Solves a table of graphs on however many ranks it is given, and prints the answers as JSON."""

import json

import numpy as np
import pyomo.environ as pyo
from black_boxes import chains, plants
from checks import kkt_error
from commitment import commitment
from estimation import estimation_graph
from graph_units import restated_graph
from known_problems import PROBLEMS, farmer_template, farmer_year, hanging_chain
from linear_models import depots, newsvendor, pipes
from mpi4py import MPI
from planning import expansion, random_grid, reserves
from plants import oscillator
from random_graphs import SHAPES, linear_tree, nested_graph, random_graph, shaped_graph
from reservoir import as_sets
from threadpoolctl import threadpool_info

from graphopt import GraphoptError, ModelGraph
from graphopt.control import train
from graphopt.models import dispatch, farmer
from graphopt.solvers import BendersSolver, IpoptSolver, SchurSolver, SchwarzSolver

answers = {}
for build in PROBLEMS:
    known = build()
    solution = known.graph.solve()
    answers[build.__name__] = [solution.objective, *(solution.dual(item) for item, _ in known.duals)]

for seed in range(8):
    graph = random_graph(seed)
    answers[f"random{seed}"] = [graph.solve().objective, *(node.x[1].value for node in graph.nodes.values())]

graph = farmer_template().graph
solution, year = graph.solve(), graph.scenarios["year"]
answers["scenario values"] = solution.value(year["sell"]).ravel().tolist()
answers["scenario duals"] = solution.dual(year.links["acres"]).sum(axis=0).tolist()
answers["ipopt after"] = [graph.solve(IpoptSolver()).objective]

for kind in "exact", "secant":
    solution = (graph := chains(kind)).solve()
    answers[f"{kind} NLP nodes"] = [solution.objective, *solution.value(graph["unit1"].primals).tolist()]
answers["black boxes"] = [plants(kind).solve().objective for kind in ("grey", "python values")]

# The first stage has fewer scenarios than three ranks.
tree = as_sets()
solution, leaves = tree.graph.solve(SchurSolver(tol=1e-10)), tree.sets[-1]
answers["tree"] = [solution.objective, solution.dual(tree.risk), solution.value(leaves.total("loss"))]
answers["tree's scenarios"] = [
    *solution.value(tree.sets[0]["cost"]).tolist(),
    *solution.dual(leaves.links["before"]).tolist(),
    solution.load_scenario(leaves, 8).level.value,
]
answers["linear tree"] = [
    as_sets(curvature=0).graph.solve(solver).objective for solver in (None, BendersSolver())
]

# Ranks may differ in their starting values, and in having a callback.
rank = MPI.COMM_WORLD.rank
graph = estimation_graph(4)
graph.nodes["master"].k[0].value = 0.5 + rank
solution = graph.solve(callback=(lambda progress: None) if rank == 0 else None)
answers["uneven script"] = solution.value(graph.nodes["master"].k).tolist()
graph.nodes["master"].k[0].setub(5 + rank)
try:
    disagreement = graph.solve().status
except GraphoptError as error:
    disagreement = str(error)


def refusal(graph):
    try:
        return graph.solve().status
    except GraphoptError as error:
        return str(error)


def with_template(constant, order):
    graph, model = ModelGraph(), pyo.ConcreteModel()
    master = graph.add_node("master")
    master.x, model.x = pyo.Var(range(2)), pyo.Var(range(2))
    model.cost = pyo.Objective(expr=(model.x[0] - constant) ** 2 + model.x[1] ** 2)
    graph.add_scenarios("s", model, links={"x": [master.x[i] for i in order]}, count=3)
    return graph


graphs = (
    farmer.graph(4, seed=rank),
    with_template(2.5 + rank, (0, 1)),
    with_template(2.5, (rank % 2, 1 - rank % 2)),
)
disagreements = [disagreement, *map(refusal, graphs)]

# One rank reads an iterate, or stops IPOPT; then the same graph moves between communicators.
graph, seen = random_graph(1), []
graph.solve(callback=lambda progress: rank or seen.append(progress.value(graph.nodes["n1"].x)))
graph.solve(IpoptSolver(), callback=lambda progress: rank == 0)
answers["after a stop on one rank"] = [graph.solve().objective]
graph, answers["communicators"] = farmer.graph(5), []
for colour, key in (0, 0), (0, -rank), (rank // 2, 0), (rank % 2, 0):
    part = MPI.COMM_WORLD.Split(colour, key)
    answers["communicators"].append(graph.solve(SchurSolver(comm=part)).objective)
    part.Free()
answers["communicators"].append(graph.solve(IpoptSolver()).objective)

for count in 2, 7:
    graph = estimation_graph(count, implicit=True)
    answers[f"estimation{count}"] = graph.solve().value(graph.nodes["master"].k).tolist()

for method in "explicit", "lbfgs", "clustering":
    graphs = dispatch.graph(12, 7), commitment(4, 4, 5, convex=False), hanging_chain(5).graph, farmer.graph()
    solutions = [graph.solve(SchurSolver(method)) for graph in (*graphs, random_graph(3), random_graph(5))]
    answers[method] = [solution.objective for solution in solutions]
    answers[f"{method} is used"] = [float(solution.method == method) for solution in solutions[:2]]
answers["pinned"] = [
    plan(random_grid(30), 7).solve(SchurSolver("clustering")).objective for plan in (expansion, reserves)
]
for shape in SHAPES:
    answers[f"grouped {shape}"] = [shaped_graph(shape, size=250).solve().objective]

for seed in range(6):
    graph = linear_tree(seed, integers=seed > 3, cycles=seed % 2)
    solution = graph.solve(BendersSolver())
    error = kkt_error(graph.flatten(), solution.dual) if solution.has_duals else 0
    answers[f"benders{seed}"] = [solution.objective, graph.solve().objective, float(error > 1e-5)]
graph = farmer.graph(7)
solution = graph.solve(BendersSolver())
answers["benders scenarios"] = [*solution.values_table().value, solution.dual(graph["farm"].land)]
for graph, optimum in depots(1e9, 1e-8), newsvendor(30, 1e8), pipes(1e12):
    assert abs(graph.solve(BendersSolver()).objective / optimum - 1) < 1e-6
for graph, solver in (linear_tree(1), BendersSolver()), (shaped_graph("chain", size=16), SchwarzSolver()):
    restated = restated_graph(graph, variables="mixed", rows="mixed", idle=1e30)[0]
    assert abs(restated.solve(solver).objective / graph.solve().objective - 1) < 1e-6
graph = shaped_graph("chain", size=40).partition(5)
solution = graph.solve(SchwarzSolver(overlap=4, tol=1e-8))
answers["schwarz"] = [solution.objective, *solution.dual(graph.local_links)]
for seed in range(5):
    graph = ModelGraph.from_model(nested_graph(seed).flatten(copy=True), 3)
    answers[f"split{seed}"] = [graph.solve().objective, graph.solve(IpoptSolver()).objective]
    graph, answers[f"edits{seed}"] = nested_graph(seed), []
    inputs = [node.target for node in graph.all_nodes] + [each["target"] for each in graph.all_scenario_sets]
    solution, weights = graph.solve(SchurSolver(tol=1e-11)), [(graph.all_links, 1)]
    rates, gradients = solution.derivative(*inputs), solution.gradient(inputs, duals=weights, objective=1)
    answers[f"rates{seed}"] = np.hstack([rates.objective, rates.dual(graph.all_links), *gradients]).tolist()
    for edit in id, lambda n: n.target.set_value(0.3), lambda n: n.x[0].fix(0), lambda n: n.row.deactivate():
        edit(graph.all_nodes[1])
        solution = graph.solve()
        answers[f"edits{seed}"] += solution.objective, ["none", "layout", "full"].index(solution.compilation)

graph = farmer.graph(400)
harvest, cold = graph.scenarios["harvest"], graph.solve()
everything, mine = cold.value(harvest["sold"]), cold.local_scenarios(harvest)
sent = cold._components.comm.n_bytes
reads = {
    "one": (cold.value(harvest["sold"], 399 - rank) == everything[399 - rank]).all(),
    "few bytes": cold._components.comm.n_bytes - sent < 2000,
    # Called on one rank alone.
    "local": rank > 0 or (cold.value(harvest["sold"], "local") == everything[mine]).all(),
    "held": abs(len(mine) - 400 / MPI.COMM_WORLD.size) < 1,
    "no rows": cold.value(harvest["sold"], []).shape == (0, 3),
    "warm": graph.solve().iterations <= 2,
}

threads = set()
graph.solve(callback=lambda _: threads.update(pool["num_threads"] for pool in threadpool_info()))


def sized(size):
    built.append(size)
    model = pyo.ConcreteModel()
    model.x = pyo.Var(range(size))
    model.cost = pyo.Objective(expr=sum((x - 1) ** 2 for x in model.x.values()))
    return model


# Large and small alternate among the nodes, and the scenarios grow.
graph, built = ModelGraph(), []
for index in range(12):
    graph.add_node(f"n{index}", sized(1 if index % 3 else 1600 + index))
graph.solve()
node_load = len(graph._session.compiled.nlp.lower)
graph, built = ModelGraph(), []
graph.add_scenarios("s", lambda index: sized(index + 1), count=36)
graph.solve()
loads = {"nodes": node_load, "scenarios": sum(built), "threads": sorted(threads)}

result = train(oscillator(horizon=8, states={"x1": (-1.3, 1.3), "x2": (-1.02, 1.02)}), hidden=2)
answers["training"] = [result.cost, float(result.status == "optimal")]


def failure(build):
    graph = ModelGraph()
    graph.add_scenarios("year", build, count=3)
    try:
        graph.solve()
    except (GraphoptError, KeyError) as error:
        return str(error)


def impossible_last(index):
    model = farmer_year()
    model.acres.setlb(0), model.acres.setub(100)
    model.quota = pyo.Constraint(expr=model.acres[0] >= (500 if index == 2 else 0))
    return model


errors = [failure(lambda index: {0: farmer_year(), 1: farmer_year()}[index]), failure(impossible_last)]
wrong_reads = [name for name, right in reads.items() if not right]
everyone = MPI.COMM_WORLD.gather(
    {"answers": answers, "errors": errors, "disagreements": disagreements, "loads": loads}
    | {"wrong reads": wrong_reads}
)
if everyone:
    print(json.dumps(everyone))
