"""A car that follows another at a safe distance. All units are SI.

The horizon of three seconds is one that an MPC might use, and is far shorter than it takes to close the gap.
A controller that was trained for that horizon alone would close in too fast to stop. The distance that the
car has driven grows for ever, and training sees that it need not come to rest.
"""

from typing import Any

from graphopt.control import ControlProblem

ENGINE_LAG = 0.4  # s
DRAG = 2.5e-4  # 1/m: the deceleration for each square of speed
# The gap must stay above the standstill gap plus the headway's travel, and should be the reserve more.
STANDSTILL_GAP, HEADWAY, RESERVE = 5.0, 1.2, 3.0


def least_gap(x: Any) -> Any:
    return STANDSTILL_GAP + HEADWAY * x.speed


def dynamics(x: Any, u: Any, p: Any) -> dict[str, Any]:
    return {
        "gap": p.lead_speed - x.speed,
        "speed": x.thrust - DRAG * x.speed**2,
        "thrust": (u.demand - x.thrust) / ENGINE_LAG,
        "distance": x.speed,
    }


def stage_cost(x: Any, u: Any, p: Any) -> Any:
    """Only the demand beyond what balances the drag is felt, and charged."""
    spacing, felt = x.gap - least_gap(x) - RESERVE, u.demand - DRAG * x.speed**2
    return 0.2 * spacing**2 + (x.speed - p.lead_speed) ** 2 + 2 * felt**2


def problem() -> ControlProblem:
    """Follow a car at a safe distance, for ever, with the short horizon of an MPC."""
    return ControlProblem(
        states={"gap": (0, 150), "speed": (0, 36), "thrust": (-3.5, 2.5), "distance": None},
        inputs={"demand": (-3, 2)},
        dynamics=dynamics,
        stage_cost=stage_cost,
        constraints=lambda x, u, p: {"headway": x.gap >= least_gap(x)},
        disturbances={"lead_speed": (18, 26)},
        initial={"gap": (50, 70), "speed": (18, 26), "thrust": (-0.5, 0.5), "distance": (0, 0)},
        dt=0.25,
        horizon=12,
        units={
            "gap": "m",
            "speed": "m/s",
            "thrust": "m/s²",
            "distance": "m",
            "demand": "m/s²",
            "lead_speed": "m/s",
        },
        time_unit="s",
    )
