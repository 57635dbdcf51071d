"""Trains with defaults, and runs the controller beside an NMPC from 20 unseen starts.

Run it as `python plants.py [--seed N] [PLANT...]`. A plant is one of `textbook_plants.py`, or a bundled one.
"""

import argparse
import importlib
import time
from dataclasses import replace

import pyomo.environ as pyo
import textbook_plants

from graphopt.control import NMPC, ControlProblem, simulate, train

TEXTBOOK = ["servo", "evaporator", "ball_and_beam", "exothermic", "levitation", "thruster"]
STARTS = 20
HORIZONS = 5


def plant_named(name):
    """Return the problem, and the horizon of its NMPC."""
    if name in TEXTBOOK:
        keywords, horizon, _ = getattr(textbook_plants, name)(pyo)
        return ControlProblem(**keywords), horizon
    problem = importlib.import_module(f"graphopt.models.{name}").problem()
    return problem, problem.horizon


def measure(name, seed):
    problem, horizon = plant_named(name)
    began = time.process_time()
    result = train(problem, seed=seed)
    seconds = time.process_time() - began
    starts, steps = problem.sample(STARTS, seed=7), HORIZONS * problem.horizon
    ours = simulate(problem, result.controller, starts, steps)
    row = f"{name:14} {seconds:4.0f} s  {result.verdict.status} {result.verdict.scope or ''}"
    row += f"  violation {ours.violation:.2g}  cost {ours.cost:.6g}"
    if name != "thruster":  # Newton's method cannot plan with its kinks.
        theirs = simulate(problem, NMPC(replace(problem, horizon=horizon)), starts, steps)
        row += f"  {ours.cost / theirs.cost - 1:+.2%}, beside an NMPC with violation {theirs.violation:.2g}"
    print(row, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plants", nargs="*", default=TEXTBOOK)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for plant in arguments.plants:
        measure(plant, arguments.seed)
