"""A trained controller."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ..errors import ModelError
from ..files import write_atomically
from ..solvers.arrays import Floats
from ..solvers.comm import Communicator
from . import controller_file
from .layers import Layer, forward
from .signals import Signals


@dataclass(frozen=True, eq=False)
class Controller:
    """A feed-forward network from states to inputs. It holds no state, and its inputs keep their bounds."""

    states: Signals
    inputs: Signals
    layers: Sequence[Layer]

    def __call__(self, x: ArrayLike) -> Floats:
        """The inputs for a state (nx,) or for a batch (n, nx), in the order of declaration."""
        state = np.asarray(x, float)
        if state.shape[-1:] != (len(self.states),):
            raise ModelError(
                f"The controller takes the states {', '.join(self.states.names)}, "
                f"and got the shape {state.shape}"
            )
        u = self.inputs.physical(
            forward(self.layers, self.inputs, self.states.scaled(state), np.tanh, lambda sums: sums)
        )
        # Rounding could pass a bound by one digit.
        clipped: Floats = np.minimum(np.maximum(u, self.inputs.lower), self.inputs.upper)
        return clipped

    def __repr__(self) -> str:
        sizes = [len(self.states), *(len(layer.biases) for layer in self.layers)]
        return f"Controller(states={self.states.names}, inputs={self.inputs.names}, layers={sizes})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the controller as JSON, atomically. Under MPI, rank 0 alone writes."""
        if Communicator.world().rank == 0:
            write_atomically(Path(path), controller_file.encode(self.states, self.inputs, self.layers))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Controller":
        return cls(*controller_file.read(Path(path)))
