"""Random weights from which training can start.

Under a random controller an unstable plant runs away, and its late states say nothing useful about the
weights. Such a draw is first trained briefly on the part of the horizon that it survives.
"""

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

_MOST_DRAWS, _MOST_ROUNDS, _STEPS_PER_ROUND, _MOST_STARTS = 200, 8, 15, 128
# A state has run away when it is this many of its scales outside its bounds, or from its center.
_OUTSIDE, _FAR = 2.0, 1e3


def first_weights(training: Training, solver: Solver, generator: np.random.Generator) -> Floats:
    """Weights under which the plant's model stays defined from every start. Collective."""
    problem, network, starts = training.problem, training.network, training.starts
    plant, states = plant_of(problem), problem.ports.states
    few = starts[:: -(-len(starts) // _MOST_STARTS)]

    def survives(weights: Floats, starts: Floats) -> tuple[int, int]:
        """For how many steps the model stays defined, and for how many the states do not run away."""
        run = plant.run(network.controller(weights).law, starts, problem.horizon)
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
            graph = replace(training, problem=_shortened(problem, horizon), starts=few).graph(weights)
            solution = graph.solve(
                solver,
                check=False,
                callback=lambda now: now.iteration >= _STEPS_PER_ROUND or now.phase != "reduced",
            )
            weights = solution.value(graph.nodes["master"].pi)
        if survives(weights, starts)[0] == problem.horizon:
            return weights
    raise EvaluationError(
        f"The dynamics or the cost became NaN or infinite under each of {_MOST_DRAWS} random controllers. "
        "Check their domains, and try a smaller dt or a shorter horizon. "
        "The radau integrator suits a stiff plant, but not one whose dynamics jump."
    )


def _shortened(problem: ControlProblem, horizon: int) -> ControlProblem:
    """It keeps the scales, which the network and the starts' data must share."""
    profiles = {name: np.atleast_2d(rows)[:, :horizon] for name, rows in problem.profiles.items()}
    short = replace(problem, horizon=horizon, profiles=profiles, terminal_set=None)
    if isinstance(law := problem.terminal, LocalLaw):
        short = replace(short, terminal=replace(law, imposed=False))
    vars(short).update(scales=problem.scales._replace(cost=short.scales.cost), ports=problem.ports)
    return short
