"""What all the layers share: batching, types and devices, failures, and the tie to autograd.

A layer supplies a function on float64 arrays that solves a batch, and that returns the pullback which the
implicit function theorem gives at those solutions.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from scipy.sparse import coo_array, issparse
from torch import Tensor

from ..errors import ModelError, SolveError
from ..solvers import Status
from ..solvers.arrays import Floats, Ints
from ..solvers.convex import codes
from ..solvers.interface import SOLVED
from .per_thread import PerThread

OnFailure = Literal["raise", "mask"]
#: A name for each axis of one entry, or its length.
Axes = tuple[str | int, ...]

_OF_CODES = {
    codes.SOLVED: (Status.OPTIMAL, ""),
    codes.INFEASIBLE: (Status.INFEASIBLE, ""),
    codes.UNSOLVED: (Status.FAILED, ""),
    codes.NOT_CONVEX: (Status.FAILED, "Q is not positive semidefinite"),
    codes.NOT_FINITE: (Status.EVALUATION_ERROR, "its data has NaN or infinity"),
}
_MOST_NAMED = 5


class Failure(NamedTuple):
    """This says why one entry of a batch is not optimal. One that is "acceptable" still has its outputs."""

    status: Status
    detail: str = ""


class Solved(NamedTuple):
    """A layer's NumPy solve returns its outputs, its failures, and the function that differentiates it."""

    #: Each has a row for each entry.
    outputs: Sequence[Floats]
    failures: dict[int, Failure]
    #: From the outputs' gradients, and which arguments need one, to theirs. A failed entry's must be finite.
    #: A shared argument's may come summed or not.
    pullback: Callable[[list[Floats], Sequence[bool]], Sequence[Floats | None]]


UNSOLVED = Failure(*_OF_CODES[codes.UNSOLVED])


def failures_of(found: Ints) -> dict[int, Failure]:
    return {int(entry): Failure(*_OF_CODES[found[entry]]) for entry in np.flatnonzero(found != codes.SOLVED)}


def _unsolved(failures: dict[int, Failure]) -> dict[int, Failure]:
    return {entry: failure for entry, failure in failures.items() if failure.status not in SOLVED}


class LayerError(SolveError):
    """Some entries of a batch have no solution. `statuses` has theirs, by entry."""

    def __init__(self, failures: dict[int, Failure]) -> None:
        named = [
            f"entry {entry} is {status}"
            if status in (Status.INFEASIBLE, Status.UNBOUNDED)
            else f"entry {entry} ended as {status}"
            for entry, (status, _) in sorted(failures.items())[:_MOST_NAMED]
        ]
        more = f", and {len(failures) - _MOST_NAMED} more failed" if len(failures) > _MOST_NAMED else ""
        if detail := failures[min(failures)].detail.rstrip("."):
            named[0] += f" ({detail})"
        super().__init__(
            f'In this batch, {", ".join(named)}{more}. To go on without them, use on_failure="mask".'
        )
        self.statuses = {entry: failure.status for entry, failure in sorted(failures.items())}


class Argument(NamedTuple):
    """One argument of a layer is held as a batch of dense arrays, or of sparse matrices with one pattern."""

    #: With a first axis for the entries. For sparse matrices, the values at the `places`.
    tensor: Tensor
    places: Ints | None = None


class BatchedArguments:
    """Arguments whose shapes agree, each with a first axis of 1 or of the batch's size."""

    def __init__(self, arguments: dict[str, tuple[Any, Axes]], takes_sparse: bool = False) -> None:
        given = [value for value, _ in arguments.values() if isinstance(value, Tensor)]
        if len(devices := {tensor.device for tensor in given}) > 1:
            raise ModelError(
                f"The arguments are on different devices: {', '.join(sorted(map(str, devices)))}"
            )
        self.device = devices.pop() if devices else torch.device("cpu")
        floating = {tensor.dtype for tensor in given if tensor.is_floating_point()}
        self.dtype = reduce(torch.promote_types, floating) if floating else torch.float64
        self.arguments: list[Argument] = []
        self.size, self.is_batched = 1, False
        lengths: dict[str | int, tuple[int, str]] = {}
        for name, (value, axes) in arguments.items():
            tensor = value if isinstance(value, Tensor) else _tensor(value).to(self.dtype).to(self.device)
            shape, batched = tuple(tensor.shape), tensor.ndim == len(axes) + 1
            if tensor.is_complex() or not (batched or tensor.ndim == len(axes)):
                raise ModelError(
                    f"{name} must be real, with {len(axes)} axes or one more for a batch, not {shape}"
                )
            for axis, length in zip((("batch",) if batched else ()) + axes, shape, strict=True):
                if axis == "batch" and length == 1:
                    continue
                known, other = (
                    (axis, "")
                    if isinstance(axis, int)
                    else lengths.setdefault(axis, (length, f"{name} of the shape {shape}"))
                )
                if length != known:
                    raise ModelError(f"{name} has the shape {shape}, which does not fit {other or axes}")
            self.is_batched |= batched
            if tensor.layout != torch.strided and not (takes_sparse and len(axes) == 2):
                raise ModelError(f"{name} must be dense")
            self.arguments.append(
                _sparse(tensor)
                if tensor.layout != torch.strided
                else Argument(tensor if batched else tensor[None])
            )
        self.size = lengths.get("batch", (1, ""))[0]

    @property
    def tensors(self) -> list[Tensor]:
        return [argument.tensor for argument in self.arguments]

    def identity(self, n: int, factor: float = 1.0) -> Argument:
        """For all the entries, and sparse if any argument is."""
        if all(argument.places is None for argument in self.arguments):
            return Argument(factor * torch.eye(n, dtype=self.dtype, device=self.device)[None])
        return Argument(
            torch.full((1, n), factor, dtype=self.dtype, device=self.device), np.tile(np.arange(n), (2, 1))
        )


def _tensor(value: Any) -> Tensor:
    if issparse(value):
        value = coo_array(cast(Any, value))
        return torch.sparse_coo_tensor(
            torch.tensor(np.array(value.coords)), value.data, value.shape, check_invariants=True
        )
    return torch.tensor(np.asarray(value, float))


def _sparse(matrices: Tensor) -> Argument:
    """With the places that any of a batch of matrices has."""
    if matrices.layout != torch.sparse_coo and matrices.ndim > 2 and matrices.requires_grad:
        raise ModelError("PyTorch has no gradient for a batch of compressed matrices, so give it as COO")
    matrices, width = matrices.to_sparse(layout=torch.sparse_coo).coalesce(), matrices.shape[-1]
    *entries, rows, columns = matrices.indices()
    keys, slots = torch.unique(rows * width + columns, return_inverse=True)
    values = (
        matrices.values()
        .new_zeros((*matrices.shape[:-2], len(keys)))
        .index_put((*entries, slots), matrices.values())
    )
    return Argument(values if entries else values[None], np.array(np.divmod(keys.cpu().numpy(), width)))


def implicit(
    solve: Callable[[list[Floats], int], Solved], tensors: Sequence[Tensor], size: int, dtype: torch.dtype
) -> tuple[list[Tensor], dict[int, Failure]]:
    """The outputs, which are zero and pass back no gradient for the entries that failed."""
    failures: dict[int, Failure] = {}
    return list(_Implicit.apply(solve, size, dtype, failures, *tensors)), failures


def _array(tensor: Tensor) -> Floats:
    return np.require(tensor.detach().cpu().double().numpy(), requirements=["C", "W"])


class _Implicit(torch.autograd.Function):
    """This ties a NumPy solve and its pullback to autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        solve: Callable[[list[Floats], int], Solved],
        size: int,
        dtype: torch.dtype,
        failures: dict[int, Failure],
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        outputs, found, ctx.pullback = solve(list(map(_array, tensors)), size)
        # The check saw float64. Rounding adds no more than the type's own error, unless a number overflows.
        for output in outputs if dtype != torch.float64 else ():
            if (beyond := np.abs(output) > torch.finfo(dtype).max).any():
                overflow = Failure(Status.FAILED, f"its answer is too large for {dtype}")
                found = dict.fromkeys(np.nonzero(beyond)[0].tolist(), overflow) | _unsolved(found)
        failures |= found
        ctx.failed = list(_unsolved(found))
        # The pullback reads these very arrays, so autograd should refuse them if they are changed in place.
        ctx.save_for_backward(*tensors)
        return tuple(
            torch.from_numpy(_masked(output, ctx.failed)).to(dtype).to(tensors[0].device)
            for output in outputs
        )

    @staticmethod
    def backward(ctx: Any, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[4:]
        found = ctx.pullback([_masked(_array(gradient), ctx.failed) for gradient in of_outputs], needed)
        gradients = (
            torch.from_numpy(
                gradient if len(gradient) == len(tensor) else gradient.sum(axis=0, keepdims=True)
            )
            .to(tensor.dtype)
            .to(tensor.device)
            if need
            else None
            for gradient, tensor, need in zip(found, tensors, needed, strict=True)
        )
        if torch.is_grad_enabled():
            final: Any = _Final.apply
            gradients = (item if item is None else final(item, *tensors, *of_outputs) for item in gradients)
        return None, None, None, None, *gradients


class _Final(torch.autograd.Function):
    """Autograd would take a gradient with no history for a constant, and give zero for its derivative."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise NotImplementedError("graphopt's layers have no second derivatives")


def _masked(rows: Floats, failed: list[int]) -> Floats:
    rows = rows.copy()
    if failed:
        rows[failed] = 0.0
    return rows


class ImplicitLayer(torch.nn.Module):
    """The outputs of such a layer solve a problem, and the implicit function theorem gives gradients."""

    #: Of each entry in this thread's last call.
    statuses = PerThread[list[Status]]()
    _device = PerThread[torch.device]()

    def __init__(self, on_failure: OnFailure = "raise") -> None:
        """
        Args:
            on_failure: "raise" gives a `LayerError` that names the entries with no solution. With "mask",
                their outputs are zero and pass back no gradient; see `statuses` and `solved`.
        """
        super().__init__()
        if on_failure not in ("raise", "mask"):
            raise ValueError(f'on_failure must be "raise" or "mask", not {on_failure!r}')
        self.on_failure = on_failure
        self.statuses = []
        self._device = torch.device("cpu")

    @property
    def solved(self) -> Tensor:
        """For each entry in the last call, whether it has a solution."""
        return torch.tensor(
            [status in SOLVED for status in self.statuses], dtype=torch.bool, device=self._device
        )

    def _settled(self, outputs: list[Tensor], failures: dict[int, Failure], is_batched: bool) -> list[Tensor]:
        statuses = [Status.OPTIMAL] * len(outputs[0])
        for entry, failure in failures.items():
            statuses[entry] = failure.status
        self.statuses, self._device = statuses, outputs[0].device
        if self.on_failure == "raise" and (unsolved := _unsolved(failures)):
            raise LayerError(unsolved)
        return outputs if is_batched else [output[0] for output in outputs]

    def _run(self, solve: Callable[[list[Floats], int], Solved], batch: BatchedArguments) -> list[Tensor]:
        return self._settled(*implicit(solve, batch.tensors, batch.size, batch.dtype), batch.is_batched)
