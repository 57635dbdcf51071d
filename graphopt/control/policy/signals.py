"""What a controller reads and sets: named signals, their bounds, and the scales that its network uses."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...errors import ModelError
from ...io.labels import in_order
from ...solvers.arrays import Bools, Floats
from .frozen import FrozenFields

#: (lower, upper). None, for the pair or for one side, means no bound.
Bounds = tuple[float | None, float | None] | None


@dataclass(frozen=True, eq=False)
class Signals(FrozenFields):
    """Named signals of one kind. Each one's value is `center + scale * scaled`."""

    names: tuple[str, ...]
    #: The bounds, which are infinite where there is none.
    lower: Floats
    upper: Floats
    center: Floats
    scale: Floats
    #: The bounds that a network's last layer is shaped to keep. Any others are kept by clipping.
    shaped_below: Bools
    shaped_above: Bools

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def of_inputs(cls, inputs: Mapping[str, Bounds]) -> Signals:
        """Scale inputs so that two bounds map to ±1, and a single bound to 0."""
        lower, upper = read_box(inputs, "inputs")
        below, above = np.isfinite(lower), np.isfinite(upper)
        # With one bound, `low` and `high` are both that bound, and with none they are zero.
        low = np.where(below, lower, np.where(above, upper, 0.0))
        high = np.where(above, upper, low)
        scale = np.where(below & above, (high - low) / 2, np.where(low != 0, np.abs(low), 1.0))
        return cls(tuple(inputs), lower, upper, (low + high) / 2, scale, below, above)

    @classmethod
    def of_states(cls, states: Mapping[str, Bounds], initial: Mapping[str, Bounds]) -> Signals:
        """Center states on the initial box, and scale by its width unless the bounds are narrower."""
        lower, upper = read_box(states, "states")
        usual = cls.of_inputs({**states, **initial})
        scale = np.minimum(2 * usual.scale, (upper - lower) / 2)
        # For a state that always starts at one value: the way to its nearer bound, or that value, or 1.
        ways = np.abs([lower - usual.center, upper - usual.center])
        for spare in np.where(ways > 0, ways, np.inf).min(axis=0), np.abs(usual.center), 1.0:
            scale = np.where((scale > 0) & (scale < np.inf), scale, spare)
        unshaped = np.zeros(len(lower), bool)
        return cls(tuple(states), lower, upper, usual.center, scale, unshaped, unshaped)

    @classmethod
    def of_ranges(cls, ranges: Mapping[str, Bounds]) -> Signals:
        """Scale references or disturbances, of which there may be none, by their ranges."""
        empty, none = np.empty(0), np.empty(0, bool)
        return cls.of_states(ranges, {}) if ranges else cls((), empty, empty, empty, empty, none, none)

    @classmethod
    def of_spans(cls, spans: Mapping[str, Bounds]) -> Signals:
        """Scale measurements, which usually lie within these spans but have no bounds."""
        infinite = np.full(len(spans), np.inf)
        return replace(cls.of_ranges(spans), lower=-infinite, upper=infinite)

    @classmethod
    def unitless(cls, names: tuple[str, ...], limits: Floats) -> Signals:
        """Return signals that need no scaling, and are clipped to ±limits."""
        zeros, unshaped = np.zeros(len(names)), np.zeros(len(names), bool)
        return cls(names, -limits, limits, zeros, zeros + 1, unshaped, unshaped)

    @classmethod
    def joined(cls, *parts: Signals) -> Signals:
        """Return the signals of all the parts, one after another."""
        arrays = (np.concatenate([getattr(part, item.name) for part in parts]) for item in fields(cls)[1:])
        return cls(tuple(name for part in parts for name in part.names), *arrays)

    @property
    def unit(self) -> Floats:
        """The scale, or 1 for an input that equal bounds leave none."""
        return np.where(self.scale > 0, self.scale, 1.0)

    @property
    def middle(self) -> Floats:
        """The scaled input that a network gives for a sum of zero."""
        return np.asarray(0.5 * self.shaped_below - 0.5 * self.shaped_above)

    def unscaled(self) -> Signals:
        """Return the same signals for a network that works in the plant's units, and is only clipped."""
        zeros, unshaped = np.zeros(len(self)), np.zeros(len(self), bool)
        return replace(self, center=zeros, scale=zeros + 1, shaped_below=unshaped, shaped_above=unshaped)

    def scaled(self, values: Any) -> Any:
        """Return values in the plant's units, which lie along the last axis, as a network sees them."""
        return (values - self.center) / self.scale

    def physical(self, scaled: Any) -> Any:
        """Return scaled values in the plant's units."""
        return self.center + self.scale * scaled


def previous_name(name: str) -> str:
    """Return what an input is called where its last value is read back."""
    return f"previous {name}"


def read_box(box: Mapping[str, Bounds], what: str) -> tuple[Floats, Floats]:
    """Return the lower and the upper bounds as arrays, or raise a `ModelError` that calls the box `what`."""
    if not isinstance(box, Mapping) or not box:
        raise ModelError(f"{what} must be a dictionary from names to (lower, upper), with at least one entry")
    sides = []
    for name, bounds in box.items():
        if not isinstance(name, str):
            raise ModelError(f"The names in {what} must be strings, and {name!r} is not")
        try:
            low, high = (None, None) if bounds is None else bounds
            lower, upper = -np.inf if low is None else float(low), np.inf if high is None else float(high)
        except TypeError, ValueError:
            raise ModelError(
                f"{what}[{name!r}] must be a pair of numbers (lower, upper), not {bounds!r}"
            ) from None
        if not (lower <= upper and lower < np.inf and upper > -np.inf):
            raise ModelError(
                f"{what}[{name!r}] = {bounds!r} holds no value: it needs lower ≤ upper, and no NaN"
            )
        sides.append((lower, upper))
    lowers, uppers = np.array(sides).T
    return lowers, uppers


@dataclass(frozen=True, eq=False)
class ControllerSignals(FrozenFields):
    """All that a controller reads and sets.

    An *observation* holds the states, any previous inputs, the references and the disturbances, in order.
    """

    #: For a controller that reads measurements in place of the states, those measurements.
    states: Signals
    inputs: Signals
    references: Signals
    disturbances: Signals
    #: Whether the previous inputs are observed.
    remembers: bool
    #: Each input's largest move in one step; infinite for none.
    rate_limits: Floats
    #: The inputs before the first step, if they are observed and a problem has stated them.
    initial_inputs: Floats | None = None

    @classmethod
    def plain(cls, states: Signals, inputs: Signals) -> ControllerSignals:
        """Return the signals of a network that reads only these states, and has no rate limits."""
        none = Signals.of_ranges({})
        return cls(states, inputs, none, none, False, np.full(len(inputs), np.inf))

    @cached_property
    def applied(self) -> Signals:
        """The inputs as they are read back, in the next observation or by an observer."""
        names = tuple(map(previous_name, self.inputs.names))
        return replace(self.inputs, names=names, scale=self.inputs.unit)

    @cached_property
    def previous(self) -> Signals:
        """The previous inputs if they are observed, and else no signals."""
        return self.applied if self.remembers else Signals.of_ranges({})

    @property
    def usual_previous(self) -> Floats:
        """The inputs that a run takes for its previous ones at first, unless it is given others."""
        if self.initial_inputs is not None:
            return self.initial_inputs
        return np.clip(self.inputs.center, self.inputs.lower, self.inputs.upper)

    @cached_property
    def extras(self) -> dict[str, Signals]:
        """The keywords that a call needs, in the order of an observation."""
        every = {"previous": self.previous, "reference": self.references, "disturbance": self.disturbances}
        return {keyword: signals for keyword, signals in every.items() if signals.names}

    @cached_property
    def observed(self) -> Signals:
        """The entries of an observation."""
        return Signals.joined(self.states, *self.extras.values())

    def unscaled(self) -> ControllerSignals:
        """Return the same signals for a network that works in the plant's units."""
        kinds = self.states, self.inputs, self.references, self.disturbances
        states, inputs, references, disturbances = (signals.unscaled() for signals in kinds)
        return replace(self, states=states, inputs=inputs, references=references, disturbances=disturbances)

    def join(self, x: Any, previous: Any, reference: Any, disturbance: Any) -> Floats:
        """Return an observation, or a batch of them, from the arguments of a call."""
        names = self.states.names
        # A call takes about 2 µs, so the usual arguments are spared the search for labels.
        is_plain = type(x) is np.ndarray or (type(x) is list and x and type(x[0]) is float)
        state = np.asarray(x if is_plain else in_order(x, "The state", names), float)
        if state.shape[-1:] != (len(names),):
            raise ModelError(
                f"The controller takes the states {', '.join(names)}, and got the shape {state.shape}"
            )
        parts = [state]
        for keyword, given in ("previous", previous), ("reference", reference), ("disturbance", disturbance):
            if keyword in self.extras:
                if type(given) is not np.ndarray:
                    own = self.inputs if keyword == "previous" else self.extras[keyword]
                    given = in_order(given, keyword, own.names)
                parts.append(_fitted(keyword, self.extras[keyword].names, given, state.shape[:-1]))
            elif given is not None and keyword != "previous":
                raise ModelError(f"This controller takes no {keyword}")
        return state if len(parts) == 1 else np.concatenate(parts, -1)

    def split(self, observed: Floats) -> tuple[Floats, dict[str, Floats]]:
        """Return the states in an observation, and the rest of it as the keyword arguments of a call."""
        ends = np.cumsum([len(self.states), *map(len, self.extras.values())])
        x, *others = np.split(observed, ends[:-1], axis=-1)
        return x, dict(zip(self.extras, others, strict=True))

    def saturated(self, u: Floats, observed: Floats) -> Floats:
        """Return the inputs, brought within their rate limits and then their bounds."""
        if self.remembers:
            previous = self.split(observed)[1]["previous"]
            u = np.clip(u, previous - self.rate_limits, previous + self.rate_limits)
        # On a few values, this takes a third of the time of `np.clip`.
        return np.minimum(np.maximum(u, self.inputs.lower), self.inputs.upper)

    def check_suits(self, problem: ControllerSignals) -> None:
        """Refuse to run a controller with these signals on a plant that has others."""
        for kind in "states", "inputs", "references", "disturbances":
            ours, theirs = (", ".join(getattr(side, kind).names) or "none" for side in (self, problem))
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
    """Return one keyword's values with a row for each of the batch. A single signal may come as a number."""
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
