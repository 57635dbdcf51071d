"""Trains with defaults, and shows what is proved, in CPU seconds. Name the plants to run, or none for all."""

import os
import sys

# Before NumPy sizes its thread pool.
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import time
from dataclasses import replace
from types import SimpleNamespace

from graphopt.control import ControlProblem, train
from graphopt.models import cartpole, chen_allgower, column, quadtank, reactor


def noisy_column():
    """Process noise of 0.2% and sensor noise of 1%, of each state's scale."""
    plain, scale = column.problem(), 0.04
    sizes = {"push": 0.002 * scale, "error": 0.01 * scale}
    return replace(
        plain,
        noise={f"{kind}_{name}": (-size, size) for kind, size in sizes.items() for name in plain.states},
        dynamics=lambda x, u, p: {
            name: rate + p[f"push_{name}"] / plain.dt for name, rate in plain.dynamics(x, u).items()
        },
        stage_cost=lambda x, u, p: plain.stage_cost(x, u),
        measurements=lambda x, p: {name: x[name] + p[f"error_{name}"] for name in plain.states},
    )


def sensed_tank():
    """Two levels are measured, with noise, and one uncertain factor scales all the outlets."""
    plain = quadtank.problem()

    idle = SimpleNamespace(v1=-quadtank.FLOWS[0], v2=-quadtank.FLOWS[1])

    def dynamics(z, v, p):
        pumped, drained = plain.dynamics(z, v), plain.dynamics(z, idle)
        return {name: rate + (p.outlets - 1) * drained[name] for name, rate in pumped.items()}

    return ControlProblem(
        plain.states,
        plain.inputs,
        dynamics,
        lambda z, v, p: plain.stage_cost(z, v),
        initial=dict.fromkeys(plain.states, (-3, 3)),
        parameters={"outlets": (0.9, 1.1)},
        noise={"e1": (-0.05, 0.05), "e2": (-0.05, 0.05)},
        measurements=lambda z, p: {"y1": z.z1 + p.e1, "y2": z.z2 + p.e2},
        track={"y1": 0.0, "y2": 0.0},
        dt=plain.dt,
        horizon=plain.horizon,
        integrator=plain.integrator,
    )


PLANTS = {
    "quadtank": quadtank.problem,
    "chen-allgower": chen_allgower.problem,
    "cartpole": cartpole.problem,
    "sensed-tank": sensed_tank,
    "noisy-column": noisy_column,
    "reactor": reactor.problem,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PLANTS:
        began = time.process_time()
        result = train(PLANTS[name]())
        verdict = result.verdict
        print(
            f"{name}: {verdict.status}, {verdict.scope}, converges {verdict.converges}, between samples "
            f"{verdict.between_samples}, price {result.smoothing.price:.2%}, cost {result.cost:.5g}, "
            f"{time.process_time() - began:.0f} s",
            flush=True,
        )
