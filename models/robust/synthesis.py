"""Linear gains: robust LQR from a linear matrix inequality, and plain LQR."""

import warnings
from contextlib import suppress

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.bmat import bmat
from cvxpy.atoms.affine.trace import trace
from scipy.linalg import matrix_balance, solve_continuous_are, solve_continuous_lyapunov

from graphopt import ModelError

from .certificate import Certificate
from .system import Floats, System

# The optimum lies on the inequality's edge, and the solver may stop just outside. These keep it inside.
MARGINS = (1e-4, 1e-2, 1.0)


def synthesize(system: System) -> Certificate:
    """The robust LQR gain, with its checked certificate. Raises `ModelError` if none is found."""
    for units in np.ones(system.states), _balanced_units(system):
        outcomes = set()  # only a verdict in balanced units is trusted
        for margin in MARGINS:
            outcome = _solve(system, units, margin)
            if isinstance(outcome, Certificate):
                return outcome
            outcomes.add(outcome)
    if (mode := _stuck_mode(system)) is not None:
        raise ModelError(
            f"The plant cannot be stabilised at the rate alpha = {system.alpha:g}: "
            f"B has no effect on A's mode at {mode.real if mode.imag == 0 else mode:.4g}"
        )
    if outcomes & {cp.INFEASIBLE, cp.INFEASIBLE_INACCURATE}:
        raise ModelError(
            f"The plant cannot be stabilised at the rate alpha = {system.alpha:g} under every disturbance: "
            "the matrix inequality is infeasible. Reduce G, C, D or alpha"
        )
    raise ModelError(
        f"No certificate was found that holds (the solves ended as: {', '.join(sorted(outcomes))}). "
        "The disturbance may be too large to stabilise, or the states' units too unequal"
    )


def _solve(system: System, units: Floats, margin: float) -> Certificate | str:
    """A certificate or the reason for none. It is solved for x / units, with A, B and G of size about 1."""
    n, m = system.B.shape
    A, B, G = system.A * units / units[:, None], system.B / units[:, None], system.G / units[:, None]
    speed = max(_size(A), float(np.linalg.norm(G, 2) * np.linalg.norm(system.C * units, 2)), system.alpha)
    action_units = speed / np.array([_size(column) for column in B.T])
    reach = _size(G) / speed
    A, B, G = A / speed, B * action_units / speed, G / _size(G)
    C, D = reach * system.C * units, reach * system.D * action_units
    Q, R = system.Q * np.outer(units, units), system.R * np.outer(action_units, action_units)

    S, Y = cp.Variable((n, n), symmetric=True), cp.Variable((m, n))
    effort = cp.Variable((m, m), symmetric=True)
    drift, bound = A @ S + B @ Y, C @ S + D @ Y
    # The problem is homogeneous in S, Y and μ, so μ = 1 loses nothing.
    corner = drift + drift.T + system.alpha / speed * S + G @ G.T + margin * np.eye(n)
    cost = (trace(Q @ S) + trace(R @ effort)) / (np.trace(Q) + np.trace(R))
    problem = cp.Problem(
        # The second term bounds the gain when an action is almost free.
        cp.Minimize(cost + margin**2 * (trace(S) + trace(effort))),
        [bmat([[corner, bound.T], [bound, -np.eye(len(C))]]) << 0, bmat([[effort, Y], [Y.T, S]]) >> 0],
    )
    try:
        with warnings.catch_warnings():
            # The certificate's own check judges an inaccurate solution.
            warnings.filterwarnings("ignore", "Solution may be inaccurate")
            problem.solve(cp.CLARABEL)  # type: ignore[no-untyped-call]
    except cp.SolverError:
        return "solver failure"
    if S.value is None or Y.value is None:
        return str(problem.status)
    with suppress(ModelError, np.linalg.LinAlgError):
        P = np.linalg.inv(np.asarray(S.value, float))
        K = action_units[:, None] * (np.asarray(Y.value) @ P) / units
        return Certificate(system, P / np.outer(units, units), K, float(1 / (speed * reach**2)))
    return "failed check"


def _size(matrix: Floats) -> float:
    return float(np.linalg.norm(matrix, 2)) or 1.0


def _balanced_units(system: System) -> Floats:
    coupling = abs(system.A) + np.outer(abs(system.G).sum(axis=1), abs(system.C).sum(axis=0))
    return np.asarray(matrix_balance(coupling, permute=False)[1].diagonal(), float)


def _stuck_mode(system: System) -> complex | None:
    """A mode that is too slow and fails the Hautus test of controllability."""
    A, B = system.A / _size(system.A), system.B / _size(system.B)
    for mode in np.linalg.eigvals(system.A):
        pencil = np.hstack([A - mode / _size(system.A) * np.eye(len(A)), B])
        if mode.real >= -system.alpha / 2 and np.linalg.matrix_rank(pencil, 1e-10) < len(A):
            return complex(mode)
    return None


def lqr_gain(system: System) -> Floats:
    """The K of the best u = Kx when there is no disturbance."""
    try:
        riccati = solve_continuous_are(system.A, system.B, system.Q, system.R)
    except (np.linalg.LinAlgError, ValueError) as error:
        raise ModelError(f"The plant has no LQR gain. Does Q weigh every undamped mode? ({error})") from None
    return np.asarray(-np.linalg.solve(system.R, system.B.T @ riccati), float)


def cost_to_go(certificate: Certificate) -> Floats:
    """The W for which xᵀWx is the robust gain's cost from x with no disturbance, made positive definite."""
    system, K = certificate.system, certificate.K
    W = solve_continuous_lyapunov((system.A + system.B @ K).T, -system.Q - K.T @ system.R @ K)
    return np.asarray(W + 1e-9 * (np.trace(W) or 1.0) * np.eye(len(W)), float)
