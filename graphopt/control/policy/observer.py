"""A controller's memory, and the arithmetic of one step with it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Floats
from .activations import TANH
from .forward import Algebra, FeedForward, Layer, forward
from .frozen import frozen
from .signals import ControllerSignals


class Observer(NamedTuple):
    """Keeps estimates of the plant's states and loads, and the integrals of the tracking errors.

    That *memory* has no units. With s for the scaled observation and v for the scaled inputs:

        memory = first(s)                            before the first step
        v = network(s, memory)
        memory = clip(update(s, memory, v), ±limits)

    The weights are numbers, or in training Pyomo's expressions.
    """

    #: What each entry of the memory stands for.
    names: tuple[str, ...]
    #: The largest size of each entry, which keeps an integral from winding up. It may be infinite.
    limits: Floats
    first: Layer
    #: The layers of the update, with tanh between them, and its linear bypass.
    layers: Sequence[Layer]
    bypass: Any = None

    @property
    def update(self) -> FeedForward:
        return FeedForward(self.layers, [TANH] * (len(self.layers) - 1), self.bypass)

    def checked(self, ports: ControllerSignals) -> Observer:
        """Return a read-only copy. Raise `ModelError` unless it fits a controller with these signals."""
        first, *layers = (Layer(*map(_numbers, layer)) for layer in (self.first, *self.layers))
        bypass = None if self.bypass is None else _numbers(self.bypass)
        copy = Observer(tuple(self.names), _numbers(self.limits), first, tuple(layers), bypass)
        size, n_observed = len(copy.names), len(ports.observed)
        if not size or copy.limits.shape != (size,) or not (copy.limits > 0).all():
            raise ModelError("An observer needs at least one name, and a positive limit for each")
        FeedForward([first], []).check("The observer's first estimate", n_observed, size)
        copy.update.check("The observer's update", n_observed + size + len(ports.inputs), size)
        return copy


def _numbers(values: Any) -> Floats:
    array: Floats = frozen(np.asarray(values, float))
    return array


class Policy(NamedTuple):
    """All of a controller's arithmetic, on the vectors of any `Algebra`, in the order of the exported C."""

    ports: ControllerSignals
    network: FeedForward
    observer: Observer | None = None

    @property
    def memory_size(self) -> int:
        return 0 if self.observer is None else len(self.observer.names)

    def first_memory(self, observed: Any, algebra: Algebra) -> Any:
        """Return the memory with which a run begins, from its first observation in the plant's units."""
        if self.observer is None:
            return observed[:0]
        scaled = algebra.store(self.ports.observed.scaled(observed))
        return algebra.keep(algebra.dense(*self.observer.first, scaled))

    def step(self, observed: Any, memory: Any, algebra: Algebra) -> tuple[Any, Any]:
        """Return the inputs, in the plant's units, and the next memory."""
        network, observer, inputs = self.network, self.observer, self.ports.inputs
        known = algebra.concatenate([algebra.store(self.ports.observed.scaled(observed)), memory])
        wanted = forward(network.layers, network.activations, self.ports, known, algebra, network.bypass)
        u = algebra.clip(wanted * inputs.scale + inputs.center, inputs.lower, inputs.upper)
        if observer is None:
            return u, memory
        applied = algebra.store((u - inputs.center) / inputs.unit)
        sums = observer.update.sums(algebra.concatenate([known, applied]), algebra)
        return u, algebra.keep(algebra.clip(sums, -observer.limits, observer.limits))
