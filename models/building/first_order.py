"""The first-order model, which is all that the projection and MPC know of the building."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import toeplitz
from scipy.optimize import lsq_linear, minimize_scalar

from graphopt import ModelError

from .identification import SETTLING, stretches_to_fit
from .limits import Floats, Limits
from .records import DRIVERS, HORIZON, Record


@dataclass(frozen=True)
class FirstOrder:
    """In a step, the indoor x becomes decay·x + gain·action + Σ effect·column + constant, in °C."""

    decay: float
    gain: float
    effects: Mapping[str, float]
    constant: float

    def drift(self, record: Record) -> Floats:
        """By step, the terms that depend on neither the temperature nor the action."""
        drift = np.full(len(record), self.constant)
        for name, effect in self.effects.items():
            if np.isnan(column := record[name]).any():
                raise ModelError(f"{record.name} lacks {name} at {record.times[np.isnan(column)][0]}")
            drift += effect * column
        return drift

    def errors(self, logs: Record, limits: Limits, leads: Sequence[int]) -> list[float]:
        """For each lead, the RMS error of the indoor temperature predicted that many steps ahead."""
        errors: dict[int, list[Floats]] = {lead: [] for lead in leads}
        for stretch in logs.stretches():
            indoor = stretch["indoor"][SETTLING:]
            push = (self.gain * limits.action(stretch["supply"]) + self.drift(stretch))[SETTLING:-1]
            for lead in leads:
                pushed = np.convolve(push, self.decay ** np.arange(lead), "valid")
                errors[lead].append(self.decay**lead * indoor[:-lead] + pushed - indoor[lead:])
        return [float(np.sqrt(np.mean(np.concatenate(errors[lead]) ** 2))) for lead in leads]


def response(decay: float) -> Floats:
    """Entry (i, j) is what remains after step i of a kelvin that is added in step j."""
    return np.tril(toeplitz(decay ** np.arange(HORIZON)))


def fit_first_order(logs: Record, limits: Limits) -> FirstOrder:
    """Least squares on the predictions over a horizon. Neither the heating nor a driver may cool the room."""
    names = [name for name in DRIVERS if name in logs]
    indoors, inputs = [], []
    for stretch in stretches_to_fit(logs, limits):
        columns = [
            limits.action(stretch["supply"]),
            *(stretch[name] for name in names),
            np.ones(len(stretch)),
        ]
        indoors.append(sliding_window_view(stretch["indoor"], HORIZON + 1))
        inputs.append(sliding_window_view(np.column_stack(columns)[:-1], HORIZON, axis=0))
    indoor, windows = np.concatenate(indoors), np.concatenate(inputs).transpose(0, 2, 1)
    lowest = np.append(np.zeros(len(names) + 1), -np.inf)

    def fit_at(decay: float) -> tuple[float, Floats]:
        unexplained = (indoor[:, 1:] - indoor[:, :1] * decay ** np.arange(1, HORIZON + 1)).ravel()
        design = (response(decay) @ windows).reshape(len(unexplained), -1)
        fit = lsq_linear(design, unexplained, (lowest, np.inf), method="bvls")
        return float(fit.cost), np.asarray(fit.x, float)

    decay = float(minimize_scalar(lambda decay: fit_at(decay)[0], bounds=(0, 0.9999), method="bounded").x)
    gain, *effects, constant = fit_at(decay)[1].tolist()
    if gain < 1e-4:
        raise ModelError(f"In {logs.name}, warmer supply water does not warm the room")
    return FirstOrder(decay, gain, dict(zip(names, effects, strict=True)), constant)


def published_first_order() -> FirstOrder:
    """The Intelligent Workplace's model from the PROF paper's code, for water at 20 to 65 °C."""
    decay, gain, coldest, span = 0.934899, 0.024423, 16.440, 28.029 - 16.440
    # They scale every quantity to the unit interval. Each entry is a coefficient and its column's range.
    scaled = {
        "outdoor": (5.15795e-2, -16.7, 26),
        "humidity": (-6.92141e-4, 17, 100),
        "wind_speed": (-1.21104e-2, 0, 23.1),
        "wind_direction": (2.38718e-3, 0, 360),
        "diffuse": (-3.52816e-3, 0, 389),
        "direct": (3.32529e-3, 0, 905),
        "occupancy": (7.19268e-3, 0, 1),
    }
    effects = {name: span * weight / (high - low) for name, (weight, low, high) in scaled.items()}
    constant = (1 - decay) * coldest - sum(effects[name] * low for name, (_, low, _) in scaled.items())
    return FirstOrder(decay, span * gain, effects, constant)
