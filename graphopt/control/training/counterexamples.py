"""Finds the initial states from which a controller comes too near a limit."""

import math
from functools import lru_cache, partial

import numpy as np

from ...solvers.arrays import Bools, Floats
from ...solvers.comm import Communicator
from ..model.domain import edge_limits
from ..model.integrators import integrator_named
from ..model.lifetime import searched_steps
from ..model.plant import plant_of
from ..model.problem import LONGEST_HORIZON, ControlProblem
from ..policy.controller import Controller
from ..verification.claims import Claim, starts_anywhere
from ..verification.search import Findings, search
from .spread import spread_out

# The most guards that a round adds. Each costs the later rounds in proportion to its steps.
_ONE_STEP_GUARDS = 400
_HORIZON_GUARDS = 24  # about as many steps in all, over a usual horizon
_LATE_GUARDS = 8  # each of these may last ten horizons
# Where one step decides, up to so many more come from the starts at which a wrong input fails.
_MOST_SAMPLED_GUARDS = 1500
_WRONG_INPUTS = 6  # random corners of the inputs' box, which cover most of them for a few inputs
# Under "auto" buffers leave room around what a search finds, so it gets this share of the usual samples.
_EFFORT = 0.25
# A run has gone astray once it breaks a limit by this share of its scale.
_ASTRAY = 0.5
# A guard of one step may be this much further from a limit than the margin asks, in the limit's scale.
_ONE_STEP_REACH = 0.01
# Guards are spread out by taking at most one from each cell of a grid, with so many cells to a side.
_CELLS = 16


def longest_run(problem: ControlProblem) -> int:
    """Return the number of steps for which training looks for violations."""
    return min(searched_steps(problem), LONGEST_HORIZON)


class CounterexampleSearch:
    """Searches one step, the horizon and the long run. Every method is collective."""

    def __init__(
        self, problem: ControlProblem, generator: np.random.Generator, comm: Communicator, deadline: float
    ) -> None:
        """At the deadline, by `time.perf_counter`, a search makes do with its samples."""
        self._deadline = deadline
        self._problem, self._generator, self._comm = problem, generator, comm
        #: Whether the first step decides all the later ones.
        self.one_step = starts_anywhere(problem) and not (problem.limits.n_terminal or problem.needs_observer)
        #: The lengths that are searched.
        self._lengths = [1] if self.one_step else sorted({1, problem.horizon, longest_run(problem)})
        self._findings = lru_cache(maxsize=2)(self._search)
        #: That of all the searches so far, in the units of `Budget`.
        self.work_spent = 0.0

    def _search(self, controller: Controller) -> dict[int, Findings]:
        findings = {}
        problem = self._problem
        # Implicit steps allow few samples as it is, and on a small plant fewer would save little time.
        has_few_samples = integrator_named(problem.integrator).implicit and not problem.is_large
        effort = _EFFORT if problem.terminal == "auto" and not (self.one_step or has_few_samples) else 1.0
        for steps in self._lengths:
            claim = Claim(self._problem, controller, self._problem.start_box, steps, returns=False)
            with np.errstate(all="ignore"):
                findings[steps] = self._comm.on_first_rank(
                    partial(search, claim, self._generator, self._deadline, effort)
                )
        self.work_spent += sum(found.work for found in findings.values())
        return findings

    def excess(self, controller: Controller) -> float:
        """Return the largest excess over a limit that the search finds, in that limit's scale."""
        return max(
            np.inf if len(found.undefined) else found.worst for found in self._findings(controller).values()
        )

    def excesses(self, controller: Controller, guards: dict[int, Floats]) -> Floats:
        """Return the largest excess over each limit from the closest starts and the guards, in its scale.

        If the model became undefined, each bound at the edge of its domain counts as touched.
        """
        plant, scales = plant_of(self._problem), self._problem.limits.scales
        groups = [*zip(self._lengths, self.closest(controller), strict=True), *guards.items()]
        runs = [plant.run(controller, starts, steps) for steps, starts in groups]
        found = np.vstack([run.excesses.reshape(-1, len(scales)) for run in runs]) / scales
        is_touched = edge_limits(self._problem) & (self.excess(controller) == np.inf)
        worst = found.max(axis=0, where=found < np.inf, initial=-np.inf)
        return np.where(is_touched, np.maximum(worst, 0.0), worst)

    def closest(self, controller: Controller) -> list[Floats]:
        """Return, for each length, the initial states that come nearest to a limit."""
        return [found.initial_states[:_HORIZON_GUARDS] for found in self._findings(controller).values()]

    def sampled_guards(self, controller: Controller, affordable: int) -> Floats:
        """Return starts from all over the box at which a wrong input would break a limit in one step."""
        problem, inputs = self._problem, self._problem.scales.inputs
        tried = self._findings(controller)[1].initial_states

        def fails(sides: Floats) -> Bools:
            u = np.clip(inputs.physical(sides), inputs.lower, inputs.upper)
            return plant_of(problem).run(lambda _: u, tried, 1).violations() > 0

        wrong = np.random.default_rng(0).choice([-1.0, 1.0], (_WRONG_INPUTS, len(tried), len(inputs)))
        is_risky = np.any([fails(sides) for sides in wrong], axis=0)
        count = int(np.clip(affordable, _ONE_STEP_GUARDS, _MOST_SAMPLED_GUARDS))
        return spread_out(tried[is_risky][:: 1 + int(is_risky.sum()) // (4 * count)], count)

    def guard_steps(self, step: int) -> int:
        """Return the length of a guard against a violation at this step.

        Lengths double from the horizon, since each needs a template of its own.
        """
        horizon = self._problem.horizon
        doublings = max(0, math.ceil(math.log2(step / horizon)))
        return min(horizon << doublings, self._lengths[-1])

    def guards(self, controller: Controller, room: float, mild: bool = False) -> dict[int, Floats]:
        """Return, by number of steps, the worst start of each cell that leaves less than this room.

        If those are too many, the worst are taken, unless the `mild` half is to be sampled.
        """
        box, guards = self._problem.start_box, {}
        widths = np.where(box.upper > box.lower, box.upper - box.lower, 1)
        for steps, found in self._findings(controller).items():
            count, reach = (_ONE_STEP_GUARDS, _ONE_STEP_REACH) if steps == 1 else (_HORIZON_GUARDS, 0.0)
            near = found.initial_states[found.excesses > -room - reach]
            candidates = np.vstack([found.undefined[: count // 4], near])
            cells = np.round(_CELLS * (candidates - box.lower) / widths)
            # The candidates come with the worst first, so the first in each cell is its worst.
            _, first_in_cell = np.unique(cells, axis=0, return_index=True)
            chosen = candidates[np.sort(first_in_cell)]
            if mild:
                chosen = chosen[:: -1 - len(chosen) // (2 * count)]
            if steps <= self._problem.horizon:
                guards[steps] = chosen[:count]
            elif len(chosen):
                guards |= self._late_guards(controller, chosen[: 4 * count], steps)
        return guards

    def _late_guards(self, controller: Controller, candidates: Floats, steps: int) -> dict[int, Floats]:
        """Return the first candidates that come nearest to a limit after the horizon."""
        problem = self._problem
        run = plant_of(problem).run(controller, candidates, steps)
        excesses = (run.excesses / problem.limits.scales).max(axis=2, initial=-np.inf)
        excesses[~np.isfinite(run.states[1:]).all(axis=2)] = np.nan
        # A run that goes far astray is guarded only until then, since its later steps would mislead.
        worst_steps = 1 + np.minimum(np.nan_to_num(excesses, nan=np.inf), _ASTRAY).argmax(axis=0)
        late = np.flatnonzero(worst_steps > problem.horizon)[:_LATE_GUARDS]
        return {self.guard_steps(int(worst_steps[late].max())): candidates[late]} if len(late) else {}
