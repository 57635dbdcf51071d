"""What a proof sets out to show, and how that is checked on single runs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...solvers.arrays import Bools, Floats
from ..model.integrators import integrator_named
from ..model.plant import Trajectories, plant_of
from ..model.problem import ControlProblem
from ..model.starts import StartBox
from ..policy.controller import Controller

# The work of a simulation, in the units of `Budget`. These were fitted to plants of 1 to 32 states, whose
# times they give within a factor of about two.
_WORK_PER_SIMULATED_STATE = 7e-8
_WORK_PER_SIMULATED_STEP = 1e-4  # for NumPy's calls, however few the runs are
# So many weights of a network cost as much as one state.
_WEIGHTS_PER_STATE = 50
# Newton's method for an algebraic variable costs as much as so many.
_STATES_PER_ROOT = 40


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
    #: With several, its runs take so many shorter steps for each input, to follow the differential equations.
    substeps: int = 1

    @classmethod
    def over_the_horizon(cls, problem: ControlProblem, controller: Controller, substeps: int = 1) -> Claim:
        return cls(problem, controller, problem.start_box, problem.horizon, False, substeps)

    @classmethod
    def of_invariance(
        cls, problem: ControlProblem, controller: Controller, substeps: int = 1
    ) -> Claim | None:
        """One step maps the box of all allowed states into itself, whatever the signals are."""
        box = bounding_box(problem)
        return (
            None
            if box is None or controller.policy.memory_size
            else cls(problem, controller, box, 1, True, substeps)
        )

    def lasting(self, steps: int) -> Claim:
        """Return the claim that the limits hold for so many steps from the same box."""
        return replace(self, steps=steps, returns=False)

    @property
    def noise_columns(self) -> slice:
        return slice(self.box.signals.stop - len(self.problem.noise), self.box.signals.stop)

    @property
    def noise_ranges(self) -> Floats:
        """A row of lower ends, and one of upper ends."""
        return np.reshape([self.problem.ranges[name][::2] for name in self.problem.noise], (-1, 2)).T

    def at(self, unit: Floats) -> Floats:
        """Return the starts for points of the unit cube. Each noise is held at its range's nearer end."""
        starts, columns = self.box.at(unit), self.noise_columns
        lower, upper = self.noise_ranges
        starts[:, columns] = np.where(unit[:, columns] < 0.5, lower, upper)
        return starts

    def with_held_noise(self, starts: Floats) -> Floats:
        """Return the same starts, with each noise held at an end of its range that is drawn at random."""
        held, columns = starts.copy(), self.noise_columns
        held[:, columns] = self.at(np.random.default_rng(0).random(starts.shape))[:, columns]
        return held

    def run(self, initial_states: Floats, noise: Mapping[str, Floats] | None = None) -> Trajectories:
        """`noise` has a series for each start, in place of its own."""
        signals = self.box.schedule(initial_states, self.steps, noise)
        plant = plant_of(self.problem) if self.substeps == 1 else plant_of(self.problem, self.substeps)
        return plant.run(self.controller, initial_states, self.steps, signals).at_samples()

    def simulation_work(self, count: int) -> float:
        """Estimate the work of `run` for so many initial states."""
        steps = self.steps * self.substeps
        return steps * _WORK_PER_SIMULATED_STEP + _WORK_PER_SIMULATED_STATE * count * self.simulated_values

    @property
    def simulated_values(self) -> int:
        """The number of values of states that cost as much as one run."""
        integrator, n_roots = (
            integrator_named(self.problem.integrator),
            len(self.problem.algebraic_system.unknowns),
        )
        roots = _STATES_PER_ROOT * integrator.n_points * n_roots
        plant = self.substeps * (len(self.problem.states) * integrator.work + roots)
        return self.steps * max(plant, self.controller.packed.weights.size // _WEIGHTS_PER_STATE)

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
            met &= self.holds(loop, loop)
        else:
            met[:-1] = False
        return np.where(met.any(axis=0), met.argmax(axis=0) + 1, np.full(count, np.inf))

    def holds(self, lower: Floats, upper: Floats) -> Bools:
        """Return whether these ranges of the states, and of any previous inputs, lie in the box."""
        n = lower.shape[-1]
        return np.asarray(((lower >= self.box.lower[:n]) & (upper <= self.box.upper[:n])).all(axis=-1))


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
    box, whole = problem.start_box, None if problem.needs_observer else bounding_box(problem)
    return whole is not None and np.array_equal([box.lower, box.upper], [whole.lower, whole.upper])
