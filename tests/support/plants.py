"""Control problems other than the tank."""

import numpy as np
import pyomo.environ as pyo

from graphopt.control import ControlProblem, Network


def oscillator(**changes):
    statement = {
        "states": {"x1": (-4, 4), "x2": (-4, 4)},
        "inputs": {"u": (-5, 5)},
        "dynamics": lambda x, u: {"x1": x.x2, "x2": (1 - x.x1**2) * x.x2 - x.x1 + u.u},
        "stage_cost": lambda x, u: x.x1**2 + x.x2**2 + 0.1 * u.u**2,
        "initial": {"x1": (-1, 1), "x2": (-1, 1)},
        "dt": 0.1,
        "horizon": 30,
        "integrator": "rk4",
    }
    return ControlProblem(**statement | changes)


def random_plant(rng, integrator):
    """Two or three states, with a random choice of nonlinear terms and of the optional features."""
    n, moves, uncertain = int(rng.integers(2, 4)), rng.random() < 0.4, rng.random() < 0.4
    curves = [
        pyo.sin,
        pyo.tanh,
        pyo.atan,
        abs,
        lambda v: v**2,
        lambda v: pyo.exp(-(v**2)),
        lambda v: 1 / (2 + v**2),
    ]
    linear, gains, picks = (
        0.5 * rng.normal(size=(n, n)) - np.eye(n),
        rng.normal(size=(n, 3)),
        rng.integers(7, size=n),
    )
    names = [f"x{index}" for index in range(n)]

    def dynamics(x, u, p=(1.0,)):
        rates = [
            sum(a * value for a, value in zip(row, x, strict=True))
            + p[0] * b * u.u
            + 0.5 * c * curves[pick](x[index - 1])
            + 0.2 * d * x[0] * x[1]
            for index, (row, (b, c, d), pick) in enumerate(
                zip(linear.tolist(), gains.tolist(), picks, strict=True)
            )
        ]
        following = [value + 0.1 * rate for value, rate in zip(x, rates, strict=True)]
        return dict(zip(names, following if integrator == "discrete" else rates, strict=True))

    return ControlProblem(
        dict.fromkeys(names, (-1, 1)),
        {"u": [(-1, 1), (-1, None), None][rng.integers(3)]},
        dynamics,
        lambda x, u, *p: x.x0**2,
        constraints=lambda x, u, *p: x.x0**2 + x.x1 * u.u <= 2,
        initial=dict.fromkeys(names, (-0.5, 0.5)),
        rate_limits={"u": 0.3} if moves else {},
        parameters={"gain": (0.8, 1.2)} if uncertain else {},
        dt=0.1,
        horizon=12,
        integrator=integrator,
    )


def random_controller(problem, rng):
    network = Network.for_problem(problem, rng.integers(2, 6, rng.integers(1, 3)).tolist())
    return network.controller(network.initial_weights(rng))


def constant_controller(problem, *inputs):
    network = Network.for_problem(problem, 1)
    weights = np.zeros(network.size)
    weights[-len(inputs) :] = np.arctanh(network.ports.inputs.scaled(np.array(inputs)))
    return network.controller(weights)


def draining_tank(unit=1.0):
    """Under most controllers, the level goes negative beneath the root. `unit` rescales the level."""
    return ControlProblem(
        {"h": (0.01 * unit, 2 * unit)},
        {"q": (0, 1)},
        lambda x, u: {"h": unit * (u.q - 0.8 * pyo.sqrt(x.h / unit))},
        lambda x, u: (x.h / unit - 0.05) ** 2 + 0.01 * u.q**2,
        initial={"h": (0.02 * unit, 1.5 * unit)},
        dt=0.5,
        horizon=10,
        integrator="euler",
    )


def linear_quadratic():
    """A double integrator with no bounds, and the least mean cost from some starts by Riccati's recursion."""
    a, b, horizon = np.array([[1, 0.2], [0, 1]]), np.array([[0.02], [0.2]]), 25
    problem = ControlProblem(
        {"p": None, "v": None},
        {"u": None},
        lambda x, u: {"p": x.p + 0.2 * x.v + 0.02 * u.u, "v": x.v + 0.2 * u.u},
        lambda x, u: x.p**2 + x.v**2 + 0.1 * u.u**2,
        initial={"p": (-1, 1), "v": (-1, 1)},
        horizon=horizon,
        integrator="discrete",
    )
    to_go = np.zeros((2, 2))
    for _ in range(horizon):
        ahead = to_go + np.eye(2)
        to_go = a.T @ (ahead - ahead @ b @ b.T @ ahead / (0.1 + b.T @ ahead @ b)) @ a
    return problem, lambda starts: np.einsum("si,ij,sj->", starts, to_go, starts) / len(starts)
