"""Links that are sums of a few formulas over columns. Each formula is traced once for all its rows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from pyomo.common.numeric_types import native_types
from pyomo.core.base.constraint import ConstraintData, IndexedConstraint
from pyomo.core.expr import EqualityExpression, SumExpression, inequality

from ...solvers.arrays import Ints
from .shapes import TracedTerms, split_into_terms
from .trace import Unsupported, trace


class Summand(NamedTuple):
    """An expression in placeholders, with a column of values for each, and the sum that each row adds to."""

    formula: Any
    placeholders: list[Any]
    columns: list[list[Any]]
    rows: Ints
    #: The columns of variables that the formula reads, and the variables that it names itself.
    varying: list[list[Any]]
    shared: list[Any]

    def instance(self, place: int) -> Any:
        made = {id(item): column[place] for item, column in zip(self.placeholders, self.columns, strict=True)}

        def filled(node: Any) -> Any:
            if id(node) not in made:
                if node.__class__ in native_types or not node.is_expression_type():
                    return node
                if node.is_named_expression_type():
                    return node
                made[id(node)] = node.create_node_with_local_data(tuple(map(filled, node.args)))
            return made[id(node)]

        return filled(self.formula)


class Sums:
    """One call of `link_sums` makes these: the terms of all its sums, and each sum's bounds."""

    def __init__(self, summands: list[Summand], bounds: list[tuple[Any, Any]]) -> None:
        self.summands, self.bounds = summands, bounds

    @cached_property
    def _terms(self) -> dict[int, list[tuple[Summand, int]]]:
        terms = defaultdict(list)
        for summand in self.summands:
            for place, row in enumerate(summand.rows.tolist()):
                terms[row].append((summand, place))
        return terms

    def relation(self, number: int) -> Any:
        body = SumExpression([summand.instance(place) for summand, place in self._terms[number]])
        lower, upper = self.bounds[number]
        if lower is upper is not None:
            return EqualityExpression((body, lower))
        return inequality(lower, body, upper)

    def variables(self, number: int) -> list[Any]:
        """Those of a sum, with repeats."""
        terms = self._terms[number]
        return [column[place] for summand, place in terms for column in summand.varying] + [
            variable for summand, _ in terms for variable in summand.shared
        ]

    def traced(self, rows: Ints, named: list[Any]) -> Iterator[TracedTerms]:
        """Given each sum's row in the model, or -1 to leave it out. `named` is as for `trace`."""
        for summand in self.summands:
            kept = np.flatnonzero(rows[summand.rows] >= 0)
            kept = kept[np.argsort(rows[summand.rows[kept]], kind="stable")]
            if not len(members := rows[summand.rows[kept]]):
                continue
            try:
                code, leaves = trace([summand.formula], named)
            except Unsupported as error:
                error.index = int(members[0])
                raise
            given = {
                id(item): list(map(column.__getitem__, kept.tolist()))
                for item, column in zip(summand.placeholders, summand.columns, strict=True)
            }
            columns = [given.get(id(leaf)) or [leaf] * len(kept) for leaf in leaves]
            places = np.arange(len(leaves) * len(kept)).reshape(len(leaves), -1)
            terms = [item.for_each(places, members[None]) for item in split_into_terms(code)]
            yield TracedTerms(
                terms,
                np.fromiter(chain.from_iterable(columns), object, places.size),
                code.variable.repeat(len(kept)),
                np.tile(members, len(leaves)),
                code.is_smooth,
            )


class SumLink(ConstraintData):  # type: ignore[misc]
    """A constraint whose Pyomo expression is made when it is first asked for."""

    __slots__ = ("number", "sums")
    #: None once it has been given another expression.
    sums: Sums | None
    number: int

    def set_value(self, expr: Any) -> None:
        if isinstance(expr, tuple) and expr and isinstance(expr[0], Sums):
            self.sums, self.number = expr
        else:
            super().set_value(expr)
            self.sums, self.number = None, 0

    # Pyomo's other accessors, such as `body` and `lb`, go through these two.
    @property
    def expr(self) -> Any:
        self._build_expression()
        return super().expr

    def to_bounded_expression(self, evaluate_bounds: bool = False) -> Any:
        self._build_expression()
        return super().to_bounded_expression(evaluate_bounds)

    def _build_expression(self) -> None:
        if super().expr is None and self.sums is not None:
            super().set_value(self.sums.relation(self.number))


class SumLinks(IndexedConstraint):  # type: ignore[misc]
    """This indexed constraint holds the links of one call of `link_sums`."""

    # Pyomo has no public way to choose the class of a component's members; its own subclasses set this.
    # Plain members would each need their expression at once, which is the cost that `link_sums` avoids.
    _ComponentDataClass = SumLink


def sums_of(row: Any) -> Sums | None:
    """The sums that a row is one of, or None unless `link_sums` made it."""
    return row.sums if isinstance(row, SumLink) else None


def traced_sums(links: Sequence[Any], rows: Sequence[int], named: list[Any]) -> Iterator[TracedTerms]:
    """The terms of some links that have `sums`, given their rows in the model."""
    places: dict[Sums, Ints] = {}
    for link, row in zip(links, rows, strict=True):
        if link.sums not in places:
            places[link.sums] = np.full(len(link.sums.bounds), -1)
        places[link.sums][link.number] = row
    for sums, found in places.items():
        yield from sums.traced(found, named)
