"""The quadruple tank of Cao and Gopaluni.

Their paper is "Deep Neural Network Approximation of Nonlinear Model Predictive Control".

Two pumps each feed a lower tank and the upper tank on the other side, and each upper tank drains into
the one below it. The states z are the levels' deviations from the set point in cm, and the inputs v the
pumps' deviations in ml/s.
"""

from typing import Any

import pyomo.environ as pyo

from graphopt.control import ControlProblem, Published

AREAS = (50.27, 50.27, 28.27, 28.27)  # cm²
OUTLETS = (0.233, 0.242, 0.127, 0.127)  # cm²
VALVES = (0.4, 0.4)  # each pump's share to its lower tank
GRAVITY = 981.0  # cm/s²
# The paper prints 14 for the third level, but its results are those of 14.2.
LEVELS = (14.0, 14.0, 14.2, 21.3)
FLOWS = (43.4, 35.4)


def dynamics(z: Any, v: Any) -> dict[str, Any]:
    out1, out2, out3, out4 = (
        outlet * pyo.sqrt(2 * GRAVITY * (deviation + level))
        for outlet, deviation, level in zip(OUTLETS, z, LEVELS, strict=True)
    )
    pump1, pump2 = v.v1 + FLOWS[0], v.v2 + FLOWS[1]
    return {
        "z1": (VALVES[0] * pump1 + out3 - out1) / AREAS[0],
        "z2": (VALVES[1] * pump2 + out4 - out2) / AREAS[1],
        "z3": ((1 - VALVES[1]) * pump2 - out3) / AREAS[2],
        "z4": ((1 - VALVES[0]) * pump1 - out4) / AREAS[3],
    }


def problem() -> ControlProblem:
    """Hold the two lower levels of four coupled tanks at their set point."""
    return ControlProblem(
        states={"z1": (-6.5, 14.0), "z2": (-6.5, 14.0), "z3": (-10.7, 13.8), "z4": (-16.8, 6.7)},
        inputs={"v1": (-43.4, 16.6), "v2": (-35.4, 24.6)},
        dynamics=dynamics,
        stage_cost=lambda z, v: z.z1**2 + z.z2**2 + 0.01 * (v.v1**2 + v.v2**2),
        dt=3.0,
        horizon=20,
        integrator="euler",
        setpoint=dict.fromkeys(("z1", "z2", "z3", "z4"), 0.0),
        units={"z1": "cm", "z2": "cm", "z3": "cm", "z4": "cm", "v1": "ml/s", "v2": "ml/s"},
        time_unit="s",
        published=Published("Cao and Gopaluni", 582.29, 0.0, 488.95, 0.109),
    )
