"""Finds the starts from which a controller comes too near a limit, and keeps them as guards for training."""

from functools import lru_cache, partial

import numpy as np

from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ..model.problem import ControlProblem
from ..policy.controller import Controller
from ..verification.claims import Claim, starts_anywhere
from ..verification.search import Findings, search

# How many guards a round adds, and how much further from a limit than the margin they may be. Those of one
# step are cheap.
_ONE_STEP, _WHOLE = (400, 0.01), (24, 0.0)
_CELLS = 16


class Counterexamples:
    def __init__(self, problem: ControlProblem, generator: np.random.Generator, comm: Communicator) -> None:
        self._problem, self._generator, self._comm = problem, generator, comm
        #: Whether the first step decides all.
        self.one_step = starts_anywhere(problem) and not problem.limits.n_terminal
        self._lengths = sorted({1, 1 if self.one_step else problem.horizon})
        #: Starts, by the number of steps for which training must keep the limits from them.
        self.guards: dict[int, Floats] = {}
        self._findings = lru_cache(maxsize=2)(self._search)

    @property
    def starts(self) -> Floats:
        return np.vstack([np.empty((0, len(self._problem.start_box.names))), *self.guards.values()])

    def _search(self, controller: Controller) -> dict[int, Findings]:
        claims = [Claim(self._problem, controller, self._problem.start_box, n, False) for n in self._lengths]
        with np.errstate(all="ignore"):
            return {
                claim.steps: self._comm.on_first_rank(partial(search, claim, self._generator))
                for claim in claims
            }

    def excess(self, controller: Controller) -> float:
        """The largest that a search finds, in its limit's scale."""
        return max(
            np.inf if len(found.undefined) else found.worst for found in self._findings(controller).values()
        )

    def add_found(self, controller: Controller, margin: float) -> None:
        """Add the worst start in each cell of a grid, among those that are too near a limit."""
        box = self._problem.start_box
        for steps, found in self._findings(controller).items():
            count, distance = _ONE_STEP if steps == 1 else _WHOLE
            near = found.starts[found.excesses > -margin / 2 - distance]
            starts = np.vstack([found.undefined[: count // 4], near])
            cells = np.round(
                _CELLS * (starts - box.lower) / np.where(box.upper > box.lower, box.upper - box.lower, 1)
            )
            self.add(starts[np.sort(np.unique(cells, axis=0, return_index=True)[1])[:count]], steps)

    def add(self, starts: Floats, steps: int | None = None) -> None:
        if len(starts):
            steps = steps or self._lengths[-1]
            self.guards[steps] = np.unique(np.vstack([self.guards.get(steps, starts), starts]), axis=0)
