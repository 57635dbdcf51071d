"""What is chosen before a network and its observer are trained: the first controller, and the runs."""

from dataclasses import dataclass, replace

import numpy as np

from ...solvers.arrays import Floats
from ..model.domain import extended
from ..model.plant import Trajectories, plant_of
from ..model.problem import ControlProblem
from ..observers.full_state import varied_starts
from ..observers.incentives import Incentives
from ..observers.integral_action import known_values
from ..policy.controller import Controller
from .lookahead import Lookahead
from .offsets import TrackingLookahead, offset_price
from .recurrent_network import RecurrentNetwork
from .spread import spread_out
from .training_graph import Training, work_per_step

# The runs of one iteration get about this much work, in the units of `Budget`.
_ITERATION_WORK = 0.12
_FEWEST_RUNS = 32  # with fewer, the weights would fit the noise of those runs
_MOST_RUNS = 128  # a small plant would otherwise get more than it needs
# This share of the runs begins at training starts that lie far apart. The others begin at a sample.
_EXTREME_SHARE = 0.25
# An innovation that is smaller than this, in its reading's scale, is not magnified further.
_LEAST_INNOVATION = 0.01
# Directions in which the known values hardly move, beside the largest, say nothing of the readings.
_LEAST_SINGULAR_VALUE = 1e-4


@dataclass(frozen=True, eq=False)
class ObserverSetup:
    """It takes the place of `Setup`, and is plain data too."""

    first: Controller
    #: As for `RecurrentNetwork`.
    features: Floats
    steps: int
    #: A row for each run. So many of them, at the top, are the training starts.
    starts: Floats
    n_training_starts: int
    #: As in `TrackingLookahead`.
    offset_price: float
    error_weight: float

    def training(self, problem: ControlProblem, penalty: float) -> Training:
        parts = problem, self.steps, self.starts, np.full(len(self.starts), 1 / len(self.starts))
        lookahead = (
            TrackingLookahead(*parts, price=self.offset_price, error_weight=self.error_weight)
            if problem.track
            else Lookahead(*parts)
        )
        network = RecurrentNetwork(problem, self.first, self.features)
        return Training(problem, network, self.starts[: self.n_training_starts], penalty, lookahead)


def choose_setup(
    problem: ControlProblem,
    first: Controller,
    features: Floats,
    steps: int,
    initial_states: Floats,
    starts_are_given: bool,
    incentives: Incentives,
) -> ObserverSetup:
    """Starts that the user gave are all kept, and none is sampled."""
    runs = plant_of(extended(problem)).run(first, varied_starts(problem, _FEWEST_RUNS), steps)
    setup = ObserverSetup(
        first,
        features,
        steps,
        initial_states,
        len(initial_states),
        offset_price(problem, runs, incentives.slope),
        incentives.weight,
    )
    if starts_are_given:
        return setup
    affordable = _ITERATION_WORK / (
        steps * work_per_step(problem, RecurrentNetwork(problem, first, features))
    )
    count = int(np.clip(affordable, _FEWEST_RUNS, _MOST_RUNS))
    extremes = spread_out(initial_states, int(_EXTREME_SHARE * count))
    starts = np.vstack([extremes, varied_starts(problem, count - len(extremes))])
    return replace(setup, starts=starts, n_training_starts=len(extremes))


def most_steps(problem: ControlProblem, network: RecurrentNetwork) -> int:
    """Return the length of the longest runs that an iteration can afford."""
    return int(_ITERATION_WORK / (_FEWEST_RUNS * work_per_step(problem, network)))


def features_of(problem: ControlProblem, first: Controller, innovation: Floats, steps: int) -> Floats:
    """Return rows for the innovations, at a size of about 1, for all else but the integrators, and for 1."""
    known = _known_rows(
        problem, first, plant_of(extended(problem)).run(first, varied_starts(problem, _FEWEST_RUNS), steps)
    )
    spread = 2 * (known @ innovation.T).std(axis=0) if len(known) else np.ones(len(innovation))
    axes = np.eye(innovation.shape[1])
    others = axes[len(innovation) : -1 - len(problem.track)]
    return np.vstack([innovation / np.maximum(spread, _LEAST_INNOVATION)[:, None], others, axes[-1]])


def innovation_of(problem: ControlProblem, controller: Controller, runs: Trajectories) -> Floats:
    """Return rows that take from each reading what the other known values predict of it in these runs."""
    n_readings = len(controller.states)
    readings, others = np.hsplit(_known_rows(problem, controller, runs), [n_readings])
    others[:, others.shape[1] - 1 - len(problem.track) : -1] = 0.0
    return np.hstack(
        [np.eye(n_readings), -np.linalg.lstsq(others, readings, rcond=_LEAST_SINGULAR_VALUE)[0].T]
    )


def _known_rows(problem: ControlProblem, controller: Controller, runs: Trajectories) -> Floats:
    """Return a row of what the network reads, followed by a 1, for the later steps of the defined runs."""
    with np.errstate(all="ignore"):
        known = known_values(problem, controller, runs)[:, runs.defined]
    return np.pad(known.reshape(-1, known.shape[2]), ((0, 0), (0, 1)), constant_values=1.0)
