"""The units that a user has stated, as text for plots, reports and messages. They never enter a number."""

from collections.abc import Mapping
from typing import NamedTuple


class Labels(NamedTuple):
    """Writes a problem's names and values with their units, where those are stated."""

    #: The unit of each signal that has one, by name.
    units: Mapping[str, str]
    time_unit: str | None = None

    def axis(self, name: str) -> str:
        """Return a signal's name for an axis, such as "level (cm)"."""
        return _with_brackets(name, self.units.get(name))

    def time_axis(self) -> str:
        """Return the name of an axis of time, such as "time (s)"."""
        return _with_brackets("time", self.time_unit)

    def quantity(self, name: str, value: float) -> str:
        """Return a value of this signal, such as "14 cm"."""
        return _with_unit(value, self.units.get(name))

    def duration(self, value: float) -> str:
        """Return a length of time, such as "3 s"."""
        return _with_unit(value, self.time_unit)


def _with_brackets(name: str, unit: str | None) -> str:
    return f"{name} ({unit})" if unit else name


def _with_unit(value: float, unit: str | None) -> str:
    return f"{value:g} {unit}" if unit else f"{value:g}"
