"""Times problems with many shared variables, in CPU seconds on one core. Name parts, or none for all."""

import os
import sys

# Before NumPy and JAX size their thread pools.
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import contextlib
import itertools
import math
import resource
import time
from functools import cache
from statistics import median

import many_parameters
import numpy as np
import tank
from scipy.optimize import minimize

from graphopt.control import ControlProblem, train
from graphopt.models import column, quadtank

WIDTHS, SEEDS = (32, 64, 128), range(5)


def _gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _is_good(cost, violation):
    return cost <= tank.TARGET_COST and violation <= tank.TARGET_VIOLATION


def _train_tank(width, stop, **options):
    return train(quadtank.problem(), (width, width), terminal="none", verify=False, callback=stop, **options)


def _ours(width, seed):
    began = time.process_time()
    result = _train_tank(width, lambda now: _is_good(now.cost, now.violation), seed=seed)
    seconds = time.process_time() - began
    return seconds if tank.good_enough(result.controller) else math.inf


def _jax():
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax


@cache
def _rollout(width):
    """Return the tank's penalised cost with its gradient, as JAX compiles them."""
    jax, shapes = _jax(), list(itertools.pairwise([4, width, width, 2]))
    jnp, ends = jax.numpy, np.cumsum([(fan_in + 1) * size for fan_in, size in shapes])

    def loss(weights, penalty):
        parts = jnp.split(weights, ends[:-1])
        layers = [part.reshape(-1, size) for part, (_, size) in zip(parts, shapes, strict=True)]
        layers = [(layer[:-1], layer[-1]) for layer in layers]

        def step(z, _):
            signal = (z - (tank.HIGH + tank.LOW) / 2) / ((tank.HIGH - tank.LOW) / 2)
            for matrix, biases in layers:
                signal = jnp.tanh(signal @ matrix + biases)
            v = tank.V_LOW + (signal + 1) * (tank.V_HIGH - tank.V_LOW) / 2
            z = tank.advance(z, v, lambda level: jnp.sqrt(jnp.maximum(level, 1e-9)))
            return z, (z, v)

        z, v = jax.lax.scan(step, tank.STARTS, length=tank.HORIZON)[1]
        cost, excess = tank.stage_cost(z, v) / len(tank.STARTS), jnp.maximum(z - tank.HIGH, tank.LOW - z)
        charge = (jnp.maximum(excess + 0.02, 0) ** 2).sum() / len(tank.STARTS)
        return cost + penalty * charge, (cost, excess.max())

    return shapes, jax.jit(jax.value_and_grad(loss, has_aux=True))


def _lbfgs(evaluate, start, rounds, **options):
    """Return the seconds until `evaluate` calls a point good, or else until the rounds end.

    It gives a value, a gradient and that verdict. Its compilation is not counted.
    """

    def objective(x, setting):
        value, gradient, is_good = evaluate(x, setting)
        if is_good:
            raise StopIteration
        return float(value), np.asarray(gradient)

    evaluate(start, rounds[0])
    began = time.process_time()
    with contextlib.suppress(StopIteration):
        for setting in rounds:
            start = minimize(
                objective, start, setting, "L-BFGS-B", jac=True, options={"ftol": 0, **options}
            ).x
        print("  L-BFGS did not reach the target, so its time is a lower bound")
    return time.process_time() - began


def _theirs(width, seed):
    (shapes, rollout), random = _rollout(width), np.random.default_rng(seed)
    layers = [(random.normal(size=shape) / math.sqrt(shape[0]), np.zeros(shape[1])) for shape in shapes]

    def evaluate(weights, penalty):
        (value, score), gradient = rollout(weights, penalty)
        return value, gradient, _is_good(*score)

    start = np.concatenate(list(itertools.chain.from_iterable(layers)), axis=None)
    return _lbfgs(evaluate, start, [10.0, 100.0, 1000.0, *[3000.0] * 8], maxiter=500, maxcor=30)


def deep():
    for width in WIDTHS:
        ours, theirs = zip(*((_ours(width, seed), _theirs(width, seed)) for seed in SEEDS), strict=True)
        print(f"{width}×{width}: graphopt {np.round(ours, 2)}, JAX + L-BFGS {np.round(theirs, 2)}")
        ours, theirs = median(ours), median(theirs)
        print(f"  medians {ours:.2f} and {theirs:.2f}: {theirs / ours:.1f} times")


def widest():
    print(f"256×256: {_ours(256, 0):.1f} s, {_gigabytes():.2f} GB")


def linear():
    for width, points in (32, 3), (64, 3), (128, 3), (256, 3), (32, 4), (32, 6):
        times, starts = [], quadtank.problem().grid(points)

        def stop(_, times=times):
            times.append(time.process_time())
            return len(times) > 6

        _train_tank(width, stop, starts=starts)
        weights, step = width**2 + 8 * width + 2, (times[-1] - times[0]) / (len(times) - 1)
        print(f"{weights} weights, {len(starts)} scenarios: {1e3 * step:.0f} ms a step")


def _estimate(problem):
    jax, reached = _jax(), []
    gradient = jax.jit(jax.value_and_grad(lambda theta: problem.cost(theta, jax.numpy)))

    def evaluate(theta, _):
        value, slopes = gradient(theta)
        return value, slopes, value <= problem.good

    def note(now):
        if now.objective <= problem.good:
            reached.append((now.iteration, time.process_time() - began))

    print(f"{type(problem).__name__}: L-BFGS {_lbfgs(evaluate, problem.guess, [0], maxiter=15_000):.2f} s")
    began = time.process_time()
    solution = problem.graph().solve(callback=note)
    print(f"  a good fit after {reached[0][0]} steps and {reached[0][1]:.1f} s")
    print(f"  {solution.status} after {time.process_time() - began:.1f} s, {_gigabytes():.2f} GB")


def ring():
    _estimate(many_parameters.Ring())


def community():
    _estimate(many_parameters.Community())


def rod(cells=100, heaters=4):
    """A rod whose reaction heats it, with a heater for each part of it."""
    names = [f"T{cell}" for cell in range(cells)]

    def dynamics(x, u):
        t, heat = list(x), list(u)
        flows = [2 * (t[max(i - 1, 0)] - 2 * t[i] + t[min(i + 1, cells - 1)]) for i in range(cells)]
        rates = [flows[i] + 0.02 * t[i] - 0.05 * t[i] ** 3 + heat[i * heaters // cells] for i in range(cells)]
        return dict(zip(names, rates, strict=True))

    return ControlProblem(
        states=dict.fromkeys(names, (-1.5, 1.5)),
        inputs={f"q{number}": (-0.5, 0.5) for number in range(heaters)},
        dynamics=dynamics,
        stage_cost=lambda x, u: sum(t**2 for t in x) / cells + 0.1 * sum(q**2 for q in u),
        initial=dict.fromkeys(names, (-0.5, 1.0)),
        dt=0.25,
        horizon=20,
        integrator="rk4",
    )


def plants():
    for (name, problem), verify in itertools.product(
        (("column", column.problem), ("rod", rod)), (False, True)
    ):
        began = time.process_time()
        result = train(problem(), verify=verify)
        print(f"{name}, {verify=}: {time.process_time() - began:.0f} s, {result.verdict.status}")


if __name__ == "__main__":
    # The kernels are loaded before any clock starts.
    _train_tank(24, lambda now: now.iteration > 2)
    parts = {part.__name__: part for part in (widest, deep, linear, ring, community, plants)}
    for name in sys.argv[1:] or parts:
        print(f"== {name}", flush=True)
        parts[name]()
