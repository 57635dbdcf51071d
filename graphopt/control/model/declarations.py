"""Reads and checks the dictionaries of a control problem, and the options that its tools share."""

import math
import re
import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Floats
from ..policy.signals import Bounds, Signals, read_box
from .starts import read_series

# A unit is written after each value and on each axis, so it must be short.
_LONGEST_UNIT = 40
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


def check_seed(seed: int | None) -> None:
    """Raise `ModelError` unless it is None or a whole number that is not negative."""
    if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
        raise ModelError(f"seed must be a whole number, zero or more, not {seed!r}")


def check_time_limit(time_limit: float) -> None:
    """Raise `ModelError` unless it is a number that is not negative."""
    if not (isinstance(time_limit, Real) and time_limit >= 0):
        raise ModelError(f"time_limit must be a number of seconds, zero or more, not {time_limit!r}")


def check_names(given: Any, what: str, known: Iterable[str], kind: str) -> None:
    """Raise `ModelError` unless `given` is a dictionary whose keys are all `known`.

    The message calls the dictionary `what`, and says that each key must be of this `kind`, such as "a state".
    """
    if not isinstance(given, Mapping):
        raise ModelError(f"{what} must be a dictionary by name, not {type(given).__name__}")
    names = list(known)
    for name in given:
        if name not in names:
            raise ModelError(
                f"{what} names {name!r}, which is not {kind}. The choices are {', '.join(names) or 'none'}"
            )


def check_positive(given: Any, what: str, known: Iterable[str], kind: str) -> None:
    """Check the keys as `check_names` does, and that each value is a positive number."""
    check_names(given, what, known, kind)
    for name, value in given.items():
        if not is_positive_number(value):
            raise ModelError(f"{what}[{name!r}] must be a positive number, not {value!r}")


def check_setpoint(setpoint: Any, states: Mapping[str, Bounds]) -> None:
    """Raise `ModelError` unless each entry is a number within the bounds of a state."""
    check_names(setpoint, "setpoint", states, "a state")
    for name, value in setpoint.items():
        (lower,), (upper,) = read_box({name: states[name]}, "states")
        if not (_is_finite_number(value) and lower <= value <= upper):
            raise ModelError(f"setpoint[{name!r}] must be a number within the bounds, not {value!r}")


def check_algebraic(algebraic: Any, equations: Any, states: Iterable[str]) -> None:
    """Raise `ModelError` unless the variables come with equations, and have bounds and names of their own."""
    if bool(algebraic) != (equations is not None):
        raise ModelError("algebraic and equations go together: give one equation for each algebraic variable")
    if algebraic:
        read_box(algebraic, "algebraic")
    if both := [name for name in states if name in algebraic]:
        raise ModelError(f"{', '.join(both)} is declared both as a state and as an algebraic variable")


def check_track(track: Any, measured: Iterable[str], references: Iterable[str]) -> None:
    """Raise `ModelError` unless each key is measured, and each target is a number or a reference."""
    check_names(track, "track", measured, "measured")
    names = list(references)
    for name, target in track.items():
        if not (target in names if isinstance(target, str) else _is_finite_number(target)):
            raise ModelError(
                f"track[{name!r}] must be a number or the name of a reference, not {target!r}. "
                f"The references are {', '.join(names) or 'none'}"
            )


def check_units(units: Any, time_unit: Any, known: Iterable[str]) -> None:
    """Raise `ModelError` unless each unit is one line of text, and belongs to a known name."""
    check_names(units, "units", known, "a signal of this problem")
    stated = {f"units[{name!r}]": unit for name, unit in units.items()}
    if time_unit is not None:
        stated["time_unit"] = time_unit
    for what, unit in stated.items():
        if not (isinstance(unit, str) and len(unit) <= _LONGEST_UNIT and not _CONTROL_CHARACTER.search(unit)):
            raise ModelError(
                f'{what} must be a line of text such as "m/s", of at most {_LONGEST_UNIT} characters, '
                f"not {reprlib.repr(unit)}"
            )


def is_positive_number(value: Any) -> bool:
    """Return whether it is a real number above zero, and finite."""
    return _is_finite_number(value) and value > 0


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def read_initial(
    bounds: Mapping[str, Bounds], initial: Mapping[str, Bounds], what: str, soft: Iterable[str] = ()
) -> tuple[Floats, Floats]:
    """Return the range in which each signal starts: as given, or else its bounds.

    Only the starts of a `soft` state may lie outside its bounds.
    """
    low, high = read_box({**bounds, **initial}, what)
    hard_lower, hard_upper = read_box({**bounds, **dict.fromkeys(soft)}, what)
    for name, least, greatest, lower, upper in zip(bounds, low, high, hard_lower, hard_upper, strict=True):
        if not math.isfinite(greatest - least):
            raise ModelError(f"{name} needs a finite range of starts: give it one in `{what}`")
        if least < lower or greatest > upper:
            raise ModelError(f"The starts of {name}, {least:g} to {greatest:g}, reach outside its bounds")
    return low, high


def usual_inputs(inputs: Signals) -> dict[str, Bounds]:
    """Return each input's bounds, with its usual size standing in for one that is missing or huge."""
    lower = np.where(inputs.shaped_below, inputs.lower, inputs.center - inputs.scale)
    upper = np.where(inputs.shaped_above, inputs.upper, inputs.center + inputs.scale)
    sides = np.clip([lower, upper], inputs.lower, inputs.upper).tolist()
    return dict(zip(inputs.names, zip(*sides, strict=True), strict=True))


def read_values(given: Any, what: str) -> dict[str, tuple[float, float, float]]:
    """Return each signal's least, median and greatest value, from a number, a range or a list of values."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ModelError(f"{what} must be a dictionary from names to (lower, upper)")
    found = {}
    for name, values in given.items():
        try:
            array = np.array(list(values) if isinstance(values, Iterable) else [values], float)
        except TypeError, ValueError:
            array = np.empty(0)
        if array.ndim != 1 or not array.size or not np.isfinite(array).all():
            raise ModelError(
                f"{what}[{name!r}] must be a finite range (lower, upper), a number or a list of numbers, "
                f"not {values!r}"
            )
        found[name] = float(array.min()), float(np.median(array)), float(array.max())
    return found


def read_profiles(
    profiles: Mapping[str, Any], ranges: Mapping[str, tuple[float, float, float]], horizon: int
) -> Floats:
    """Return the checked profiles as (profiles, steps, signals). A single row serves in every profile."""
    series = {name: read_series(rows, f"profiles[{name!r}]") for name, rows in profiles.items()}
    count = max(map(len, series.values()), default=1)
    values = np.empty((count, horizon, len(series)))
    for column, (name, rows) in enumerate(series.items()):
        if rows.shape[1] != horizon or len(rows) not in (1, count):
            raise ModelError(
                f"profiles[{name!r}] has the shape {rows.shape}, and needs {horizon} values, one for each "
                f"step, in 1 or {count} rows"
            )
        lower, _, upper = ranges[name]
        if rows.min() < lower or rows.max() > upper:
            raise ModelError(f"profiles[{name!r}] leaves the declared range, {lower:g} to {upper:g}")
        values[:, :, column] = rows
    return values
