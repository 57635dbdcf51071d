"""Tells the initial states that no controller can save from those that only this network cannot."""

import math
import time
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats
from ..model.limits import FEASIBILITY
from ..model.open_loop import OpenLoop
from ..model.planning import Planner, plan_work, with_horizon
from ..model.problem import ControlProblem

# The solves are local, so a start is hopeless only if guesses of these spreads fail too.
_GUESS_SPREADS = (0.1, 1.0)
_RETRIES = 4  # of each solve that fails, so that one poor guess condemns no start
# Only the worst initial states are solved for, since each takes several solves.
_MOST_EXAMINED = 256
_MOST_NAMED = 3  # in a message, which must stay readable
# Where plans are costly, no more are examined than this much work allows, in the units of `Budget`.
_WORK = 4.0
_FEWEST_EXAMINED = 4  # even so, since one start says little of the others


class Diagnosis(NamedTuple):
    """Rows of starts from which a controller broke a limit, the worst first."""

    #: No sequence of inputs was found that keeps the limits, even with the signals known in advance.
    hopeless: Floats
    #: Some sequence does, so only the network fails.
    savable: Floats

    def describe(self, problem: ControlProblem) -> str:
        def listed(initial_states: Floats) -> str:
            named = [f"({problem.start_box.describe(row)})" for row in initial_states[:_MOST_NAMED]]
            if len(initial_states) > _MOST_NAMED:
                named.append("...")
            noun = "starts" if len(initial_states) > 1 else "start"
            return f"{len(initial_states)} {noun}: {', '.join(named)}"

        sentences = []
        if len(self.hopeless):
            sentences.append(
                f"No controller can save {listed(self.hopeless)}. No sequence of inputs was found "
                "that keeps the limits from there, so shrink the initial box or widen the limits."
            )
        if len(self.savable):
            advice = "" if len(self.hopeless) else " Try a larger network or another seed."
            sentences.append(
                f"Other inputs could save, but this network does not, {listed(self.savable)}.{advice}"
            )
        return " ".join(sentences)


def diagnose(
    problem: ControlProblem,
    initial_states: Floats,
    violations: Floats,
    steps: int,
    deadline: float = math.inf,
) -> Diagnosis:
    """Optimise so many inputs freely from each initial state whose violation, in its scale, is not zero."""
    order = np.argsort(-violations, kind="stable")[: most_examined(problem, steps)]
    failed = initial_states[order[violations[order] > FEASIBILITY]]
    least = least_excesses(problem, failed, steps, deadline)
    # An initial state whose solves all failed is in neither list.
    hopeless = np.flatnonzero((least > FEASIBILITY) & (least < np.inf))
    return Diagnosis(failed[hopeless[np.argsort(-least[hopeless])]], failed[least <= FEASIBILITY])


def most_examined(problem: ControlProblem, steps: int) -> int:
    return int(np.clip(_WORK / plan_work(problem, steps), _FEWEST_EXAMINED, _MOST_EXAMINED))


def least_excesses(
    problem: ControlProblem, initial_states: Floats, steps: int, deadline: float, margin: float = 0.0
) -> Floats:
    """Return the least excess over the drawn-in limits that inputs can give, or infinity if solves fail."""
    least: Floats = np.zeros(len(initial_states))
    if steps > problem.horizon:
        # A start that is lost within the stated horizon is far quicker to condemn there.
        least = _least_over(problem, initial_states, problem.horizon, deadline, margin)
    is_open = (least <= FEASIBILITY) | (least == np.inf)
    least[is_open] = _least_over(problem, initial_states[is_open], steps, deadline, margin)
    return least


def _least_over(
    problem: ControlProblem, initial_states: Floats, steps: int, deadline: float, margin: float
) -> Floats:
    if not len(initial_states) or time.perf_counter() >= deadline:
        return np.full(len(initial_states), np.inf)
    plans = Planner(problem, costed=False, margin=margin, deadline=deadline).plans(initial_states, steps)
    # A rough plan that breaks a limit may just be unfinished, so only exact solves can condemn a start.
    least = np.where(plans.solved & (plans.excesses <= FEASIBILITY), plans.excesses, np.inf)
    if (least > FEASIBILITY).any():
        lengthened = with_horizon(problem, steps)
        open_loop = OpenLoop(lengthened, foresight=True, costed=False, margin=margin, deadline=deadline)
        for spread in None, *_GUESS_SPREADS:
            if (left := least > FEASIBILITY).any():
                starts = initial_states[left]
                guess = plans.take(left) if spread is None else open_loop.guess(starts, spread)
                exact = open_loop.solve(starts, guess, _RETRIES)
                least[left] = np.minimum(least[left], np.where(exact.solved, exact.excesses, np.inf))
    if steps > 1 and (failed := least == np.inf).any():
        # A plant that runs away defeats the solver, but a start that is lost in fewer steps is lost for good.
        sooner = _least_over(problem, initial_states[failed], steps // 2, deadline, margin)
        least[failed] = np.where(sooner > FEASIBILITY, sooner, np.inf)
    return least
