"""What `terminal="auto"` chooses before training: the runs to charge for, and the network's shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...solvers.arrays import Bools, Floats
from ..model.kinks import rounded
from ..model.lifetime import free_states, idle_states, long_run_steps, runs_for_ever
from ..model.limits import FEASIBILITY
from ..model.lqr import settling_law
from ..model.problem import ControlProblem
from .demonstrations import Demonstrations
from .diagnosis import least_excesses, most_examined
from .lookahead import Lookahead
from .network import Frame
from .sensed_network import network_for
from .spread import spread_out
from .training_graph import USUAL_MARGIN, Training, fixed_work, work_per_step

# The runs of one iteration get about this much work, in the units of `Budget`, or more beside a large fixed
# cost.
_ITERATION_WORK = 0.06
_FEWEST_RUNS = 24  # with fewer, a network would fit those runs alone
# A grid's few values leave a network free to err between them, so up to so many starts are sampled as well.
_MOST_SAMPLED_STARTS = 48
_MOST_LATE_STARTS = 16  # they lie close together, so few are needed
# The late starts are at most this share of all.
_LATE_SHARE = 0.2
# The margin from the limits may add this share to the cost, a tenth of what a controller may lose.
_MARGIN_COST_SHARE = 2e-3
_LEAST_MARGIN = 5e-5  # in the limits' scales. It stays far above the solver's tolerance
_TIGHT_ROOM_OVER_MARGIN = 5  # where plans leave little room, a network can keep only a part of it
# An observation that spreads less than this share of its scale is not magnified further.
_LEAST_SPREAD = 0.05


@dataclass(frozen=True, eq=False)
class Setup:
    """It is plain data, so that a checkpoint can hold it and ranks can share it."""

    hidden: tuple[int, ...]
    frame: Frame
    steps: int
    has_tail: bool
    #: As in `Lookahead`. So many of the starts, at the top, are the training starts.
    starts: Floats
    weights: Floats
    n_training_starts: int
    margin: float

    def training(self, problem: ControlProblem, penalty: float) -> Training:
        tail = settling_law(rounded(problem)) if self.has_tail else None
        return Training(
            problem,
            network_for(problem, self.hidden).with_frame(self.frame),
            self.starts[: self.n_training_starts],
            penalty,
            Lookahead(rounded(problem), self.steps, self.starts, self.weights, tail),
            self.margin,
        )


def choose_setup(
    problem: ControlProblem,
    shown: Demonstrations,
    initial_states: Floats,
    hidden: Sequence[int],
    starts_are_given: bool,
    deadline: float,
) -> Setup:
    """Choose from the demonstrations. Starts that the user gave are all kept, and none is sampled."""
    frame = frame_of(problem, shown)
    network = network_for(problem, hidden).with_frame(frame)
    work = _ITERATION_WORK + fixed_work(problem, shown.steps) / 4
    affordable = max(_FEWEST_RUNS, int(work / (shown.steps * work_per_step(problem, network))))
    late = _late_starts(problem, shown, min(_MOST_LATE_STARTS, math.ceil(_LATE_SHARE * affordable)))
    room, sampled = affordable - len(late), initial_states[:0]
    if not starts_are_given:
        if len(initial_states) > room:
            initial_states = spread_out(initial_states, room // 2)
        if count := min(_MOST_SAMPLED_STARTS, room - len(initial_states)):
            sampled = problem.sample(count, seed=2)
    steps, has_tail = shown.steps, shown.law is not None
    doomed = _doomed_later(problem, shown, np.vstack([initial_states, sampled]), deadline)
    if doomed[: len(initial_states)].all():
        # No controller can run this plant for ever, so it gets the best for its horizon.
        steps, has_tail, late = problem.horizon, False, late[:0]
    else:
        sampled, initial_states = (
            sampled[~doomed[len(initial_states) :]],
            initial_states[~doomed[: len(initial_states)]],
        )
    count = len(initial_states) + len(sampled)
    later_windows = max(1.0, long_run_steps(problem) / shown.steps - 1)
    weights = np.append(np.full(count, 1 / count), np.full(len(late), later_windows / max(1, len(late))))
    starts = np.vstack([initial_states, sampled, late])
    return Setup(network.hidden, frame, steps, has_tail, starts, weights, len(initial_states), _margin(shown))


def _doomed_later(problem: ControlProblem, shown: Demonstrations, starts: Floats, deadline: float) -> Bools:
    """Mark the starts from which the limits can be kept for the stated horizon, but not for the window.

    Training leaves them out, and verification names them. A start that is lost sooner is an error.
    """
    doomed = np.zeros(len(starts), bool)
    is_suspect = shown.has_lost_plans or (shown.runs.excesses > FEASIBILITY).any()
    if shown.optimal and shown.steps > problem.horizon and is_suspect:
        rows = np.arange(min(len(starts), most_examined(problem, shown.steps)))
        least = least_excesses(problem, starts[rows], shown.steps, deadline)
        rows = rows[(least > FEASIBILITY) & (least < np.inf)]
        doomed[rows] = least_excesses(problem, starts[rows], problem.horizon, deadline) <= FEASIBILITY
    return doomed


def _margin(shown: Demonstrations) -> float:
    """Return the usual margin, or a smaller one if that would cost too much or leave some start no way."""
    if not len(shown.starts):
        return USUAL_MARGIN
    affordable = (
        _MARGIN_COST_SHARE * abs(shown.runs.stage_costs.sum(axis=0).mean()) / (shown.price or math.nan)
    )
    rooms = -shown.runs.excesses.max(axis=0)
    least = rooms[rooms > 0].min(initial=np.inf) if shown.optimal else np.inf
    # Where not even a plan keeps the usual margin, a network comes nowhere near all of the room.
    possible = least / (2 if least >= USUAL_MARGIN else _TIGHT_ROOM_OVER_MARGIN)
    return float(np.clip(np.fmin(affordable, possible), _LEAST_MARGIN, USUAL_MARGIN))


def frame_of(problem: ControlProblem, shown: Demonstrations) -> Frame:
    """Centre each state on the range that the runs cover, since the initial box may be a small part of it."""
    observed, n = problem.ports.observed, len(problem.states)
    states = np.vstack([*problem.initial_box, *shown.runs.following[:, :, :n]])
    low, high = problem.scales.states.scaled(np.array([states.min(axis=0), states.max(axis=0)]))
    center, gain, bypassed = np.zeros(len(observed)), np.ones(len(observed)), np.ones(len(observed), bool)
    center[:n], gain[:n] = (low + high) / 2, 1 / np.maximum((high - low) / 2, _LEAST_SPREAD)
    # A linear term in a state that grows for ever would drive the inputs to their bounds.
    bypassed[:n] = ~free_states(problem)
    gain[:n] *= ~idle_states(problem)
    return Frame(center, gain, bypassed)


def _late_starts(problem: ControlProblem, shown: Demonstrations, count: int) -> Floats:
    """Return starts at which the demonstrations arrive after one window, after two, and so on."""
    if not runs_for_ever(problem) or not len(shown.starts):
        return shown.starts[:0]
    steps, stop, later = shown.steps, problem.start_box.signals.start, shown.later
    lanes = np.linspace(0, len(shown.starts) - 1, count).astype(int)
    # Where the local law cannot go on, a late part of the window serves. Its very end is too short-sighted.
    starts = shown.starts[lanes]
    starts[:, :stop] = shown.runs.points[3 * steps // 4, lanes, :stop]
    if later is not None:
        safe_steps = np.logical_and.accumulate(later.excesses <= 0).sum(axis=0)[lanes]
        times = (np.linspace(0, 1, count) * (safe_steps - steps)).astype(int)
        safe = safe_steps >= steps
        starts[safe, :stop] = later.points[times[safe], lanes[safe], :stop]
    return np.compress(shown.runs.excesses.max(axis=0)[lanes] <= FEASIBILITY, starts, axis=0)
