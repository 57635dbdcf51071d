"""A pole balanced on a cart. The angle is zero when it is upright, and all units are SI."""

from typing import Any

import pyomo.environ as pyo

from graphopt.control import ControlProblem

CART_MASS, POLE_MASS, LENGTH, GRAVITY = 1.0, 0.1, 0.8, 9.81


def dynamics(x: Any, u: Any) -> dict[str, Any]:
    sin, cos, total = pyo.sin(x.angle), pyo.cos(x.angle), CART_MASS + POLE_MASS
    inertia = total - POLE_MASS * cos**2
    push = u.force - POLE_MASS * LENGTH * x.spin**2 * sin
    return {
        "position": x.speed,
        "angle": x.spin,
        "speed": (push + POLE_MASS * GRAVITY * sin * cos) / inertia,
        "spin": (push * cos + total * GRAVITY * sin) / inertia / LENGTH,
    }


def problem() -> ControlProblem:
    """Balance a pole, and bring its cart to the middle of a short rail."""
    return ControlProblem(
        states={"position": (-1.5, 1.5), "angle": (-0.8, 0.8), "speed": (-10, 10), "spin": (-10, 10)},
        inputs={"force": (-80, 80)},
        dynamics=dynamics,
        stage_cost=lambda x, u: (
            x.position**2 + 10 * x.angle**2 + 0.1 * (x.speed**2 + x.spin**2) + 0.001 * u.force**2
        ),
        initial={"position": (-0.5, 0.5), "angle": (-0.3, 0.3), "speed": (-0.5, 0.5), "spin": (-0.5, 0.5)},
        dt=0.05,
        horizon=40,
        units={"position": "m", "angle": "rad", "speed": "m/s", "spin": "rad/s", "force": "N"},
        time_unit="s",
    )
