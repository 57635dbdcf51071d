"""Reads a dense network from a PyTorch module, by recording the operations of one call."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate

from ...errors import ModelError
from . import dense
from .dense import DenseNetwork, Flow, Refused, Value, rearranged

# A recording misses whatever the module computes outside PyTorch, so it is compared with the module.
_CHECKS = 8
_AGREEMENT = 1e-3  # of the largest output; far above the rounding of single precision
_REAL_TYPES = torch.float32, torch.float64


def _addmm(bias: Value, left: Value, right: Value, beta: Value = 1, alpha: Value = 1) -> Value:
    product = dense.multiply(dense.matmul(left, right), np.array(alpha))
    return _add(product, bias, beta)


def _add(left: Value, right: Value, alpha: Value = 1) -> Value:
    return dense.add(_value(left), dense.multiply(_value(right), np.array(alpha)))


def _convolution(
    x: Value,
    kernels: Value,
    biases: Value,
    _stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    *_: Any,
) -> Value:
    if any(padding) or set(dilation) != {1} or transposed:
        raise Refused("has a convolution that is padded, dilated or transposed")
    return dense.convolve(x, kernels, biases)


def _batch_norm(
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    training: bool,
    _: float,
    epsilon: float,
) -> Value:
    if training:
        raise Refused("normalises by the statistics of each batch")
    scale, shift = 1.0 if scale is None else scale, 0.0 if shift is None else shift
    # The other two results are the statistics of a batch in training.
    return dense.normalise(x, scale, shift, mean, variance, epsilon), None, None


def _converted(x: Value, dtype: Any = None, **_: Any) -> Value:
    if dtype not in (None, *_REAL_TYPES):
        raise Refused(f"rounds its values to {dtype}")
    return x


def _divide(left: Value, right: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise Refused("rounds a quotient")
    return dense.divide(_value(left), right)


def _value(item: Any) -> Value:
    return item if isinstance(item, Flow) else np.asarray(item)


#: By the name of the ATen operator, with its arguments.
_OPERATORS: dict[str, Callable[..., Value]] = {
    "addmm": _addmm,
    "mm": dense.matmul,
    "mv": dense.matmul,
    "dot": dense.matmul,
    "convolution": _convolution,
    "relu": lambda x: dense.activate("relu", x),
    "sigmoid": lambda x: dense.activate("sigmoid", x),
    "tanh": lambda x: dense.activate("tanh", x),
    "clamp": lambda x, min=None, max=None: dense.clip(x, min, max),
    "clamp_min": lambda x, min: dense.clip(x, min, None),
    "clamp_max": lambda x, max: dense.clip(x, None, max),
    "maximum": partial(dense.extreme, True),
    "minimum": partial(dense.extreme, False),
    "hardtanh": lambda x, min_val=-1, max_val=1: dense.clip(x, min_val, max_val),
    "add": _add,
    "sub": lambda left, right, alpha=1: _add(left, right, -alpha),
    "rsub": lambda left, right, alpha=1: _add(right, left, -alpha),
    "mul": lambda left, right: dense.multiply(_value(left), _value(right)),
    "div": _divide,
    "neg": lambda x: dense.multiply(x, np.array(-1)),
    "native_batch_norm": _batch_norm,
    "cat": lambda parts, dim=0: dense.concatenate(parts, dim),
    "stack": lambda parts, dim=0: dense.concatenate(
        [rearranged(part, lambda a: np.expand_dims(a, dim)) for part in parts], dim
    ),
    "_to_copy": _converted,
}
#: These only move the entries of their first argument, so PyTorch can run them on the entries' numbers.
_MOVES = {
    *("alias", "clone", "detach", "view", "_unsafe_view", "squeeze", "unsqueeze", "expand"),
    *("t", "transpose", "permute", "index", "select", "slice", "split", "split_with_sizes", "unbind"),
}


class _Reader(torch.fx.Interpreter):
    """Runs a recording on flows. What does not depend on the input is left to PyTorch."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is getitem:
            return getitem(*args)
        leaves: list[Any] = []
        map_aggregate((args, kwargs), leaves.append)
        name = target.__name__.partition(".")[0]
        if torch.Tag.nondeterministic_seeded in target.tags:
            raise Refused(f"draws random numbers, with {name}")
        if not any(isinstance(leaf, Flow) for leaf in leaves):
            return target(*args, **kwargs)
        if name in _MOVES and sum(isinstance(leaf, Flow) for leaf in leaves) == 1:
            flow, *others = args
            places = target(torch.arange(flow.size).reshape(flow.shape), *others, **kwargs)

            def moved(part: Any) -> Value:
                return rearranged(flow, lambda _: part.numpy())

            return map_aggregate(places, moved)
        if name not in _OPERATORS:
            raise Refused(
                f"uses the operator {name!r}. graphopt reads dense layers with ReLU, sigmoid or tanh"
            )
        args, kwargs = map_aggregate((args, kwargs), _as_array)
        return _OPERATORS[name](*args, **kwargs)


def _as_array(item: Any) -> Any:
    return item.detach().cpu().double().numpy() if isinstance(item, torch.Tensor) else item


def read_torch(module: Any, widths: Sequence[int]) -> DenseNetwork:
    """The module in evaluation mode, with the first of these numbers of inputs that it accepts."""
    if not isinstance(module, torch.nn.Module):
        raise ModelError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad(), np.errstate(all="ignore"):
            return _read(module, _samples(module, widths))
    except Refused as error:
        raise ModelError(f"The module cannot be read as a controller: it {error}") from None
    finally:
        for part, mode in modes:
            part.training = mode


def _samples(module: torch.nn.Module, widths: Sequence[int]) -> torch.Tensor:
    """Some batches of one observation, which the module accepts."""
    like = next(module.parameters(), torch.zeros(()))
    if like.dtype not in _REAL_TYPES:
        raise Refused(f"has weights of {like.dtype}")
    failures = []
    for width in widths:
        samples = torch.as_tensor(np.random.default_rng(0).normal(size=(_CHECKS, 1, width))).to(like)
        try:
            result = module(samples[0].clone())
        except Exception as error:
            failures.append(f"fails on a tensor of the shape (1, {width}): {error}")
            continue
        if not isinstance(result, torch.Tensor):
            raise Refused(f"returns a {type(result).__name__}, and a controller returns one tensor")
        return samples
    raise Refused(failures[0])


def _read(module: torch.nn.Module, samples: torch.Tensor) -> DenseNetwork:
    try:
        # Changes in place become new values, which a flow can stand for.
        recording = make_fx(torch.func.functionalize(lambda x: module(x.clone())))(samples[0])
    except RuntimeError as error:
        raise Refused(f"cannot be recorded, as when it branches on its input: {error}") from error
    reader = _Reader(recording)
    reader.extra_traceback = False
    output = reader.run(*Flow.of_inputs([tuple(samples[0].shape)]))
    if not isinstance(output, Flow):
        raise Refused("has an output that does not depend on its input")
    network = output.network()
    expected, recorded = (
        torch.stack([function(sample.clone()) for sample in samples]) for function in (module, recording)
    )
    if not (expected - recorded).abs().max() <= _AGREEMENT * expected.abs().max():
        raise Refused("computes a part of its result outside PyTorch, or keeps a state between calls")
    return network
