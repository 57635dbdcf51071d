"""The runs that training charges for, and what it charges for the time after them.

A controller that runs for ever is charged in three parts:

    window        the stage costs from each start, until the local law can be trusted with the rest
    tail          that law's cost to go from where a run ends
    late starts   further runs from where the plant will be later, weighted by the time that they stand for

The late starts make the network settle accurately, and show it the far values of a free-running state.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...solvers.arrays import Floats
from ..model.horizon import Horizon
from ..model.local_law import LocalLaw
from ..model.plant import Trajectories
from ..model.problem import ControlProblem
from ..model.steady_states import steady_states


@dataclass(frozen=True, eq=False)
class Lookahead:
    problem: ControlProblem
    #: The length of the window.
    steps: int
    #: A row for each run, beginning with the training starts, and each run's weight in the objective.
    starts: Floats
    weights: Floats
    #: Without one, a run's end is charged the problem's own terminal cost.
    tail: LocalLaw | None = None

    @classmethod
    def of_episode(cls, problem: ControlProblem, starts: Floats) -> Lookahead:
        """Charge for the stated horizon from these starts, and for nothing else."""
        return cls(problem, problem.horizon, starts, np.full(len(starts), 1 / len(starts)))

    @cached_property
    def rests(self) -> Floats:
        """For each run, the steady state from which its tail is measured."""
        assert self.tail is not None
        problem, law = self.problem, self.tail
        signals, row_of = np.unique(lasting_signals(problem, self.starts), axis=0, return_inverse=True)
        guesses = law.steady_states(signals)
        if len(signals) > 1:
            x, u = steady_states(
                problem, guesses[:, : len(problem.states)], law.inputs(guesses, signals), signals
            )
            guesses = np.where(np.isfinite(x[:, :1]), loop_states(problem, x, u), guesses)
        return guesses[row_of]

    def extra_cost(self, horizon: Horizon) -> Any:
        """Return any charge on a run of the graph beyond its stage costs and its ending."""
        return 0.0

    def objective(self, run: Trajectories, rows: slice, terminal_costs: Floats) -> float:
        """Return the weighted sum of the charges on these rows' runs, which last at least a window.

        `terminal_costs` are the problem's own, at the window's end.
        """
        last = self.steps
        with np.errstate(all="ignore"):
            if self.tail is not None:
                ends = loop_states(self.problem, run.states[last], run.inputs[last - 1])
                terminal_costs = self.tail.costs_beside(ends - self.rests[rows])
            total = float(self.weights[rows] @ (run.stage_costs[:last].sum(axis=0) + terminal_costs))
        return total if np.isfinite(total) else np.inf


def loop_states(problem: ControlProblem, states: Any, last_inputs: Any) -> Any:
    """Return what the local law reads: the states, and the inputs that led to them if those matter."""
    return np.concatenate([states, last_inputs], axis=-1) if problem.remembers else states


def lasting_signals(problem: ControlProblem, starts: Floats) -> Floats:
    """Return each start's signals once its profiles have ended, with any noise at its nominal value."""
    box = problem.start_box
    signals = starts[:, box.signals].copy()
    signals[:, box.profiled] = box.profiles[box.profile_of(starts), -1]
    return signals
