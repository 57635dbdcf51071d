"""Times small scripts from start to exit in CPU seconds, beside the least that their kind could take."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

REPEATS = 5
# Problem 71 of Hock and Schittkowski.
MODEL = """
m.x = x = pyo.Var(range(4), bounds=(1, 5), initialize=dict(enumerate([1, 5, 5, 1])))
m.cost = pyo.Objective(expr=x[0] * x[3] * (x[0] + x[1] + x[2]) + x[2])
m.product = pyo.Constraint(expr=pyo.prod(x.values()) >= 25)
m.sphere = pyo.Constraint(expr=sum(each**2 for each in x.values()) == 40)
"""
WITH_GRAPHOPT = f"""
import pyomo.environ as pyo
from graphopt import ModelGraph
graph = ModelGraph()
m = graph.add_node("node")
{MODEL}
graph.solve()
"""
WITH_IPOPT = f"""
import pyomo.environ as pyo
m = pyo.ConcreteModel()
{MODEL}
pyo.assert_optimal_termination(pyo.SolverFactory("ipopt").solve(m))
"""
THROUGH_PYOMO = WITH_IPOPT.replace('"ipopt"', '"graphopt"')
CONTROLLER = f"""
from graphopt.control import Controller
controller = Controller.load({str(Path(__file__).parents[2] / "tests/stored/controller_plain.json")!r})
controller(controller.states.center)
"""


def seconds(script, **environment):
    """It counts the programs that the script starts, such as `ipopt`."""
    began = os.times()
    subprocess.run([sys.executable, "-c", script], env=os.environ | environment, check=True)
    ended = os.times()
    return ended.children_user + ended.children_system - began.children_user - began.children_system


if __name__ == "__main__":
    seconds("import graphopt; graphopt.prepare_kernels()")
    with tempfile.TemporaryDirectory() as empty:
        runs = {
            "Pyomo + ipopt": lambda: seconds(WITH_IPOPT),
            "graphopt": lambda: seconds(WITH_GRAPHOPT),
            "graphopt, with an empty cache": lambda: seconds(WITH_GRAPHOPT, NUMBA_CACHE_DIR=empty),
            "SolverFactory": lambda: seconds(THROUGH_PYOMO),
            "import numpy": lambda: seconds("import numpy"),
            "A saved controller": lambda: seconds(CONTROLLER),
        }
        rounds = [[run() for run in runs.values()] for _ in range(REPEATS)]
    for name, times in zip(runs, zip(*rounds, strict=True), strict=True):
        print(f"{name:32}{statistics.median(times):6.2f} s")
