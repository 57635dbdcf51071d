"""A layer's arguments, checked against each other and brought to one batch, type and device."""

from functools import partial, reduce
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from scipy.sparse import coo_array, issparse
from torch import Tensor

from ..errors import ModelError
from ..io.labels import Axis, Labelled, common_labels, has_labels
from ..solvers.arrays import Ints
from .transforms import MappedCalls, as_array, is_tracked, untransformed

#: A name for each axis of one entry, or its length.
Axes = tuple[str | int, ...]


class Argument(NamedTuple):
    """One argument of a layer is held as a batch of dense arrays, or of sparse matrices with one pattern."""

    #: With a first axis for the entries. For sparse matrices, the values at the `places`.
    tensor: Tensor
    places: Ints | None = None


class BatchedArguments:
    """Arguments whose shapes agree, each with a first axis of 1 or of the batch's size.

    Under `vmap`, the batch holds the entries of all its `calls`.
    """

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
        for name, (value, axes) in _aligned(arguments).items():
            tensor = value if isinstance(value, Tensor) else self._converted(value)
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
            if tensor.layout == torch.strided:
                self.arguments.append(Argument(tensor if batched else tensor[None]))
            elif is_tracked(tensor):
                self.arguments.append(_sparse(tensor))
            else:
                # A transform cannot read a compressed matrix, even one that is a constant.
                self.arguments.append(untransformed(partial(_sparse, tensor)))
        self.size = lengths.get("batch", (1, ""))[0]
        self.calls = MappedCalls(self.tensors)
        if self.calls:
            self.arguments = [
                Argument(self.calls.fold_argument(tensor, self.size), places)
                for tensor, places in self.arguments
            ]
            self.size *= self.calls.count

    def _converted(self, value: Any) -> Tensor:
        # A transform cannot make a sparse tensor.
        return untransformed(lambda: _tensor(value).to(self.dtype).to(self.device))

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


def _aligned(arguments: dict[str, tuple[Any, Axes]]) -> dict[str, tuple[Any, Axes]]:
    """Put labelled axes that have one name in the order of the first argument that labels them."""
    labelled: dict[str, tuple[Labelled, Axes]] = {}
    labels: dict[str | int, list[Axis]] = {}
    for name, (value, axes) in arguments.items():
        if isinstance(value, Tensor) or not (isinstance(value, Labelled) or has_labels(value)):
            continue
        data = value if isinstance(value, Labelled) else Labelled.of(value, name)
        if len(data.axes) == len(axes) + 1 and len(data.values) > 1:
            axes = ("batch", *axes)
        labelled[name] = data, axes
        for axis, found in zip(reversed(axes), reversed(data.axes), strict=False):
            if isinstance(axis, str):
                labels.setdefault(axis, []).append(found)
    aligned = dict(arguments)
    for name, (data, axes) in labelled.items():
        wanted = (common_labels(labels.get(axis, [])) for axis in axes)
        aligned[name] = data.ordered(name, *wanted).values, arguments[name][1]
    return aligned


def _tensor(value: Any) -> Tensor:
    if issparse(value):
        value = coo_array(cast(Any, value))
        return torch.sparse_coo_tensor(
            torch.from_numpy(np.array(value.coords)),
            value.data,
            value.shape,
            device="cpu",
            check_invariants=True,
        )
    return torch.tensor(np.asarray(value, float), device="cpu")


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
    return Argument(values if entries else values[None], np.array(np.divmod(as_array(keys), width)))
