"""The root of a system of equations that is written in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import ModelError
from ..solvers import Status
from ..solvers.arrays import Floats
from .core import BatchedArguments, Failure, ImplicitLayer, OnFailure, Solved, implicit

_MOST_HALVINGS = 30


class EquationLayer(ImplicitLayer):
    """The z with `g(z, *x) = 0`, by Newton's method with a line search for each entry.

    Gradients reach x, and any parameters that g uses.

    Args:
        g: Takes z of the shape (batch, size), or (size,) if nothing is batched, and returns that shape.
            Row i of its result may depend on no other row of z.
        size: The number of unknowns.
        on_failure: As for every layer: "raise" or "mask".
        tol: The largest residual. By default the roots are as accurate as their type allows.
        max_iter: The most steps.
        warm_start: Start from the last call's roots.
    """

    def __init__(
        self,
        g: Callable[..., Tensor],
        size: int,
        on_failure: OnFailure = "raise",
        *,
        tol: float | None = None,
        max_iter: int = 100,
        warm_start: bool = False,
    ) -> None:
        super().__init__(on_failure)
        self.g, self.size, self.tol, self.max_iter, self.warm_start = g, size, tol, max_iter, warm_start
        self._last: Tensor | None = None

    def forward(self, *x: Any, start: Any = None) -> Tensor:
        """The batch is the first axis of `start`, which is zero by default, or of the first x with two."""
        tensors = [item for item in (start, *x) if isinstance(item, Tensor) and item.is_floating_point()]
        like = max(tensors, key=lambda item: item.dtype.itemsize, default=torch.empty(0))
        start = (
            like.new_zeros(self.size)
            if start is None
            else torch.as_tensor(start, dtype=like.dtype, device=like.device)
        )
        if torch.is_inference_mode_enabled():
            # The Jacobians need autograd, which refuses tensors that were made in that mode.
            with torch.inference_mode(False), torch.no_grad():
                return self.forward(
                    *(item.clone() if isinstance(item, Tensor) else item for item in x), start=start.clone()
                )
        batch = BatchedArguments({"start": (start, (self.size,))})
        count = next((len(item) for item in (start, *tensors) if item.ndim > 1), None)
        z = batch.tensors[0].detach().expand(1 if count is None else count, self.size)
        if self.warm_start and self._last is not None and self._last.shape == z.shape:
            z = torch.where(self.solved[:, None], self._last.to(z), z)

        def residuals(z: Tensor, x: Sequence[Any] = x) -> Tensor:
            found = self.g(given := z[0] if count is None else z, *x)
            if not isinstance(found, Tensor) or found.shape != given.shape:
                raise ModelError(
                    f"g must return a tensor of z's shape {tuple(given.shape)}, "
                    f"not {getattr(found, 'shape', found)}"
                )
            return found.reshape(z.shape)

        z, slopes, failures = self._newton(residuals, z.clone())
        self._last = z

        def solve(_: list[Floats], __: int) -> Solved:
            def pullback(of_outputs: list[Floats], _: Sequence[bool]) -> list[Floats]:
                return [-_steps(slopes.mT, torch.from_numpy(of_outputs[0])).numpy()]

            return Solved([z.cpu().double().numpy()], failures, pullback)

        # Only the residual's dependence on x is needed: dz = −(∂g/∂z)⁻¹ dg.
        values = _past_failures(residuals, z, x, list(failures)) if failures else residuals(z)
        return self._settled(*implicit(solve, [values], len(z), z.dtype), count is not None)[0]

    def _newton(
        self, residuals: Callable[[Tensor], Tensor], z: Tensor
    ) -> tuple[Tensor, Tensor, dict[int, Failure]]:
        """The roots, and the derivatives there."""
        rounding, tol = torch.finfo(z.dtype).eps, self.tol or (1e-10 if z.dtype == torch.float64 else 1e-5)
        stuck = torch.zeros(len(z), dtype=torch.bool, device=z.device)
        for iteration in range(self.max_iter + 1):
            values, slopes = _linearised(residuals, z)
            step, merit = _steps(slopes, values.cpu().double()).to(z.dtype).to(z.device), values.norm(dim=1)
            # No z in floating point can do better than its own rounding.
            done = _within(values, 4 * rounding * _spread(slopes, z.abs()))
            small = _within(values, tol)
            done |= small & (self.tol is not None or _within(step, tol * z.abs().amax(dim=1, keepdim=True)))
            if (idle := done | stuck).all() or iteration == self.max_iter:
                break
            with torch.no_grad():
                for length in 0.5 ** np.arange(_MOST_HALVINGS):
                    trial = torch.where(idle[:, None], z, z - length * step)
                    better = ~idle & (residuals(trial).norm(dim=1) < (1 - 1e-4 * length) * merit)
                    z, idle = torch.where(better[:, None], trial, z), idle | better
                    if idle.all():
                        break
            stuck |= ~idle
        if self.tol is None:
            # Rounding in the terms of g, whose sizes are not known, can end the search a little early.
            done |= small | (stuck & _within(values, tol * _spread(slopes, z.abs().clamp(min=1))))
        failures = {}
        for entry in (~done).nonzero()[:, 0].tolist():
            error = float(values[entry].abs().max())
            status = Status.FAILED if stuck[entry] else Status.ITERATION_LIMIT
            failures[entry] = Failure(
                status if np.isfinite(error) else Status.EVALUATION_ERROR, f"its residual is {error:.3g}"
            )
        return z, slopes, failures


def _within(values: Tensor, limits: Tensor | float) -> Tensor:
    return (values.abs() <= limits).all(dim=1)


def _spread(slopes: Tensor, changes: Tensor) -> Tensor:
    """The most that the residuals move by."""
    return (
        (slopes.abs() @ changes.cpu().double()[..., None])[..., 0]
        .nan_to_num(0.0, 0.0)
        .to(changes.dtype)
        .to(changes.device)
    )


def _past_failures(
    residuals: Callable[..., Tensor], z: Tensor, x: Sequence[Any], failed: list[int]
) -> Tensor:
    """The residuals with a solved entry in place of each failed one, whose NaN would spoil gradients."""
    values, rows = residuals(z), torch.arange(len(z))
    if not (solved := sorted(set(range(len(z))).difference(failed))):
        return values.detach().requires_grad_(values.requires_grad)
    rows[failed], x = solved[0], list(x)
    for place, item in enumerate(x):
        if isinstance(item, Tensor) and item.shape[:1] == z.shape[:1]:
            x[place] = item[rows]
            # A shared argument may have the batch's length by chance.
            if not torch.equal(residuals(z, x)[solved], values[solved]):
                x[place] = item
    return residuals(z[rows], x)


def _linearised(residuals: Callable[[Tensor], Tensor], z: Tensor) -> tuple[Tensor, Tensor]:
    """The entries are independent, so one backward pass gives a row of every Jacobian, in float64."""
    with torch.enable_grad():
        values = residuals(z := z.clone().requires_grad_())
        if not values.requires_grad:
            raise ModelError("The result of g does not depend on z")
        seeds = torch.eye(z.shape[1], dtype=values.dtype, device=z.device)[:, None].expand(-1, len(z), -1)
        (rows,) = torch.autograd.grad(values, z, seeds, is_grads_batched=True)
    return values.detach(), rows.transpose(0, 1).cpu().double()


def _steps(matrices: Tensor, vectors: Tensor) -> Tensor:
    """By least squares where a matrix is singular, and zero where it is not finite."""
    solutions = torch.linalg.solve_ex(matrices, vectors)[0]
    if (singular := ~solutions.isfinite().all(dim=1)).any():
        inverses = torch.linalg.pinv(matrices[singular].nan_to_num(0.0, 0.0, 0.0))
        solutions[singular] = (inverses @ vectors[singular].nan_to_num(0.0, 0.0, 0.0)[..., None])[..., 0]
    result: Tensor = solutions
    return result
