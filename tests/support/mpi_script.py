"""Solves a table of graphs on however many ranks it is given, and prints the answers as JSON."""

import json

import pyomo.environ as pyo
from estimation import estimation_graph
from known_problems import PROBLEMS, farmer_template, farmer_year
from mpi4py import MPI
from plants import oscillator
from random_graphs import random_graph

from graphopt import GraphoptError, ModelGraph
from graphopt.control import train
from graphopt.solvers import IpoptSolver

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

for count in 2, 7:
    graph = estimation_graph(count, implicit=True)
    answers[f"estimation{count}"] = graph.solve().value(graph.nodes["master"].k).tolist()

result = train(oscillator(horizon=8, states={"x1": (-1.3, 1.3), "x2": (-1.02, 1.02)}), hidden=2)
answers["training"] = [result.cost, float(result.status == "optimal")]


def failure(build):
    graph = ModelGraph()
    graph.add_scenarios("year", build, count=3)
    try:
        graph.solve()
    except (GraphoptError, RuntimeError, KeyError) as error:
        return str(error)


def impossible_last(index):
    model = farmer_year()
    model.acres.setlb(0), model.acres.setub(100)
    model.quota = pyo.Constraint(expr=model.acres[0] >= (500 if index == 2 else 0))
    return model


errors = [failure(lambda index: {0: farmer_year(), 1: farmer_year()}[index]), failure(impossible_last)]
everyone = MPI.COMM_WORLD.gather({"answers": answers, "errors": errors, "disagreement": disagreement})
if everyone:
    print(json.dumps(everyone))
