"""Checks the arguments of `link_sums`, and adds its links."""

from collections.abc import Iterable, Mapping
from itertools import chain
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.errors import PyomoException
from pyomo.core.base.param import ParamData
from pyomo.core.base.var import VarData
from pyomo.core.expr.numeric_expr import NumericValue

from ...compile.expressions.link_sums import SumLinks, Summand, Sums
from ...errors import ModelError
from ...io.labels import common_labels, is_pandas, labels_of, places_of
from .components import attach, variables_in
from .editing import check_name, check_variables
from .graph_data import GraphData

# A float is a `Real` too, but is recognised several times as fast by its own class.
_NUMBER = float, Real


def link_sums(
    graph_data: GraphData, name: str, terms: Iterable[Any], lower: Any, upper: Any, equals: Any
) -> dict[Any, Any]:
    """Do the work of `ModelGraph.link_sums`, which describes the arguments."""
    check_name(graph_data, name)
    if (equals is None) == (lower is None and upper is None):
        raise ModelError(f"The links {name} need either equals, or lower, upper or both")
    # Each link's number by its key, in the order in which the terms first name them.
    numbers: dict[Any, int] = {}
    summands: list[Summand] = []
    checked: set[int] = set()
    for at, term in enumerate(terms, 1):
        term_name = f"Term {at} of {name}"
        summands.append(summand := _summand(term_name, term, numbers))
        read = list(chain(summand.shared, *summand.varying))
        by_id = dict(zip(map(id, read), read, strict=True))
        check_variables(graph_data, (item for key, item in by_id.items() if key not in checked), term_name)
        checked.update(by_id)
    if equals is None:
        least, most = (_side(name, given, numbers) for given in (lower, upper))
    else:
        least = most = _side(name, equals, numbers)
    for key, low, high in zip(numbers, least, most, strict=True):
        is_crossed = isinstance(low, _NUMBER) and isinstance(high, _NUMBER) and float(high) < float(low)
        if is_crossed or (low is None and high is None):
            raise ModelError(f"The link {name}[{key}] cannot have the bounds {low} and {high}")
    sums = Sums(summands, list(zip(least, most, strict=True)))
    component = attach(graph_data.root, name, SumLinks(pyo.Any))
    links = {key: component.add(key, (sums, number)) for key, number in numbers.items()}
    graph_data.components[name] = component, list(links.values())
    graph_data.links.update(dict.fromkeys(links.values()))
    graph_data.edited()
    return links


def _summand(term_name: str, term: Any, numbers: dict[Any, int]) -> Summand:
    """Check one term, and call its formula on placeholders. `numbers` gains the keys that are new."""
    if not isinstance(term, tuple | list) or len(term) < 2 or not callable(term[1]):
        raise ModelError(f"{term_name} must be (keys, formula, column, ...)")
    keys, *columns = (_listed(term_name, given) for given in (term[0], *term[2:]))
    keys = [tuple(key) if isinstance(key, list) else key for key in keys]
    columns = _aligned(term_name, keys, term, columns)
    if any(len(column) != len(keys) for column in columns):
        lengths = ", ".join(str(len(column)) for column in columns)
        raise ModelError(f"{term_name} has {len(keys)} keys, and columns of the lengths {lengths}")
    placeholders = []
    for place, column in enumerate(columns, 1):
        classes = set(map(type, column))
        if all(issubclass(cls, VarData) for cls in classes):
            placeholders.append(pyo.Var())
        elif all(issubclass(cls, Real | ParamData) for cls in classes):
            placeholders.append(pyo.Param(mutable=True))
        else:
            raise ModelError(
                f"{term_name} needs only variables in its column {place}, or only numbers and parameters"
            )
        placeholders[-1].construct()
    try:
        formula = term[1](*placeholders)
    except (TypeError, ValueError, PyomoException) as error:
        raise ModelError(
            f"{term_name} failed on placeholders for its {len(columns)} columns. They have no values, "
            f"so work out in a column what Pyomo cannot express. {error}"
        ) from error
    if not isinstance(formula, Real | NumericValue):
        raise ModelError(f"{term_name} must give an expression, not {type(formula).__name__}")
    given, read = dict(zip(map(id, placeholders), columns, strict=True)), list(variables_in(formula))
    varying = [given[id(variable)] for variable in read if id(variable) in given]
    shared = [variable for variable in read if id(variable) not in given]
    rows = np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)
    return Summand(formula, placeholders, columns, rows, varying, shared)


def _aligned(term_name: str, keys: list[Any], term: Any, columns: list[list[Any]]) -> list[list[Any]]:
    """Return the columns with their entries beside the keys, and beside each other, as their labels say.

    A column's labels are either the links' keys, or those of the term's own rows, such as a network's pipes.
    """
    are_numbers = all(isinstance(key, Integral) for key in keys)
    aligned, by_row = list(columns), {}
    for number, given in enumerate(term[2:]):
        labels = list(given.keys()) if isinstance(given, pyo.Var | pyo.Param) else labels_of(given)
        if labels is None or list(labels) == keys:
            continue
        entries = dict(zip(labels, columns[number], strict=True))
        if not are_numbers and len(entries) == len(labels) and entries.keys() >= set(keys):
            aligned[number] = [entries[key] for key in keys]
        elif len(labels) == len(keys) and entries.keys() == set(keys):
            # Whole numbers may as well count the rows, as in a ring of pipes from 0, 1, 2 to 1, 2, 0.
            raise ModelError(f"{term_name} has a column with its keys in another order. Give it as a list")
        else:
            by_row[number] = labels
    rows = common_labels([labels_of(term[0]), *by_row.values()])
    for number, labels in by_row.items():
        # Pyomo components over different sets pair in order, as they do in `link_equal`.
        if isinstance(term[2 + number], pyo.Var | pyo.Param) and set(labels) != set(rows or ()):
            continue
        if places := places_of(labels, rows, f"Column {number + 1} of {term_name}"):
            aligned[number] = [columns[number][place] for place in places]
    return aligned


def _listed(term_name: str, given: Any) -> list[Any]:
    """Return the keys or a column of a term as a list."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ModelError(f"{term_name} needs sequences for its keys and columns, not {type(given).__name__}")
    # Iterating over these would give their indices.
    if isinstance(given, Mapping | pyo.Var | pyo.Param):
        return list(given.values())
    # The type is asked, since a Pyomo slice claims to have every attribute.
    array: Any = given
    return list(array.tolist() if hasattr(type(given), "tolist") else given)


def _side(name: str, given: Any, keys: Mapping[Any, int]) -> list[Any]:
    """Return a bound for each key, from one for all or from a dictionary, a Series or a parameter."""
    if is_pandas(given) and given.ndim == 1:
        if given.index.has_duplicates:
            raise ModelError(
                f"The links {name} have two bounds for the key {given.index[given.index.duplicated()][0]!r}"
            )
        given = given.to_dict()
    if isinstance(given, Mapping) or (isinstance(given, pyo.Param) and given.is_indexed()):
        for key in keys:
            if key not in given:
                raise ModelError(f"The links {name} have no bound for the key {key!r}")
        if isinstance(given, Mapping) and len(given) > len(keys):
            key = next(key for key in given if key not in keys)
            raise ModelError(f"The links {name} have a bound for the key {key!r}, but no term")
        bounds = [given[key] for key in keys]
    else:
        bounds = [given] * len(keys)
    for bound in bounds:
        if not (bound is None or isinstance(bound, _NUMBER) or _is_constant(bound)):
            raise ModelError(
                f"A bound of the links {name} must be a number or a parameter, or a dictionary of those "
                f"by key, not {type(bound).__name__}"
            )
    return bounds


def _is_constant(bound: Any) -> bool:
    return isinstance(bound, NumericValue) and not bound.is_potentially_variable()
