"""Newton's method for a batch of square systems, with no test that depends on their units.

Only z and the user's function are on the arguments' device. All the other tensors are on the CPU.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import ModelError
from ..solvers import Status
from ..solvers.arrays import Floats, unequal_steps
from ..solvers.check.evaluation import Bounds
from ..solvers.check.optimality import Judgement
from .core import Failure
from .transforms import as_array, linearised

Residuals = Callable[[Tensor], Tensor]

# From where an exponential is flat, a step can be 1e18 times too long.
_MOST_HALVINGS = 60
# By Armijo's rule, a step must gain this share of what it promises.
_SUFFICIENT_DECREASE = 1e-4
# A residual is put down to rounding only if the functions are nearly linear over this many steps.
_LINEAR_STEPS = 1e3
# Equations count as singular if their rounding could move the root by this share.
_UNDETERMINED = 0.01


class Roots(NamedTuple):
    z: Tensor
    #: The Jacobians at z, in float64.
    slopes: Tensor
    failures: dict[int, Failure]


class _Linearisation(NamedTuple):
    """The residuals and their Jacobians at z, in float64. Each has a first axis for the entries."""

    z: Tensor
    values: Tensor
    slopes: Tensor

    def spread(self, changes: Tensor) -> Tensor:
        """The most that the residuals move by."""
        return (self.slopes.abs() @ changes[..., None])[..., 0].nan_to_num(0.0, 0.0)


def find_roots(residuals: Residuals, z: Tensor, tol: float | None, max_iter: int) -> Roots:
    """With a line search for each entry. A `tol` on the residuals takes the place of the relative tests."""
    unsolved = torch.zeros(len(z), dtype=torch.bool, device="cpu")
    first = _newton(residuals, z, tol, max_iter, unsolved, weighs_rows=True)
    if not first.failures or z.shape[1] == 1:
        return first
    # A sum of squares has false minima, and with other weights it has them elsewhere.
    solved = ~unsolved
    solved[list(first.failures)] = False
    start = torch.where(solved[:, None].to(z.device), first.z, z)
    second = _newton(residuals, start, tol, max_iter, solved, weighs_rows=False)
    return second._replace(failures={entry: first.failures[entry] for entry in second.failures})


def _newton(
    residuals: Residuals, z: Tensor, tol: float | None, max_iter: int, solved: Tensor, weighs_rows: bool
) -> Roots:
    """Entries that are `solved` already stay where they are."""
    precision, tolerance = torch.finfo(z.dtype), 1e-10 if z.dtype == torch.float64 else 1e-5
    stuck, is_close, is_converging = solved.new_zeros(3, len(z))
    here = first = _linearised(residuals, z)
    extents, done, last_errors = here.z.abs(), solved.clone(), torch.zeros_like(here.z)
    sizes = extents
    for iteration in range(max_iter + 1):
        step, errors = _solved_and_errors(here.slopes, here.values)
        extents = extents.maximum(here.z.abs())
        # An unknown whose root is zero has no size of its own, but for what rounding leaves in it.
        least = (precision.eps**2 * extents).maximum(last_errors)
        sizes = torch.where(done[:, None], sizes, here.z.abs().maximum(least))
        terms = here.spread(sizes)
        was_close, is_close = is_close, _within(here.values, tolerance * terms)
        # No z in floating point can do better than its own rounding.
        done |= _within(here.values, 4 * precision.eps * terms)
        if tol is None:
            done |= is_close & (was_close | _within(step, tolerance * sizes))
        else:
            done |= _within(here.values, tol)
        # A function that fades away, as exp(−z) does, must not be followed until it underflows to zero.
        is_faded = _within(here.values, precision.tiny)
        reach = extents.maximum(step.abs()).maximum(errors / tolerance)
        weights = (1 / (here.spread(reach) + here.values.abs())).nan_to_num(0.0, 0.0)
        if (idle := done | stuck | is_faded).all() or iteration == max_iter:
            break
        z, lengths = _searched(residuals, z, here.values, step, weights if weighs_rows else 1.0, idle)
        stuck |= ~idle & (lengths == 0)
        is_converging = torch.where(idle, is_converging, lengths == 1)
        here, last_errors = _linearised(residuals, z), errors * (lengths == 1)[:, None]

    if tol is None:
        # A multiple root at zero is approached for ever, so it is measured by the way that led to it.
        sizes = torch.where((is_converging & ~done)[:, None], extents, sizes)
        if (unexplained := stuck & ~done & ~is_close).any():
            noisy = unexplained & is_rounding(residuals, z, here.values, step, weights)
            sizes = torch.where(noisy[:, None], sizes.maximum(2 * step.abs() / tolerance), sizes)
        done = _pass_the_check(here, sizes, tolerance)
    is_flat = ((first.values != 0) & ~first.slopes.any(dim=2)).any(dim=1)
    failures = {
        entry: _failure(here.values[entry], stuck[entry], is_faded[entry], is_flat[entry])
        for entry in np.flatnonzero(as_array(~done & ~solved)).tolist()
    }
    has_run_off = done & _has_run_off(first, here, sizes, precision.eps, tolerance)
    for entry in np.flatnonzero(as_array(has_run_off)).tolist():
        failures[entry] = Failure(Status.FAILED, "its equations are singular, and seem to have no solution")
    return Roots(z, here.slopes, failures)


def _has_run_off(
    first: _Linearisation, last: _Linearisation, sizes: Tensor, rounding: float, tolerance: float
) -> Tensor:
    """Whether z went so far along a null direction that rounding hides the equations' conflict."""
    given, terms = first.values.abs() + first.spread(first.z.abs()), last.spread(sizes)
    if (grown := (given > 0) & (rounding * terms > tolerance * given)).any():
        noise = torch.from_numpy(unequal_steps(rounding * as_array(terms).T).T)
        grown &= last.spread(solve_each(last.slopes, noise).abs()) > _UNDETERMINED * terms
    return grown.any(dim=1)


@torch.no_grad()
def _searched(
    residuals: Residuals, z: Tensor, values: Tensor, step: Tensor, weights: Tensor | float, idle: Tensor
) -> tuple[Tensor, Tensor]:
    """The next z, and the share of its step that each entry took to lower its weighted residuals."""
    merit, step = (weights * values).norm(dim=1), step.to(z)
    lengths = torch.zeros_like(merit)
    for length in 0.5 ** np.arange(_MOST_HALVINGS):
        trial = torch.where(idle[:, None].to(z.device), z, z - length * step)
        idle = idle | (trial == z).all(dim=1).cpu()
        if idle.all():
            break
        found = (weights * _double(residuals(trial))).norm(dim=1)
        better = ~idle & (found < (1 - _SUFFICIENT_DECREASE * length) * merit)
        z, idle = torch.where(better[:, None].to(z.device), trial, z), idle | better
        lengths[better] = length
        if idle.all():
            break
    return z, lengths


@torch.no_grad()
def is_rounding(residuals: Residuals, z: Tensor, values: Tensor, step: Tensor, weights: Tensor) -> Tensor:
    """Whether each entry's residuals are the rounding of terms that the Jacobian does not show.

    They then follow Newton's model far to both sides, so that there is a root between, but not close by.
    A function that has no root fails the first test, and one that jumps over zero fails the second.
    """

    def misfit(length: float) -> Tensor:
        found = _double(residuals(z - (length * step).to(z)))
        return (weights * (found - (1 - length) * values)).square().sum(dim=1).sqrt() / abs(length)

    merit: Tensor = (weights * values).norm(dim=1)
    is_linear = misfit(_LINEAR_STEPS).maximum(misfit(-_LINEAR_STEPS)) < 0.25 * merit
    return is_linear & (misfit(-0.25) > 0.1 * merit)


class _Tangent:
    """The `Evaluation` of some systems, as they are linearised. Other slopes would only excuse more."""

    objective = 0.0

    def __init__(self, here: _Linearisation) -> None:
        self.x, self.constraints, self._slopes = (
            as_array(here.z).T,
            as_array(here.values).T,
            as_array(here.slopes),
        )
        self.gradient, free = np.zeros(self.x.shape), np.full(self.x.shape, np.inf)
        self.nlp = Bounds(-free, free, self.gradient, self.gradient)

    def moved_to(self, x: Floats) -> _Tangent:
        return self

    def jacobian_transpose(self, y: Floats, absolute: bool = False) -> Floats:
        return np.asarray(np.vecmat(y.T, np.abs(self._slopes) if absolute else self._slopes)).T

    def term_sizes(self, sizes: Floats) -> Floats:
        terms: Floats = np.matvec(np.abs(self._slopes), sizes.T)
        return np.nan_to_num(terms.T, posinf=0.0)


@np.errstate(all="ignore")
def _pass_the_check(here: _Linearisation, sizes: Tensor, tolerance: float) -> Tensor:
    judgement = Judgement(
        _Tangent(here), None, as_array(sizes).T, tolerance, rounding=tolerance, doubts_units=False
    )
    return torch.from_numpy(judgement.errors().worst <= 1)


def _failure(values: Tensor, is_stuck: Tensor, is_faded: Tensor, starts_flat: Tensor) -> Failure:
    detail = f"its residual is {float(values.abs().max()):.3g}"
    if not values.isfinite().all():
        return Failure(Status.EVALUATION_ERROR, detail)
    if is_faded:
        return Failure(Status.FAILED, "its residual fades away without reaching a root")
    if is_stuck and starts_flat:
        return Failure(Status.FAILED, f"{detail}, and an equation has no slope at its start")
    return Failure(Status.FAILED if is_stuck else Status.ITERATION_LIMIT, detail)


def _within(values: Tensor, limits: Tensor | float) -> Tensor:
    return (values.abs() <= limits).all(dim=1)


def _double(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


def _linearised(residuals: Residuals, z: Tensor) -> _Linearisation:
    if (found := linearised(residuals, z, tracked=False)) is None:
        raise ModelError("The result of g does not depend on z")
    return _Linearisation(*map(_double, (z, *found)))


def solve_each(matrices: Tensor, vectors: Tensor) -> Tensor:
    """By least squares where a matrix is singular, and zero where it is not finite."""
    return _solved_and_errors(matrices, vectors)[0]


def _solved_and_errors(matrices: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The solutions, and how far off they were before their refinement."""
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrices)
    sides = vectors[..., None]
    solutions = torch.linalg.lu_solve(factors, pivots, sides)
    # One refinement makes up for pivots that the rows' units have misled (Skeel, 1980).
    errors = torch.linalg.lu_solve(factors, pivots, sides - matrices @ solutions)
    solutions += errors
    if (singular := ~solutions.isfinite().all(dim=(1, 2))).any():
        inverses = torch.linalg.pinv(matrices[singular].nan_to_num(0.0, 0.0, 0.0))
        solutions[singular], errors[singular] = inverses @ sides[singular].nan_to_num(0.0, 0.0, 0.0), 0.0
    return solutions[..., 0], errors[..., 0].abs()
