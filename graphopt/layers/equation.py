"""The root of a system of equations that is written in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import ModelError
from ..solvers.arrays import Floats
from .core import BatchedArguments, ImplicitLayer, OnFailure, Solved, implicit
from .per_thread import PerThread
from .roots import find_roots, solve_each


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

    #: The last call's roots, with NaN for the entries that had none.
    _last = PerThread[Tensor | None]()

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
        self._last = None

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
        if self.warm_start and (last := self._last) is not None and last.shape == z.shape:
            z = torch.where((last := last.to(z)).isnan(), z, last)

        def residuals(z: Tensor, x: Sequence[Any] = x) -> Tensor:
            found = self.g(given := z[0] if count is None else z, *x)
            if not isinstance(found, Tensor) or found.shape != given.shape:
                raise ModelError(
                    f"g must return a tensor of z's shape {tuple(given.shape)}, "
                    f"not {getattr(found, 'shape', found)}"
                )
            return found.reshape(z.shape)

        z, slopes, failures = find_roots(residuals, z.clone(), self.tol, self.max_iter)
        self._last = z.index_fill(0, z.new_tensor(list(failures), dtype=torch.long), torch.nan)

        def solve(_: list[Floats], __: int) -> Solved:
            def pullback(of_outputs: list[Floats], _: Sequence[bool]) -> list[Floats]:
                return [-solve_each(slopes.mT, torch.from_numpy(of_outputs[0])).numpy()]

            return Solved([z.cpu().double().numpy()], failures, pullback)

        # Only the residual's dependence on x is needed: dz = −(∂g/∂z)⁻¹ dg.
        values = _past_failures(residuals, z, x, list(failures)) if failures else residuals(z)
        return self._settled(*implicit(solve, [values], len(z), z.dtype), count is not None)[0]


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
