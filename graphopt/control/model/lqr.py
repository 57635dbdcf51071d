"""Derives the local law: what `terminal="lqr"` stands for, and how `"auto"` values a run's end.

It is the linear-quadratic regulator (LQR) about a steady state. With δ for the deviation of the states and v
for that of the inputs, both scaled, finite differences of one step give

    δ⁺ = A δ + B v,    and the stage cost's curvature as (δ, v)ᵀ W (δ, v).

The discrete Riccati equation turns those into the cost to go δᵀ P δ, and the gain K of v = K δ. W is half the
Hessian of the steady state's Lagrangian, so that the method also serves a cost that has a slope there.
"""

from collections.abc import Callable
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
from .problem import ControlProblem, has_uncertain_parameters
from .steady_states import cheapest_steady_states, steady_states

# With this discount, a state that nothing moves has a finite cost to go.
_DISCOUNT = 1 - 1e-6
# No direction has less than this share of the largest curvature, so that every state counts.
_LEAST_CURVATURE = 1e-6
# The step of the second differences, in the signals' scales. At a kink, the curvature that they show halves
# when the step is doubled, so a change by more than the share below marks one.
_CURVATURE_STEP = 1e-3
_KINK_SHARE = 0.3
# The steady state is found for so many random values of the signals too, to see how it moves with them.
_OTHER_SIGNALS = 32
# A network is tied to the law's slope by points this far from the steady state, in the signals' scales.
_ANCHOR_DISTANCE = 0.02
# The terminal set is tested in so many random directions, at these sizes in the states' scales.
_DIRECTIONS = 512
_TRIED_SIZES = np.geomspace(1e-3, 10, 81)
# A step may grow a point's distance by this share, since the discount leaves some states unmoved.
_NEUTRAL_GROWTH = 1e-5
# A steady state touches a limit if it is within this share of that limit's scale.
_ACTIVE = 1e-6
# In a state's scale, how far the cheapest steady state may lie from the set point.
_CONFLICT = 0.05
_NOT_SMOOTH = 'terminal="lqr" needs dynamics and costs that are smooth at the steady state'


def derived(problem: ControlProblem) -> ControlProblem:
    """Return the problem as its functions state it now, with a `LocalLaw` in place of "lqr".

    Every tool begins here, since those functions may read values that have changed. Each statement gets
    a copy of its own, which alone is the key to its scales, its limits, its law and its compiled plant.
    """
    return _derived(problem, tuple(fingerprints(problem).values()))


@lru_cache(maxsize=8)
def _derived(problem: ControlProblem, _fingerprints: tuple[str, ...]) -> ControlProblem:
    """Return a fresh copy. The fingerprints serve only as a part of the cache's key."""
    return _with_local_law(problem) if problem.terminal == "lqr" else replace(problem)


def local_law(problem: ControlProblem) -> LocalLaw:
    """Return the steady state, gain, terminal cost and terminal set that `terminal="lqr"` gives a problem.

    Args:
        problem: Its own `terminal` may be any.

    Returns:
        A `LocalLaw` in the plant's units. With δ = x − `state`, the law is u = `input` + `gain` δ, and the
        cost to go is ‖`root` δ‖² + `slope` · δ. The terminal set is ‖`root` δ‖² ≤ `level`, and `imposed` says
        whether it is a limit. With move penalties or rate limits, the previous inputs follow the states in x.

    Raises:
        ModelError: If no steady state is found within the limits, if the inputs cannot stabilise it, if the
            dynamics or the cost have a kink there, or if the cost favours one far from the `setpoint`.

    Example:
        >>> problem = ControlProblem(
        ...     states={"x": (-1, 1)},
        ...     inputs={"u": (-1, 1)},
        ...     dynamics=lambda x, u: {"x": x.x + u.u},
        ...     stage_cost=lambda x, u: x.x**2 + u.u**2,
        ...     integrator="discrete",
        ...     horizon=2,
        ... )
        >>> local_law(problem).gain.round(3).tolist()
        [[-0.618]]
    """
    has_law = problem.terminal == "lqr" or isinstance(problem.terminal, LocalLaw)
    law = derived(problem if has_law else replace(problem, terminal="lqr")).terminal
    assert isinstance(law, LocalLaw)
    return law


@lru_cache(maxsize=8)
def settling_law(problem: ControlProblem) -> LocalLaw | None:
    """Return the local law of a derived problem that runs for ever, or None. It ignores free states."""
    try:
        return _Design(problem).law()
    except ModelError:
        return None


def _with_local_law(problem: ControlProblem) -> ControlProblem:
    """Return the problem with the local law as its terminal cost, and if it can be its terminal set."""
    base = replace(problem, terminal="none", terminal_cost=None, published=None)
    law = _Design(base).law()
    imposed = law.level > 0 and not has_uncertain_parameters(base) and _is_within_reach(base, law)
    return replace(base, terminal=replace(law, imposed=imposed))


def _is_within_reach(problem: ControlProblem, law: LocalLaw) -> bool:
    """Return whether the best plan from every training start ends within half the terminal set's level."""
    starts, ports = problem.training_starts(), problem.ports
    open_loop = OpenLoop(replace(problem, terminal=law), foresight=True)
    plans = open_loop.solve(starts, open_loop.guess(starts), retries=0)
    ends = np.hstack([ports.states.physical(plans.states[:, -1]), ports.inputs.physical(plans.inputs[:, -1])])
    signals = problem.start_box.schedule(starts, problem.horizon)[-1]
    farthest = max(law.distance(end[: len(law.state)], p) for end, p in zip(ends, signals, strict=True))
    return bool(plans.solved.all() and farthest < law.level / 2)


def _check_setpoint(problem: ControlProblem, x: Floats, u: Floats, signals: Floats) -> None:
    """Raise `ModelError` if the stage cost would draw the plant away from the set point."""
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
    """Finds the steady states, and the local law about the nominal one.

    It works on z = (δ, v): the scaled deviations of the states, any previous inputs, and the inputs.
    """

    def __init__(self, problem: ControlProblem) -> None:
        self._problem, ports, box = problem, problem.ports, problem.start_box
        #: The length of δ: the number of states and previous inputs.
        self._n = box.signals.start
        # Under "lqr" the network is tied to the law, which may then follow only the signals that it sees.
        is_auto = problem.terminal == "auto"
        n_varied = problem.n_seen_signals + (len(problem.parameters) if is_auto else 0)
        # The first row is the nominal one, here and in the steady states.
        signals = np.array([[nominal for _, nominal, _ in problem.ranges.values()]])
        if n_varied:
            low, _, high = np.array(list(problem.ranges.values()))[:n_varied].T
            signals = np.repeat(signals, 1 + _OTHER_SIGNALS, axis=0)
            signals[1:, :n_varied] = np.random.default_rng(0).uniform(low, high, (_OTHER_SIGNALS, n_varied))
        guessed_states = np.tile(box.nominal[: box.n_states], (len(signals), 1))
        guessed_inputs = np.tile(ports.inputs.physical(ports.inputs.middle), (len(signals), 1))
        find = cheapest_steady_states if is_auto else steady_states
        x, u = find(problem, guessed_states, guessed_inputs, signals)
        found = np.isfinite(x[:, 0])
        if not found[0]:
            raise ModelError('terminal="lqr" needs a steady state within the limits, and none was found')
        if problem.setpoint:
            _check_setpoint(problem, x[:1], u[:1], signals[:1])
        self._states, self._inputs = np.hstack([x, u])[found, : self._n], u[found]
        self._signals = signals[found]
        self._resting = np.append(~free_states(problem), np.ones(self._n - box.n_states, bool))
        self._scale = np.append(ports.observed.scale[: self._n], ports.inputs.scale)

    def _step(self, z: Floats) -> tuple[Floats, Floats, Floats, Bools]:
        """Return for rows of z the next δ, the cost, the limits' scaled excesses, and whether all hold."""
        problem, n = self._problem, self._n
        now, u = np.split(np.append(self._states[0], self._inputs[0]) + self._scale * z, [n], axis=1)
        now = np.hstack([now, np.repeat(self._signals[:1], len(z), axis=0)])
        with np.errstate(all="ignore"):
            taken = plant_of(problem).step(now, u)
        limits = problem.limits
        every_excess = limits.excesses(taken.states, taken.states, taken.constraints) / limits.scales
        excesses = every_excess[:, : limits.n_path]
        allowed = problem.ports.saturated(u, now[:, : len(problem.ports.observed)]) == u
        kept = (excesses <= 0).all(axis=1) & allowed.all(axis=1)
        following = (np.hstack([taken.states, u])[:, :n] - self._states[0]) / self._scale[:n]
        # A free state is taken to return at once, so that the law need not bring it to rest.
        return following * self._resting, taken.cost, excesses, kept

    def law(self) -> LocalLaw:
        """Return the law in the plant's units, or raise `ModelError` if the plant has none."""
        n, origin = self._n, np.zeros((1, len(self._scale)))
        slopes = jacobians(lambda z: np.column_stack(self._step(z)[:3]), origin)[0]
        of_dynamics, of_cost, of_limits = slopes[:n], slopes[n], slopes[n + 1 :]
        if not (np.isfinite(of_dynamics).all() and np.isfinite(of_cost).all()):
            raise ModelError(_NOT_SMOOTH)
        is_active = (self._step(origin)[2][0] > -_ACTIVE) & np.isfinite(of_limits).all(axis=1)
        prices, multipliers = self._prices(of_dynamics, of_cost, of_limits[is_active])

        def lagrangian(z: Floats) -> Floats:
            following, cost, excesses, _ = self._step(z)
            return np.asarray(cost + following @ prices + excesses[:, is_active] @ multipliers)

        root, gain = self._regulator(of_dynamics, self._hessian(lagrangian))
        shift, input_shift = self._shifts()
        anchors, anchor_inputs = self._anchors(gain)
        scale, input_scale = self._scale[:n], self._scale[n:]
        return LocalLaw(
            state=self._states[0],
            input=self._inputs[0],
            signals=self._signals[0],
            shift=shift,
            gain=input_scale[:, None] * gain / scale * self._resting,
            root=root / scale * self._resting,
            slope=prices / scale * self._resting,
            level=self._level(root, gain),
            imposed=False,
            anchors=anchors,
            anchor_inputs=anchor_inputs,
            input_shift=input_shift,
        )

    def _hessian(self, function: Callable[[Floats], Floats]) -> Floats:
        """Return the Hessian at the steady state, or raise `ModelError` if there is a kink."""
        origin = np.zeros((1, len(self._scale)))

        def differences(step: float) -> Floats:
            return np.asarray(jacobians(lambda z: jacobians(function, z, step)[:, 0], origin, step)[0])

        hessian = differences(_CURVATURE_STEP)
        allowed = _KINK_SHARE * np.abs(hessian).max() + _LEAST_CURVATURE * self._problem.scales.cost
        if not np.abs(hessian - differences(2 * _CURVATURE_STEP)).max() <= allowed:
            raise ModelError(_NOT_SMOOTH)
        return hessian

    def _regulator(self, dynamics: Floats, hessian: Floats) -> tuple[Floats, Floats]:
        """Return the Cholesky factor of P, and K. `dynamics` holds A and B side by side."""
        n = self._n
        # W is made positive definite, and scaled to a largest eigenvalue of 1.
        values, vectors = np.linalg.eigh((hessian + hessian.T) / 4)
        size = np.abs(values).max() or 1.0
        weights = vectors * np.maximum(values / size, _LEAST_CURVATURE) @ vectors.T
        weights = (weights + weights.T) / 2
        a, b = np.split(_DISCOUNT * dynamics, [n], axis=1)
        try:
            to_go = solve_discrete_are(a, b, weights[:n, :n], weights[n:, n:], s=weights[:n, n:])
            root = np.linalg.cholesky(size * to_go).T
        except np.linalg.LinAlgError:
            raise ModelError(
                'terminal="lqr" needs a plant that its inputs can stabilise at the steady state, '
                f"{self._problem.start_box.describe(self._states[0])}"
            ) from None
        return root, -np.linalg.solve(weights[n:, n:] + b.T @ to_go @ b, b.T @ to_go @ a + weights[n:, :n])

    def _shifts(self) -> list[Floats]:
        """Return how the steady state and its inputs move with each signal, by a least-squares fit."""
        steady = np.hstack([self._states, self._inputs])
        slopes = np.linalg.lstsq(self._signals - self._signals[0], steady - steady[0])[0].T
        was_varied = (self._signals != self._signals[0]).any(axis=0)
        return np.split(slopes * was_varied, [self._n])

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
        """Return the largest tried level of δᵀ P δ at which the law keeps the limits and stays within it."""
        directions = np.random.default_rng(0).normal(size=(_DIRECTIONS, self._n))
        directions = np.linalg.solve(root, (directions / np.linalg.norm(directions, axis=1)[:, None]).T).T
        level = 0.0
        for radius in _TRIED_SIZES / np.abs(directions).max():
            following, _, _, kept = self._step(radius * np.hstack([directions, directions @ gain.T]))
            stays_inside = np.linalg.norm(following @ root.T, axis=1) <= radius * (1 + _NEUTRAL_GROWTH)
            if not (kept & stays_inside).all():
                break
            level = radius**2
        return level

    def _anchors(self, gain: Floats) -> tuple[Floats, Floats]:
        """Return the observations at which a network is to equal the law, and the law's inputs there.

        They are the steady states, and a step to either side of the nominal one along each state.
        """
        n, n_seen = self._n, self._problem.n_seen_signals
        sides = np.diag(_ANCHOR_DISTANCE / np.maximum(1.0, np.abs(gain).max(axis=0)))
        sides = np.vstack([sides, -sides])
        steady = np.hstack([self._states, self._signals[:, :n_seen]])
        beside = steady[0] + np.pad(sides * self._scale[:n], ((0, 0), (0, n_seen)))
        inputs = np.vstack([self._inputs, self._inputs[0] + sides @ gain.T * self._scale[n:]])
        bounds = self._problem.ports.inputs
        return np.vstack([steady, beside]), np.clip(inputs, bounds.lower, bounds.upper)
