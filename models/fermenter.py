"""A fed-batch fermenter, which has no steady state.

Cells grow on sugar, but too much of it inhibits them. The aim is to harvest as many as possible after a day,
from a vessel that must not overflow. The states are the masses of cells and of sugar in kg and the volume in
m³, and the feed is in m³/h. The feed can only fill the vessel, so training takes the horizon for one batch.
"""

from typing import Any

from graphopt.control import ControlProblem

FASTEST_GROWTH = 0.3  # 1/h
SATURATION, INHIBITION = 4.0, 25.0  # kg/m³
FEED_SUGAR = 120.0  # kg/m³


def dynamics(x: Any, u: Any, p: Any) -> dict[str, Any]:
    sugar = x.sugar / x.volume
    growth = FASTEST_GROWTH * sugar / (SATURATION + sugar + sugar**2 / INHIBITION) * x.cells
    return {"cells": growth, "sugar": FEED_SUGAR * u.feed - growth / p.cell_yield, "volume": u.feed}


def problem() -> ControlProblem:
    """Feed a batch of cells for the largest harvest, without knowing their yield."""
    return ControlProblem(
        states={"cells": (0, None), "sugar": (0, 60), "volume": (0.5, 2.0)},
        inputs={"feed": (0, 0.15)},
        dynamics=dynamics,
        stage_cost=lambda x, u, p: 0,
        terminal_cost=lambda x, p: -x.cells,
        parameters={"cell_yield": (0.45, 0.55)},
        initial={"cells": (0.4, 0.6), "sugar": (5, 15), "volume": (1.0, 1.0)},
        dt=0.5,
        horizon=48,
        units={"cells": "kg", "sugar": "kg", "volume": "m³", "feed": "m³/h", "cell_yield": "kg/kg"},
        time_unit="h",
    )
