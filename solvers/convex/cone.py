"""The nearest x to y with Fx + f in the second-order cone K, and the adjoint of that map.

At the solution, x − y − Fᵀw = 0 and w = Π(w − Fx − f), where Π projects onto K. An augmented Lagrangian comes
close from any start, even to the cone's apex, and Newton's method on those equations finishes.
"""

import math

import numpy as np

from ..arrays import Floats, Ints
from .codes import INFEASIBLE, NOT_FINITE, SOLVED, UNSOLVED
from .factors import kernel

_MOST_ROUNDS, _MOST_STEPS, _HIGHEST_PENALTY = 60, 50, 1e12


@kernel
def _onto_cone(v: Floats) -> tuple[Floats, Floats]:
    """Π(v), and its derivative."""
    size, radius = len(v), math.sqrt((v[1:] ** 2).sum())
    if radius <= -v[0]:
        return np.zeros(size), np.zeros((size, size))
    if radius <= v[0]:
        return v.copy(), np.eye(size)
    ray, ratio = v / radius, v[0] / radius
    ray[0] = 1.0
    slopes = np.outer(ray, ray) / 2
    for i in range(1, size):
        slopes[i, i] += (1 + ratio) / 2
        for j in range(1, size):
            slopes[i, j] -= (1 + ratio) / 2 * ray[i] * ray[j]
    return (v[0] + radius) / 2 * ray, slopes


@kernel
def _norm(v: Floats) -> float:
    return math.sqrt((v**2).sum())


@kernel
def _solved(matrix: Floats, rhs: Floats) -> Floats:
    """By least squares where it is singular, as when the multiplier at the apex is not unique."""
    return (
        np.linalg.lstsq(matrix, rhs, 1e-14)[0]
        if abs(np.linalg.det(matrix)) < 1e-10
        else np.linalg.solve(matrix, rhs)
    )


@kernel
def _linearised(F: Floats, slopes: Floats) -> Floats:
    """The derivative of the two equations by (x, w)."""
    size, n = F.shape
    matrix = np.eye(n + size)
    matrix[:n, n:], matrix[n:, :n] = -F.T, slopes @ F
    matrix[n:, n:] -= slopes
    return matrix


@kernel
def _is_on_boundary(v: Floats) -> bool:
    """Rounding in a large multiplier can hide from the equations that it is not."""
    return bool(abs(_norm(v[1:]) - v[0]) <= 1e-8 * max(1.0, v[0]))


@kernel
def _finished(F: Floats, f: Floats, x: Floats, w: Floats) -> bool:
    """Newton's method for y = 0. It changes x and w only if it converges."""
    n, trial, last = len(x), np.concatenate((x, w)), np.inf
    for _ in range(8):
        projected, slopes = _onto_cone(trial[n:] - F @ trial[:n] - f)
        residual = np.concatenate((trial[:n] - F.T @ trial[n:], trial[n:] - projected))
        error = _norm(residual) / (1 + _norm(trial[:n]) + 1e-3 * _norm(trial[n:]))
        if error <= 1e-12 and _is_on_boundary(F @ trial[:n] + f):
            x[:], w[:] = trial[:n], trial[n:]
            return True
        if not error < 0.5 * last:
            break
        trial, last = trial - _solved(_linearised(F, slopes), residual), error
    return False


@kernel
def _separates(F: Floats, f: Floats, w: Floats) -> bool:
    """Whether the part of w with Fᵀw = 0 is in the cone, and so proves that no x is feasible."""
    part = w - F @ np.linalg.lstsq(F, w, 1e-14)[0]
    return bool(f @ part < 0.5 * (f @ w) and _norm(part[1:]) <= (1 + 1e-6) * part[0])


@kernel
def _nearest_to_origin(F: Floats, f: Floats, x: Floats, w: Floats) -> int:
    """For F and f of length 1."""
    penalty = 10.0
    for _ in range(_MOST_ROUNDS):
        projected, slopes = _onto_cone(w - penalty * (F @ x + f))
        for _ in range(_MOST_STEPS):
            gradient = x - F.T @ projected
            if _norm(gradient) <= 1e-6 * _norm(x):
                break
            step, length = np.linalg.solve(np.eye(len(x)) + penalty * (F.T @ slopes @ F), gradient), 1.0
            merit = x @ x + projected @ projected / penalty
            while True:
                trial = x - length * step
                projected, slopes = _onto_cone(w - penalty * (F @ trial + f))
                if (
                    trial @ trial + projected @ projected / penalty
                    <= merit - 1e-4 * length * (gradient @ step)
                    or length < 1e-10
                ):
                    break
                length /= 2
            x[:] = trial
            if length < 1e-10:
                break
        w[:] = projected
        if _finished(F, f, x, w):
            return SOLVED
        if 1e6 * _norm(F.T @ w) < -(f @ w) and _separates(F, f, w):
            return INFEASIBLE
        penalty = min(10 * penalty, _HIGHEST_PENALTY)
    return UNSOLVED


@kernel
def project(y: Floats, F: Floats, f: Floats, batch: int) -> tuple[Ints, Floats, Floats]:
    """The codes, x and w. Each argument's first axis is as long as the batch, or 1."""
    codes, x, w = np.full(batch, SOLVED), np.zeros((batch, y.shape[1])), np.zeros((batch, f.shape[1]))
    for entry in range(batch):
        point, matrix = y[entry % len(y)], F[entry % len(F)]
        image = matrix @ point + f[entry % len(f)]
        size, distance = _norm(matrix.ravel()), _norm(image)
        if not math.isfinite(size + distance):
            codes[entry] = NOT_FINITE
        elif _norm(image[1:]) <= image[0]:
            x[entry] = point
        elif size == 0:
            codes[entry] = INFEASIBLE
        else:
            codes[entry] = _nearest_to_origin(matrix / size, image / distance, x[entry], w[entry])
            x[entry] = point + distance / size * x[entry]
            w[entry] *= distance / size**2
    return codes, x, w


@kernel
def adjoint(F: Floats, f: Floats, codes: Ints, x: Floats, w: Floats, of_x: Floats) -> tuple[Floats, Floats]:
    """The gradients by y and by f. That by F is (by f) xᵀ + w (by y)ᵀ."""
    n, of_y, of_f = x.shape[1], np.zeros(x.shape), np.zeros(w.shape)
    for entry in range(len(x)):
        if codes[entry] == SOLVED and not (w[entry].any() and math.isfinite(of_x[entry].sum())):
            of_y[entry] = of_x[entry]
        elif codes[entry] == SOLVED:
            matrix = F[entry % len(F)]
            size = _norm(matrix.ravel())
            slopes = _onto_cone(size**2 * w[entry] - matrix @ x[entry] - f[entry % len(f)])[1]
            transposed = _linearised(matrix / size, slopes).T.copy()
            solution = _solved(transposed, np.concatenate((of_x[entry], np.zeros(w.shape[1]))))
            of_y[entry], of_f[entry] = solution[:n], -(slopes @ solution[n:]) / size
    return of_y, of_f
