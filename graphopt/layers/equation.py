"""The root of a system of equations that is written in PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import ModelError
from ..solvers.arrays import Floats
from .arguments import BatchedArguments
from .core import ImplicitLayer, OnFailure, Solved, implicit
from .per_thread import PerThread
from .precision import refuse_half, without_autocast
from .roots import find_roots, solve_each
from .transforms import MappedCalls, as_floats, is_mapped, is_transformed, like, uncompiled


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
    _last = PerThread[Floats | None]()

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

    @uncompiled
    @without_autocast
    def forward(self, *x: Any, start: Any = None) -> Tensor:
        """Return the root of each entry. The batch is the first axis of `start`, or of the first x with two.

        Args:
            x: The further arguments of g.
            start: Where Newton's method starts. It is zero by default.

        Raises:
            LayerError: If an entry has no solution, unless failures are masked.
            ModelError: If the shapes do not agree.
        """
        tensors = [item for item in (start, *x) if isinstance(item, Tensor) and item.is_floating_point()]
        widest = max(tensors, key=lambda item: item.dtype.itemsize, default=torch.empty(0))
        refuse_half(widest.dtype)
        start = (
            torch.zeros(self.size, dtype=widest.dtype, device=widest.device)
            if start is None
            else torch.as_tensor(start, dtype=widest.dtype, device=widest.device)
        )
        if torch.is_inference_mode_enabled():
            # The Jacobians need autograd, which refuses tensors that were made in that mode.
            with torch.inference_mode(False), torch.no_grad():
                return self.forward(
                    *(item.clone() if isinstance(item, Tensor) else item for item in x), start=start.clone()
                )
        BatchedArguments({"start": (start, (self.size,))})
        count = next((len(item) for item in (start, *tensors) if item.ndim > 1), None)
        z = start.detach().expand(1 if count is None else count, self.size)

        def of_one_call(z: Tensor, x: Sequence[Any]) -> Tensor:
            found = self.g(given := z[0] if count is None else z, *x)
            if not isinstance(found, Tensor) or found.shape != given.shape:
                raise ModelError(
                    f"g must return a tensor of z's shape {tuple(given.shape)}, "
                    f"not {getattr(found, 'shape', found)}"
                )
            return found.reshape(z.shape)

        # Only g's result shows whether vmap maps its parameters.
        calls = MappedCalls([z, *x, of_one_call(z, x)] if is_transformed() else [])

        def residuals(z: Tensor, x: Sequence[Any] = x) -> Tensor:
            return calls.fold(of_one_call(calls.unfold(z), x))

        z = calls.fold(z)
        if self.warm_start and (last := self._last) is not None and last.shape == z.shape:
            z = torch.where((roots := like(last, z)).isnan(), z, roots)
        z, slopes, failures = find_roots(residuals, z.clone(), self.tol, self.max_iter)
        solved = Solved([as_floats(z)], failures, partial(_pullback, as_floats(slopes)))
        self._last = np.where(np.isin(np.arange(len(z)), list(failures))[:, None], np.nan, solved.outputs[0])
        # Only the residual's dependence on x is needed: dz = −(∂g/∂z)⁻¹ dg.
        values = _past_failures(residuals, z, x, list(failures), calls) if failures else residuals(z)
        outputs, failures = implicit(lambda *_: solved, [values], len(z), z.dtype)
        return self._settled(outputs, failures, count is not None, calls)[0]


def _pullback(slopes: Floats, of_outputs: list[Floats], _: Sequence[bool]) -> list[Floats]:
    return [-solve_each(torch.from_numpy(slopes).mT, torch.from_numpy(of_outputs[0])).numpy()]


def _past_failures(
    residuals: Callable[..., Tensor], z: Tensor, x: Sequence[Any], failed: list[int], calls: MappedCalls
) -> Tensor:
    """The residuals with a solved entry in place of each failed one, whose NaN would spoil gradients."""
    values, rows, size = residuals(z), np.arange(len(z)), len(z) // calls.count
    if not len(solved := np.setdiff1d(rows, failed)):
        return torch.zeros_like(values, requires_grad=values.requires_grad)
    rows[failed], x = solved[0], list(x)
    # Under vmap, a call with no solved entry may owe that to an argument that its entries share.
    donors = np.where(np.isin(every := np.arange(calls.count), solved // size), every, solved[0] // size)
    for place, item in enumerate(x):
        if not isinstance(item, Tensor):
            continue
        if is_mapped(item):
            x[place] = item = calls.unfold(calls.fold(item[None])[donors])[0]
        if item.shape[:1] == (size,):
            x[place] = calls.unfold(calls.fold(item)[rows])
            # A shared argument may have the batch's length by chance.
            if not torch.equal(residuals(z, x)[solved], values[solved]):
                x[place] = item
    return residuals(z[rows], x)
