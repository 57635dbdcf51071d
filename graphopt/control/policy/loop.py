"""A controller at work: one run, with all that must be kept from step to step."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...errors import ModelError
from ...solvers.arrays import Floats
from .forward import FeedForward
from .observer import Policy
from .packed import Packed
from .signals import ControllerSignals, Signals


class PackedPolicy(NamedTuple):
    """`Policy` on numbers. Each argument is a vector, or a batch of them along its last axis."""

    network: Packed
    #: An observer's first estimate and its update, if there is one.
    first: Packed | None = None
    update: Packed | None = None

    @classmethod
    def of(cls, policy: Policy) -> PackedPolicy:
        """Pack the network, and each part of an observer as a network of its own."""
        ports, network, observer = policy
        if observer is None:
            return cls(Packed.of(ports, network))
        memory = Signals.unitless(observer.names, observer.limits)
        unlimited = Signals.unitless(observer.names, np.full(len(memory), np.inf))
        known = Signals.joined(ports.observed, memory, ports.applied)
        return cls(
            Packed.of(ports, network, len(memory)),
            Packed.of(ControllerSignals.plain(ports.observed, unlimited), FeedForward([observer.first], [])),
            Packed.of(ControllerSignals.plain(known, memory), observer.update),
        )

    def step(self, observed: Floats, memory: Floats | None) -> tuple[Floats, Floats]:
        """Return the inputs and the next memory. The memory is None at the first step of a run."""
        if self.first is None or self.update is None:
            return self.network(observed), observed[..., :0]
        known = np.concatenate([observed, self.first(observed) if memory is None else memory], axis=-1)
        u = self.network(known)
        return u, self.update(np.concatenate([known, u], axis=-1))


class ControlLoop:
    """One run of a controller. Call it once in each sampling period.

    It holds the previous inputs, and the memory of any observer and integrators. `Controller.start` makes
    one. It serves one plant or one batch of plants, and one thread.

    Attributes:
        previous: The inputs of the last step. Set it if other inputs were applied.
        memory: Zeros at first. Later it is a 1 and the observer's memory, as in the C and ONNX exports.
    """

    def __init__(self, policy: Policy, packed: PackedPolicy, previous: ArrayLike | None) -> None:
        self._ports, self._packed = policy.ports, packed
        self.previous = policy.ports.usual_previous if previous is None else previous
        self.memory: Floats = np.zeros(1 + policy.memory_size)

    def __call__(
        self,
        measured: ArrayLike | Mapping[str, float],
        *,
        reference: ArrayLike | None = None,
        disturbance: ArrayLike | None = None,
    ) -> Floats:
        """Take one step.

        Args:
            measured: The problem's measurements, or else its states, in order or by name. It may be a batch.
            reference, disturbance: The values of those signals, if the problem has any.

        Returns:
            The inputs to apply. An argument that is not finite gives NaN and leaves the loop as it was, so
            the next call can go on.

        Raises:
            ModelError: If an argument is missing or has the wrong shape, or if the batch changes its size.
        """
        observed = self._ports.join(measured, self.previous, reference, disturbance)
        if self.memory.shape[:-1] not in ((), observed.shape[:-1]):
            raise ModelError(
                f"This loop runs a batch of the shape {self.memory.shape[:-1]}, and got one of "
                f"{observed.shape[:-1]}. Start another loop for it"
            )
        has_started = self.memory[..., :1] != 0
        memory = self.memory[..., 1:]
        if self._packed.first is not None and (memory.ndim < observed.ndim or not has_started.all()):
            memory = np.where(has_started, memory, self._packed.first(observed))
        u, memory = self._packed.step(observed, memory)
        is_sound = np.isfinite(np.concatenate([observed, u, memory], axis=-1)).all(axis=-1, keepdims=True)
        # Where the step is sound, `is_sound` itself is the 1 that marks a run as begun.
        self.memory = np.where(is_sound, np.concatenate([is_sound, memory], axis=-1), self.memory)
        held = self._ports.split(observed)[1]["previous"] if self._ports.remembers else u
        self.previous = np.where(is_sound, u, held)
        return np.where(is_sound, u, np.nan)
