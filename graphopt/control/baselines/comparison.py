"""`compare`: an NMPC, imitation of it, and optimize-and-train on one problem."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral
from statistics import median
from typing import Any, Literal, NamedTuple

import numpy as np

from ...errors import ModelError
from ...solvers import Status
from ..model.plant import Trajectories
from ..model.problem import ControlProblem
from ..model.simulation import simulate
from ..training.network import Network
from ..training.train import train
from .imitation import demonstrate, fit
from .nmpc import NMPC

# Enough calls for their median to ignore the first, which is a cold start.
_TIMED_STEPS = 20


class Comparison(NamedTuple):
    """One method's results. Costs are means over the starts, and violations the largest."""

    method: str
    #: The number of tanh layers, the last included.
    layers: int | None
    training_cost: float
    training_violation: float
    test_cost: float
    test_violation: float
    offline_seconds: float
    #: The median of the calls along one trajectory.
    online_seconds: float
    verdict: str | None = None


def compare(
    problem: ControlProblem,
    hidden: Sequence[int] | int = (10,),
    *,
    depths: Sequence[int] = (),
    starts: int | None = None,
    terminal: Literal["auto", "lqr", "none"] | None = None,
    seed: int = 0,
    verify: bool = True,
    progress: Callable[[str], object] = lambda _: None,
) -> list[Comparison]:
    """Run the three methods from the training starts and from the test starts.

    Args:
        problem: The plant, its limits and its cost.
        hidden: The width of each hidden layer of the networks.
        depths: Further imitations, each with so many layers. All but the last are as wide as `hidden[0]`.
        starts: The size of two samples to use in place of the training and the test starts.
        terminal: In place of the problem's setting. Costs are compared over the stated horizon, as in the
            paper, so by default "none" takes the place of "auto".
        seed: Of all random choices.
        verify: As for `train`.
        progress: Gets a line before each part.

    Returns:
        A row for the NMPC, one for each imitation, and one for the trained controller.

    Raises:
        ModelError: If a depth is not a whole number of at least 2.
    """
    if not all(isinstance(depth, Integral) and depth >= 2 for depth in depths):
        raise ModelError(f"depths must hold whole numbers of layers, at least 2, not {depths!r}")
    if terminal is None and problem.terminal == "auto":
        terminal = "none"
    problem = replace(problem, terminal=terminal or problem.terminal)
    first = Network.for_problem(problem, hidden)
    shapes = dict.fromkeys([first.hidden, *(first.hidden[:1] * (depth - 1) for depth in depths)])
    # An imitation reads the states, as the NMPC does, so it cannot be run from measurements.
    networks = [Network.for_problem(problem, shape) for shape in shapes if problem.measurements is None]
    training, test = problem.training_starts(), problem.test_starts()
    if starts is not None:
        training, test = problem.sample(starts, 0), problem.sample(starts, 1)

    def row(
        method: str, layers: int | None, controller: Any, offline: float, seen: Trajectories | None = None
    ) -> Comparison:
        seen, unseen = seen or simulate(problem, controller, training), simulate(problem, controller, test)
        figures = seen.cost, seen.violation, unseen.cost, unseen.violation
        return Comparison(method, layers, *figures, offline, _online_seconds(problem, controller))

    progress("Running the NMPC")
    began = time.perf_counter()
    examples = demonstrate(problem, training, seed)
    demonstrating = time.perf_counter() - began
    rows = [row("NMPC", None, NMPC(problem, seed), 0.0, examples.run)]
    for network in networks:
        progress(f"Fitting {len(network.hidden) + 1} layers to its moves")
        began = time.perf_counter()
        controller = fit(network, examples, seed)
        seconds = demonstrating + time.perf_counter() - began
        rows.append(row("optimize then train", len(network.hidden) + 1, controller, seconds))
    progress("Training on the closed loop")
    result = train(problem, hidden, seed=seed, starts=training, verify=verify)
    if result.status is Status.INTERRUPTED:
        # A half-trained controller would make a false comparison.
        raise KeyboardInterrupt
    trained = row("optimize and train", len(first.hidden) + 1, result.controller, result.seconds)
    return [*rows, trained._replace(verdict=result.verdict.status)]


def _online_seconds(problem: ControlProblem, controller: Any) -> float:
    seconds = []
    has_memory = getattr(controller, "observer", None) is not None
    call = controller.start() if has_memory else controller

    def timed(x: Any, **extras: Any) -> Any:
        state, rows = x[0], {keyword: values[0] for keyword, values in extras.items()}
        if has_memory and "previous" in rows:
            call.previous = rows.pop("previous")
        began = time.perf_counter()
        u = call(state, **rows)
        seconds.append(time.perf_counter() - began)
        return np.atleast_2d(u)

    vars(timed)["reads_states"] = getattr(controller, "reads_states", False)
    simulate(problem, timed, problem.sample(1), _TIMED_STEPS)
    return median(seconds)
