"""Good runs of the plant, found before there is a network.

They give the network its first weights and the sizes of its inputs, show how long the plant takes to settle,
and tell what cost can be reached. They are optimal open-loop plans, or runs of the local law where plans
would be too slow or are not found.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Bools, Floats
from ..model.lifetime import long_run_steps, runs_for_ever
from ..model.limits import FEASIBILITY
from ..model.local_law import LocalLaw
from ..model.lqr import settling_law
from ..model.open_loop import OpenLoopPlans
from ..model.planning import Planner, plan_work, variant
from ..model.plant import plant_of
from ..model.problem import LONGEST_HORIZON, ControlProblem
from .lookahead import lasting_signals, loop_states
from .spread import spread_out

# The plans of one length get this much work, in the units of `Budget`.
_PLAN_WORK = 2.5
_FEWEST_PLANS = 4  # fewer would show less of the box than the local law's runs do
_MOST_PLANS = 32  # these already give more examples than a fit uses
# Planning that takes more work than this is announced, so that the user is not left waiting.
_NOTICEABLE_WORK = 0.18
# Plans keep this share of each limit's scale in hand, since a limit is often the edge of the model's domain.
_PLAN_MARGIN = 4e-3
# A horizon longer than this may be more than the plant needs to settle, so a part of it is tried first.
_LONG_HORIZON = 64
# The window doubles up to so many steps, but that limit lies between these numbers of horizons.
_MOST_HORIZONS = (4, 16)
_MOST_STEPS = 128  # a longer window makes each iteration slow, and the tail covers the rest
# To test the local law's cost to go, it is followed for so many windows.
_WINDOWS_FOLLOWED = 4
_FEWEST_STEPS_FOLLOWED = 100  # a short window says little of how long the plant takes
_MOST_STEPS_FOLLOWED = 1000  # this bounds the time of those runs
# The window is long enough when cutting it there adds about this share to the cost.
_WINDOW_LOSS = 5e-3
# The local law cannot be trusted while it breaks a limit by more than this share of its scale.
_TRUSTED_EXCESS = 0.05


class Runs(NamedTuple):
    """Each array is (steps, starts, ...), in physical units."""

    #: Before each step: the states, any previous inputs, and the signals.
    points: Floats
    inputs: Floats
    stage_costs: Floats
    #: The largest excess over a limit, in that limit's scale.
    excesses: Floats
    #: The states after each step, with its inputs if those matter to the next.
    following: Floats

    def take(self, chosen: Bools) -> Runs:
        return Runs(*(part[:, chosen] for part in self))


class Step(NamedTuple):
    """Each has a row for each point, and is as in `Runs`, except that `excesses` has each path limit's."""

    following: Floats
    cost: Floats
    excesses: Floats


@dataclass(frozen=True, eq=False)
class Demonstrations:
    #: The starts whose runs could be used, which may be none, and those runs over the window.
    starts: Floats
    runs: Runs
    #: Whether the runs are optimal plans.
    optimal: bool
    law: LocalLaw | None
    #: How the local law goes on from the ends of the runs.
    later: Runs | None
    #: How fast the mean cost would rise if all the limits were drawn in, in their scales.
    price: float = 0.0
    #: Whether no plan was found from some start.
    has_lost_plans: bool = False

    @property
    def steps(self) -> int:
        return len(self.runs.inputs)


def demonstrate(
    problem: ControlProblem, initial_states: Floats, deadline: float, announce: Callable[[], None]
) -> Demonstrations:
    """Return runs from some of these starts, over a window that is lengthened until they settle in it.

    `announce` is called before each window that will take a noticeable time.
    """

    def announce_if_slow(steps: int) -> None:
        if _MOST_PLANS * plan_work(problem, steps) > _NOTICEABLE_WORK:
            announce()

    windows = _windows(problem)
    announce_if_slow(windows[0])
    law = settling_law(problem) if runs_for_ever(problem) else None

    def first_settled(series: Iterator[Demonstrations]) -> Demonstrations | None:
        found = None
        for found in series:
            if time.perf_counter() >= deadline or _has_settled(problem, found):
                break
            announce_if_slow(min(2 * found.steps, windows[-1]))
        return found

    with np.errstate(all="ignore"):
        found = first_settled(_planned(problem, law, initial_states, deadline))
        found = found or first_settled(_followed(problem, law, initial_states))
    assert found is not None
    return found


def _windows(problem: ControlProblem) -> list[int]:
    """Return the lengths to try in turn."""
    if not runs_for_ever(problem):
        return [problem.horizon]
    first, longest = (
        _first_window(problem),
        np.clip(_MOST_STEPS, *np.multiply(_MOST_HORIZONS, problem.horizon)),
    )
    doublings = int(math.log2(min(longest, LONGEST_HORIZON) / first))
    return [first << count for count in range(doublings + 1)]


def _planned(
    problem: ControlProblem, law: LocalLaw | None, initial_states: Floats, deadline: float
) -> Iterator[Demonstrations]:
    """Yield optimal plans for each window, until they are too costly or are not found."""
    first, *longer = _windows(problem)
    work = min(_PLAN_WORK, (deadline - time.perf_counter()) / 2)
    count = int(min(work / plan_work(problem, first), _MOST_PLANS))
    if count < _FEWEST_PLANS and law is not None:
        return
    planner = Planner(
        problem if law is None else variant(problem, terminal=law), margin=_PLAN_MARGIN, deadline=deadline
    )
    starts, copies = spread_out(initial_states, max(count, _FEWEST_PLANS)), np.zeros(_FEWEST_PLANS, int)
    leading_start, leader = planner.leader(starts, first)
    plans = planner.plans(starts, first, leader.take(np.zeros(len(starts), int)))
    if not plans.solved.any():
        # One plan, with the errors that are added to it, is a far better beginning than none.
        starts, plans = leading_start[copies], leader.take(copies)
    count = len(starts)
    while plans.solved.any():
        starts, plans = starts[plans.solved], plans.take(plans.solved)
        found = _usable(problem, starts, _runs_of_plans(problem, starts, plans), True, law)
        roomy = plans.excesses <= FEASIBILITY
        price = float(plans.prices[roomy].mean()) if roomy.any() else 0.0
        yield replace(found, price=price, has_lost_plans=len(found.starts) < count)
        if not longer or plan_work(problem, longer[0]) * _FEWEST_PLANS > 2 * _PLAN_WORK:
            return
        plans = planner.plans(starts, longer.pop(0), plans)


def _followed(
    problem: ControlProblem, law: LocalLaw | None, initial_states: Floats
) -> Iterator[Demonstrations]:
    """Yield the local law's runs for each window."""
    box, starts = problem.start_box, spread_out(initial_states, _MOST_PLANS)
    for steps in _windows(problem):
        runs = run_law(problem, _as_function(problem, law), starts, box.schedule(starts, steps))
        yield _usable(problem, starts, runs, False, law)


def _first_window(problem: ControlProblem) -> int:
    if problem.terminal_set is not None or problem.profiles:
        return problem.horizon
    halvings = max(0, math.ceil(math.log2(problem.horizon / _LONG_HORIZON)))
    return math.ceil(problem.horizon / 2.0**halvings)


def _usable(
    problem: ControlProblem, starts: Floats, runs: Runs, optimal: bool, law: LocalLaw | None
) -> Demonstrations:
    """Keep the runs that stay defined, and let the local law go on from their ends."""
    defined = np.isfinite(runs.stage_costs.sum(axis=0) + runs.following.sum(axis=(0, 2)))
    starts, runs, later = starts[defined], runs.take(defined), None
    if law is not None and defined.any():
        steps = len(runs.inputs)
        count = max(_WINDOWS_FOLLOWED * steps, _FEWEST_STEPS_FOLLOWED, long_run_steps(problem) - steps)
        signals = lasting_signals(problem, starts)
        held = np.broadcast_to(signals, (min(count, _MOST_STEPS_FOLLOWED), *signals.shape))
        later = run_law(problem, _as_function(problem, law), np.hstack([runs.following[-1], signals]), held)
    return Demonstrations(starts, runs, optimal, law, later)


def _has_settled(problem: ControlProblem, found: Demonstrations) -> bool:
    """Return whether little would be gained by a longer window."""
    costs = found.runs.stage_costs
    if not costs.size:
        return True
    if found.law is None or found.later is None:
        # The last quarter of a plan profits from its end, so the quarter before shows how it would go on.
        late = costs[len(costs) // 2 : max(len(costs) // 2 + 1, 3 * len(costs) // 4)]
        still_moving = np.abs(late - late[-1]).sum()
        return bool(len(late) > 1 and still_moving <= _WINDOW_LOSS * np.abs(costs - late[-1]).sum())
    n, later = problem.start_box.signals.start, found.later
    signals = later.points[0, :, n:]
    promised, left = (found.law.costs(ends[-1], signals) for ends in (found.runs.following, later.following))
    steady = later.stage_costs[-1]
    actual = (later.stage_costs - steady).sum(axis=0) + left
    total = (np.abs(costs - steady).sum(axis=0) + np.abs(actual)).mean()
    # A relative error in the cost to go changes the best inputs by as much, and so the cost by its square.
    loss = ((actual - promised) ** 2 / np.maximum(np.abs([actual, promised]).max(axis=0), 1e-300)).mean()
    excess = later.excesses[: len(costs)].max(axis=0) - np.maximum(found.runs.excesses.max(axis=0), 0)
    return bool(loss <= _WINDOW_LOSS * total and excess.max() <= _TRUSTED_EXCESS)


def _runs_of_plans(problem: ControlProblem, starts: Floats, plans: OpenLoopPlans) -> Runs:
    box, scales = problem.start_box, problem.scales
    states = scales.states.physical(plans.states).swapaxes(0, 1)
    inputs = (scales.inputs.center + scales.inputs.unit * plans.inputs).swapaxes(0, 1)
    loop = np.concatenate([starts[None, :, : box.signals.start], loop_states(problem, states, inputs)[:-1]])
    points = np.concatenate([loop, box.schedule(starts, len(inputs))], axis=2)
    taken = step_of(problem, np.vstack(list(points)), np.vstack(list(inputs)))
    return _as_runs(
        points, inputs, Step(*(part.reshape(*inputs.shape[:2], *part.shape[1:]) for part in taken))
    )


def _as_runs(points: Floats, inputs: Floats, taken: Step) -> Runs:
    return Runs(points, inputs, taken.cost, taken.excesses.max(axis=2, initial=-1.0), taken.following)


def _as_function(problem: ControlProblem, law: LocalLaw | None) -> Callable[[int, Floats], Floats]:
    """With no law, the inputs are undefined."""
    if law is None:
        return lambda _, points: np.full((len(points), len(problem.inputs)), np.nan)
    return lambda _, points: law.inputs(*np.hsplit(points, [problem.start_box.signals.start]))


def run_law(
    problem: ControlProblem, law: Callable[[int, Floats], Floats], first: Floats, signals: Floats
) -> Runs:
    """Follow a law of the step's number and the points, within the inputs' bounds and rate limits."""
    loop, seen = first[:, : problem.start_box.signals.start], len(problem.ports.observed)
    points, inputs, taken = [], [], []
    for step, present in enumerate(signals):
        points.append(np.hstack([loop, present]))
        inputs.append(problem.ports.saturated(law(step, points[-1]), points[-1][:, :seen]))
        taken.append(step_of(problem, points[-1], inputs[-1]))
        loop = taken[-1].following
    return _as_runs(np.array(points), np.array(inputs), Step(*map(np.array, zip(*taken, strict=True))))


def step_of(problem: ControlProblem, points: Floats, u: Floats) -> Step:
    taken, limits = plant_of(problem).step(points, u), problem.limits
    excesses = limits.excesses(taken.states, taken.states, taken.constraints) / limits.scales
    return Step(loop_states(problem, taken.states, u), taken.cost, excesses[:, : limits.n_path])
