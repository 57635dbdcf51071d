"""Completing a partial answer through equalities, and the constraints' slopes along them.

Both ways solve one square system for the whole of y: the equalities, and then y[given] = values.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..errors import ModelError
from ..solvers import Status
from ..solvers.arrays import Floats, Ints, unequal_steps
from ..solvers.check.optimality import allowed_violations
from ..solvers.linear.lu import FixedPivotLU, SparseRows
from .core import Failure, Solved, implicit
from .equation import EquationLayer
from .roots import is_rounding
from .transforms import as_array, as_floats, is_tracked, like, linearised

Function = Callable[[Tensor, Tensor], Tensor]

#: Newton's method has no line search here, so what takes longer is not converging.
_MOST_ITERATIONS = 30
#: Factors are used again while a step leaves less than this share of the residual.
_CONTRACTION = 0.1
#: The residual that counts as zero by default, relative to an equality's terms.
_TOLERANCE = 1e-9
#: A row's terms may each have been rounded this many times.
_ROUNDINGS = 16


class SparseJacobian(NamedTuple):
    """The Jacobian by y of a `DC3Layer`'s equalities or inequalities, as its entries' places and values.

    `values(y, x)` has the shape (batch, entries), and entries that repeat are summed.
    """

    rows: ArrayLike
    columns: ArrayLike
    values: Function


class CompletionTangent(Protocol):
    """A batch, linearised. Each method is for some of its entries."""

    def rows(self, entries: Tensor, chosen: Tensor) -> Tensor:
        """The slopes of the chosen limits by the partial answer, and zeros for a -1."""

    def moves(self, entries: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Of y and of all the limits, for steps of the partial answer. They only guide the search."""

    def term_sizes(self, sizes: Floats) -> Floats:
        """How large the limits' terms are in all the entries, for a y of these sizes."""


def allowed_misses(terms: Floats, tolerance: float, dtype: torch.dtype) -> Floats:
    """By how much rows with terms of these sizes may be missed, in this type."""
    return allowed_violations(
        np.nan_to_num(terms, posinf=0.0), tolerance, _ROUNDINGS * torch.finfo(dtype).eps
    )


def limit_sizes(tangent: CompletionTangent, y: Tensor, sizes: Floats, places: Ints) -> Floats:
    """How large the limits' terms are. A variable near zero is as large as the partial answer can make it."""
    sizes = np.maximum(np.abs(as_floats(y)), sizes)
    steps = like(unequal_steps(sizes[:, places].T).T, y)
    moves = tangent.moves(torch.arange(len(y), device=y.device), steps)[0]
    return tangent.term_sizes(np.fmax(sizes, np.abs(as_floats(moves))))


class ConstraintFunctions(NamedTuple):
    """These are the constraints that a completion must meet, and the variables that it is given."""

    equalities: Function
    inequalities: Function
    #: The variables of the partial answer, and then those that never move.
    given: Ints
    n_partial: int
    #: The finite bounds, as signs * y[bounded] ≤ bounds.
    bounded: Ints
    signs: Floats
    bounds: Floats

    def residuals(self, y: Tensor, values: Tensor, x: Tensor) -> Tensor:
        return torch.hstack([self.equalities(y, x), y[:, self.given] - values])

    def limits(self, y: Tensor, x: Tensor) -> Tensor:
        """The inequalities, and then the bounds."""
        beyond = y[:, self.bounded] * like(self.signs, y) - like(self.bounds, y)
        return torch.hstack([self.inequalities(y, x), beyond])

    def sides(self, steps: Tensor, size: int) -> Tensor:
        return torch.nn.functional.pad(steps, (size - len(self.given), len(self.given) - self.n_partial))


class DenseCompletion:
    """With Jacobians from autograd, which have derivatives themselves."""

    def __init__(self, system: ConstraintFunctions, size: int) -> None:
        self.system, self._root = system, EquationLayer(system.residuals, size, "mask")

    def complete(
        self, start: Tensor, values: Tensor, x: Tensor, tol: float | None, near: Any = None
    ) -> tuple[Tensor, dict[int, Failure]]:
        """To the tolerance of an `EquationLayer`."""
        y = self._root(values, x, start=start)
        statuses = enumerate(self._root.statuses)
        return y, {entry: Failure(status) for entry, status in statuses if status is not Status.OPTIMAL}

    def tangent(self, y: Tensor, x: Tensor) -> CompletionTangent:
        system, tracked = self.system, torch.is_grad_enabled() and is_tracked(y)

        def constraints(y: Tensor) -> Tensor:
            return torch.hstack([system.residuals(y, y.new_zeros(()), x), system.limits(y, x)])

        with torch.inference_mode(False):
            x = x.clone()
            found = linearised(constraints, y, tracked)
        assert found is not None, "the residuals include y[given]"
        slopes, size = found[1], y.shape[1]
        sides = system.sides(torch.eye(system.n_partial, dtype=y.dtype, device=y.device), size).T
        of_y = torch.linalg.solve_ex(slopes[:, :size], sides.expand(len(y), -1, -1))[0]
        return _DenseTangent(of_y, slopes[:, size:] @ of_y, slopes[:, size:].detach())


class _DenseTangent(NamedTuple):
    """These dense Jacobians say how y and the inequalities move with the partial answer."""

    of_y: Tensor
    of_limits: Tensor
    #: Of the limits, by y.
    slopes: Tensor

    def rows(self, entries: Tensor, chosen: Tensor) -> Tensor:
        return torch.where(chosen[..., None] >= 0, self.of_limits[entries[:, None], chosen], 0.0)

    def moves(self, entries: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        of_y, of_limits = ((slopes[entries] @ steps[..., None])[..., 0] for slopes in self[:2])
        return of_y, of_limits

    def term_sizes(self, sizes: Floats) -> Floats:
        return np.asarray(np.matvec(np.abs(as_floats(self.slopes)), sizes))


class SparseCompletion:
    """With the user's Jacobians, which count as constants in a backward pass."""

    def __init__(
        self,
        system: ConstraintFunctions,
        start: Tensor,
        x: Tensor,
        jacobians: Sequence[SparseJacobian],
        n_limits: int,
    ) -> None:
        self.system, self._jacobians, size = system, jacobians, start.shape[1]
        n_equal, n_unequal = size - len(system.given), n_limits - len(system.bounded)
        (rows, columns), (limit_rows, limit_columns) = (
            _pattern(jacobian, (count, size), start, x)
            for jacobian, count in zip(jacobians, (n_equal, n_unequal), strict=True)
        )
        self._ones = np.ones(len(system.given))
        try:
            self.lu = FixedPivotLU(
                np.append(rows, np.arange(n_equal, size)),
                np.append(columns, system.given),
                np.append(np.nan_to_num(as_floats(jacobians[0].values(start, x))), self._ones),
                size,
            )
        except np.linalg.LinAlgError:
            raise ModelError("At `start`, the equalities do not determine the other variables") from None
        self._equalities = SparseRows.of(rows, columns, n_equal)
        limit_rows = np.append(limit_rows, np.arange(n_unequal, n_limits))
        self.limits = SparseRows.of(limit_rows, np.append(limit_columns, system.bounded), n_limits)

    def _slopes(self, y: Tensor, x: Tensor) -> Floats:
        return as_floats(self._jacobians[0].values(y.detach(), x.detach()))

    def _factor(self, slopes: Floats, factors: Floats | None = None, entries: Any = None) -> Floats:
        if factors is None:
            factors, entries = self.lu.allocate(len(slopes)), np.arange(len(slopes))
        self.lu.factor(factors, entries, slopes, self._ones)
        return factors

    def complete(
        self, start: Tensor, values: Tensor, x: Tensor, tol: float | None, near: Any = None
    ) -> tuple[Tensor, dict[int, Failure]]:
        """The factors of `near`, a tangent, serve for the first steps and are then spent.

        Without a `tol` on the residuals, each is judged against its own terms.
        """
        with torch.no_grad():
            factors = self._factor(self._slopes(start, x)) if near is None else near.factors
            tol = None if tol is None else max(tol, 100 * torch.finfo(start.dtype).eps)
            y, failures = self._newton(start.clone(), values, x, factors, tol)
            y[list(failures)] = start[list(failures)]
        if not torch.is_grad_enabled() or not is_tracked(residuals := self.system.residuals(y, values, x)):
            return y, failures
        slopes = self._slopes(y, x)

        def pullback(of_outputs: list[Floats], _: Sequence[bool]) -> list[Floats]:
            factors = self._factor(slopes)
            found = -self.lu.solve(factors, np.arange(len(slopes)), of_outputs[0], transposed=True)
            found[list(failures)] = 0.0
            return [found]

        solved = Solved([as_floats(y)], failures, pullback)
        return implicit(lambda *_: solved, [residuals], len(y), y.dtype)[0][0], failures

    def _newton(
        self, y: Tensor, values: Tensor, x: Tensor, factors: Floats, tol: float | None
    ) -> tuple[Tensor, dict[int, Failure]]:
        entries, errors, failures = np.arange(len(y)), np.full(len(y), np.inf), {}
        start = np.abs(as_floats(y))
        for iteration in range(_MOST_ITERATIONS + 1):
            residuals = as_floats(self.system.residuals(y[entries], values[entries], x[entries]))
            allowed = tol or self._allowed(y[entries], x[entries], start[entries])
            earlier, errors = errors, _largest_ratios(residuals, allowed)
            finite = np.isfinite(residuals).all(axis=1)
            for entry in entries[~finite].tolist():
                failures[entry] = Failure(Status.EVALUATION_ERROR)
            going = finite & (errors > 1)
            stale = entries[going & (errors > _CONTRACTION * earlier)]
            entries, errors, residuals = entries[going], errors[going], residuals[going]
            if not len(entries):
                return y, failures
            if len(stale):
                self._factor(self._slopes(y[stale], x[stale]), factors, stale)
            steps = self.lu.solve(factors, entries, residuals)
            if iteration < _MOST_ITERATIONS:
                y[entries] -= like(steps, y)
                # The solve's rounding must not move what is given, least of all from zero.
                y[:, self.system.given] = values
        unmet = np.ones(len(entries), bool)
        if isinstance(allowed, np.ndarray):
            weights = np.where(
                np.abs(residuals) > allowed[going], 1 / np.maximum(np.abs(residuals), 1e-300), 0.0
            )
            function = partial(self.system.residuals, values=values[entries], x=x[entries])
            unmet = ~as_array(
                is_rounding(function, y[entries], *map(torch.from_numpy, (residuals, steps, weights)))
            )
        for entry, error in zip(entries[unmet].tolist(), np.abs(residuals[unmet]).max(axis=1), strict=True):
            failures[entry] = Failure(Status.ITERATION_LIMIT, f"its residual is {error:.3g}")
        return y, failures

    def _allowed(self, y: Tensor, x: Tensor, start: Floats) -> Floats:
        """The residuals that count as zero."""
        sizes, slopes = np.maximum(np.abs(as_floats(y)), start), np.abs(self._slopes(y, x))
        terms = self._equalities.times(slopes, np.arange(len(y)), sizes)
        return allowed_misses(np.hstack([terms, sizes[:, self.system.given]]), _TOLERANCE, y.dtype)

    def tangent(self, y: Tensor, x: Tensor) -> CompletionTangent:
        slopes = as_floats(self._jacobians[1].values(y.detach(), x.detach()))
        signs = np.broadcast_to(self.system.signs, (len(y), len(self.system.signs)))
        return _SparseTangent(self, self._factor(self._slopes(y, x)), np.hstack([slopes, signs]), y)


class _SparseTangent(NamedTuple):
    """This gives the products of `_DenseTangent` from sparse LU factors, without forming the Jacobians."""

    owner: SparseCompletion
    factors: Floats
    slopes: Floats
    y: Tensor

    def rows(self, entries: Tensor, chosen: Tensor) -> Tensor:
        owner, places = self.owner, as_array(entries)
        wanted = self.y.shape[1] - len(owner.system.given) + np.arange(owner.system.n_partial)
        found = owner.lu.divide_rows(
            self.factors, places, owner.limits, self.slopes, as_array(chosen), wanted
        )
        return like(found, self.y)

    def moves(self, entries: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        owner, places = self.owner, as_array(entries)
        of_y = owner.lu.solve(self.factors, places, as_floats(owner.system.sides(steps, self.y.shape[1])))
        return like(of_y, steps), like(owner.limits.times(self.slopes, places, of_y), steps)

    def term_sizes(self, sizes: Floats) -> Floats:
        return self.owner.limits.times(np.abs(self.slopes), np.arange(len(sizes)), sizes)


@np.errstate(all="ignore")
def _largest_ratios(residuals: Floats, allowed: Floats | float) -> Floats:
    return np.asarray(np.where(residuals == 0, 0.0, np.abs(residuals) / allowed).max(axis=1))


def _pattern(jacobian: SparseJacobian, shape: tuple[int, int], y: Tensor, x: Tensor) -> Ints:
    rows, columns = (np.asarray(indices, int) for indices in jacobian[:2])
    found = tuple(jacobian.values(y, x).shape)
    if not (1, *rows.shape) == (1, *columns.shape) == found:
        raise ModelError(
            f"A Jacobian has {rows.size} rows and {columns.size} columns, and values of the shape {found}"
        )
    pattern = np.array([rows, columns])
    if ((pattern < 0) | (pattern >= np.array(shape)[:, None])).any():
        raise ModelError(f"A Jacobian has an entry outside its shape {shape}")
    return pattern
