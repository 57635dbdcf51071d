"""Random weights from which training can begin.

Under a random controller an unstable plant runs away, and its late states say nothing useful about the
weights. Such a draw is first trained briefly on the part of the horizon that it survives.
"""

import math
from dataclasses import replace

import numpy as np

from ...errors import EvaluationError
from ...solvers import Solver
from ...solvers.arrays import Floats
from ...solvers.nlp import excess
from ..model.local_law import LocalLaw
from ..model.plant import plant_of
from ..model.problem import ControlProblem
from .training_graph import Training

# A model that is undefined under so many random controllers is at fault itself.
_MOST_DRAWS = 200
# Training on short horizons has only to stop the runaway, so it gets few rounds, steps and scenarios.
_MOST_ROUNDS = 8
_STEPS_PER_ROUND = 15
_MOST_SCENARIOS = 128
# A state has run away when it is this many of its scales outside its bounds, or from its center.
_OUTSIDE = 2.0
_FAR = 1e3


def first_weights(training: Training, solver: Solver, generator: np.random.Generator) -> Floats:
    """Return weights under which the model stays defined from every initial state. This is collective."""
    problem, network, initial_states = training.problem, training.network, training.initial_states
    plant, states = plant_of(problem), problem.ports.states
    few = initial_states[:: math.ceil(len(initial_states) / _MOST_SCENARIOS)]

    def survives(weights: Floats, initial_states: Floats) -> tuple[int, int]:
        """Return for how many steps the model stays defined, and for how many no state runs away."""
        run = plant.run(network.controller(weights).law, initial_states, problem.horizon)
        x = run.states[1:]
        with np.errstate(all="ignore"):
            outside = np.abs(excess(x, states.lower, states.upper)) / states.scale
            near = (outside <= _OUTSIDE) & (np.abs(states.scaled(x)) <= _FAR)
        defined, held = (int(np.cumprod(good.all(axis=(1, 2))).sum()) for good in (np.isfinite(x), near))
        return defined if defined < problem.horizon or np.isfinite(run.cost) else 0, held

    rounds = _MOST_ROUNDS
    for draw in range(_MOST_DRAWS):
        weights, horizon = network.initial_weights(generator) * (1 + draw % 4), 0
        while rounds:
            defined, held = survives(weights, few)
            longer = min(defined, max(2 * horizon, held + 1))
            if held == problem.horizon or not horizon < longer < problem.horizon:
                break
            horizon, rounds = longer, rounds - 1
            graph = replace(training, problem=_shortened(problem, horizon), initial_states=few).graph(weights)
            solution = graph.solve(
                solver,
                check=False,
                callback=lambda now: now.iteration >= _STEPS_PER_ROUND or now.phase != "reduced",
            )
            weights = solution.value(graph.nodes["master"].pi)
        if survives(weights, initial_states)[0] == problem.horizon:
            return weights
    raise EvaluationError(
        f"The dynamics or the cost became NaN or infinite under each of {_MOST_DRAWS} random controllers. "
        "Check their domains, and try a smaller dt or a shorter horizon. "
        "The radau integrator suits a stiff plant, but not one whose dynamics jump."
    )


def _shortened(problem: ControlProblem, horizon: int) -> ControlProblem:
    """Return the problem with a shorter horizon, but the same scales, since the network depends on them."""
    profiles = {name: np.atleast_2d(rows)[:, :horizon] for name, rows in problem.profiles.items()}
    short = replace(problem, horizon=horizon, profiles=profiles, terminal_set=None)
    if isinstance(law := problem.terminal, LocalLaw):
        short = replace(short, terminal=replace(law, imposed=False))
    vars(short).update(scales=problem.scales._replace(cost=short.scales.cost), ports=problem.ports)
    return short
