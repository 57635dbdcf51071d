"""What a controller reads and what it sets."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import ModelError
from ..solvers.arrays import Floats
from .signals import Signals


@dataclass(frozen=True, eq=False)
class Ports:
    """An *observation* holds the states, any previous inputs, the references and the disturbances."""

    states: Signals
    inputs: Signals
    references: Signals
    disturbances: Signals
    #: Whether the previous inputs are observed.
    remembers: bool
    #: Each input's largest move in one step; infinite for none.
    rate_limits: Floats

    @classmethod
    def plain(cls, states: Signals, inputs: Signals) -> "Ports":
        none = Signals.of_ranges({})
        return cls(states, inputs, none, none, False, np.full(len(inputs), np.inf))

    @cached_property
    def previous(self) -> Signals:
        inputs = self.inputs
        if not self.remembers:
            return Signals.of_ranges({})
        names = tuple(f"previous {name}" for name in inputs.names)
        return replace(inputs, names=names, scale=inputs.unit)

    @cached_property
    def extras(self) -> dict[str, Signals]:
        """The keywords that a call needs, in the order of an observation."""
        every = {"previous": self.previous, "reference": self.references, "disturbance": self.disturbances}
        return {keyword: signals for keyword, signals in every.items() if signals.names}

    @cached_property
    def observed(self) -> Signals:
        return Signals.joined(self.states, *self.extras.values())

    def join(self, x: ArrayLike, previous: Any, reference: Any, disturbance: Any) -> Floats:
        """An observation, or a batch of them, from the arguments of a call."""
        state, names = np.asarray(x, float), self.states.names
        if state.shape[-1:] != (len(names),):
            raise ModelError(
                f"The controller takes the states {', '.join(names)}, and got the shape {state.shape}"
            )
        parts = [state]
        for keyword, given in ("previous", previous), ("reference", reference), ("disturbance", disturbance):
            if keyword in self.extras:
                parts.append(_fitted(keyword, self.extras[keyword].names, given, state.shape[:-1]))
            elif given is not None and keyword != "previous":
                raise ModelError(f"This controller takes no {keyword}")
        return state if len(parts) == 1 else np.concatenate(parts, -1)

    def split(self, observed: Floats) -> tuple[Floats, dict[str, Floats]]:
        """The states, and the keyword arguments."""
        ends = np.cumsum([len(self.states), *map(len, self.extras.values())])
        x, *others = np.split(observed, ends[:-1], axis=-1)
        return x, dict(zip(self.extras, others, strict=True))

    def saturated(self, u: Floats, observed: Floats) -> Floats:
        """Inputs brought within their rate limits and their bounds."""
        if self.remembers:
            previous = self.split(observed)[1]["previous"]
            u = np.clip(u, previous - self.rate_limits, previous + self.rate_limits)
        return np.clip(u, self.inputs.lower, self.inputs.upper)

    def check_suits(self, problem: "Ports") -> None:
        """Refuse to run these ports on a plant that has others."""
        for kind in "states", "inputs", "references", "disturbances":
            ours, theirs = (", ".join(getattr(ports, kind).names) or "none" for ports in (self, problem))
            if ours != theirs:
                raise ModelError(
                    f"The controller is for the {kind} {ours}, and the problem has {theirs}. "
                    "It was trained for another plant."
                )
        if self.remembers != problem.remembers:
            raise ModelError(
                "Only one of the controller and the problem has move penalties or rate limits. "
                "It was trained for another plant."
            )


def _fitted(keyword: str, names: tuple[str, ...], given: Any, batch: tuple[int, ...]) -> Floats:
    if given is None:
        raise ModelError(f"This controller needs {keyword}=, with a value for {', '.join(names)}")
    values, shape = np.asarray(given, float), (*batch, len(names))
    if values.shape == shape:
        return values
    if len(names) == 1 and values.shape in ((), batch):
        values = values[..., None]
    if values.shape not in (shape, shape[-1:]):
        raise ModelError(f"{keyword} needs a value for {', '.join(names)}, and has the shape {values.shape}")
    return np.broadcast_to(values, shape)
