"""Finds the initial states from which a controller comes too near a limit."""

from functools import lru_cache, partial

import numpy as np

from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ..model.problem import ControlProblem
from ..policy.controller import Controller
from ..verification.claims import Claim, starts_anywhere
from ..verification.search import Findings, search

# The most guards that a round adds. Those of one step are cheap.
_ONE_STEP_GUARDS = 400
_HORIZON_GUARDS = 24
# A guard of one step may be this much further from a limit than the margin asks, in the limit's scale.
_ONE_STEP_REACH = 0.01
# Guards are spread out by taking at most one from each cell of a grid, with so many cells to a side.
_CELLS = 16


class CounterexampleSearch:
    """Searches one step and the whole horizon. Every method is collective."""

    def __init__(self, problem: ControlProblem, generator: np.random.Generator, comm: Communicator) -> None:
        self._problem, self._generator, self._comm = problem, generator, comm
        #: Whether the first step decides all the later ones.
        self.one_step = starts_anywhere(problem) and not problem.limits.n_terminal
        #: The most steps that are searched.
        self.steps = 1 if self.one_step else problem.horizon
        self._findings = lru_cache(maxsize=2)(self._search)

    def _search(self, controller: Controller) -> dict[int, Findings]:
        findings = {}
        for steps in sorted({1, self.steps}):
            claim = Claim(self._problem, controller, self._problem.start_box, steps, returns=False)
            with np.errstate(all="ignore"):
                findings[steps] = self._comm.on_first_rank(partial(search, claim, self._generator))
        return findings

    def excess(self, controller: Controller) -> float:
        """Return the largest excess over a limit that the search finds, in that limit's scale."""
        return max(
            np.inf if len(found.undefined) else found.worst for found in self._findings(controller).values()
        )

    def guards(self, controller: Controller, margin: float) -> dict[int, Floats]:
        """Return, by number of steps, the worst initial state of each cell that comes too near a limit."""
        box, guards = self._problem.start_box, {}
        widths = np.where(box.upper > box.lower, box.upper - box.lower, 1)
        for steps, found in self._findings(controller).items():
            count, reach = (_ONE_STEP_GUARDS, _ONE_STEP_REACH) if steps == 1 else (_HORIZON_GUARDS, 0.0)
            near = found.initial_states[found.excesses > -margin / 2 - reach]
            candidates = np.vstack([found.undefined[: count // 4], near])
            cells = np.round(_CELLS * (candidates - box.lower) / widths)
            # The candidates come with the worst first, so the first in each cell is its worst.
            _, first_in_cell = np.unique(cells, axis=0, return_index=True)
            guards[steps] = candidates[np.sort(first_in_cell)[:count]]
        return guards
