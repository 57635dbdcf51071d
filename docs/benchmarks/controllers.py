"""Times proved controllers on one core, beside their baselines. Name the parts to run, or none for all."""

import os
import sys

# Before NumPy sizes its thread pool.
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import baselines
import numpy as np

from graphopt.cli.problems import load_problem
from graphopt.control import NMPC, export_c, long_run, simulate, train
from graphopt.models import quadtank

#: Each plant, with the number of unseen starts on which its NMPC is run.
PLANTS = {
    "quadtank": 256,
    "example1": 256,
    "chen-allgower": 256,
    "cartpole": 256,
    "reactor": 256,
    "column": 4,
}
TIMER = """
#include <stdio.h>
#include <time.h>
#include "controller.h"
static const double states[][4] = {%s};
int main(void) {
    const int n = sizeof states / sizeof *states;
    double u[2] = {0, 0}, x[4];
    clock_t began = clock();
    for (int call = 0; call < 2000000; call++) {
        /* Each call waits for the last one's result, so that calls cannot overlap. */
        for (int i = 0; i < 4; i++) x[i] = states[call %% n][i] + 1e-30 * u[0];
        controller_step(x, u);
    }
    printf("%%g", (double)(clock() - began) / CLOCKS_PER_SEC / 2000000);
}
"""


def proved():
    seconds, costs = [], []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(10):
            command = [sys.executable, "-m", "graphopt", "train", "quadtank", "--json", "--seed", str(seed)]
            command += ["--terminal", "none"]
            began = time.perf_counter()
            result = json.loads(subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout)
            seconds.append(time.perf_counter() - began)
            if result["scope"] == "all time" and result["test_violation"] == 0:
                costs.append(result["test_cost"])
    print(f"proved for all time on {len(costs)} of 10 seeds, test costs {min(costs):.2f} to {max(costs):.2f}")
    print(f"the whole command: median {median(seconds):.1f} s, worst {max(seconds):.1f} s", flush=True)
    if shutil.which("ipopt"):
        theirs = baselines.pyomo_ipopt()[0]
        print(f"Pyomo + ipopt, unproved: {theirs:.0f} s; ratio {theirs / median(seconds):.1f}")


def settling():
    problem = quadtank.problem()
    for terminal in "auto", "none", "lqr":
        results = [train(problem, seed=seed, terminal=terminal) for seed in range(10)]
        offsets = np.max([long_run(problem, result.controller).model.offsets for result in results], axis=0)
        count = sum(result.verdict.scope == "all time" for result in results)
        print(f"terminal={terminal}: proved on {count} of 10 seeds; worst offsets {offsets.round(3)}")


def plants():
    for name, count in PLANTS.items():
        problem = load_problem(name)[1]
        result, unseen = train(problem), problem.sample(count, seed=7)
        ours, theirs = (simulate(problem, law, unseen) for law in (result.controller, NMPC(problem)))
        verdict = result.verdict
        print(
            f"{name}: {verdict.status}, {verdict.scope or verdict.statistics}, {result.seconds:.1f} s; "
            f"cost {ours.cost:.5g} (NMPC {theirs.cost:.5g}), "
            f"violation {ours.violation:.2g} (NMPC {theirs.violation:.2g})",
            flush=True,
        )


def call():
    controller = train(quadtank.problem()).controller
    nmpc, states = baselines.casadi_nmpc()
    batches = []
    for _ in range(200):
        began = time.perf_counter()
        for state in states:
            controller(state)
        batches.append((time.perf_counter() - began) / len(states))
    with tempfile.TemporaryDirectory() as folder:
        export_c(controller, folder)
        rows = ", ".join("{" + ", ".join(map(repr, state.tolist())) + "}" for state in states)
        Path(folder, "main.c").write_text(TIMER % rows)
        subprocess.run(["gcc", "-std=c99", "-O2", "main.c", "controller.c", "-lm"], cwd=folder, check=True)
        in_c = float(subprocess.run([Path(folder, "a.out")], check=True, capture_output=True).stdout)
    print(f"CasADi + IPOPT, warm: {1e3 * nmpc:.2f} ms")
    for label, seconds in ("Python", median(batches)), ("C", in_c):
        print(f"{label}: {1e6 * seconds:.3f} µs; ratio {nmpc / seconds:.0f}")


def tables():
    command = [sys.executable, "-m", "graphopt", "compare", "quadtank", "--depths", "4,6,8,10,12"]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (proved, settling, plants, call, tables)}
    for name in sys.argv[1:] or parts:
        print(f"== {name}", flush=True)
        parts[name]()
