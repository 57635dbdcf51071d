"""Times training on one core, beside the baselines. Name the parts to run, or none for all of them."""

import os
import sys

# Before NumPy and JAX size their thread pools.
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import itertools
import math
import resource
import shutil
import subprocess
import tempfile
import time
from statistics import median

import baselines
import tank

from graphopt.control import train
from graphopt.models import quadtank


def _seconds_to_target(seed):
    def reached(progress):
        return progress.cost <= tank.TARGET_COST and progress.violation <= tank.TARGET_VIOLATION

    began = time.perf_counter()
    result = train(quadtank.problem(), terminal="none", seed=seed, verify=False, callback=reached)
    seconds = time.perf_counter() - began
    return seconds if tank.good_enough(result.controller) else math.inf


def target():
    ours, theirs = zip(
        *((_seconds_to_target(seed), baselines.jax_bfgs(seed)) for seed in range(10)), strict=True
    )
    for name, times in ("graphopt", ours), ("JAX + BFGS", theirs):
        print(
            f"{name}: median {median(times):.2f} s, reached on {sum(map(math.isfinite, times))} of 10 seeds"
        )
    print(f"ratio {median(theirs) / median(ours):.1f}")


def quality():
    results = [train(quadtank.problem(), terminal="none", seed=seed, verify=False) for seed in range(100)]
    costs, violations = zip(*(tank.score(result.controller) for result in results), strict=True)
    seconds = [result.seconds for result in results]
    print(f"good enough on {sum(tank.good_enough(result.controller) for result in results)} of 100 seeds")
    print(f"optimal on {sum(result.status == 'optimal' for result in results)}")
    print(f"cost: median {median(costs):.2f}, worst {max(costs):.2f}; worst violation {max(violations):.1e}")
    print(f"seconds to convergence: median {median(seconds):.1f}, worst {max(seconds):.1f}")


def first_run():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "graphopt", "train", "quadtank", "--terminal", "none", "--no-verify"]
        environment = os.environ | {"NUMBA_CACHE_DIR": folder, "MPLCONFIGDIR": folder}
        times = []
        for _ in "cold", "warm":
            began = time.perf_counter()
            run = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
            # Unverified, the controller breaks a limit from the test starts, and so the exit status is 1.
            assert b"Saved" in run.stdout, run.stderr
            times.append(time.perf_counter() - began)
    print(f"graphopt train quadtank: {times[0]:.1f} s with empty caches, then {times[1]:.1f} s")
    if not shutil.which("ipopt"):
        print("Pyomo + ipopt: skipped, since the ipopt program is not on PATH")
        return
    seconds, cost = baselines.pyomo_ipopt()
    print(f"Pyomo + ipopt: {seconds:.0f} s, cost {cost:.2f}; ratio {seconds / times[0]:.1f}")


def _scale(points):
    problem, seen = quadtank.problem(), []
    result = train(problem, terminal="none", starts=problem.grid(points), verify=False, callback=seen.append)
    steps = {"reduced": [], "interior": []}
    for before, after in itertools.pairwise(seen):
        if before.phase == after.phase and after.phase in steps:
            steps[after.phase].append(1e3 * (after.seconds - before.seconds))
    each = ", ".join(f"{phase} {sum(times) / len(times):.1f} ms" for phase, times in steps.items())
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{points**4} scenarios: {each} a step; {megabytes:.0f} MB; {result.status}, {result.seconds:.0f} s"
    )


def scaling():
    for points in 3, 5, 7, 9:
        # A process each, for its own peak memory.
        subprocess.run(
            [sys.executable, "-c", f"import training; training._scale({points})"], cwd=sys.path[0], check=True
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (scaling, target, first_run, quality)}
    for name in sys.argv[1:] or parts:
        print(f"== {name}", flush=True)
        parts[name]()
