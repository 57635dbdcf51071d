"""A trained controller."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from numpy.typing import ArrayLike

from ...io.atomic import write_atomically
from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from . import controller_file
from .activations import TANH, activation_named
from .forward import Layer
from .packed import Packed, evaluate
from .signals import ControllerSignals, Signals


@dataclass(frozen=True, eq=False)
class Controller:
    """A feed-forward network. It holds no state, and its inputs keep their bounds and rate limits."""

    #: The signals that it reads and sets, with their bounds and scales.
    ports: ControllerSignals
    layers: Sequence[Layer]
    #: The name of the hidden layers' activation function.
    activation: str = TANH.name

    def __post_init__(self) -> None:
        activation_named(self.activation)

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
        u = evaluate(*self.packed, observed.ravel())
        return u if observed.ndim == 1 else u.reshape(*observed.shape[:-1], len(self.ports.inputs))

    @cached_property
    def packed(self) -> Packed:
        return Packed.of(self.ports, self.layers, activation_named(self.activation))

    @property
    def states(self) -> Signals:
        return self.ports.states

    @property
    def inputs(self) -> Signals:
        return self.ports.inputs

    def __repr__(self) -> str:
        sizes = self.packed.sizes[1:].tolist()
        return f"Controller(reads={self.ports.observed.names}, inputs={self.inputs.names}, layers={sizes})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the controller as JSON, atomically. Under MPI, rank 0 alone writes."""
        if Communicator.world().rank == 0:
            write_atomically(Path(path), controller_file.encode(self.ports, self.layers, self.activation))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Controller:
        return cls(*controller_file.read(Path(path)))
