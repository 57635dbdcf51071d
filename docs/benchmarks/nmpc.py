"""A warm NMPC step, against two solvers in CasADi's wheel: fatrop, and SQP on derivatives compiled with gcc.

All get the same discrete plant, limits and cost, and start from their own last plan one step later. They are
shown the states of the same closed loops, whose inputs are known from a far tighter solve by IPOPT.
Run it as `python nmpc.py [PLANT...]`.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace

import casadi as ca
import numpy as np
import pyomo.environ as pyo
import tank

from graphopt.control import NMPC, ControlProblem

PEER_TOLERANCES = 1e-6, 1e-9  # graphopt's own is the second
TIGHT_TOLERANCE = 1e-12
LOOPS = 12


def tank_step(x, u, maths):
    return list(tank.advance(np.array(x, object), np.array(u, object), np.frompyfunc(maths.sqrt, 1, 1)))


def runge_kutta(slopes, dt):
    def step(x, u, maths):
        ks = [slopes(x, u, maths)]
        for share in 0.5, 0.5, 1.0:
            ks.append(slopes([a + share * dt * k for a, k in zip(x, ks[-1], strict=True)], u, maths))
        return [a + dt / 6 * (p + 2 * q + 2 * r + s) for a, p, q, r, s in zip(x, *ks, strict=True)]

    return step


def euler(slopes, dt):
    return lambda x, u, maths: [a + dt * k for a, k in zip(x, slopes(x, u, maths), strict=True)]


def cart_pole(x, u, maths):
    _, angle, speed, spin = x
    sin, cos = maths.sin(angle), maths.cos(angle)
    inertia, push = 1.1 - 0.1 * cos**2, u[0] - 0.08 * spin**2 * sin
    return [speed, spin, (push + 0.981 * sin * cos) / inertia, (push * cos + 10.791 * sin) / inertia / 0.8]


def quadrotor(x, u, maths):
    """Position, Euler angles and their rates. The inputs are the thrust beyond hovering, and torques."""
    (roll, pitch, yaw), (p, q, r), thrust = x[3:6], x[9:], 9.81 + u[0]
    (sr, sp, sy), (cr, cp, cy) = ([f(angle) for angle in (roll, pitch, yaw)] for f in (maths.sin, maths.cos))
    turning = [p + (q * sr + r * cr) * sp / cp, q * cr - r * sr, (q * sr + r * cr) / cp]
    pushing = [thrust * (cr * sp * cy + sr * sy), thrust * (cr * sp * sy - sr * cy), thrust * cr * cp - 9.81]
    return [*x[6:9], *turning, *pushing, u[1] - 0.8 * q * r, u[2] + 0.8 * p * r, u[3]]


def plant(step, horizon, states, inputs, weights, input_weights, starts):
    """`states`, `inputs` and `starts` are boxes, each as its upper corner or as both corners."""
    states, inputs, starts = (
        np.array(box if np.ndim(box) == 2 else [np.negative(box), box], float)
        for box in (states, inputs, starts)
    )

    def cost(x, u):
        return sum(w * a**2 for w, a in zip([*weights, *input_weights], [*x, *u], strict=True) if w)

    # Unrolled derivatives are faster, but only the tank's are short enough for gcc to compile quickly.
    return SimpleNamespace(
        step=step,
        horizon=horizon,
        states=states,
        inputs=inputs,
        starts=starts,
        cost=cost,
        is_unrolled=step is tank_step,
    )


TANK_BOX = [tank.LOW, tank.HIGH]
PLANTS = {
    "tank": plant(tank_step, 20, TANK_BOX, [tank.V_LOW, tank.V_HIGH], [1, 1, 0, 0], [0.01] * 2, TANK_BOX),
    "cart-pole": plant(
        runge_kutta(cart_pole, 0.05),
        40,
        [1.5, 0.8, 10, 10],
        [80],
        [1, 10, 0.1, 0.1],
        [0.001],
        [0.5, 0.3, 0.5, 0.5],
    ),
    "quadrotor": plant(
        euler(quadrotor, 0.1),
        20,
        [5] * 3 + [1] * 3 + [5] * 6,
        [5, 8, 8, 4],
        [10] * 3 + [1] * 9,
        [0.1] * 4,
        [1] * 3 + [0.2] * 9,
    ),
}


def ours(p):
    def named(letter, box):
        return {f"{letter}{i}": tuple(sides) for i, sides in enumerate(box.T.tolist())}

    law = NMPC(
        ControlProblem(
            states=named("x", p.states),
            inputs=named("u", p.inputs),
            initial=named("x", p.starts),
            dynamics=lambda x, u: {f"x{i}": value for i, value in enumerate(p.step(list(x), list(u), pyo))},
            stage_cost=p.cost,
            integrator="discrete",
            horizon=p.horizon,
            terminal="none",
        )
    )
    return law, lambda x: law.reset()


def stated(p):
    """The unknowns are x₀, u₀, x₁, …. The rows are the first step, the initial state, and the other steps."""
    n, m, steps = p.states.shape[1], p.inputs.shape[1], p.horizon
    x, u, after = ca.SX.sym("x", n), ca.SX.sym("u", m), ca.SX.sym("after", n)
    gap = after - ca.vertcat(*p.step(ca.vertsplit(x), ca.vertsplit(u), ca))
    stage = ca.Function("stage", [x, u, after], [gap, p.cost(ca.vertsplit(after), ca.vertsplit(u))])
    # Symbols of this kind keep the steps as a loop in the C code, unless they are expanded.
    unknowns, start = ca.MX.sym("w", (n + m) * steps + n), ca.MX.sym("start", n)
    table = ca.reshape(unknowns[:-n], n + m, steps)
    gaps, costs = stage.map(steps)(table[:n, :], table[n:, :], ca.horzcat(table[:n, 1:], unknowns[-n:]))
    rows = ca.vertcat(gaps[:, 0], unknowns[:n] - start, ca.vec(gaps[:, 1:]))
    return {"x": unknowns, "p": start, "f": ca.sum2(costs), "g": rows}


def options_of(name, tol, n_rows):
    options = {"print_time": False, "calc_lam_p": False}
    if name == "fatrop":
        own = {"print_level": 0, "tol": tol, "mu_init": 1e-5, "bound_push": 1e-6, "bound_frac": 1e-6}
        return options | {"structure_detection": "auto", "equality": [True] * n_rows, "fatrop": own}
    if name == "ipopt":
        return options | {"ipopt": {"print_level": 0, "sb": "yes", "tol": tol, "bound_relax_factor": 0}}
    quiet = dict.fromkeys(["print_iter", "print_header", "print_info", "error_on_fail"], False)
    options |= dict.fromkeys(["print_header", "print_iteration", "print_status"], False)
    return options | {"qpsol": "qrqp", "qpsol_options": quiet, "tol_pr": tol, "tol_du": tol}


def compiled_solvers(p, name):
    """One for each tolerance. They share one library of derivatives."""
    nlp = stated(p)
    options = [options_of(name, tol, nlp["g"].numel()) for tol in PEER_TOLERANCES]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        ca.nlpsol("peer", name, nlp, options[0] | {"expand": p.is_unrolled}).generate_dependencies("peer.c")
        subprocess.run(
            ["gcc", "-O1" if p.is_unrolled else "-O2", "-shared", "-fPIC", "peer.c", "-o", "peer.so"],
            check=True,
        )
        return [ca.nlpsol("peer", name, f"{folder}/peer.so", each) for each in options]


def peer(p, solver):
    n, m = p.states.shape[1], p.inputs.shape[1]
    n_unknowns, n_rows = solver.nnz_in("x0"), solver.nnz_in("lam_g0")
    buffer, run = solver.buffer()
    given = {key: np.zeros(solver.nnz_in(key)) for key in solver.name_in()}
    found = {key: np.zeros(solver.nnz_out(key)) for key in solver.name_out()}
    for arrays, attach in (given, buffer.set_arg), (found, buffer.set_res):
        for place, array in enumerate(arrays.values()):
            attach(place, memoryview(array))
    for side, key in enumerate(["lbx", "ubx"]):
        given[key][:] = np.resize(np.append(p.states[side], p.inputs[side]), n_unknowns)
        given[key][:n] = np.inf if side else -np.inf
    later_rows = np.r_[2 * n : 3 * n, :n, 3 * n : n_rows, -n:0]

    def law(state, buffer=buffer):
        given["p"][:] = state
        run()
        given["x0"][: -n - m], given["lam_x0"][n : -n - m] = found["x"][n + m :], found["lam_x"][2 * n + m :]
        given["x0"][-n - m :], given["lam_g0"][:] = found["x"][-n - m :], found["lam_g"][later_rows]
        return found["x"][n : n + m].copy()

    def reset(state):
        given["x0"][:] = np.resize(np.append(state, np.zeros(m)), n_unknowns)
        given["lam_x0"][:] = given["lam_g0"][:] = 0.0

    return law, reset


def closed_loop(p, x, law, reset):
    """The states that a law meets from x, and its inputs."""
    states, inputs = [], []
    reset(x)
    for _ in range(p.horizon):
        states.append(x)
        inputs.append(law(x))
        x = np.array(p.step(x, inputs[-1], np), float)
    return states, inputs


def warm_steps(states, exact, law, reset):
    """The CPU seconds of each step but the first, and the largest error of its inputs."""
    found = []
    reset(states[0])
    for x, expected in zip(states, exact, strict=True):
        began = time.thread_time()
        u = law(x)
        found.append((time.thread_time() - began, np.abs(u - expected).max()))
    return found[1:]


if __name__ == "__main__":
    print("| Plant | Solver | Median step | Mean step | Median error | 90% of errors |\n" + "|---" * 6 + "|")
    for title in sys.argv[1:] or PLANTS:
        p = PLANTS[title]
        ways = {"graphopt": ours(p)}
        for name in "fatrop", "sqpmethod":
            for tol, solver in zip(PEER_TOLERANCES, compiled_solvers(p, name), strict=True):
                ways[f"{name}, {tol}"] = peer(p, solver)
        tight = peer(
            p,
            ca.nlpsol(
                "tight", "ipopt", stated(p), options_of("ipopt", TIGHT_TOLERANCE, 0) | {"expand": True}
            ),
        )
        steps = {label: [] for label in ways}
        for x in np.random.default_rng(0).uniform(*p.starts, (LOOPS, p.starts.shape[1])):
            loop = closed_loop(p, x, *tight)
            # The solvers take turns, so that they share any disturbance.
            for label, way in ways.items():
                steps[label] += warm_steps(*loop, *way)
        for label, found in steps.items():
            seconds, errors = np.array(found).T
            times = (f"{1e6 * figure:.0f} µs" for figure in (np.median(seconds), seconds.mean()))
            sizes = (f"{figure:.0e}" for figure in np.quantile(errors, [0.5, 0.9]))
            print("", title, label, *times, *sizes, "", sep=" | ", flush=True)
