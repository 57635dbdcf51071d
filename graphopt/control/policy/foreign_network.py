"""Fits a network that was trained elsewhere to the signals of a control problem."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np

from ...errors import ModelError
from ..foreign.dense import DenseNetwork
from .forward import Layer
from .signals import ControllerSignals

#: From the numbers of inputs that would suit the problem, in the order of preference, to the network.
Reader = Callable[[list[int]], DenseNetwork]


class Problem(Protocol):
    """What is needed of a `ControlProblem`."""

    @property
    def sensed_ports(self) -> ControllerSignals: ...
    @property
    def sampling_time(self) -> float | None: ...


def onnx_reader(path: str | os.PathLike[str]) -> Reader:
    """Return the reader of this file, or raise `ModelError` if the onnx package is missing."""
    try:
        from ..foreign.onnx_file import read_onnx
    except ImportError:
        raise ModelError(
            'Reading ONNX needs the onnx package. In the graphopt folder, run: pip install ".[onnx]"'
        ) from None
    return partial(read_onnx, path)


def torch_reader(module: Any) -> Reader:
    """Return the reader of this module."""
    # Deferred, since PyTorch is optional. Whoever has a module has it.
    from ..foreign.torch_module import read_torch

    return partial(read_torch, module)


def controller_fields(read: Reader, problem: Problem) -> dict[str, Any]:
    """Return the arguments of a `Controller` that is the network, clipped to the inputs' bounds."""
    if not hasattr(type(problem), "sensed_ports"):
        raise ModelError(f"problem must be a ControlProblem, not {type(problem).__name__}")
    ports = problem.sensed_ports.unscaled()
    if np.isfinite(ports.rate_limits).any():
        raise ModelError(
            "A controller keeps rate limits by a smooth limiter, which would change this network's output. "
            "Leave rate_limits out, or make each such input a state whose rate is the input"
        )
    n_seen, n_previous = len(ports.observed), len(ports.previous)
    network = read([n_seen, n_seen - n_previous])
    layers = [Layer(*layer[:2]) for layer in network.hidden] + [Layer(network.weights, network.biases)]
    if network.n_inputs not in (n_seen, n_seen - n_previous):
        raise ModelError(
            f"The network has {network.n_inputs} inputs, and a controller for this problem sees {n_seen}: "
            f"{', '.join(ports.observed.names)}. Say what it sees with `measurements`"
        )
    if len(network.biases) != len(ports.inputs):
        raise ModelError(
            f"The network has {len(network.biases)} outputs, and the problem has the inputs "
            f"{', '.join(ports.inputs.names)}"
        )
    # A move penalty makes the previous inputs visible, but a network need not read them.
    unread = [len(ports.states)] * (n_seen - network.n_inputs)
    layers[0] = layers[0]._replace(weights=np.insert(layers[0].weights, unread, 0.0, axis=1))
    activations = [layer.activation for layer in network.hidden]
    return {"ports": ports, "layers": layers, "activation": activations, "dt": problem.sampling_time}
