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
    """What is needed of a `Verdict`, whose module imports this one."""

    @property
    def record(self) -> VerdictRecord | None: ...


@dataclass(frozen=True, eq=False)
class Controller(FrozenFields):
    """A neural network, with any observer, whose inputs keep their bounds and rate limits.

    `train`, `load`, `from_onnx` and `from_torch` make one, and `start` begins a run with it. A controller
    that has no observer can also be called. It holds no state and its arrays are read-only, so threads may
    share it. A copy that `dataclasses.replace` makes has no verdict.

    Raises:
        ModelError: If the shapes of the layers do not fit each other and the signals, or if an activation is
            unknown.

    Example:
        >>> from graphopt.control import ControlProblem
        >>> problem = ControlProblem(
        ...     states={"x": (-1, 1)},
        ...     inputs={"u": (-2, 2)},
        ...     dynamics=lambda x, u: {"x": u.u},
        ...     stage_cost=lambda x, u: x.x**2,
        ...     dt=0.1,
        ...     horizon=10,
        ... )
        >>> controller = Controller(problem.ports, [([[-1.0]], [0.0])])  # u = 2 tanh(−x)
        >>> controller([0.5]).round(3).tolist()
        [-0.924]
        >>> controller.save("controller.json")
        >>> loop = Controller.load("controller.json").start()
        >>> loop({"x": 0.5}).round(3).tolist()
        [-0.924]
    """

    #: The signals that it reads and sets, with their bounds and scales.
    ports: ControllerSignals
    #: For each layer, its `weights`, with a row for each unit, and its `biases`. They act on scaled signals.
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
        """The controller's arithmetic on symbols, for training and proofs.

        :meta private:
        """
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
        """Return a copy that records a verdict, and the sampling time for which that holds.

        Args:
            verdict: What `verify` or `train` gave for this very controller.

        Raises:
            ModelError: If the verdict is about another controller, or comes from neither of those.
        """
        if verdict.record is None:
            raise ModelError("Only a verdict from verify or train can be recorded")
        return replace(self, dt=verdict.record.problem.dt).adopt(verdict.record)

    def adopt(self, record: VerdictRecord | None) -> Controller:
        """Record a verdict in this very object, and return it. `with_verdict` does so in a copy.

        :meta private:
        """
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
        """Return the inputs for a state, or for a batch of states.

        Each argument is in the plant's units, and in the order of declaration or else labelled by name.

        Args:
            x: The states, or else the measurements, with the shape (nx,) or (n, nx).
            reference, disturbance: The values of those signals, if the problem has any. One row may serve a
                whole batch.
            previous: All the last inputs, which a problem with move penalties or rate limits needs.

        Returns:
            The inputs, with the shape (nu,) or (n, nu). An argument that is NaN gives NaN.

        Raises:
            ModelError: If an argument is missing or has the wrong shape, or if there is an observer.
        """
        return self.law(self.ports.join(x, previous, reference, disturbance))

    def law(self, observed: Floats) -> Floats:
        """Return the inputs as a call does, for rows that hold all of `ports.observed` side by side."""
        if self.observer is not None:
            raise ModelError(
                "This controller has memory, so a call alone does not decide its inputs. "
                "Begin a run with `loop = controller.start()`, and call the loop at each step"
            )
        return self.packed(observed)

    def start(self, previous: ArrayLike | None = None) -> ControlLoop:
        """Begin a run.

        Args:
            previous: The inputs before the first step, which matter with move penalties or rate limits.
                By default, the middle of the problem's `initial_inputs`.

        Returns:
            A new loop, which is to be called at each step as `u = loop(measured, reference=...)`.
        """
        return ControlLoop(self.policy, self.packed_policy, previous)

    @cached_property
    def packed_policy(self) -> PackedPolicy:
        """The controller's arithmetic on numbers, with that of any observer.

        :meta private:
        """
        return PackedPolicy.of(self.policy)

    @cached_property
    def packed(self) -> Packed:
        """The network as flat arrays, in the form that its compiled loop reads."""
        return self.packed_policy.network

    @property
    def states(self) -> Signals:
        """What it reads of the plant: the states, or else the measurements, with `names` and scales."""
        return self.ports.states

    @property
    def inputs(self) -> Signals:
        """What it sets, with their `names` and their bounds `lower` and `upper`."""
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
        """Write the controller as JSON, with its sampling time and its verdict.

        Under MPI, each rank that calls this writes.

        Args:
            path: The file, which is replaced atomically.

        Raises:
            OSError: If the file cannot be written.
        """
        write_atomically(Path(path), self.to_json())

    @classmethod
    def from_onnx(cls, path: str | os.PathLike[str], problem: foreign_network.Problem) -> Controller:
        """Read a dense network with ReLU, sigmoid or tanh layers from an ONNX file. No code in it is run.

        Args:
            path: The file. Its network maps what the controller sees, in the order of declaration and the
                plant's units, to the inputs.
            problem: The `ControlProblem` that names those signals, and gives the inputs' bounds.

        Returns:
            A controller that clips the network's output to those bounds. A verdict includes that clip.

        Raises:
            ModelError: If the file is damaged or too large, has another operator or does not fit the
                problem, if the problem has rate limits, or if the onnx package is missing.
            OSError: If the file cannot be read.
        """
        return cls(**foreign_network.controller_fields(foreign_network.onnx_reader(path), problem))

    @classmethod
    def from_torch(cls, module: Any, problem: foreign_network.Problem) -> Controller:
        """Read a PyTorch network, as `from_onnx` does a file.

        Args:
            module: A `torch.nn.Module`. It is called in evaluation mode, and its weights are copied.
            problem: The `ControlProblem` that names its signals, and gives the inputs' bounds.

        Returns:
            A controller that clips the network's output to those bounds.

        Raises:
            ModelError: If the module is not a chain of dense layers or does not fit the problem, or if the
                problem has rate limits.
        """
        return cls(**foreign_network.controller_fields(foreign_network.torch_reader(module), problem))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Controller:
        """Read a controller.json of this or an earlier version. No code in it is run.

        Args:
            path: A file that `save` or `graphopt train` wrote.

        Returns:
            The controller, with any sampling time and verdict that the file records.

        Raises:
            ModelError: If the file is cut short, edited, too large, of another kind or of a newer version.
            OSError: If it cannot be read.
        """
        saved = controller_file.read(Path(path))
        fields = saved.ports, saved.layers, saved.activation, saved.dt, saved.bypass, saved.observer
        return cls(*fields).adopt(saved.verdict)
