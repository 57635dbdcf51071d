"""What a controller does after the horizon that it was trained on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...solvers.arrays import Floats
from ..model.feedback import Law, decide
from ..model.finite_differences import jacobians
from ..model.integrators import integrator_named
from ..model.lifetime import free_states, is_batch, long_run_steps, runs_for_ever
from ..model.limits import FEASIBILITY
from ..model.lqr import derived
from ..model.plant import Trajectories, plant_of
from ..model.problem import ControlProblem
from ..model.simulation import law_of
from ..model.steady_states import steady_states
from ..model.tracking import error_scales, true_errors, without_noise
from .undefined import explain_undefined

#: The finer integrator takes so many steps for each input.
SUBSTEPS = 4
# By default there are at most so many runs, which one batch simulates quickly.
_MOST_RUNS = 256
_MOST_NUMBERS = 2e6  # a large plant gets only the runs that hold so many, to bound time and memory
# The offset, in its state's scale, that counts as drift.
_DRIFT = 0.01
# Under "auto", a loop that has settled after so many steps does not drift.
_STEPS_TO_SETTLE = 500
# The most steps of the search for the closed loop's equilibrium.
_NEWTON_STEPS = 30
# An eigenvalue up to this size may be a 1 that finite differences have blurred.
_NEUTRAL = 1 + 1e-6


class Ending(NamedTuple):
    """The worst over the starts."""

    #: Each state's distance from its set point at the end; NaN for a free state, or with no steady state.
    offsets: Floats
    violation: float

    @property
    def offset(self) -> float:
        return float(np.fmax.reduce(self.offsets))


@dataclass(frozen=True, eq=False)
class LongRun:
    """What simulations far past the horizon show of a controller. Nothing in it is proved."""

    #: The length of each run.
    steps: int
    #: On the problem's own model, and on a finer integrator unless that model is discrete.
    model: Ending
    finer: Ending | None
    #: Of the closed loop's step, at its equilibrium for the nominal signals.
    eigenvalues: np.ndarray[tuple[int], np.dtype[np.complex128]]
    #: The largest distance from the set point, as (steps + 1, states).
    distances: Floats
    #: A sentence for each of instability, drift and late violations.
    flags: list[str]
    #: Whether the run on the problem's own model broke a limit, overflowed or left its domain.
    failed: bool = False
    #: The mean over the starts of the stage costs of all the steps.
    cost: float = math.nan

    @property
    def spectral_radius(self) -> float:
        """The size of the largest eigenvalue. The equilibrium is stable if it is below 1."""
        return float(np.abs(self.eigenvalues).max())


def long_run(
    problem: ControlProblem, controller: Callable[..., ArrayLike], starts: ArrayLike | None = None
) -> LongRun:
    """Simulate ten horizons, or a batch process's one, and flag instability, drift and late violations.

    Args:
        problem: The plant and its limits.
        controller: A `Controller`, or any function that `simulate` takes.
        starts: A row for each run. By default, up to 256 of the test starts.

    Returns:
        The offsets, violations and cost of the runs, with the closed loop's eigenvalues.

    Raises:
        ModelError: If the controller or the starts do not suit the problem.
    """
    problem = derived(problem)
    steps = long_run_steps(problem)
    law, states = law_of(problem, controller), problem.ports.states
    if starts is None:
        chosen = problem.test_starts()
        count = int(np.clip(_MOST_NUMBERS / (SUBSTEPS * steps * len(states)), 8, _MOST_RUNS))
        chosen = chosen[np.unique(np.linspace(0, len(chosen) - 1, count).astype(int))]
    else:
        chosen = problem.start_box.check(starts)
    run = plant_of(problem).run(law, chosen, steps)
    continuous = integrator_named(problem.integrator).continuous
    finer = plant_of(problem, SUBSTEPS).run(law, chosen, steps) if continuous else None
    # Whether a loop settles is judged without noise, which would keep any loop moving.
    calm = (
        plant_of(problem).run(law, chosen, steps, without_noise(problem, run.signals))
        if problem.noise
        else run
    )
    targets = _targets(problem, calm)

    def distances(run: Trajectories) -> Floats:
        with np.errstate(all="ignore"):
            offsets = np.where(np.isfinite(run.states), np.abs(run.states - targets), np.inf)
        return np.asarray(np.fmax.reduce(offsets, axis=1))

    away = distances(run)
    model = Ending(away[-1], run.violation)
    refined = None if finer is None else Ending(distances(finer)[-1], finer.violation)
    eigenvalues = np.full(1, np.nan, complex) if is_batch(problem) else _eigenvalues(problem, law, targets)
    flags = []
    if (radius := np.abs(eigenvalues).max()) > _NEUTRAL:
        flags.append(f"Unstable: at its equilibrium the closed loop has an eigenvalue of size {radius:.4g}.")
    if not run.defined.all():
        flags.append(_undefined_flag(problem, run, ""))
    elif not is_batch(problem):
        drifts = _drift_flags(problem, calm, distances(calm)[-1])
        if drifts and runs_for_ever(problem) and steps < _STEPS_TO_SETTLE:
            # Ten of an MPC's short horizons may be less than even the best loop needs to settle.
            signals = without_noise(problem, problem.start_box.schedule(chosen, _STEPS_TO_SETTLE))
            longer = plant_of(problem).run(law, chosen, _STEPS_TO_SETTLE, signals)
            if longer.defined.all() and not _drift_flags(problem, longer, distances(longer)[-1]):
                drifts = []
        flags += drifts
        if arrival := arrival_at_bound(problem, run):
            name, step, _ = arrival
            flags.append(
                f"Runs on: at its last speed, {name} would pass its bound after about {step:.0f} steps."
            )
    failed = False
    for where, trajectories in ("", run), (" on a finer integrator", finer):
        if trajectories is None or trajectories.violations(problem.limits.scales).max() <= FEASIBILITY:
            continue
        if trajectories.defined.all():
            flags.append(
                f"Breaks a limit{where}, by up to {trajectories.violation:.3g} within {steps} steps."
            )
        elif trajectories is finer:
            flags.append(_undefined_flag(problem, trajectories, where))
        failed = trajectories is run
        break
    return LongRun(steps, model, refined, eigenvalues, away, flags, failed, float(stage_costs_of(run).mean()))


def stage_costs_of(run: Trajectories) -> Floats:
    """Return each start's sum of stage costs, which is infinite if its run became undefined."""
    return np.asarray(np.nan_to_num(run.stage_costs.sum(axis=0), nan=np.inf, posinf=np.inf))


def _drift_flags(problem: ControlProblem, run: Trajectories, offsets: Floats) -> list[str]:
    states, steps = problem.scales.states, len(run.inputs)
    errors = np.abs(true_errors(problem, run.states[-1], run.signals[-1])).max(axis=0)
    for name, error, scale in zip(problem.track, errors, error_scales(problem), strict=True):
        if error > _DRIFT * scale:
            return [
                f"Drifts: after {steps} steps {name} is up to {error:.3g} from what it is to track. "
                "Check that the limits let the plant get there for all values of the parameters."
            ]
    # A set point for some states leaves the others free to settle anywhere, and so does tracking.
    aimed = () if problem.track else problem.setpoint or states.names
    has_target = np.array([name in aimed for name in states.names])
    if (relative := np.nan_to_num(has_target * offsets / states.scale)).max() > _DRIFT:
        worst = int(relative.argmax())
        is_episode = problem.terminal in (None, "none")
        advice = ' Train with terminal="auto" for a controller that settles.' * is_episode
        return [
            f"Drifts: after {steps} steps {states.names[worst]} is up to {offsets[worst]:.3g} "
            f"from its set point.{advice}"
        ]
    moves = np.ptp(run.states[-problem.horizon - 1 :], axis=0).max(axis=0) / states.scale
    moves[free_states(problem)] = 0.0
    if moves.max() > _DRIFT:
        name, move = states.names[int(moves.argmax())], (moves * states.scale)[moves.argmax()]
        return [f"Drifts: after {steps} steps {name} is still moving, by up to {move:.3g} in a horizon."]
    return []


class Arrival(NamedTuple):
    """When a free state would pass its bound, and in which run."""

    state: str
    step: float
    lane: int


def arrival_at_bound(problem: ControlProblem, run: Trajectories) -> Arrival | None:
    """Return the first, at their last speeds, of the free states that end on their way to a bound."""
    limits, states, last = problem.limits, problem.scales.states, run.states[-1]
    speeds = last - run.states[-2]
    is_moving = free_states(problem) & (np.abs(speeds) > _DRIFT * states.scale / problem.horizon)
    ways = np.where(speeds > 0, limits.upper, limits.lower) - last
    times = np.divide(ways, speeds, out=np.full(last.shape, np.inf), where=is_moving)
    if not 0 <= times.min() < np.inf:
        return None
    lane, state = np.unravel_index(times.argmin(), times.shape)
    return Arrival(states.names[state], len(run.inputs) + float(times.min()), int(lane))


def _undefined_flag(problem: ControlProblem, run: Trajectories, where: str) -> str:
    step, cause = explain_undefined(problem, run, int(run.defined.argmin()))
    return f"Unstable: the model becomes undefined{where} at step {step}: {cause}."


@np.errstate(all="ignore")
def _targets(problem: ControlProblem, run: Trajectories) -> Floats:
    """Return the state at which each run should settle."""
    states, inputs = problem.ports.states, problem.ports.inputs
    targets = np.full(run.states[-1].shape, np.nan)
    if len(problem.setpoint) < len(states) and not is_batch(problem):
        # A run that has come to rest shows where to look, however far that is from its start.
        is_still = np.abs(run.states[-1] - run.states[-2]) < _DRIFT * states.scale / problem.horizon
        is_near = (np.abs(states.scaled(run.states[-1])) < 10) | is_still | free_states(problem)
        near = (run.defined & is_near.all(axis=1))[:, None]
        x, u = np.where(near, run.states[-1], states.center), np.where(near, run.inputs[-1], inputs.center)
        targets = steady_states(problem, x, u, run.signals[-1]).states
    for name, value in problem.setpoint.items():
        targets[:, states.names.index(name)] = value
    targets[:, free_states(problem)] = np.nan
    return targets


def _eigenvalues(
    problem: ControlProblem, law: Law, targets: Floats
) -> np.ndarray[tuple[int], np.dtype[np.complex128]]:
    box, observed, plant = problem.start_box, problem.ports.observed, plant_of(problem)
    signals, free = box.nominal[box.signals], np.flatnonzero(free_states(problem))
    steps = long_run_steps(problem)
    run = plant.run(
        law, box.nominal[None], steps, without_noise(problem, box.schedule(box.nominal[None], steps))
    )
    # The loop's state ends with the controller's memory, which has no units.
    n_plant, n_memory = box.signals.start, run.memory.shape[2]
    center = np.append(observed.center[:n_plant], np.zeros(n_memory))
    scale, n = np.append(observed.scale[:n_plant], np.ones(n_memory)), n_plant + n_memory

    def scaled(x: Floats, u: Floats, memory: Floats) -> Floats:
        return np.asarray((np.hstack([np.hstack([x, u])[:, :n_plant], memory]) - center) / scale)

    def step(z: Floats) -> Floats:
        state, memory = np.hsplit(center + scale * z, [n_plant])
        now = np.hstack([state, np.tile(signals, (len(z), 1))])
        u, memory = decide(problem, law, now, memory)
        following = scaled(plant.step(now, u).states, u, memory)
        # Free states have no equilibrium, so they are held where the nominal run leaves them.
        following[:, free] = held
        return np.asarray(following)

    with np.errstate(all="ignore"):
        # Newton's method begins where the nominal run ends, or at the set point if that one runs away.
        z = scaled(run.states[-1], run.inputs[-1], run.memory[-1])[0]
        held = np.nan_to_num(z[free])
        way = np.nan_to_num((targets[0] - center[: box.n_states]) / scale[: box.n_states])
        if not np.abs(np.delete(z, free)).max(initial=0.0) < 10 + np.abs(way).max():
            z = np.nan_to_num(
                (np.append(targets[0], center[box.n_states :]) - center) / scale, posinf=0, neginf=0
            )
        matrix, least = np.full((n, n), np.nan), np.inf
        for _ in range(_NEWTON_STEPS):
            slopes, residual = jacobians(step, z[None])[0], step(z[None])[0] - z
            if not (np.isfinite(slopes).all() and np.abs(residual).max() < least):
                break
            matrix, least = slopes, np.abs(residual).max()
            z = z + np.linalg.lstsq(np.eye(n) - slopes, residual, rcond=1e-8)[0]
    if not np.isfinite(matrix).all():
        return np.full(n, np.nan, complex)
    values = np.linalg.eigvals(matrix).astype(complex)
    return values[np.argsort(-np.abs(values))]
