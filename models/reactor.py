"""The stirred tank reactor of Klatt and Engell, with A → B → C and 2A → D.

The states are the concentrations in mol/l, and the temperatures of the reactor and of its jacket in °C.
The inputs are the feed rate in 1/h and the heat added to the jacket in kJ/h. Time is in hours. The controller
does not see alpha and beta, which scale an activation energy and a rate.
"""

from typing import Any

import pyomo.environ as pyo

from graphopt.control import ControlProblem

FEED_CONCENTRATION, FEED_TEMPERATURE = 5.1, 130.0
HEAT_CAPACITY = 0.9342 * 3.01  # kJ/(l K)
VOLUME = 10.01  # l
WALL = 4032 * 0.215  # kJ/(h K)
JACKET_CAPACITY = 5 * 2.0  # kJ/K


def dynamics(x: Any, u: Any, p: Any) -> dict[str, Any]:
    kelvin = x.TR + 273.15
    rate = 1.287e12 * pyo.exp(-9758.3 / kelvin)
    a_to_b, b_to_c = p.beta * rate * x.cA, rate * x.cB
    a_to_d = 9.043e9 * pyo.exp(-8560 * p.alpha / kelvin) * x.cA**2
    released, cooling = -4.2 * a_to_b + 11 * b_to_c + 41.85 * a_to_d, WALL * (x.TR - x.TK)
    return {
        "cA": u.F * (FEED_CONCENTRATION - x.cA) - a_to_b - a_to_d,
        "cB": -u.F * x.cB + a_to_b - b_to_c,
        "TR": (released - cooling / VOLUME) / HEAT_CAPACITY + u.F * (FEED_TEMPERATURE - x.TR),
        "TK": (u.Q + cooling) / JACKET_CAPACITY,
    }


def problem() -> ControlProblem:
    """Hold two concentrations of a reactor whose kinetics are uncertain."""
    return ControlProblem(
        states={"cA": (0.1, 2), "cB": (0.1, 2), "TR": (50, 140), "TK": (50, 140)},
        inputs={"F": (5, 100), "Q": (-8500, 0)},
        dynamics=dynamics,
        stage_cost=lambda x, u, p: (x.cA - 0.7) ** 2 + (x.cB - 0.6) ** 2,
        move_penalty={"F": 0.1 / 100**2, "Q": 0.001 / 2000**2},
        parameters={"alpha": (0.95, 1.05), "beta": (0.9, 1.1)},
        initial={"cA": (0.6, 1), "cB": (0.4, 0.7), "TR": (128, 136), "TK": (125, 135)},
        dt=0.005,
        horizon=20,
        units={"cA": "mol/l", "cB": "mol/l", "TR": "°C", "TK": "°C", "F": "1/h", "Q": "kJ/h"},
        time_unit="h",
    )
