"""What lets a layer run under `torch.compile` and the transforms of `torch.func`.

A solver branches on its data, which neither a trace nor `vmap` can follow. So a layer hides from the
compiler, and turns the calls that `vmap` stands for into one larger batch. Gradients are left to `core`.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..solvers.arrays import Floats

#: Whether this code runs inside `grad`, `vmap` or another transform. PyTorch has no public name for it.
is_transformed: Callable[[], bool] = torch._C._are_functorch_transforms_active


def uncompiled[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make `torch.compile` end its graph at this function, and run it as it stands."""
    # This is `torch.compiler.disable`, less the seconds that importing the compiler would cost every user.
    hidden: Callable[P, R] = torch._disable_dynamo(function)  # type: ignore[attr-defined]

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (hidden if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    # The compiler counts its recompilations by code object, so the wrappers must not share theirs.
    call.__code__ = call.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    return call


def untransformed[R](function: Callable[..., R], *tensors: Tensor) -> R:
    """Call a function outside any transform, on the detached numbers of tensors that are not mapped."""
    detached = map(Tensor.detach, tensors)
    if not is_transformed():
        return function(*detached)
    results: list[R] = []
    _Untransformed.apply(lambda *plain: results.append(function(*plain)), *detached)
    return results[0]


class _Untransformed(torch.autograd.Function):
    """PyTorch leaves every transform before it calls a `forward`."""

    @staticmethod
    def forward(function: Callable[..., None], *tensors: Tensor) -> Tensor:
        function(*tensors)
        return torch.empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(*_: Any) -> Any:
        raise RuntimeError("A tensor that vmap maps has no single value to read")


def as_array(tensor: Tensor) -> NDArray[Any]:
    """Return a tensor's numbers in their own type. They may share its memory."""
    array: NDArray[Any] = untransformed(lambda plain: plain.cpu().numpy(), tensor)
    return array


def as_floats(tensor: Tensor) -> Floats:
    """Return a tensor's numbers in float64. They may share its memory."""
    array: Floats = untransformed(lambda plain: plain.cpu().double().numpy(), tensor)
    return array


def like(values: Any, other: Tensor) -> Tensor:
    """Return numbers as a tensor of another's type and device, as `new_tensor` does outside a transform."""
    return torch.as_tensor(values, dtype=other.dtype, device=other.device)


def _wrappers(tensor: Tensor) -> Iterator[Tensor]:
    """Each transform wraps a tensor once more. Their shapes and flags may be read, but not their values."""
    while (inner := torch.func.debug_unwrap(tensor, recurse=False)) is not tensor:
        yield tensor
        tensor = inner


def is_tracked(tensor: Tensor) -> bool:
    """Return whether autograd or any of the transforms wants a gradient by this tensor."""
    return torch.func.debug_unwrap(tensor).requires_grad or _is_tracked_by_transform(tensor)


def _is_tracked_by_transform(tensor: Tensor) -> bool:
    return any(wrapper.requires_grad for wrapper in _wrappers(tensor))


def is_mapped(tensor: Tensor) -> bool:
    """Return whether this tensor has a value for each of the calls that a `vmap` stands for."""
    return torch.func.debug_unwrap(tensor).ndim > tensor.ndim


def linearised(
    function: Callable[[Tensor], Tensor], z: Tensor, tracked: bool
) -> tuple[Tensor, Tensor] | None:
    """Return a function's values and its Jacobian for each entry, or None if it is seen not to depend on z.

    The entries are independent, so one backward pass gives a row of every Jacobian. If `tracked`, the
    Jacobians have gradients themselves.
    """

    def seeds(values: Tensor) -> Tensor:
        identity = torch.eye(values.shape[1], dtype=values.dtype, device=values.device)
        return identity[:, None].expand(-1, len(values), -1)

    if is_transformed():
        with torch.set_grad_enabled(tracked):
            values, pullback, *_ = torch.func.vjp(function, z)
            (rows,) = torch.vmap(pullback)(seeds(values))
    else:
        # `torch.func` would refuse some functions that plain autograd takes.
        with torch.enable_grad(), _outside_checkpoint():
            values = function(z := z if tracked else z.detach().clone().requires_grad_())
            if not values.requires_grad:
                return None
            (rows,) = torch.autograd.grad(
                values, z, seeds(values), create_graph=tracked, is_grads_batched=True
            )
    return values, rows.transpose(0, 1)


def _outside_checkpoint() -> AbstractContextManager[Any]:
    """Keep the tensors that autograd saves, or a backward pass within a layer would run the layer again."""
    # `torch.func` refuses any hooks, so none are set unless they replace some.
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


class MappedCalls:
    """The calls that `vmap` stands for, where it maps any of some tensors. Outside it there is just one.

    Their batches are folded into one, call after call, and the results are unfolded again.
    """

    def __init__(self, tensors: Iterable[Any] = ()) -> None:
        #: A scalar that every `vmap` in question maps, and no other.
        self._marker: Tensor | None = None
        self.count = 1
        if is_transformed() and (mapped := [t for t in tensors if isinstance(t, Tensor) and is_mapped(t)]):
            self._marker = torch.stack([tensor.new_zeros((), dtype=torch.uint8) for tensor in mapped]).sum()
            self.count = torch.func.debug_unwrap(self._marker).numel()

    def __bool__(self) -> bool:
        """A layer keeps the calls of its last use, but they end with their `vmap`."""
        return self._marker is not None and is_transformed()

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedCalls, ()

    def fold(self, rows: Tensor) -> Tensor:
        """Return the rows of all the calls, as a tensor that is no longer mapped."""
        return _Fold.apply(rows, self._marker, 0) if self else rows

    def fold_argument(self, rows: Tensor, size: int) -> Tensor:
        """Fold an argument of `size` rows, or of one that they share. All the calls may share it too."""
        # Under vmap(grad(...)), each call has its own gradient by an argument that they share.
        if not self or (len(rows) == 1 and not is_mapped(rows) and not _is_tracked_by_transform(rows)):
            return rows
        return self.fold(rows.expand(size, *rows.shape[1:]))

    def unfold(self, rows: Tensor) -> Tensor:
        """Give each call its own rows again."""
        return _Unfold.apply(rows, self._marker, 0) if self else rows


class _Regrouping(torch.autograd.Function):
    """This moves no number. All its work is in its rule for `vmap`, which sees the mapped axis."""

    @staticmethod
    def forward(rows: Tensor, marker: Tensor, axis: int) -> Tensor:
        return rows.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
        _, marker, ctx.axis = inputs
        ctx.save_for_backward(marker)


class _Fold(_Regrouping):
    """This merges the axes that the marker has into the rows' `axis`."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, rows: Tensor, marker: Tensor, axis: int) -> tuple[Tensor, int | None]:
        of_rows, of_marker, _ = in_dims
        if of_marker is None:
            # Another vmap, such as the one with which `jacrev` makes many backward passes, keeps its axis.
            return _Fold.apply(rows.movedim(of_rows, 0), marker, axis + 1), 0
        if of_rows is None:
            rows, of_rows = rows.expand(info.batch_size, *rows.shape), 0
        return _Fold.apply(rows.movedim(of_rows, axis).flatten(axis, axis + 1), marker.sum(), axis), None

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Unfold.apply(gradient, *ctx.saved_tensors, ctx.axis), None, None


class _Unfold(_Regrouping):
    """This is both the inverse and the adjoint of `_Fold`."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, rows: Tensor, marker: Tensor, axis: int) -> tuple[Tensor, int]:
        of_rows, of_marker, _ = in_dims
        if of_marker is None:
            return _Unfold.apply(rows.movedim(of_rows, 0), marker, axis + 1), 0
        rows = _Unfold.apply(rows, marker.sum(), axis)
        return rows.unflatten(axis, (info.batch_size, rows.shape[axis] // info.batch_size)), axis

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Fold.apply(gradient, *ctx.saved_tensors, ctx.axis), None, None
