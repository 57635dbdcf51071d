"""Control problems other than the tank."""

import numpy as np
import pyomo.environ as pyo

from graphopt.control import ControlProblem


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


def two_valued():
    """Example 1 of the paper: u = x and u = -x are both optimal, and u = 0 is stationary."""
    return ControlProblem(
        {"x": (-2, 2)},
        {"u": (-3, 3)},
        lambda x, u: {"x": x.x**2 - u.u**2},
        lambda x, u: x.x**2,
        horizon=1,
        integrator="discrete",
    )


def cart_pole():
    def dynamics(x, u):
        sin, cos = pyo.sin(x.angle), pyo.cos(x.angle)
        mass, swing = 1.1 - 0.1 * cos**2, 0.08 * x.spin**2 * sin
        return {
            "position": x.speed,
            "angle": x.spin,
            "speed": (-swing + 0.981 * sin * cos + u.force) / mass,
            "spin": (-swing * cos + u.force * cos + 1.1 * 9.81 * sin) / (0.8 * mass),
        }

    return ControlProblem(
        {"position": (-1.5, 1.5), "angle": (-0.8, 0.8), "speed": (-10, 10), "spin": (-10, 10)},
        {"force": (-80, 80)},
        dynamics,
        lambda x, u: x.position**2 + 10 * x.angle**2 + 0.1 * (x.speed**2 + x.spin**2) + 0.001 * u.force**2,
        initial={"position": (-0.5, 0.5), "angle": (-0.3, 0.3), "speed": (-0.5, 0.5), "spin": (-0.5, 0.5)},
        dt=0.05,
        horizon=40,
    )


def chen_allgower():
    return ControlProblem(
        {"a": (-2, 2), "b": (-2, 2)},
        {"u": (-2, 2)},
        lambda x, u: {"a": x.b + u.u * (0.5 + 0.5 * x.a), "b": x.a + u.u * (0.5 - 2 * x.b)},
        lambda x, u: 0.1 * (0.5 * (x.a**2 + x.b**2) + u.u**2),
        terminal_cost=lambda x: 16.5926 * (x.a**2 + x.b**2) + 2 * 11.5926 * x.a * x.b,
        initial={"a": (-0.4, 0.1), "b": (-0.4, 0.1)},
        dt=0.1,
        horizon=15,
    )


def reactor(integrator="radau"):
    """The Klatt-Engell reactor, which is badly scaled."""

    def dynamics(x, u):
        k1 = 1.287e12 * pyo.exp(-9758.3 / (x.TR + 273.15))
        k3 = 9.043e9 * pyo.exp(-8560 / (x.TR + 273.15))
        heat, exchange = 4.2 * k1 * x.cA - 11 * k1 * x.cB - 41.85 * k3 * x.cA**2, 4032 * 0.215 * (x.TK - x.TR)
        return {
            "cA": u.F * (5.1 - x.cA) - k1 * x.cA - k3 * x.cA**2,
            "cB": -u.F * x.cB + k1 * (x.cA - x.cB),
            "TR": (exchange / 10.01 - heat) / (0.9342 * 3.01) + u.F * (130 - x.TR),
            "TK": (u.Q - exchange) / 10,
        }

    return ControlProblem(
        {"cA": (0.1, 2), "cB": (0.1, 2), "TR": (50, 140), "TK": (50, 140)},
        {"F": (5, 100), "Q": (-8500, 0)},
        dynamics,
        lambda x, u: (x.cA - 0.7) ** 2 + (x.cB - 0.6) ** 2,
        initial={"cA": (0.6, 1), "cB": (0.4, 0.7), "TR": (128, 136), "TK": (125, 135)},
        dt=0.005,
        horizon=20,
        integrator=integrator,
    )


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
