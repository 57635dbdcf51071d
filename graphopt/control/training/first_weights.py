"""Weights from which closed-loop training can begin.

Under a poor controller an unstable plant runs away, and its late states say nothing useful about the
weights. Such weights are first trained briefly on the part of the horizon that they survive.
"""

import copy
import math
import time
from dataclasses import replace

import numpy as np

from ...errors import EvaluationError
from ...solvers import Solver, Status
from ...solvers.arrays import Floats
from ...solvers.nlp import excess
from ..model.plant import plant_of
from .lookahead import Lookahead
from .training_graph import Training

# A model that is undefined under so many random controllers is at fault itself.
_MOST_DRAWS = 200
# Training on short horizons has only to stop the runaway, so it is brief. The horizon at least doubles
# in each round, so these reach 128 steps.
_MOST_ROUNDS = 8
_STEPS_PER_ROUND = 15  # of the solver, since a round need not converge
_MOST_SCENARIOS = 128  # a runaway shows from a sample of the starts
# A state has run away when it is this many of its scales outside its bounds.
_OUTSIDE = 2.0
_FAR = 1e3  # the same from its center, for a state that has no bounds


def first_weights(
    training: Training,
    solver: Solver,
    generator: np.random.Generator,
    deadline: float,
    guess: Floats | None = None,
) -> Floats:
    """Return weights under which the model stays defined from every start, unless the time runs out first.

    They begin as the guess, or at random if there is none or it cannot be mended. This is collective.
    """
    problem, network, starts = training.problem, training.network, training.lookahead.starts
    steps, tail, comm = training.lookahead.steps, training.lookahead.tail, solver.communicator()
    plant, states = plant_of(training.model), problem.scales.states
    few = starts[:: math.ceil(len(starts) / _MOST_SCENARIOS)]

    def survives(weights: Floats, initial_states: Floats) -> tuple[int, int]:
        """Return for how many steps the model stays defined, and for how many no state runs away."""
        run = plant.run(network.controller(weights), initial_states, steps)
        x = run.states[1:]
        with np.errstate(all="ignore"):
            outside = np.abs(excess(x, states.lower, states.upper)) / states.scale
            near = (outside <= _OUTSIDE) & (np.abs(states.scaled(x)) <= _FAR)
        defined, held = (int(np.cumprod(good.all(axis=(1, 2))).sum()) for good in (np.isfinite(x), near))
        return defined if defined < steps or np.isfinite(run.cost) else 0, held

    def is_late() -> bool:
        return comm.any(time.perf_counter() >= deadline)

    def briefly_trained(weights: Floats, horizon: int) -> Floats:
        short = replace(Lookahead.of_episode(problem, few), steps=horizon, tail=tail)
        graph, timed = replace(training, lookahead=short).graph(weights), copy.copy(solver)
        timed.time_limit = deadline - time.perf_counter()
        solution = graph.solve(
            timed,
            check=False,
            callback=lambda now: now.iteration >= _STEPS_PER_ROUND or now.phase != "reduced",
        )
        if solution.status is Status.INTERRUPTED:
            raise KeyboardInterrupt
        return np.asarray(solution.value(graph.nodes["master"].pi))

    rounds = _MOST_ROUNDS
    for draw in range(_MOST_DRAWS):
        weights = network.initial_weights(generator) * (1 + draw % 4) if draw or guess is None else guess
        horizon = 0
        while rounds and not is_late():
            defined, held = survives(weights, few)
            longer = min(defined, max(2 * horizon, held + 1))
            if held == steps or not horizon < longer < steps:
                break
            horizon, rounds = longer, rounds - 1
            weights = briefly_trained(weights, horizon)
        if is_late() or survives(weights, starts)[0] == steps:
            return weights
    raise EvaluationError(
        f"The dynamics or the cost became NaN or infinite under each of {_MOST_DRAWS} random controllers. "
        "Check their domains, and try a smaller dt or a shorter horizon. "
        "The radau integrator suits a stiff plant, but not one whose dynamics jump."
    )
