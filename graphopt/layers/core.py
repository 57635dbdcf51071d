"""What all the layers share: failures, and the tie to autograd.

A layer supplies a function on float64 arrays that solves a batch, and that returns the pullback which the
implicit function theorem gives at those solutions.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..errors import SolveError
from ..solvers import Status
from ..solvers.arrays import Floats, Ints
from ..solvers.convex import codes
from ..solvers.interface import SOLVED
from .arguments import BatchedArguments
from .per_thread import PerThread
from .transforms import MappedCalls, is_transformed, uncompiled

OnFailure = Literal["raise", "mask"]

_OF_CODES = {
    codes.SOLVED: (Status.OPTIMAL, ""),
    codes.INFEASIBLE: (Status.INFEASIBLE, ""),
    codes.UNSOLVED: (Status.FAILED, ""),
    codes.NOT_CONVEX: (Status.FAILED, "Q is not positive semidefinite"),
    codes.NOT_FINITE: (Status.EVALUATION_ERROR, "its data has NaN or infinity"),
}
# An error names so many failed entries, and counts the rest.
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
    #: A shared argument's may come summed or not. It may be called many times, and may read no tensor.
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


def implicit(
    solve: Callable[[list[Floats], int], Solved], tensors: Sequence[Tensor], size: int, dtype: torch.dtype
) -> tuple[list[Tensor], dict[int, Failure]]:
    """The outputs, which are zero and pass back no gradient for the entries that failed.

    No tensor may be mapped: `MappedCalls` folds those first.
    """
    call = _Call(solve, size, dtype)
    return list(_Implicit.apply(call, *tensors)), call.failures


class _Call:
    """This is one solve of a batch, between tensors and arrays, and what its backward passes need."""

    def __init__(self, solve: Callable[[list[Floats], int], Solved], size: int, dtype: torch.dtype) -> None:
        self._solve, self._size, self._dtype = solve, size, dtype
        self.failures: dict[int, Failure] = {}

    def outputs(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        dtype = self._dtype
        outputs, found, self._pullback = self._solve(list(map(_array, tensors)), self._size)
        # The check saw float64. Rounding adds no more than the type's own error, unless a number overflows.
        for output in outputs if dtype != torch.float64 else ():
            if (beyond := np.abs(output) > torch.finfo(dtype).max).any():
                overflow = Failure(Status.FAILED, f"its answer is too large for {dtype}")
                found = dict.fromkeys(np.nonzero(beyond)[0].tolist(), overflow) | _unsolved(found)
        self.failures, self._failed = found, list(_unsolved(found))
        return tuple(
            torch.from_numpy(_masked(output, self._failed)).to(dtype).to(tensors[0].device)
            for output in outputs
        )

    def gradients(self, needed: Sequence[bool], *given: Tensor) -> tuple[Tensor, ...]:
        """Return those that are needed, given the arguments and then the outputs' gradients."""
        tensors, of_outputs = given[: len(needed)], given[len(needed) :]
        found = self._pullback([_masked(_array(gradient), self._failed) for gradient in of_outputs], needed)
        return tuple(
            torch.from_numpy(rows if len(rows) == len(tensor) else rows.sum(axis=0, keepdims=True))
            .to(tensor.dtype)
            .to(tensor.device)
            for rows, tensor, need in zip(found, tensors, needed, strict=True)
            if need and rows is not None
        )


def _array(tensor: Tensor) -> Floats:
    return np.ascontiguousarray(tensor.detach().cpu().double().numpy())


class _Implicit(torch.autograd.Function):
    """This ties a NumPy solve and its pullback to autograd."""

    # PyTorch wants a rule even when nothing is mapped, as here.
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return call.outputs(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, *tensors = inputs
        # The pullback reads these very arrays, so autograd should refuse them if they are changed in place.
        ctx.save_for_backward(*tensors)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        needed, given = ctx.needs_input_grad[1:], (*ctx.saved_tensors, *of_outputs)
        gradients = partial(ctx.call.gradients, needed)
        if any(map(_is_batched_by_autograd, of_outputs)):
            found = _batched_by_autograd(gradients, given)
        elif torch.is_grad_enabled() or is_transformed():
            found = _Pullback.apply(gradients, *given)
        else:
            found = gradients(*given)
        remaining = iter(found)
        return None, *(next(remaining) if need else None for need in needed)

    @staticmethod
    def jvp(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError("graphopt's layers have no forward mode. Use jacrev or vjp")


# PyTorch would otherwise work this out in every call, which is a tenth of a small layer's time.
vars(_Implicit.forward)["__signature__"] = inspect.signature(_Implicit.forward)


class _Pullback(torch.autograd.Function):
    """This is the backward pass as an operation of its own, which can be mapped but not differentiated."""

    @staticmethod
    def forward(gradients: Callable[..., tuple[Tensor, ...]], *given: Tensor) -> tuple[Tensor, ...]:
        return gradients(*given)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, gradients: Any, *given: Tensor) -> tuple[tuple[Tensor, ...], int]:
        """One solve serves all the rows of a Jacobian."""
        rows = (
            [tensor] * info.batch_size if axis is None else tensor.unbind(axis)
            for tensor, axis in zip(given, in_dims[1:], strict=True)
        )
        found = (_Pullback.apply(gradients, *row) for row in zip(*rows, strict=True))
        return tuple(map(torch.stack, zip(*found, strict=True))), 0

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        """Autograd would take a gradient with no history for a constant, and give zero for its derivative."""
        raise NotImplementedError("graphopt's layers have no second derivatives")


# `is_grads_batched` and `jacobian(vectorize=True)` use an older vmap, which has no public interface.
_is_batched_by_autograd = torch._C._functorch.is_legacy_batchedtensor


def _batched_by_autograd(gradients: Any, given: Sequence[Tensor]) -> Sequence[Tensor]:
    """Hand the older vmap's axis to the newer one. The older is never nested, so its level is 1."""
    axes = [0 if _is_batched_by_autograd(tensor) else None for tensor in given]
    plain = (
        tensor if axis is None else torch._remove_batch_dim(tensor, 1, 0, axis)
        for tensor, axis in zip(given, axes, strict=True)
    )
    found = torch.vmap(partial(_Pullback.apply, gradients), tuple(axes))(*plain)
    return [torch._add_batch_dim(gradient, 0, 1) for gradient in found]


def _masked(rows: Floats, failed: list[int]) -> Floats:
    rows = rows.copy()
    if failed:
        rows[failed] = 0.0
    return rows


class ImplicitLayer(torch.nn.Module):
    """The outputs of such a layer solve a problem, and the implicit function theorem gives gradients."""

    #: Of each entry in this thread's last call. Under `vmap`, the entries of one call follow another's.
    statuses = PerThread[list[Status]]()
    _device = PerThread[torch.device]()
    _calls = PerThread[MappedCalls]()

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
        self._device, self._calls = torch.device("cpu"), MappedCalls()

    @property
    @uncompiled
    def solved(self) -> Tensor:
        """For each entry in the last call, whether it has a solution. Inside `vmap`, it is mapped too."""
        marks = [status in SOLVED for status in self.statuses]
        return self._calls.unfold(torch.tensor(marks, dtype=torch.bool, device=self._device))

    def _settled(
        self, outputs: list[Tensor], failures: dict[int, Failure], is_batched: bool, calls: MappedCalls
    ) -> list[Tensor]:
        """Record the statuses, and return the outputs in the shape that the caller expects."""
        statuses = [Status.OPTIMAL] * len(outputs[0])
        for entry, failure in failures.items():
            statuses[entry] = failure.status
        self.statuses, self._device, self._calls = statuses, outputs[0].device, calls
        if self.on_failure == "raise" and (unsolved := _unsolved(failures)):
            raise LayerError(unsolved)
        outputs = list(map(calls.unfold, outputs))
        return outputs if is_batched else [output[0] for output in outputs]

    def _run(self, solve: Callable[[list[Floats], int], Solved], batch: BatchedArguments) -> list[Tensor]:
        outputs, failures = implicit(solve, batch.tensors, batch.size, batch.dtype)
        return self._settled(outputs, failures, batch.is_batched, batch.calls)
