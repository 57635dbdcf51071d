"""Trains with defaults, and shows what is proved, in CPU seconds. Name the plants to run, or none for all."""

import os
import sys

# Before NumPy sizes its thread pool.
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyomo.environ as pyo

from graphopt import prepare_kernels
from graphopt.control import NMPC, ControlProblem, simulate, train, verify
from graphopt.models import cartpole, chen_allgower, column, quadtank, reactor


def with_noise(plain, scales, process, sensor=0.0):
    """Each state is pushed at every step, and read with an error, by up to these shares of its scale."""
    shares = {"push": process} | ({"error": sensor} if sensor else {})
    sizes = dict(zip(plain.states, scales, strict=True))

    def measurements(x, p):
        return {name: x[name] + p[f"error_{name}"] for name in plain.states}

    return replace(
        plain,
        noise={
            f"{kind}_{name}": (-share * size, share * size)
            for kind, share in shares.items()
            for name, size in sizes.items()
        },
        dynamics=lambda x, u, p: {
            name: rate + p[f"push_{name}"] / plain.dt for name, rate in plain.dynamics(x, u).items()
        },
        stage_cost=lambda x, u, p: plain.stage_cost(x, u),
        measurements=measurements if sensor else None,
    )


def noisy_column():
    return with_noise(column.problem(), [0.04] * column.STAGES, process=0.002, sensor=0.01)


def turned(vector, angle, first, second):
    """Return the vector, rotated from one axis towards another."""
    result = vector.copy()
    result[first] = pyo.cos(angle) * vector[first] - pyo.sin(angle) * vector[second]
    result[second] = pyo.sin(angle) * vector[first] + pyo.cos(angle) * vector[second]
    return result


def noisy_quadrotor():
    """ARCH-COMP's rigid body with a fourth input for yaw, a wide box on all 12 states, and noise of 0.1%."""
    names = "north", "east", "height", "u", "v", "w", "roll", "pitch", "yaw", "p", "q", "r"
    gravity, mass, inertias = 9.81, 1.4, np.array([0.054, 0.054, 0.104])

    def dynamics(x, inputs):
        velocity, spin = np.array([x.u, x.v, x.w], object), np.array([x.p, x.q, x.r], object)
        thrust, *torques = inputs
        north, east, down = turned(turned(turned(velocity, x.roll, 1, 2), x.pitch, 2, 0), x.yaw, 0, 1)
        weight = turned(turned(np.array([0, 0, gravity], object), x.pitch, 0, 2), x.roll, 2, 1)
        acceleration = np.cross(velocity, spin) + weight - np.array([0, 0, gravity + thrust / mass], object)
        _, pitching, turning = turned(spin, x.roll, 1, 2)
        yawing = turning / pyo.cos(x.pitch)
        angular = (np.array(torques, object) - np.cross(spin, inertias * spin)) / inertias
        rates = north, east, -down, *acceleration, x.p + pyo.sin(x.pitch) * yawing, pitching, yawing, *angular
        return dict(zip(names, rates, strict=True))

    def stage_cost(x, inputs):
        weights = *np.repeat([1, 1, 5, 0.3], 3).tolist(), 0.1, 10, 10, 10
        return sum(weight * value**2 for weight, value in zip(weights, [*x, *inputs], strict=True))

    def box(sizes):
        return {name: (-size, size) for name, size in zip(names, np.repeat(sizes, 3).tolist(), strict=True)}

    inputs = {"thrust": (-8, 8)} | {f"{axis}_torque": (-0.5, 0.5) for axis in names[6:9]}
    plain = ControlProblem(
        box([1, 2, 0.5, 3]),
        inputs,
        dynamics,
        stage_cost,
        initial=box([0.4, 0.4, 0.1, 0.1]),
        dt=0.1,
        horizon=30,
        integrator="euler",
    )
    return with_noise(plain, plain.scales.states.scale.tolist(), process=0.001)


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
    "noisy-quadrotor": noisy_quadrotor,
    "noisy-column": noisy_column,
    "reactor": reactor.problem,
    "sensed-tank": sensed_tank,
}


def measure(name):
    problem, began = PLANTS[name](), time.process_time()
    result = train(problem)
    verdict, seconds = result.verdict, time.process_time() - began
    print(
        f"{name}: {verdict.status}, {verdict.scope}, converges {verdict.converges}, between samples "
        f"{verdict.between_samples}, price {result.smoothing.price:.2%}, {seconds:.0f} s"
    )
    if name.startswith("noisy"):
        began = time.process_time()
        again = verify(problem, result.controller)
        print(f"  verify alone: {again.scope}, {again.boxes} boxes, {time.process_time() - began:.1f} s")
    if name == "reactor":
        starts, ends = problem.sample(16, seed=5), problem.horizon * np.array([1, 5])
        runs = [simulate(problem, law, starts, int(ends[-1])) for law in (result.controller, NMPC(problem))]
        ours, theirs = (run.stage_costs.mean(axis=1).cumsum()[ends - 1] for run in runs)
        print(f"  cost over the NMPC's in {ends} steps: {np.round(100 * (ours / theirs - 1), 1)} %")
        print(f"  violations: ours {runs[0].violation:.2g}, the NMPC's {runs[1].violation:.2g}")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    prepare_kernels()
    for plant in sys.argv[1:] or PLANTS:
        measure(plant)
