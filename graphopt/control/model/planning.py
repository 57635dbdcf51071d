"""Open-loop plans over many steps, found by lengthening short ones.

From a constant guess, a long horizon of a stiff or unstable plant often defeats the solver. A plan of half
the length, with its end held, is a guess from which it converges in a few dozen iterations.
"""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Floats
from .limits import FEASIBILITY
from .open_loop import OpenLoop, OpenLoopPlans
from .plant import plant_of
from .problem import ControlProblem

# The first plan, which begins from a constant guess, has at most so many steps.
_FIRST_STEPS = 12
# A solve that fails is repeated on fewer starts, at most so many times.
_RETRIES = 2
# States first stay within this share of their scales from their bounds, which often mark the model's domain.
_OVERSHOOT = 0.02
# The work of one start's plan for each step, in the units of `Budget`. Fitted to plants of 2 to 32 states.
_WORK_PER_UNKNOWN = 4e-5
_WORK_PER_PAIR_OF_UNKNOWNS = 6e-6


def plan_work(problem: ControlProblem, steps: int) -> float:
    """Estimate the work of one start's plan."""
    return steps * problem.n_unknowns * (_WORK_PER_UNKNOWN + _WORK_PER_PAIR_OF_UNKNOWNS * problem.n_unknowns)


def variant(problem: ControlProblem, **changes: Any) -> ControlProblem:
    """Return a changed problem in the same scales, since plans and networks are stated in those."""
    changed = replace(problem, **changes)
    # These are cached properties, which the copy would otherwise find anew.
    vars(changed).update(scales=problem.scales, ports=problem.ports)
    return changed


def with_horizon(problem: ControlProblem, steps: int) -> ControlProblem:
    """Return the problem over another number of steps, in the same scales. Profiles hold their last values.

    The terminal set belongs to the stated horizon, and is left out of any other.
    """
    held = np.minimum(np.arange(steps), problem.horizon - 1)
    profiles = {name: np.atleast_2d(rows)[:, held] for name, rows in problem.profiles.items()}
    terminal_set = problem.terminal_set if steps == problem.horizon else None
    return variant(problem, horizon=steps, profiles=profiles, terminal_set=terminal_set)


@dataclass(frozen=True, eq=False)
class Planner:
    """Finds rough plans that know the signals in advance. Its fields are arguments of `OpenLoop`."""

    problem: ControlProblem
    costed: bool = True
    margin: float = 0.0
    deadline: float = math.inf

    def plans(self, starts: Floats, steps: int, shorter: OpenLoopPlans | None = None) -> OpenLoopPlans:
        """Return a plan for each start, beginning with `shorter` ones if there are any."""
        if shorter is None:
            # All the starts follow one plan at first, so that they pass an obstacle on the same side.
            shorter = self.leader(starts, steps)[1].take(np.zeros(len(starts), int))
        plans = self._lengthened(starts, steps, shorter)
        if len(lost := np.flatnonzero(plans.solved & (plans.excesses > self.margin + FEASIBILITY))):
            # A limit that is broken may mark only a local minimum, so these starts begin again on their own.
            again = self._lengthened(
                starts[lost], steps, self._coasting(starts[lost], min(steps, _FIRST_STEPS))
            )
            better = again.solved & (again.excesses < plans.excesses[lost] - FEASIBILITY)
            for part, values in zip(plans, again, strict=True):
                part[lost[better]] = values[better]
        return plans

    def _coasting(self, starts: Floats, steps: int) -> OpenLoopPlans:
        """Return the runs with each input held at its middle, as a guess that obeys the model."""
        problem, inputs = with_horizon(self.problem, steps), self.problem.scales.inputs
        guess, held = OpenLoopPlans.unsolved(problem, len(starts)), inputs.physical(inputs.middle)
        run = plant_of(self.problem).run(lambda observed: np.tile(held, (len(observed), 1)), starts, steps)
        states = np.where(np.isfinite(run.states[1:]), run.states[1:], run.states[0])
        guess.inputs[:], guess.states[:] = inputs.middle, problem.scales.states.scaled(states).swapaxes(0, 1)
        return guess

    def leader(self, starts: Floats, steps: int) -> tuple[Floats, OpenLoopPlans]:
        """Return the mean of the starts as one row, with its plan."""
        start = starts.mean(axis=0, keepdims=True)
        # A mean of the profiles' numbers would name none.
        start[:, self.problem.start_box.signals.stop :] = 0
        return start, self._lengthened(start, steps, None)

    def _lengthened(self, starts: Floats, steps: int, plans: OpenLoopPlans | None) -> OpenLoopPlans:
        """Return plans of so many steps, by way of ones that are half as long.

        It tries with the states confined near their bounds, then steadied too, and last with them free.
        """
        if plans is None:
            reach = _FIRST_STEPS
        elif plans.solved.any():
            reach = 2 * plans.inputs.shape[1]
        else:
            # A mere guess is solved at its own length first.
            reach = plans.inputs.shape[1]
        if steps > reach:
            plans = self._lengthened(starts, math.ceil(steps / 2), plans)
        problem = with_horizon(self.problem, steps)
        if time.perf_counter() >= self.deadline:
            return OpenLoopPlans.unsolved(problem, len(starts))

        def open_loop(overshoot: float, steadied: bool = False) -> OpenLoop:
            return OpenLoop(
                problem,
                foresight=True,
                costed=self.costed,
                margin=self.margin,
                overshoot=overshoot,
                rough=True,
                steadied=steadied,
                deadline=self.deadline,
            )

        confined = open_loop(_OVERSHOOT)
        if plans is None:
            guess = confined.guess(starts)
        else:
            held = np.minimum(np.arange(steps), plans.inputs.shape[1] - 1)
            guess = plans._replace(inputs=plans.inputs[:, held], states=plans.states[:, held])
        is_known_to_fail = (guess.solved & (guess.excesses > _OVERSHOOT)).any()
        try:
            if not is_known_to_fail:
                found = confined.solve(starts, guess, retries=0)
                if self.costed and not found.solved.all():
                    found = open_loop(_OVERSHOOT, steadied=True).solve(starts, guess, retries=0)
                if found.solved.all():
                    return found
            return open_loop(math.inf, steadied=self.costed).solve(starts, guess, _RETRIES)
        except ModelError:
            # The model is undefined at some start. A simulation will name the cause.
            return OpenLoopPlans.unsolved(problem, len(starts))
