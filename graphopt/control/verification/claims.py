"""What a proof sets out to show, and how that is checked on points and on boxes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Bools, Floats
from ..model.integrators import integrator_named
from ..model.plant import Trajectories, plant_of
from ..model.problem import ControlProblem
from ..model.starts import StartBox
from ..policy.controller import Controller
from .affine import Affine
from .closed_loop import ClosedLoop

# Symbols are condensed after so many steps.
_STEPS_BETWEEN = 5

# The work of one step, in the units of `Budget`. These were fitted to plants of 1 to 32 states, whose times
# they give within a factor of about two.
_WORK_PER_NUMBER = 1.2e-8  # for each number in the enclosures of a batch
_WORK_PER_ENTRY = 8e-5  # for the NumPy calls, which take as long for one box as for a few
_MOST_ENTRIES_CALLED = 100  # larger plants repeat their operations, which then share calls
_WORK_PER_SIMULATED_STATE = 7e-8
_WORK_PER_SIMULATED_STEP = 1e-4
# Enclosing an implicit step takes several Newton passes, and so costs this many explicit ones.
_IMPLICIT_ENCLOSURE_FACTOR = 4
#: Besides its symbols, an entry has a center, an error, a range and temporaries: about so many numbers.
NUMBERS_BESIDE_SYMBOLS = 8


class Enclosed(NamedTuple):
    """What enclosing a batch of boxes has shown, and what it cost."""

    #: For each box, an upper bound on every excess; infinite if the claim could not be followed to its end.
    upper: Floats
    #: (boxes, free columns): how much each side of the box widens the enclosure.
    influence: Floats
    work: float


@dataclass(frozen=True, eq=False)
class Claim:
    """From every initial state in `box`, the limits hold for `steps` steps.

    If it `returns`, they instead hold until the state is in the box again, which is within `steps` steps.
    By induction they then hold for ever.
    """

    problem: ControlProblem
    controller: Controller
    box: StartBox
    steps: int
    returns: bool

    @classmethod
    def over_the_horizon(cls, problem: ControlProblem, controller: Controller) -> Claim:
        return cls(problem, controller, problem.start_box, problem.horizon, False)

    @classmethod
    def of_invariance(cls, problem: ControlProblem, controller: Controller) -> Claim | None:
        """One step maps the box of all allowed states into itself, whatever the signals are."""
        box = bounding_box(problem)
        return None if box is None else cls(problem, controller, box, 1, True)

    def run(self, initial_states: Floats) -> Trajectories:
        signals = self.box.schedule(initial_states, self.steps)
        return plant_of(self.problem).run(self.controller, initial_states, self.steps, signals)

    def simulation_work(self, count: int) -> float:
        """Estimate the work of `run` for so many initial states."""
        one_step = _WORK_PER_SIMULATED_STATE * count * len(self.problem.states)
        factor = integrator_named(self.problem.integrator).work
        return self.steps * (_WORK_PER_SIMULATED_STEP + factor * one_step)

    def _enclosure_work(self, loop: ClosedLoop, now: Affine) -> float:
        """Estimate the work of one step of the closed loop from these enclosures."""
        numbers = loop.size * (now.n_symbols + NUMBERS_BESIDE_SYMBOLS) * now.terms.shape[2]
        work = _WORK_PER_NUMBER * numbers + _WORK_PER_ENTRY * min(loop.size, _MOST_ENTRIES_CALLED)
        factor = _IMPLICIT_ENCLOSURE_FACTOR if integrator_named(self.problem.integrator).implicit else 1
        return float(factor * work)

    def excesses(self, run: Trajectories) -> Floats:
        """Return the excesses over the limits that this claim is about, in their scales."""
        limits = self.problem.limits
        return (run.excesses / limits.scales)[:, :, : limits.n_path if self.returns else None]

    def steps_needed(self, run: Trajectories) -> Floats:
        """Return the steps after which each run has met the claim, or infinity if it never does."""
        count, memory = len(run.costs), self.box.signals.start
        kept = (self.excesses(run) <= 0).all(axis=2) & np.isfinite(run.states[1:]).all(axis=2)
        met = np.logical_and.accumulate(kept, axis=0)
        if self.returns:
            loop = np.concatenate([run.states[1:], run.inputs], axis=2)[:, :, :memory]
            met &= self._inside(loop, loop)
        else:
            met[:-1] = False
        return np.where(met.any(axis=0), met.argmax(axis=0) + 1, np.full(count, np.inf))

    def _inside(self, lower: Floats, upper: Floats) -> Bools:
        n = lower.shape[-1]
        return np.asarray(((lower >= self.box.lower[:n]) & (upper <= self.box.upper[:n])).all(axis=-1))

    def enclose(self, loop: ClosedLoop, lower: Floats, upper: Floats) -> Enclosed:
        """Carry boxes through the closed loop. Each has a row in `lower` and in `upper`."""
        box, ports, limits, free = self.box, self.problem.ports, self.problem.limits, self.box.free
        memory, signals = box.signals.start, box.signals.start + box.profiled
        scales = ports.observed.scale[:memory]
        now = Affine.box(lower.T[: box.signals.stop], upper.T[: box.signals.stop], free)
        bound, influence = np.full(len(lower), -np.inf), np.zeros((len(lower), len(free)))
        alive, timeless = np.arange(len(lower)), np.arange(limits.n_path, len(limits.names))
        work = 0.0
        for step in range(self.steps):
            if len(signals):
                values = box.profiles[box.profile_of(lower[alive]), step].T
                now[signals] = Affine.concatenate([now[:0], Affine.box(values, values)])
            work += self._enclosure_work(loop, now)
            now, u, excesses = loop.step(now)
            if self.returns or step + 1 < self.steps:
                excesses[:, timeless] = -np.inf
            worst = excesses.max(axis=1)
            bound[alive] = np.maximum(bound[alive], np.where(np.isnan(worst), np.inf, worst))
            for part, sizes in (
                (now[:memory], scales),
                (u, ports.inputs.unit),
            ):
                shares = np.abs(part.terms[:, 1 : 1 + len(free)]) / sizes[:, None, None]
                influence[alive] += np.nan_to_num(np.minimum(shares, 1).sum(axis=0).T)
            going = ~np.isnan(worst)
            if self.returns:
                going = (worst <= 0) & ~self._inside(now.lower[:memory].T, now.upper[:memory].T)
            if not going.all():
                now, alive = now.of_boxes(going), alive[going]
            if not len(alive):
                break
            if (step + 1) % _STEPS_BETWEEN == 0:
                constants = now[memory:]
                # No later symbol reaches the signals.
                constants = replace(constants, terms=constants.terms[:, : 1 + len(free)])
                now = Affine.concatenate([now[:memory].condensed(len(free), scales), constants])
        if self.returns:
            bound[alive] = np.inf
        return Enclosed(bound, influence, work)


def bounding_box(problem: ControlProblem) -> StartBox | None:
    """Return the box of all allowed states, previous inputs and signals, or None if it is not finite."""
    box, limits, previous = problem.start_box, problem.limits, problem.ports.previous
    least, nominal, greatest = np.array(list(problem.ranges.values())).reshape(-1, 3).T
    lower = np.concatenate([limits.lower, previous.lower, least])
    upper = np.concatenate([limits.upper, previous.upper, greatest])
    if not np.isfinite(upper - lower).all():
        return None
    nominal = np.append(box.nominal[: box.signals.start], nominal)
    none = np.empty((1, problem.horizon, 0))
    return StartBox(
        box.names[: len(lower)], lower, upper, nominal, box.n_states, box.signals, none, box.profiled[:0]
    )


def starts_anywhere(problem: ControlProblem) -> bool:
    """Return whether the initial box holds all allowed states, so that one step decides all later ones."""
    box, whole = problem.start_box, bounding_box(problem)
    return whole is not None and np.array_equal([box.lower, box.upper], [whole.lower, whole.upper])
