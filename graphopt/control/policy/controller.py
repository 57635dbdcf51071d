"""A trained controller."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ...errors import ModelError
from ...io.atomic import write_atomically
from ...solvers.arrays import Floats
from . import controller_file, foreign_network
from .activations import TANH, activation_named
from .forward import FeedForward, Layer
from .frozen import FrozenFields, frozen
from .loop import ControlLoop, PackedPolicy
from .observer import Observer, Policy
from .packed import Packed
from .records import VerdictRecord, digest
from .signals import ControllerSignals, Signals


class _Verdict(Protocol):
    @property
    def record(self) -> VerdictRecord | None: ...


@dataclass(frozen=True, eq=False)
class Controller(FrozenFields):
    """A network, and any observer. It holds no state, and its inputs keep their bounds and rate limits.

    `start` begins a run. A controller that has no observer can also be called.

    Its arrays are read-only. A copy that `dataclasses.replace` makes has no verdict.
    """

    #: The signals that it reads and sets, with their bounds and scales.
    ports: ControllerSignals
    layers: Sequence[Layer]
    #: The name of the hidden layers' activation function, or a name for each of them.
    activation: str | Sequence[str] = TANH.name
    #: The sampling time, in the plant's unit of time, or None if it is not known.
    dt: float | None = None
    #: A matrix from the network's inputs straight to the sums of its last layer.
    bypass: Floats | None = None
    #: The memory of a controller that sees only measurements, or removes offsets. The network reads it last.
    observer: Observer | None = None
    #: What was shown of this network, and on which problem. `train` and `with_verdict` set it.
    verdict: VerdictRecord | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.dt is not None and not (isinstance(self.dt, Real) and 0 < float(self.dt) < math.inf):
            raise ModelError(f"dt must be a positive number or None, not {self.dt!r}")
        layers = tuple(Layer(*(frozen(np.asarray(part, float)) for part in layer)) for layer in self.layers)
        object.__setattr__(self, "layers", layers)
        if isinstance(self.activation, str):
            activation_named(self.activation)
        else:
            object.__setattr__(self, "activation", tuple(self.activation))
        if self.bypass is not None:
            object.__setattr__(self, "bypass", frozen(np.asarray(self.bypass, float)))
        if self.observer is not None:
            object.__setattr__(self, "observer", self.observer.checked(self.ports))
        self.network.check(
            "The network", len(self.ports.observed) + self.policy.memory_size, len(self.inputs)
        )

    @cached_property
    def network(self) -> FeedForward:
        """The layers, with the activation of each and the bypass."""
        given = self.activation
        names = [given] * (len(self.layers) - 1) if isinstance(given, str) else given
        return FeedForward(self.layers, [activation_named(name) for name in names], self.bypass)

    @property
    def policy(self) -> Policy:
        """Its arithmetic, for symbols."""
        return Policy(self.ports, self.network, self.observer)

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of all that decides the controller's output."""
        names = self.ports.observed.names, self.inputs.names
        activations = [activation.name for activation in self.network.activations]
        return digest(
            [names, activations, *(part.contents for part in self.packed_policy if part is not None)]
        )

    def with_verdict(self, verdict: _Verdict) -> Controller:
        """Return a copy that records this result of `verify`, and the sampling time for which it holds."""
        if verdict.record is None:
            raise ModelError("Only a verdict from verify or train can be recorded")
        return replace(self, dt=verdict.record.problem.dt).adopt(verdict.record)

    def adopt(self, record: VerdictRecord | None) -> Controller:
        """Record a verdict in this very object, and return it. `with_verdict` does so in a copy."""
        if record is not None and (record.network, record.problem.dt) != (self.fingerprint, self.dt):
            raise ModelError("The verdict is about another controller")
        object.__setattr__(self, "verdict", record)
        return self

    def __call__(
        self,
        x: ArrayLike,
        *,
        reference: ArrayLike | None = None,
        disturbance: ArrayLike | None = None,
        previous: ArrayLike | None = None,
    ) -> Floats:
        """The inputs for a state (nx,) or for a batch (n, nx), in the order of declaration.

        `previous` holds the last inputs, which a problem with move penalties or rate limits needs.
        """
        return self.law(self.ports.join(x, previous, reference, disturbance))

    def law(self, observed: Floats) -> Floats:
        """The same, for observations that are joined already."""
        if self.observer is not None:
            raise ModelError(
                "This controller has memory, so a call alone does not decide its inputs. "
                "Begin a run with `loop = controller.start()`, and call the loop at each step"
            )
        return self.packed(observed)

    def start(self, previous: ArrayLike | None = None) -> ControlLoop:
        """Begin a run, and return the loop to call at each step: `u = loop(measured, reference=...)`.

        Args:
            previous: The inputs before the first step, which matter with move penalties or rate limits.
                By default, the middle of the problem's `initial_inputs`.
        """
        return ControlLoop(self.policy, self.packed_policy, previous)

    @cached_property
    def packed_policy(self) -> PackedPolicy:
        return PackedPolicy.of(self.policy)

    @cached_property
    def packed(self) -> Packed:
        return self.packed_policy.network

    @property
    def states(self) -> Signals:
        return self.ports.states

    @property
    def inputs(self) -> Signals:
        return self.ports.inputs

    def __repr__(self) -> str:
        sizes = self.packed.sizes[1:].tolist()
        memory = "" if self.observer is None else f", memory={self.observer.names}"
        signals = f"reads={self.ports.observed.names}, inputs={self.inputs.names}"
        return f"Controller({signals}, layers={sizes}{memory})"

    def to_json(self) -> bytes:
        """Return the content of a controller.json."""
        return controller_file.encode(
            controller_file.Contents(
                self.ports, self.layers, self.activation, self.dt, self.bypass, self.observer, self.verdict
            )
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the controller as JSON, atomically. Under MPI, each rank that calls this writes."""
        write_atomically(Path(path), self.to_json())

    @classmethod
    def from_onnx(cls, path: str | os.PathLike[str], problem: foreign_network.Problem) -> Controller:
        """Read a dense network with ReLU, sigmoid or tanh layers from an ONNX file. No code in it is run.

        It maps what the controller sees, in the order of declaration and the plant's units, to the inputs.
        The controller clips its output to their bounds, and a verdict is about the clipped network.
        """
        return cls(**foreign_network.controller_fields(foreign_network.onnx_reader(path), problem))

    @classmethod
    def from_torch(cls, module: Any, problem: foreign_network.Problem) -> Controller:
        """Read a `torch.nn.Module` in evaluation mode, as `from_onnx` does a file. Its weights are copied."""
        return cls(**foreign_network.controller_fields(foreign_network.torch_reader(module), problem))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Controller:
        saved = controller_file.read(Path(path))
        return cls(*saved[:-1]).adopt(saved.verdict)
