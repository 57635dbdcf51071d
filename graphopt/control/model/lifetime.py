"""Tells a plant that is to run for ever from a batch process, and finds the states that need not rest.

Both are read from single steps of the model at random points, so they cost no solve.
"""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from pyomo.core.expr import identify_variables, polynomial_degree

from ...solvers.arrays import Bools, Floats
from .plant import plant_of
from .problem import ControlProblem

#: A long run lasts so many horizons.
HORIZONS = 10
# Ten of an MPC's short horizons may be over before the plant has got far.
_FEWEST_SEARCHED_STEPS = 150

# Steps are taken from so many random points.
_SAMPLES = 128
# A plant can look one-way near its starts, so the points lie within these multiples of each state's scale.
_RADII = (1.0, 1.0, 3.0, 10.0, 100.0)
# Scaled inputs are drawn from this range and clipped, so that many samples have an input at a bound.
_INPUT_REACH = 1.5
# A state is moved by this share of its scale, to see what depends on it.
_NUDGE = 0.05
# A change below this share of a scale is rounding, or the tolerance of an implicit step.
_NEGLIGIBLE = 1e-8
# Far from the starts an integrator may be unstable, so this share of the samples may disagree.
_STRAY_SHARE = 0.02
# A state that always advances, and meets its bound within so many horizons, is the clock of an episode.
_EPISODE_HORIZONS = 2
# A state that would meet a bound within so many horizons cannot be left to run free.
_FREE_HORIZONS = 5
# A long run covers at most this share of the way to such a bound, since the state's speed is only estimated.
_SHARE_OF_WAY = 0.75


class _Lifetime(NamedTuple):
    is_batch: bool
    #: As `free_states` gives them.
    free: Bools
    #: The length of a long run.
    horizons: int


def runs_for_ever(problem: ControlProblem) -> bool:
    """Return whether a controller for this derived problem must also serve after the horizon."""
    return problem.terminal == "auto" and not is_batch(problem)


def long_run_steps(problem: ControlProblem) -> int:
    """Return the length of a long run, which for a batch process is its one episode.

    If a free state has a bound, as a road has an end, the run stops short of it.
    """
    return problem.horizon * (_lifetime(problem).horizons if problem.terminal == "auto" else HORIZONS)


def searched_steps(problem: ControlProblem) -> int:
    """Return for how many steps violations are sought."""
    if not runs_for_ever(problem):
        return problem.horizon
    if free_states(problem).any():
        return long_run_steps(problem)
    return max(long_run_steps(problem), _FEWEST_SEARCHED_STEPS)


def is_batch(problem: ControlProblem) -> bool:
    """Return whether `terminal="auto"` takes this derived problem for a batch process. It does so if:

    - the inputs can move a state only one way, as a feed does a volume, and that state acts on the rest of
      the plant or on the cost, which has no target for it;
    - a state advances whatever the inputs are, and soon meets a bound; or
    - the states count only in the terminal cost or the terminal set.
    """
    return problem.terminal == "auto" and _lifetime(problem).is_batch


def free_states(problem: ControlProblem) -> Bools:
    """Mark the states, such as a position or a total, that need not come to rest under `terminal="auto"`.

    They act on no state that must rest, nor on the cost or their own rate, and no bound of theirs is near.
    """
    return _lifetime(problem).free if problem.terminal == "auto" else np.zeros(len(problem.states), bool)


def idle_states(problem: ControlProblem) -> Bools:
    """Mark the free states that a controller need not read, since no limit depends on any free state."""
    free, limits = free_states(problem), problem.limits
    _model, x, u, p = problem.symbols()
    rows = problem.stage(x, u, u, p).excesses + problem.end(x, u, p).excesses
    read = {id(variable) for _, row in rows for variable in identify_variables(row)}
    is_read = np.array([id(variable) in read for variable in x])
    # A limit on an algebraic unknown may depend on any state.
    is_constrained = is_read[: len(free)] | is_read[len(free) :].any()
    is_limited = is_constrained | np.isfinite([limits.lower, limits.upper]).any(axis=0)
    return np.zeros_like(free) if (free & is_limited).any() else free.copy()


@lru_cache(maxsize=8)
def _lifetime(problem: ControlProblem) -> _Lifetime:
    """Apply the rules that `is_batch` and `free_states` state."""
    with np.errstate(all="ignore"):
        near, far = _Steps(problem, _RADII[:1]), _Steps(problem, _RADII)
        has_target = np.array([name in problem.setpoint for name in problem.states])
        horizons_left = near.steps_to_bound / problem.horizon
        costed, curved = _cost_shape(problem)

        # A state that acts on one which must rest has to rest too.
        free = ~costed & ~near.acts_on.diagonal() & ~has_target & (horizons_left > _FREE_HORIZONS)
        while (feeding := free & near.acts_on[:, ~free].any(axis=1)).any():
            free &= ~feeding

        # These count the samples in which each state rises, and those in which it falls.
        rising, falling = ((sign * far.changes > _NEGLIGIBLE).sum(axis=0) for sign in (1, -1))
        one_way = np.minimum(rising, falling) < _STRAY_SHARE * np.maximum(rising, falling)
        advancing = np.maximum(rising, falling) > (1 - _STRAY_SHARE) * np.isfinite(far.changes).sum(axis=0)
        matters = costed | (near.acts_on & ~np.eye(len(free), dtype=bool))[:, ~free].any(axis=1)
        used_up = one_way & near.steered & matters & ~curved & ~has_target
    is_clock = advancing & ~near.acts_on.diagonal() & (horizons_left <= _EPISODE_HORIZONS)
    has_ending = problem.terminal_cost is not None or problem.terminal_set is not None
    only_the_end_counts = has_ending and not costed.any()
    if used_up.any() or is_clock.any() or only_the_end_counts:
        return _Lifetime(True, free, 1)
    way = _SHARE_OF_WAY * horizons_left[free].min(initial=np.inf)
    return _Lifetime(False, free, int(np.clip(way, _FREE_HORIZONS, HORIZONS)))


def _cost_shape(problem: ControlProblem) -> tuple[Bools, Bools]:
    """Return whether the stage cost depends on each state, and whether it does so other than linearly."""
    _model, x, u, p = problem.symbols()
    cost = problem.stage(x, u, u, p).cost
    read = {id(variable) for variable in identify_variables(cost)}
    states, curved = x[: len(problem.states)], []
    for state in states:
        # Pyomo counts a fixed variable as a constant, so this gives the degree in one state.
        for variable in (*x, *u, *p):
            variable.fix(1.0)
        state.unfix()
        curved.append(polynomial_degree(cost) not in (0, 1))
    # A cost of an algebraic unknown may depend on any state, in any way.
    hidden = any(id(unknown) in read for unknown in x[len(states) :])
    return np.array([id(state) in read for state in states]) | hidden, np.array(curved) | hidden


class _Steps:
    """Steps from random points, and what they show when one state or the inputs are changed."""

    def __init__(self, problem: ControlProblem, radii: tuple[float, ...]) -> None:
        """The points lie in turn within each of the `radii`, in the states' scales, of the usual start."""
        self._problem, box, generator = problem, problem.start_box, np.random.default_rng(0)
        states, inputs = problem.scales.states, problem.scales.inputs
        self._now = generator.uniform(box.lower, box.upper, (_SAMPLES, len(box.lower)))[:, : box.signals.stop]
        reach = np.resize(radii, _SAMPLES)[:, None] * states.scale
        self._now[:, : len(states)] = generator.uniform(
            np.maximum(states.center - reach, states.lower), np.minimum(states.center + reach, states.upper)
        )
        scaled = generator.uniform(-_INPUT_REACH, _INPUT_REACH, (_SAMPLES, len(inputs)))
        self._u = np.clip(inputs.physical(scaled), inputs.lower, inputs.upper)
        #: Each sample's change in each state, in that state's scale.
        self.changes = self._step(self._now, self._u)

    def _step(self, now: Floats, u: Floats) -> Floats:
        states, taken = self._problem.scales.states, plant_of(self._problem).step(now, u)
        return np.asarray((taken.states - now[:, : len(states)]) / states.scale)

    @cached_property
    def acts_on(self) -> Bools:
        """Entry (i, j) says whether the rate of state j depends on state i."""
        scale = self._problem.scales.states.scale
        nudges = _NUDGE * np.eye(len(scale), self._now.shape[1]) * scale[:, None]
        nudged = np.array([self._step(self._now + nudge, self._u) for nudge in nudges])
        return np.asarray((np.abs(nudged - self.changes) > _NEGLIGIBLE).any(axis=1))

    @cached_property
    def steered(self) -> Bools:
        """Whether the inputs reach each state, directly or through others."""
        other_changes = self._step(self._now, self._u[::-1])
        reached: Bools = (np.abs(other_changes - self.changes) > _NEGLIGIBLE).any(axis=0)
        for _ in reached:
            reached = reached | self.acts_on[reached].any(axis=0)
        return reached

    @property
    def steps_to_bound(self) -> Floats:
        """The steps in which each state, at its usual speed, would go from its starts to a bound."""
        limits, states = self._problem.limits, self._problem.scales.states
        usual = np.nan_to_num(self.changes)
        ways = np.array([states.center - limits.lower, limits.upper - states.center]) / states.scale
        speeds = np.array([np.maximum(-usual, 0).mean(axis=0), np.maximum(usual, 0).mean(axis=0)])
        return np.asarray(np.where(speeds > _NEGLIGIBLE, ways / speeds, np.inf).min(axis=0))
