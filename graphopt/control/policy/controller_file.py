"""The format of controller.json, which docs/controllers.md describes.

The order of each schema's fields goes into the checksum of saved files, so it must not change.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from ...io.versioned_json import JsonFormat, VersionedFile
from ...solvers.arrays import Floats
from .activations import activation_named
from .forward import Layer
from .observer import Observer
from .records import StrictModel, VerdictRecord
from .signals import ControllerSignals, Signals


class Contents(NamedTuple):
    """The fields of a `Controller`, in their order."""

    ports: ControllerSignals
    layers: Sequence[Layer]
    activation: str | Sequence[str]
    dt: float | None
    bypass: Floats | None
    observer: Observer | None
    verdict: VerdictRecord | None


class _Signal(StrictModel):
    name: str
    lower: float | None
    upper: float | None
    center: float
    scale: float = Field(ge=0)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.lower is not None and self.upper is not None and self.lower > self.upper:
            raise ValueError("lower is above upper")
        return self


class _Input(_Signal):
    shape: Literal["tanh", "above", "below", "linear"]
    rate_limit: float | None = Field(None, gt=0)


#: By whether the last layer keeps the lower bound, and the upper one.
_SHAPES = {(True, True): "tanh", (True, False): "above", (False, True): "below", (False, False): "linear"}


def _known(names: str | list[str]) -> str | list[str]:
    for name in [names] if isinstance(names, str) else names:
        activation_named(name)
    return names


def _rectangular(rows: list[list[float]]) -> list[list[float]]:
    if len(set(map(len, rows))) > 1:
        raise ValueError("its rows differ in length")
    return rows


_Matrix = Annotated[list[list[float]], AfterValidator(_rectangular)]


class _Layer(StrictModel):
    weights: list[list[float]]
    biases: list[float] = Field(min_length=1)


class _ObserverLayer(_Layer):
    weights: _Matrix


class _Observer(StrictModel):
    names: list[str]
    limits: list[float | None]
    first: _ObserverLayer
    layers: list[_ObserverLayer] = Field(min_length=1)
    bypass: _Matrix | None


class _ControllerValues(StrictModel, VersionedFile):
    """What all versions have in common."""

    format: Literal["graphopt-controller"]
    format_version: int
    activation: Annotated[str | list[str], AfterValidator(_known)]
    states: list[_Signal] = Field(min_length=1)
    inputs: list[_Input] = Field(min_length=1)
    references: list[_Signal] = Field(default_factory=list)
    disturbances: list[_Signal] = Field(default_factory=list)
    reads_previous: bool = False
    layers: list[_Layer] = Field(min_length=1)
    checksum: str | None = None

    def digest(self) -> str:
        """Return the checksum. It is of the values, so spacing, encoding and the keys' order do not count."""
        values = self.model_dump(exclude={"checksum"})
        # The schemas fix the order of all keys but those of a verdict's dictionaries.
        return hashlib.sha256(json.dumps(values, sort_keys="verdict" in values).encode()).hexdigest()

    def is_intact(self) -> bool:
        return self.checksum == self.digest()

    def memory_size(self) -> int:
        return 0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        measured = self.states + self.references + self.disturbances
        n_previous = len(self.inputs) if self.reads_previous else 0
        width = len(measured) + n_previous + self.memory_size()
        for index, layer in enumerate(self.layers):
            if [len(row) for row in layer.weights] != [width] * len(layer.biases):
                raise ValueError(f"layer {index} needs {len(layer.biases)} rows of {width} weights")
            width = len(layer.biases)
        if width != len(self.inputs):
            raise ValueError(f"the last layer has {width} outputs for {len(self.inputs)} inputs")
        for signal in measured:
            if signal.scale == 0:
                raise ValueError(f"{signal.name} has the scale 0")
        if not self.reads_previous and any(item.rate_limit for item in self.inputs):
            raise ValueError("a rate limit needs reads_previous")
        return self


class ControllerFile(_ControllerValues):
    """The newest version. A checkpoint holds controllers in this form too."""

    dt: float | None = Field(None, gt=0)
    bypass: _Matrix | None = None
    observer: _Observer | None = None
    initial_inputs: list[float] | None = None
    verdict: VerdictRecord | None = None

    def memory_size(self) -> int:
        return 0 if self.observer is None else len(self.observer.names)

    @model_validator(mode="after")
    def _one_for_each_input(self) -> Self:
        if self.initial_inputs is not None and len(self.initial_inputs) != len(self.inputs):
            raise ValueError("initial_inputs needs a value for each input")
        return self


class _ControllerFile2(_ControllerValues):
    """Version 2 has no sampling time and no verdict."""

    def upgraded(self) -> ControllerFile:
        return ControllerFile.model_validate(self.model_dump() | {"format_version": 3})


class _ControllerFile1(_ControllerFile2):
    """Version 1 needs no checksum. The defaults stand for the signals that it lacks."""

    def is_intact(self) -> bool:
        return not self.checksum or super().is_intact()


_FORMAT = JsonFormat(
    "controller",
    3,
    ControllerFile,
    older={1: _ControllerFile1, 2: _ControllerFile2},
    most_bytes=64 * 2**20,
    # Room for the largest network that can be read from ONNX or PyTorch.
    most_values=600_000,
    made_by="graphopt train",
)


def encode(contents: Contents) -> bytes:
    """Return the content of a file in the newest version, with its checksum."""
    ports, layers, activation, dt, bypass, observer, verdict = contents
    content = {
        "format": "graphopt-controller",
        "format_version": _FORMAT.version,
        "activation": activation if isinstance(activation, str) else list(activation),
        "states": _signals_data(ports.states),
        "inputs": _inputs_data(ports.inputs, ports.rate_limits),
        "references": _signals_data(ports.references),
        "disturbances": _signals_data(ports.disturbances),
        "reads_previous": ports.remembers,
        "layers": list(map(_layer_data, layers)),
        "dt": None if dt is None else float(dt),
        "bypass": _lists(bypass),
        "observer": None if observer is None else _observer_data(observer),
        "initial_inputs": _lists(ports.initial_inputs),
        "verdict": verdict,
    }
    file = ControllerFile.model_validate(content)
    sealed = file.model_copy(update={"checksum": file.digest()})
    return (sealed.model_dump_json(indent=1) + "\n").encode()


def _unless_infinite(value: float) -> float | None:
    """JSON has no infinity, so null stands for it."""
    return None if np.isinf(value) else float(value)


def _signals_data(signals: Signals) -> list[dict[str, Any]]:
    keys = "lower", "upper", "center", "scale"
    return [
        {"name": name} | {key: _unless_infinite(getattr(signals, key)[index]) for key in keys}
        for index, name in enumerate(signals.names)
    ]


def _inputs_data(inputs: Signals, rate_limits: Floats) -> list[dict[str, Any]]:
    rows = zip(_signals_data(inputs), inputs.shaped_below, inputs.shaped_above, rate_limits, strict=True)
    return [
        signal | {"shape": _SHAPES[below, above], "rate_limit": _unless_infinite(rate)}
        for signal, below, above, rate in rows
    ]


def _lists(array: Floats | None) -> Any:
    return None if array is None else array.tolist()


def _layer_data(layer: Layer) -> dict[str, Any]:
    return {"weights": layer.weights.tolist(), "biases": layer.biases.tolist()}


def _observer_data(observer: Observer) -> dict[str, Any]:
    return {
        "names": list(observer.names),
        "limits": list(map(_unless_infinite, observer.limits)),
        "first": _layer_data(observer.first),
        "layers": list(map(_layer_data, observer.layers)),
        "bypass": _lists(observer.bypass),
    }


def read(path: Path) -> Contents:
    """Return what a file of any version holds, or raise a `ModelError` that says what is wrong with it."""
    return contents_of(_FORMAT.read(path))


def contents_of(file: ControllerFile) -> Contents:
    """Return a validated file's values as a controller's arrays."""
    states, inputs = _signals(file.states), _signals(file.inputs)
    references, disturbances = _signals(file.references), _signals(file.disturbances)
    rate_limits = np.array([item.rate_limit or np.inf for item in file.inputs])
    ports = ControllerSignals(
        states,
        inputs,
        references,
        disturbances,
        file.reads_previous,
        rate_limits,
        _array(file.initial_inputs),
    )
    layers = list(map(_layer, file.layers))
    observer = None if file.observer is None else _observer(file.observer)
    return Contents(ports, layers, file.activation, file.dt, _array(file.bypass), observer, file.verdict)


def _signals(saved: Sequence[_Signal]) -> Signals:
    if not saved:
        return Signals.of_ranges({})
    lower = np.array([-np.inf if item.lower is None else item.lower for item in saved])
    upper = np.array([np.inf if item.upper is None else item.upper for item in saved])
    center, scale = np.array([(item.center, item.scale) for item in saved]).T
    sides = {shape: sides for sides, shape in _SHAPES.items()}
    below, above = np.array([sides[item.shape if isinstance(item, _Input) else "linear"] for item in saved]).T
    return Signals(tuple(item.name for item in saved), lower, upper, center, scale, below, above)


def _array(lists: list[Any] | None) -> Floats | None:
    return None if lists is None else np.array(lists)


def _layer(saved: _Layer) -> Layer:
    return Layer(np.array(saved.weights), np.array(saved.biases))


def _observer(saved: _Observer) -> Observer:
    limits = np.array([np.inf if limit is None else limit for limit in saved.limits])
    layers = list(map(_layer, saved.layers))
    return Observer(tuple(saved.names), limits, _layer(saved.first), layers, _array(saved.bypass))
