"""Derives the local law: what `terminal="lqr"` stands for, and how `"auto"` values a run's end."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
from scipy.linalg import solve_discrete_are

from ...errors import ModelError
from ...solvers.arrays import Bools, Floats
from .fingerprint import fingerprints
from .finite_differences import jacobians
from .lifetime import free_states
from .local_law import LocalLaw
from .open_loop import OpenLoop
from .plant import plant_of
from .problem import ControlProblem
from .steady_states import cheapest_steady_states, steady_states

# The discount lets a state that nothing moves have a finite cost, and the floor makes every state count.
_DISCOUNT, _FLOOR = 1 - 1e-6, 1e-6
_ANCHOR_DISTANCE, _OTHER_SIGNALS, _DIRECTIONS = 0.02, 32, 512

# A steady state touches a limit if it is within this share of that limit's scale.
_ACTIVE = 1e-6
# In a state's scale, how far the cheapest steady state may lie from the set point.
_CONFLICT = 0.05
_NOT_SMOOTH = 'terminal="lqr" needs dynamics and costs that are smooth at the steady state'


def derived(problem: ControlProblem) -> ControlProblem:
    """The problem as its functions state it now, with a `LocalLaw` in place of "lqr".

    Every tool begins here, since those functions may read values that have changed. Each statement gets
    a copy of its own, which alone is the key to its scales, its limits, its law and its compiled plant.
    """
    return _derived(problem, tuple(fingerprints(problem).values()))


@lru_cache(maxsize=8)
def _derived(problem: ControlProblem, _fingerprints: tuple[str, ...]) -> ControlProblem:
    return _with_local_law(problem) if problem.terminal == "lqr" else replace(problem)


def local_law(problem: ControlProblem) -> LocalLaw:
    """The steady state, gain, terminal cost and terminal set that `terminal="lqr"` gives this problem."""
    has_law = problem.terminal == "lqr" or isinstance(problem.terminal, LocalLaw)
    law = derived(problem if has_law else replace(problem, terminal="lqr")).terminal
    assert isinstance(law, LocalLaw)
    return law


@lru_cache(maxsize=8)
def settling_law(problem: ControlProblem) -> LocalLaw | None:
    """The local law of a derived problem that runs for ever, if it has one. It ignores free states."""
    try:
        return _Design(problem).law()
    except ModelError:
        return None


def _with_local_law(problem: ControlProblem) -> ControlProblem:
    base = replace(problem, terminal="none", terminal_cost=None, published=None)
    law = _Design(base).law()
    free = replace(base, terminal=law)
    if law.level <= 0 or any(
        low < high for name, (low, _, high) in base.ranges.items() if name in base.parameters
    ):
        return free
    # The set is required only if a horizon is ample to reach it.
    starts, open_loop, controller_signals = base.training_starts(), OpenLoop(free, foresight=True), base.ports
    plans = open_loop.solve(starts, open_loop.guess(starts), 0)
    ends = np.hstack(
        [
            controller_signals.states.physical(plans.states[:, -1]),
            controller_signals.inputs.physical(plans.inputs[:, -1]),
        ]
    )
    signals = base.start_box.schedule(starts, base.horizon)[-1]
    farthest = max(law.distance(end[: len(law.state)], p) for end, p in zip(ends, signals, strict=True))
    return replace(base, terminal=replace(law, imposed=bool(plans.solved.all() and farthest < law.level / 2)))


def _check_setpoint(problem: ControlProblem, x: Floats, u: Floats, signals: Floats) -> None:
    states = problem.ports.states
    cheapest = steady_states(replace(problem, setpoint={}), x, u, signals).states[0]
    for name, value, scale in zip(states.names, cheapest, states.scale, strict=True):
        if abs(value - problem.setpoint.get(name, value)) > _CONFLICT * scale:
            raise ModelError(
                f"The steady state of least stage cost has {name} = {value:.4g}, so no controller of least "
                f"cost settles at the set point, {problem.setpoint[name]:g}. Charge states and inputs "
                "for their distance from the set point's values, or leave the set point out."
            )


class _Design:
    """Works on z: the scaled deviations of the states, any previous inputs, and the inputs."""

    def __init__(self, problem: ControlProblem) -> None:
        self._problem, controller_signals, box = problem, problem.ports, problem.start_box
        self._n = box.signals.start
        measured = len(controller_signals.references) + len(controller_signals.disturbances)
        # Under "lqr" the network is tied to the law, which may then follow only the signals that it sees.
        is_auto = problem.terminal == "auto"
        varied = measured + is_auto * len(problem.parameters)
        signals = np.array([[values[1] for values in problem.ranges.values()]])
        if varied:
            low, high = np.array([values[::2] for values in problem.ranges.values()])[:varied].T
            signals = np.repeat(signals, 1 + _OTHER_SIGNALS, axis=0)
            signals[1:, :varied] = np.random.default_rng(0).uniform(low, high, (_OTHER_SIGNALS, varied))
        middle = controller_signals.inputs.physical(controller_signals.inputs.middle)
        guesses = (np.tile(guess, (len(signals), 1)) for guess in (box.nominal[: box.n_states], middle))
        find = cheapest_steady_states if is_auto else steady_states
        x, u = find(problem, next(guesses), next(guesses), signals)
        found = np.isfinite(x[:, 0])
        if not found[0]:
            raise ModelError('terminal="lqr" needs a steady state within the limits, and none was found')
        if problem.setpoint:
            _check_setpoint(problem, x[:1], u[:1], signals[:1])
        self._states, self._inputs = np.hstack([x, u])[found, : self._n], u[found]
        self._signals, self._measured = signals[found], measured
        self._resting = np.append(~free_states(problem), np.ones(self._n - box.n_states, bool))
        self._scale = np.append(controller_signals.observed.scale[: self._n], controller_signals.inputs.scale)

    def _step(self, z: Floats) -> tuple[Floats, Floats, Floats, Bools]:
        """The next deviations, the costs, the path limits' scaled excesses, and whether all limits hold."""
        problem, n = self._problem, self._n
        now, u = np.split(np.append(self._states[0], self._inputs[0]) + self._scale * z, [n], axis=1)
        now = np.hstack([now, np.repeat(self._signals[:1], len(z), axis=0)])
        with np.errstate(all="ignore"):
            taken = plant_of(problem).step(now, u)
        limits = problem.limits
        excesses = (limits.excesses(taken.states, taken.states, taken.constraints) / limits.scales)[
            :, : limits.n_path
        ]
        allowed = problem.ports.saturated(u, now[:, : len(problem.ports.observed)]) == u
        kept = (excesses <= 0).all(axis=1) & allowed.all(axis=1)
        following = (np.hstack([taken.states, u])[:, :n] - self._states[0]) / self._scale[:n]
        # A free state is taken to return at once, so that the law need not bring it to rest.
        return following * self._resting, taken.cost, excesses, kept

    def law(self) -> LocalLaw:
        n, origin = self._n, np.zeros((1, len(self._scale)))
        slopes = jacobians(lambda z: np.column_stack(self._step(z)[:3]), origin)[0]
        if not np.isfinite(slopes[: n + 1]).all():
            raise ModelError(_NOT_SMOOTH)
        is_active = (self._step(origin)[2][0] > -_ACTIVE) & np.isfinite(slopes[n + 1 :]).all(axis=1)
        prices, multipliers = self._prices(slopes[:n], slopes[n], slopes[n + 1 :][is_active])

        def lagrangian(z: Floats) -> Floats:
            following, cost, excesses, _ = self._step(z)
            return np.asarray(cost + following @ prices + excesses[:, is_active] @ multipliers)

        def curvature(step: float) -> Floats:
            return np.asarray(jacobians(lambda z: jacobians(lagrangian, z, step)[:, 0], origin, step)[0])

        # At a kink, the curvature that differences show grows as their step shrinks.
        hessian, floor = curvature(1e-3), _FLOOR * self._problem.scales.cost
        if not np.abs(hessian - curvature(2e-3)).max() <= 0.3 * np.abs(hessian).max() + floor:
            raise ModelError(_NOT_SMOOTH)
        values, vectors = np.linalg.eigh((hessian + hessian.T) / 4)
        size = np.abs(values).max() or 1.0
        weights = vectors * np.maximum(values / size, _FLOOR) @ vectors.T
        weights = (weights + weights.T) / 2
        a, b = np.split(_DISCOUNT * slopes[:n], [n], axis=1)
        try:
            to_go = solve_discrete_are(a, b, weights[:n, :n], weights[n:, n:], s=weights[:n, n:])
            root = np.linalg.cholesky(size * to_go).T
        except np.linalg.LinAlgError:
            raise ModelError(
                'terminal="lqr" needs a plant that its inputs can stabilise at the steady state, '
                f"{self._problem.start_box.describe(self._states[0])}"
            ) from None
        gain = -np.linalg.solve(weights[n:, n:] + b.T @ to_go @ b, b.T @ to_go @ a + weights[n:, :n])
        steady = np.hstack([self._states, self._inputs])
        shifts = np.linalg.lstsq(self._signals - self._signals[0], steady - steady[0])[0].T
        shift, input_shift = np.split(shifts * (self._signals != self._signals[0]).any(axis=0), [n])
        scale, input_scale = self._scale[:n], self._scale[n:]
        return LocalLaw(
            self._states[0],
            self._inputs[0],
            self._signals[0],
            shift,
            input_scale[:, None] * gain / scale * self._resting,
            root / scale * self._resting,
            prices / scale * self._resting,
            self._level(root, gain),
            False,
            *self._anchors(gain),
            input_shift,
        )

    def _prices(self, dynamics: Floats, cost: Floats, limits: Floats) -> list[Floats]:
        """Return what a deviation costs to first order, and the multipliers of the limits that are touched.

        The arguments are slopes at the steady state. All the results are zero if its cost is.
        """
        n, inputs, u = self._n, self._problem.ports.inputs, self._inputs[0]
        # An input that rests on its bound need not be at a stationary point.
        is_inside = np.minimum(u - inputs.lower, inputs.upper - u) >= _ACTIVE * inputs.unit
        kept = np.append(np.ones(n, bool), is_inside)
        matrix = np.vstack([np.eye(*dynamics.shape) - dynamics, -limits]).T
        return np.split(np.linalg.lstsq(matrix[kept], cost[kept])[0], [n])

    def _level(self, root: Floats, gain: Floats) -> float:
        directions = np.random.default_rng(0).normal(size=(_DIRECTIONS, self._n))
        directions = np.linalg.solve(root, (directions / np.linalg.norm(directions, axis=1)[:, None]).T).T
        level = 0.0
        for radius in np.geomspace(1e-3, 10, 81) / np.abs(directions).max():
            following, _, _, kept = self._step(radius * np.hstack([directions, directions @ gain.T]))
            if not (kept & (np.linalg.norm(following @ root.T, axis=1) <= radius * (1 + 1e-5))).all():
                break
            level = radius**2
        return level

    def _anchors(self, gain: Floats) -> tuple[Floats, Floats]:
        """The steady states, and a step to either side of the nominal one along each state."""
        n = self._n
        sides = np.diag(_ANCHOR_DISTANCE / np.maximum(1.0, np.abs(gain).max(axis=0)))
        sides = np.vstack([sides, -sides])
        steady = np.hstack([self._states, self._signals[:, : self._measured]])
        beside = steady[0] + np.pad(sides * self._scale[:n], ((0, 0), (0, self._measured)))
        inputs = np.vstack([self._inputs, self._inputs[0] + sides @ gain.T * self._scale[n:]])
        bounds = self._problem.ports.inputs
        return np.vstack([steady, beside]), np.clip(inputs, bounds.lower, bounds.upper)
