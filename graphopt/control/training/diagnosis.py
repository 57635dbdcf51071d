"""Tells the starts that no controller can save from those that only this network cannot."""

from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats
from ..model.limits import FEASIBILITY
from ..model.open_loop import OpenLoop
from ..model.problem import ControlProblem

_GUESSES, _MOST_EXAMINED, _MOST_NAMED = 3, 256, 3


class Diagnosis(NamedTuple):
    """Rows of starts from which a controller broke a limit, the worst first."""

    #: No sequence of inputs was found that keeps the limits, even with the signals known in advance.
    hopeless: Floats
    #: Some sequence does, so only the network fails.
    savable: Floats

    def describe(self, problem: ControlProblem) -> str:
        def listed(starts: Floats) -> str:
            named = [f"({problem.start_box.describe(start)})" for start in starts[:_MOST_NAMED]]
            count = f"{len(starts)} start{'s' * (len(starts) > 1)}"
            return f"{count}: {', '.join(named)}{', ...' * (len(starts) > _MOST_NAMED)}"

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


def diagnose(problem: ControlProblem, starts: Floats, violations: Floats) -> Diagnosis:
    """Optimise the inputs freely from the starts that have a violation, which is in its limit's scale."""
    order = np.argsort(-violations, kind="stable")[:_MOST_EXAMINED]
    failed = starts[order[violations[order] > FEASIBILITY]]
    open_loop, least = OpenLoop(problem, foresight=True, costed=False), np.full(len(failed), np.inf)
    for attempt in range(_GUESSES):
        if (left := least > FEASIBILITY).any():
            plans = open_loop.solve(failed[left], open_loop.guess(failed[left], 1.0 if attempt else 0.1), 8)
            least[left] = np.minimum(least[left], np.where(plans.solved, plans.excesses, np.inf))
    # A start whose solves all failed is in neither list.
    hopeless = np.flatnonzero((least > FEASIBILITY) & (least < np.inf))
    return Diagnosis(failed[hopeless[np.argsort(-least[hopeless])]], failed[least <= FEASIBILITY])
