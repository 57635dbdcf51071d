"""Decides the closed-loop instances of ARCH-COMP between samples, in CPU seconds.

    arch.py FOLDER [INSTANCE ...]

FOLDER holds the competition's networks, each as INSTANCE.onnx. They are not part of graphopt.
"""

import os
import sys

# Before NumPy sizes its thread pool.
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import time
from pathlib import Path

from pyomo.environ import cos, inequality, sin, sqrt

from graphopt import minimum
from graphopt.control import Controller, ControlProblem, verify

ORBITAL_RATE = 0.001027
ATTITUDE_CORNER = (-0.45, -0.55, 0.65, -0.75, 0.85, -0.65)
ATTITUDE_TO_AVOID = ((-0.2, 0), (-0.5, -0.4), (0, 0.2), (-0.7, -0.6), (0.7, 0.8), (-0.4, -0.2))


def episode(rates, n_inputs, starts, dt, horizon, bounds=None, has_clock=False, **more):
    """The states are x1, x2 and so on. A clock is a last state t, which the network does not read."""
    names = [f"x{number}" for number in range(1, len(starts) + 1)]
    states, initial, clock = dict.fromkeys(names, bounds), dict(zip(names, starts, strict=True)), {}
    if has_clock:
        states["t"], initial["t"], clock = None, (0, 0), {"t": 1}
        more["measurements"] = lambda x: {name: x[name] for name in names}
    return ControlProblem(
        states,
        {f"u{number}": None for number in range(1, n_inputs + 1)},
        lambda x, u: dict(zip(names, rates(*(x[name] for name in names), *u), strict=True)) | clock,
        lambda x, u: x.x1**2,
        initial=initial,
        dt=dt,
        horizon=horizon,
        terminal="none",
        **more,
    )


def acc():
    def rates(_, lead, lead_gain, __, own, own_gain, u):
        drag = 1e-4
        return [
            lead,
            lead_gain,
            -2 * lead_gain - 4 - drag * lead**2,
            own,
            own_gain,
            2 * (u - own_gain) - drag * own**2,
        ]

    return episode(
        rates,
        1,
        [(90, 110), (32, 32.2), (0, 0), (10, 11), (30, 30.2), (0, 0)],
        0.1,
        50,
        measurements=lambda x: {
            "wish": 30,
            "lag": 1.4,
            "speed": x.x5,
            "gap": x.x1 - x.x4,
            "closing": x.x2 - x.x5,
        },
        constraints=lambda x, u: x.x1 - x.x4 >= 10 + 1.4 * x.x5,
    )


def tora(gain, offset):
    return lambda x1, x2, x3, x4, u: [x2, 0.1 * sin(x3) - x1, x4, gain * u + offset]


def tora_reaching(gain, offset):
    starts = [(-0.77, -0.75), (-0.45, -0.43), (0.51, 0.54), (-0.3, -0.28)]

    def target(x):
        return [inequality(-0.1, x.x1, 0.2), inequality(-0.9, x.x2, -0.6)]

    return episode(tora(gain, offset), 1, starts, 0.5, 10, terminal_set=target)


def pendulum():
    return episode(
        lambda angle, spin, u: [spin, 2 * sin(angle) + 8 * u],
        1,
        [(1, 1.175), (0, 0.2)],
        0.05,
        20,
        has_clock=True,
        constraints=lambda x, u: [minimum(x.t - 0.5, excess) <= 0 for excess in (x.x1 - 1, -x.x1)],
    )


def double_pendulum(upper, lower, upper_spin, lower_spin, u1, u2):
    sine, cosine = sin(upper - lower), cos(upper - lower)
    first = 4 * u1 + 2 * sin(upper) - lower_spin**2 * sine / 2
    second = (sine * upper_spin**2 + 8 * u2 + 2 * sin(lower) - cosine * first) / (cosine**2 / 2 - 1)
    return [upper_spin, lower_spin, first + cosine * second / 2, -second]


def attitude():
    def rates(x1, x2, x3, x4, x5, x6, u1, u2, u3):
        norm = x4**2 + x5**2 + x6**2
        return [
            (u1 + x2 * x3) / 4,
            (u2 - 3 * x1 * x3) / 2,
            u3 + 2 * x1 * x2,
            (x2 * (norm - x6) + x3 * (norm + x5) + x1 * (norm + 1)) / 2,
            (x1 * (norm + x6) + x3 * (norm - x4) + x2 * (norm + 1)) / 2,
            (x1 * (norm - x5) + x2 * (norm + x4) + x3 * (norm + 1)) / 2,
        ]

    def outside(x, u):
        sides = zip(x, ATTITUDE_TO_AVOID, strict=True)
        return minimum(*(depth for at, (low, high) in sides for depth in (at - low, high - at))) <= 0

    return episode(rates, 3, [(low, low + 0.01) for low in ATTITUDE_CORNER], 0.1, 30, constraints=outside)


def quad():
    def rates(_north, _east, _height, u, v, w, roll, pitch, yaw, p, q, r, thrust, roll_torque, pitch_torque):
        gravity, mass, side_inertia, top_inertia = 9.81, 1.4, 0.054, 0.104
        (sr, sp, sy), (cr, cp, cy) = ([turn(angle) for angle in (roll, pitch, yaw)] for turn in (sin, cos))
        coupling = (side_inertia - top_inertia) / side_inertia
        return [
            cp * cy * u + (sr * sp * cy - cr * sy) * v + (cr * sp * cy + sr * sy) * w,
            cp * sy * u + (sr * sp * sy + cr * cy) * v + (cr * sp * sy - sr * cy) * w,
            sp * u - sr * cp * v - cr * cp * w,
            r * v - q * w - gravity * sp,
            p * w - r * u + gravity * cp * sr,
            q * u - p * v + gravity * cp * cr - gravity - thrust / mass,
            p + sr * sp / cp * q + cr * sp / cp * r,
            cr * q - sr * r,
            sr / cp * q + cr / cp * r,
            coupling * q * r + roll_torque / side_inertia,
            -coupling * p * r + pitch_torque / side_inertia,
            0,
        ]

    starts = [(-0.4, 0.4)] * 6 + [(0, 0)] * 6
    return episode(rates, 3, starts, 0.1, 50, terminal_set=lambda x: inequality(0.94, x.x3, 1.06))


def docking():
    def rates(x1, _, x3, x4, u1, u2):
        return [
            x3,
            x4,
            ORBITAL_RATE * (2 * x4 + 3 * ORBITAL_RATE * x1) + u1 / 12,
            u2 / 12 - 2 * ORBITAL_RATE * x3,
        ]

    def is_slow(x, u):
        return sqrt(x.x3**2 + x.x4**2) <= 0.2 + 2 * ORBITAL_RATE * sqrt(x.x1**2 + x.x2**2)

    return episode(rates, 2, [(70, 106)] * 2 + [(-0.28, 0.28)] * 2, 1, 40, constraints=is_slow)


def cartpole():
    def rates(_, speed, angle, spin, u):
        return [
            speed,
            2 * u,
            spin,
            (0.0328 * (9.8 * sin(angle) - 2 * u * cos(angle)) - 0.0021 * spin) / 0.0105,
        ]

    def is_still(x, u):
        return [minimum(x.t - 8, sign * at - 0.001) <= 0 for at in (x.x1, x.x3, x.x4) for sign in (1, -1)]

    return episode(
        rates, 1, [(-0.1, 0.1), (-0.05, 0.05)] * 2, 0.02, 500, has_clock=True, constraints=is_still
    )


INSTANCES = {
    "acc": acc,
    "tora_remain": lambda: episode(
        tora(1, -10), 1, [(0.6, 0.7), (-0.7, -0.6), (-0.4, -0.3), (0.5, 0.6)], 1, 20, (-2, 2)
    ),
    "tora_tanh": lambda: tora_reaching(11, 0),
    "tora_sigmoid": lambda: tora_reaching(22, -11),
    "pendulum": pendulum,
    "double_pendulum_less_robust": lambda: episode(double_pendulum, 2, [(1, 1.3)] * 4, 0.05, 20, (-1.7, 2)),
    "double_pendulum_more_robust": lambda: episode(double_pendulum, 2, [(1, 1.3)] * 4, 0.02, 20, (-1.5, 1.5)),
    "attitude": attitude,
    "quad": quad,
    "cartpole": cartpole,
    "docking": docking,
}


def decide(folder, name):
    problem = INSTANCES[name]()
    controller = Controller.from_onnx(Path(folder) / f"{name}.onnx", problem)
    began = time.process_time()
    verdict = verify(problem, controller, between_samples=True)
    return verdict, time.process_time() - began


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    folder, *chosen = sys.argv[1:]
    # These load or compile the kernels, for small layers and for large ones.
    for name in "pendulum", "acc":
        decide(folder, name)
    for name in chosen or INSTANCES:
        verdict, seconds = decide(folder, name)
        model = "between samples" if verdict.between_samples else "on the sampled model"
        print(f"{name}: {verdict.status} {model}, {verdict.boxes} boxes, {seconds:.2f} s", flush=True)
