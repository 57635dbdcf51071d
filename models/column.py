"""A binary distillation column of 32 stages, which is stiff.

The states are the light component's liquid fractions, from the condenser down to the reboiler. The input is
the reflux ratio.
"""

from typing import Any

import numpy as np
from scipy.optimize import fsolve

from graphopt.control import ControlProblem

STAGES, FEED_STAGE = 32, 17
FEED, FEED_FRACTION, DISTILLATE, VOLATILITY = 0.4, 0.5, 0.2, 1.6
HOLDUPS = (0.5, *[0.25] * (STAGES - 2), 1.0)
NAMES = tuple(f"x{stage}" for stage in range(1, STAGES + 1))


def vapour(x: Any) -> Any:
    return VOLATILITY * x / (1 + (VOLATILITY - 1) * x)


def rates(x: Any, reflux_ratio: Any) -> list[Any]:
    reflux = reflux_ratio * DISTILLATE
    boilup = reflux + DISTILLATE
    # What passes down from each stage to the next, less what rises the other way.
    down = [
        (reflux + FEED * (stage >= FEED_STAGE)) * x[stage - 1] - boilup * vapour(x[stage])
        for stage in range(1, STAGES)
    ]
    flows = [-DISTILLATE * x[0], *down, (FEED - DISTILLATE) * x[-1]]
    return [
        (flows[index] - flows[index + 1] + FEED * FEED_FRACTION * (index + 1 == FEED_STAGE)) / holdup
        for index, holdup in enumerate(HOLDUPS)
    ]


def problem() -> ControlProblem:
    """Move a 32-stage distillation column to a new purity."""
    steady = fsolve(rates, np.linspace(0.9, 0.1, STAGES), (3.0,), xtol=1e-12)
    return ControlProblem(
        states=dict.fromkeys(NAMES, (0, 1)),
        inputs={"reflux": (1, 5)},
        dynamics=lambda x, u: dict(zip(NAMES, rates(list(x), u.reflux), strict=True)),
        stage_cost=lambda x, u: 1000 * (vapour(x.x1) - 0.895814) ** 2 + (u.reflux - 2) ** 2,
        initial={name: (level - 0.02, level + 0.02) for name, level in zip(NAMES, steady, strict=True)},
        dt=1.0,
        horizon=50,
        integrator="radau",
        units=dict.fromkeys(NAMES, "mol/mol"),
    )
