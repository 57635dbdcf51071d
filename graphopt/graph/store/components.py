"""Pyomo components as flat lists, with the shapes of the arrays that stand for them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.numeric_types import native_types
from pyomo.core.base.component import ComponentBase

from ...compile.expressions.link_sums import sums_of
from ...compile.reading.read import relation_of
from ...errors import ModelError
from ...io.labels import Axis, Labelled, labels_of, places_of
from ...solvers.arrays import Floats

#: The `_kind` of each class of expression node that has been met.
_kinds: dict[type, str] = {}


def reusable(item: Any) -> Any:
    """Return an iterator, such as `variable.values()`, as a list, and anything else as it is."""
    return list(item) if isinstance(item, Iterator) else item


def members(item: Any) -> list[Any]:
    """Return the scalar parts of a component, or of nested sequences of components, in index order."""
    if not isinstance(item, ComponentBase):
        elements = item.values() if isinstance(item, Mapping) else item
        is_sequence = isinstance(item, Iterable) and not isinstance(item, str)
        return [part for element in elements for part in members(element)] if is_sequence else [item]
    if not item.is_indexed():
        return [item]
    # A parameter with a default makes its members on demand.
    return [item[index] for index in item.index_set()] if item.ctype is pyo.Param else list(item.values())


def shape_of(item: Any) -> tuple[int, ...]:
    """Return the shape of the array that stands for a component, or for a sequence of them.

    It has an axis for each index set, or a single axis if the component does not fill their product.
    """
    if isinstance(item, np.ndarray):
        return tuple(item.shape)
    if not isinstance(item, ComponentBase):
        return (len(members(item)),) if isinstance(item, Iterable) else ()
    if not item.is_indexed():
        return ()
    size, sets = len(item.index_set() if item.ctype is pyo.Param else item), item.index_set().subsets()
    shape = tuple(len(axis) if axis.isfinite() else -1 for axis in sets)
    return shape if math.prod(shape) == size else (size,)


def indices_of(item: Any) -> list[Any]:
    """Return a label for each member: its index or its key, or its name if it is in a plain list."""
    if isinstance(item, ComponentBase) and item.is_indexed():
        return list(item.index_set() if item.ctype is pyo.Param else item.keys())
    return list(labels_of(item) or (part.name for part in members(item)))


def in_index_order(data: Labelled, item: Any, what: str) -> Labelled:
    """Put the last axes of some data in the order of a component's indices.

    A component with several index sets takes an axis for each, or one axis of tuples, as a MultiIndex is.
    """
    shape = shape_of(item)
    if not shape or not data.axes or all(axis is None for axis in data.axes):
        return data
    if len(shape) == 1 or not isinstance(item, ComponentBase):
        return data.ordered(what, indices_of(item))
    sets: list[Axis] = [list(axis) for axis in item.index_set().subsets()]
    is_flat = data.values.shape[-1] == math.prod(shape) and data.values.shape[-len(shape) :] != shape
    if not is_flat:
        return data.ordered(what, *sets)
    values = data.ordered(what, list(item.index_set())).values
    return Labelled(values.reshape(*values.shape[:-1], *shape), (*data.axes[:-1], *sets))


def paired(first: Any, second: Any, what: str) -> list[tuple[Any, Any]]:
    """Pair the members of two components: by index if they have the same indices, or else in order.

    The keys of a dictionary or a Series must be the other side's indices, if that has any. Errors begin with
    `what`.
    """
    first, second = reusable(first), reusable(second)
    left, right = members(first), members(second)
    if len(left) != len(right):
        raise ModelError(f"{what} pairs {len(left)} variables with {len(right)}")
    shapes = shape_of(first), shape_of(second)
    if min(map(len, shapes)) > 1 and shapes[0] != shapes[1]:
        raise ModelError(f"{what} pairs variables of the shapes {shapes[0]} and {shapes[1]}")
    indexed = all(isinstance(side, ComponentBase) and side.is_indexed() for side in (first, second))
    if indexed and all(index in second for index in first):
        right = [second[index] for index in first]
    elif not indexed and all(map(_is_keyed, (first, second))):
        found, wanted = (labels_of(side) or indices_of(side) for side in (second, first))
        if not isinstance(wanted, range) and (places := places_of(found, wanted, what)):
            parts = [part for _, part in second.items()]
            right = members([parts[place] for place in places])
    return list(zip(left, right, strict=True))


def _is_keyed(item: Any) -> bool:
    return item.is_indexed() if isinstance(item, ComponentBase) else labels_of(item) is not None


def variables_in(*expressions: Any) -> Iterator[Any]:
    """Yield each variable in some expressions once.

    Pyomo's `identify_variables` does the same, but its set-up costs several times the walk of a short link.
    """
    pending, seen = list(expressions), set()
    while pending:
        node = pending.pop()
        if (kind := _kinds.get(node.__class__)) is None:
            kind = _kinds[node.__class__] = _kind(node)
        if kind and id(node) not in seen:
            seen.add(id(node))
            if kind == "variable":
                yield node
            else:
                pending += node.args


def variables_of(row: Any) -> Iterator[Any]:
    """Yield each variable of a constraint or an objective once."""
    sums = sums_of(row)
    return variables_in(*sums.variables(row.number)) if sums else variables_in(relation_of(row))


def _kind(node: Any) -> str:
    """Return "expression" or "variable", or "" for a number or a parameter."""
    if node.__class__ in native_types:
        return ""
    if node.is_expression_type():
        return "expression"
    return "variable" if node.is_variable_type() else ""


def attach(parent: Any, name: str, component: Any) -> Any:
    """Add a component under a name that may be taken, as "name" and "index" are on every block."""
    while hasattr(parent, name):
        name += "_"
    parent.add_component(name, component)
    return component


def load(variables: Iterable[Any], values: Floats) -> None:
    """Give variables these values. Fixed variables keep theirs, as do those whose value is not finite."""
    for variable, value in zip(variables, values.tolist(), strict=True):
        if not variable.fixed and math.isfinite(value):
            variable.set_value(value, skip_validation=True)
