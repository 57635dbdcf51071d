"""A problem's measurements, compiled for batches of states, and the sizes that they have."""

import numpy as np
import pyomo.environ as pyo

from ...compile.reading.contents import Contents
from ...compile.reading.nodes import NodeReader
from ...errors import ModelError
from ...solvers.arrays import Floats
from ..policy.signals import Signals

# The sizes of the measurements are found from so many random states and signals.
_SAMPLES = 256


class Sensors:
    """The measurements as a function of numbers."""

    def __init__(self, model: pyo.ConcreteModel, measured: dict[str, object]) -> None:
        """The model's variables begin with the states and end with the signals."""
        self.names = tuple(measured)
        model.measurements = pyo.Objective(self.names, rule=lambda _, name: measured[name])
        reader = NodeReader([Contents(model)], describe=lambda row: f"the measurement {row.index()}")
        source = reader.read().source
        source.check_numbers()
        self._compiled = source.arrays.settled().model

    def __call__(self, x: Floats, p: Floats) -> Floats:
        """Return a row of measurements for each row of states and of signals."""
        columns = np.zeros((self._compiled.n_columns, len(x)))
        columns[: x.shape[1]], columns[len(columns) - p.shape[1] :] = x.T, p.T
        return self._compiled.values(columns)[:-1].T

    def signals(self, states: Signals, ranges: Floats) -> Signals:
        """Scale each measurement by its spread over the usual states and these ranges of the signals."""
        generator = np.random.default_rng(0)
        sides = np.clip(
            [states.center - states.scale, states.center + states.scale], states.lower, states.upper
        )
        x = generator.uniform(sides[0], sides[1], (_SAMPLES, len(states)))
        with np.errstate(all="ignore"):
            values = self(x, generator.uniform(ranges[:, 0], ranges[:, 1], (_SAMPLES, len(ranges))))
        spans = {}
        for name, column in zip(self.names, values.T, strict=True):
            if not len(finite := column[np.isfinite(column)]):
                raise ModelError(
                    f"The measurement {name} is NaN or infinite at all the states that were tried"
                )
            spans[name] = finite.min(), finite.max()
        return Signals.of_spans(spans)
