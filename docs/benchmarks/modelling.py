"""Times the modelling layer beside plain Pyomo, on one core. Name the parts to run, or none for all."""

import json
import math
import os
import resource
import statistics
import subprocess
import sys
import time

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import editable_problems as problems
import numpy as np
import pyomo.environ as pyo

from graphopt import ModelGraph
from graphopt.solvers import BendersSolver, HighsSolver, IpoptSolver, SchurSolver, SchwarzSolver

STEPS, CHANGE = 9, 0.01


def timed(work):
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def fill(block, index):
    block.x, block.y = pyo.Var(bounds=(0, None)), pyo.Var()
    block.cover = pyo.Constraint(expr=block.x + block.y >= index % 7)
    block.cost = pyo.Objective(expr=block.x**2 + block.y**2)


def named_nodes(count):
    graph, last = ModelGraph(), None
    for index in range(count):
        fill(node := graph.add_node(f"n{index}"), index)
        if last is not None:
            graph.link(node.x == last.y)
        last = node
    return graph, graph.flatten()


def indexed_nodes(count):
    graph = ModelGraph()
    nodes = graph.add_nodes("n", range(count), rule=fill)
    graph.link(nodes[index].x == nodes[index - 1].y for index in range(1, count))
    return graph, graph.flatten()


def with_one_objective(m, blocks):
    for block in blocks:
        block.cost.deactivate()
    m.cost = pyo.Objective(expr=pyo.quicksum(block.cost.expr for block in blocks))
    return m


def named_blocks(count):
    m, blocks = pyo.ConcreteModel(), []
    m.links = pyo.ConstraintList()
    for index in range(count):
        m.add_component(f"n{index}", block := pyo.Block())
        fill(block, index)
        if blocks:
            m.links.add(block.x == blocks[-1].y)
        blocks.append(block)
    return with_one_objective(m, blocks)


def indexed_blocks(count):
    m = pyo.ConcreteModel()
    m.n = pyo.Block(range(count), rule=fill)
    m.links = pyo.Constraint(range(1, count), rule=lambda m, index: m.n[index].x == m.n[index - 1].y)
    return with_one_objective(m, list(m.n.values()))


def in_a_process(builder, count):
    """The seconds and the megabytes."""
    command = [sys.executable, __file__, "--build", builder.__name__, str(count)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def building():
    for count in 2_000, 20_000, 200_000:
        for pair in (named_nodes, named_blocks), (indexed_nodes, indexed_blocks):
            ours, theirs = np.median(
                [[in_a_process(builder, count) for builder in pair] for _ in range(3)], axis=0
            )
            print(
                f"{count:8,} {pair[0].__name__:14}{ours[0]:7.2f} s {ours[1]:6.0f} MB"
                f"   Pyomo {theirs[0]:7.2f} s {theirs[1]:6.0f} MB"
                f"   ratios {ours[0] / theirs[0]:.2f} and {ours[1] / theirs[1]:.2f}",
                flush=True,
            )


def declaring():
    template, graph = pyo.ConcreteModel(), ModelGraph()
    template.demand = pyo.Param(range(10), mutable=True, initialize=1)
    fill(template, 1)
    fill(hub := graph.add_node("hub"), 0)
    data = {"demand": np.random.default_rng(0).random((10**6, 10))}
    many = timed(lambda: graph.add_scenarios("s", template, data, {"x": hub.x}, np.full(10**6, 1e-6)))[0]
    plain = timed(lambda: [fill(graph.add_node(f"n{index}"), index) for index in range(10_000)])[0]
    print(f"a million scenarios {many:.3f} s, 10,000 nodes {plain:.3f} s")


def solving_again():
    """The data moves by 1% a step. Pyomo's model is built beforehand, and starts from the last solution."""
    ipopt = pyo.SolverFactory("ipopt")
    for build, *size in [
        (problems.hs71,),
        (problems.horizon, 20),
        (problems.horizon, 200),
        (problems.horizon, 5000),
        (problems.collocation, 30),
        (problems.collocation, 1000),
        (problems.harvests, 3),
        (problems.harvests, 1000),
        (problems.grid, 30, 20),
    ]:
        graph, scale = build(*size)
        graph.solve()
        rows = []
        for step in range(1, STEPS + 1):
            scale(1 + CHANGE * step)
            flat = graph.flatten(copy=True)
            ours, solution = timed(graph.solve)
            theirs, result = timed(lambda flat=flat: ipopt.solve(flat))
            pyo.assert_optimal_termination(result)
            assert math.isclose(solution.objective, pyo.value(flat.objective), rel_tol=1e-5)
            rows.append((1e3 * ours, 1e3 * theirs, solution.iterations, 1e3 * solution.timings["compiling"]))
        ours, theirs, iterations, reading = map(statistics.median, zip(*rows, strict=True))
        print(
            f"{build.__name__:12}{size!s:10}{ours:8.1f} ms ({reading:.1f} reading, {iterations} iterations)"
            f"   Pyomo {theirs:8.1f} ms   ratio {theirs / ours:.1f}",
            flush=True,
        )


def decompositions():
    linear = [HighsSolver(), BendersSolver(), SchurSolver(), "appsi_highs"]
    for build, size, solvers in [
        (problems.harvests, 1000, linear),
        (problems.harvests, 10_000, linear),
        (problems.horizon, 5000, [SchurSolver(), SchwarzSolver(), SchwarzSolver(overlap=64), IpoptSolver()]),
    ]:
        for solver in solvers:
            build(3)[0].solve(solver)
            graph, _ = build(size)
            seconds, solution = timed(lambda graph=graph, solver=solver: graph.solve(solver))
            name = solver if isinstance(solver, str) else type(solver).__name__
            print(f"{build.__name__:10}{size:7,} {name:15}{seconds:7.2f} s  {solution}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--build"]:
        builder = globals()[sys.argv[2]]
        builder(10)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        seconds, _ = timed(lambda: builder(int(sys.argv[3])))
        print(json.dumps([seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024]))
    else:
        parts = {part.__name__: part for part in (building, declaring, solving_again, decompositions)}
        for name in sys.argv[1:] or parts:
            print(f"== {name}", flush=True)
            parts[name]()
