"""Tells the initial states that no controller can save from those that only this network cannot."""

from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats
from ..model.limits import FEASIBILITY
from ..model.open_loop import OpenLoop
from ..model.problem import ControlProblem

# The solves are local, so an initial state is hopeless only after so many first guesses have failed.
_GUESSES = 3
# Only the worst initial states are solved for, and a message names fewer still.
_MOST_EXAMINED = 256
_MOST_NAMED = 3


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


def diagnose(problem: ControlProblem, initial_states: Floats, violations: Floats) -> Diagnosis:
    """Optimise the inputs freely from each initial state whose violation, in its scale, is not zero."""
    order = np.argsort(-violations, kind="stable")[:_MOST_EXAMINED]
    failed = initial_states[order[violations[order] > FEASIBILITY]]
    open_loop, least = OpenLoop(problem, foresight=True, costed=False), np.full(len(failed), np.inf)
    for guess_number in range(_GUESSES):
        if (left := least > FEASIBILITY).any():
            guess = open_loop.guess(failed[left], spread=1.0 if guess_number else 0.1)
            plans = open_loop.solve(failed[left], guess, retries=8)
            least[left] = np.minimum(least[left], np.where(plans.solved, plans.excesses, np.inf))
    # An initial state whose solves all failed is in neither list.
    hopeless = np.flatnonzero((least > FEASIBILITY) & (least < np.inf))
    return Diagnosis(failed[hopeless[np.argsort(-least[hopeless])]], failed[least <= FEASIBILITY])
