"""Puts data in the order of its labels, where it comes as a pandas object or a dictionary.

Nothing here imports pandas: if no one else has, the data cannot be a pandas object.
"""

import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..errors import ModelError

#: The labels of one axis, or None if it has none. A `range` is the 0, 1, 2, ... that pandas gives to data
#: with no labels, which therefore may stand for positions.
type Axis = Sequence[Hashable] | None

#: A message lists this many labels, so that it stays on a line or two.
_MOST_SHOWN = 6


def is_pandas(data: Any) -> bool:
    """Return whether this is a Series or a DataFrame."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.Series | pandas.DataFrame)


def has_labels(data: Any) -> bool:
    """Return whether this is a pandas object or a dictionary, or a list that holds one."""
    # These are tuples and not unions, which a controller's call would pay for building each time.
    if isinstance(data, (list, tuple)):
        return bool(data) and not isinstance(data[0], (float, int)) and any(map(has_labels, data))
    return isinstance(data, Mapping) or is_pandas(data)


def labels_of(data: Any) -> Axis:
    """Return the labels of the first axis."""
    if isinstance(data, Mapping):
        return list(data)
    return _axis_of(data.index) if is_pandas(data) else None


def _axis_of(index: Any) -> Axis:
    labels, positions = index.tolist(), range(len(index))
    return positions if labels == list(positions) else labels


def common_labels(axes: Iterable[Axis]) -> Axis:
    """Return the first labels that are more than row numbers, or else the first of any kind."""
    labelled = [axis for axis in axes if axis is not None]
    named = (axis for axis in labelled if set(axis) != set(range(len(axis))))
    return next(named, labelled[0] if labelled else None)


def places_of(found: Axis, wanted: Axis, what: str, spare: Iterable[Hashable] = ()) -> list[int] | None:
    """Return the place in `found` of each label in `wanted`, or None if the data is to stay as it is.

    The labels in `spare` may be there too. Any other difference is a `ModelError` about `what`.
    """
    if found is None or wanted is None or list(found) == list(wanted):
        return None
    if isinstance(found, range) and set(found) != set(wanted):
        return None
    # The headings of a CSV file are text, even where they spell numbers.
    spelt = {str(label): label for label in (*spare, *wanted)}
    known = {*spare, *wanted}
    found = [label if label in known else spelt.get(str(label), label) for label in found]
    places = {label: place for place, label in enumerate(found)}
    faults = []
    if missing := [label for label in wanted if label not in places]:
        faults.append(f"lacks {_listed(missing)}")
    if unknown := [label for label in places if label not in known]:
        faults.append(f"has the unknown {_listed(unknown)}")
    if repeated := [label for place, label in enumerate(found) if places[label] != place]:
        faults.append(f"repeats {_listed(repeated)}")
    if faults:
        raise ModelError(
            f"{what} must be labelled by {_listed(wanted)}, but it {' and '.join(faults)}. "
            "To go by position, pass a plain array"
        )
    return [places[label] for label in wanted]


def _listed(labels: Sequence[Hashable]) -> str:
    return ", ".join(map(repr, labels[:_MOST_SHOWN])) + (", ..." if len(labels) > _MOST_SHOWN else "")


class Labelled(NamedTuple):
    """An array, with the labels of each of its axes."""

    values: np.ndarray
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, data: Any, what: str) -> Self:
        """Read an array, a pandas object, or dictionaries and lists of those, nested to any depth."""
        if is_pandas(data):
            return cls(data.to_numpy(na_value=np.nan), tuple(map(_axis_of, data.axes)))
        try:
            if not has_labels(data):
                return cls(values := np.asarray(data), (None,) * values.ndim)
            rows = [cls.of(row, what) for row in (data.values() if isinstance(data, Mapping) else data)]
            inner = [common_labels(axes) for axes in zip(*(row.axes for row in rows), strict=True)]
            values = np.array([row.ordered(f"A row of {what}", *inner).values for row in rows])
        except ModelError:
            raise
        except ValueError as error:
            raise ModelError(f"{what} is not an array of numbers: {error}") from None
        return cls(values, (labels_of(data), *inner))

    @classmethod
    def by_column(cls, data: Any, what: str, labels: Sequence[Hashable]) -> Self:
        """Read a row or a table whose columns are to be `labels`. A dictionary may hold rows or columns."""
        given = cls.of(data, what)
        if len(given.axes) != 2:
            return given
        first, last = (isinstance(axis, list) and not set(axis).isdisjoint(labels) for axis in given.axes)
        # A DataFrame's rows may well be numbered as its columns are.
        is_clear = isinstance(data, Mapping) or not all(isinstance(label, int) for label in labels)
        return cls(given.values.T, given.axes[::-1]) if first and not last and is_clear else given

    def ordered(self, what: str, *wanted: Axis, spare: Iterable[Hashable] = ()) -> Self:
        """Put the last axes in the order of the wanted labels. None leaves an axis as it is."""
        values, axes = self.values, list(self.axes)
        for axis, labels in zip(reversed(range(len(axes))), reversed(wanted), strict=False):
            if (places := places_of(axes[axis], labels, what, spare)) is not None:
                values, axes[axis] = values.take(places, axis), labels
        return type(self)(values, tuple(axes))


def in_order(data: Any, what: str, *labels: Axis, spare: Iterable[Hashable] = ()) -> Any:
    """Put labelled data in the order of some labels.

    A Series, a DataFrame and a dictionary have labels, also inside a list. The 0, 1, 2, ... that pandas gives
    by default count as positions, unless they are the wanted labels.

    Args:
        data: The user's data.
        what: Its name in an error's message.
        labels: The wanted labels of each of its last axes. None leaves an axis as it is.
        spare: Further labels that the data may have, whose entries are left out.

    Returns:
        An array, or the data itself if it has no labels.

    Raises:
        ModelError: If its labels differ from the wanted ones.

    Example:
        >>> in_order({"corn": 3.0, "wheat": 2.5}, "The yields", ["wheat", "corn"]).tolist()
        [2.5, 3.0]
    """
    if not has_labels(data):
        return data
    given = Labelled.by_column(data, what, labels[0] or ()) if len(labels) == 1 else Labelled.of(data, what)
    return given.ordered(what, *labels, spare=spare).values
