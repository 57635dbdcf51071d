"""The unstable plant of Chen and Allgöwer's quasi-infinite horizon scheme, with its terminal cost and set."""

from typing import Any

from graphopt.control import ControlProblem


def cost_to_go(x: Any) -> Any:
    """Under the local law u = −2.118 (x1 + x2), this bounds the remaining cost within the terminal set."""
    return 16.5926 * (x.x1**2 + x.x2**2) + 2 * 11.5926 * x.x1 * x.x2


def problem() -> ControlProblem:
    """Steer an unstable bilinear plant into a terminal set."""
    return ControlProblem(
        states={"x1": (-2, 2), "x2": (-2, 2)},
        inputs={"u": (-2, 2)},
        dynamics=lambda x, u: {"x1": x.x2 + u.u * (0.5 + 0.5 * x.x1), "x2": x.x1 + u.u * (0.5 - 2 * x.x2)},
        stage_cost=lambda x, u: 0.1 * (0.5 * (x.x1**2 + x.x2**2) + u.u**2),
        terminal_cost=cost_to_go,
        terminal_set=lambda x: cost_to_go(x) <= 0.7,
        initial={"x1": (-0.4, 0.1), "x2": (-0.4, 0.1)},
        dt=0.1,
        horizon=15,
    )
