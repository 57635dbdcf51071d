"""Traces many lists of expressions, of which most are alike.

One list is traced in full. Others are then walked beside its code, many at once, which takes a few passes of
built-in functions for each step and no Python call for each expression.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from operator import attrgetter, is_
from typing import Any

from .trace import Code, Unsupported, kind_of_class, operation, trace

#: Lists are compared with the first in chunks of this many, so that a rare code is given up early.
_AT_ONCE = 64
#: Fewer lists than this are traced one by one.
_FEWEST = 6
_PLAIN = ("+", "*", "/", "neg")
_arguments = attrgetter("args")

Column = Sequence[Any]
#: A code, the numbers of some units that have it, and each leaf's objects in those units.
Traced = tuple[Code, list[int], list[Column]]


def trace_all(units: Sequence[list[Any]], hints: Sequence[Hashable], named: list[Any]) -> Iterator[Traced]:
    """Only units with equal hints are compared, and empty ones are left out.

    An `Unsupported` error gets the number of its `unit`.
    `named` is as for `trace`.
    """

    def traced(unit: int) -> tuple[Code, list[Any]]:
        try:
            return trace(units[unit], named)
        except Unsupported as error:
            error.unit = unit
            raise

    similar = defaultdict(list)
    for unit, hint in enumerate(hints):
        if units[unit]:
            similar[hint, len(units[unit])].append(unit)
    for waiting in similar.values():
        unmatched: list[int] = []
        while len(waiting) >= _FEWEST:
            leader, left = waiting[0], []
            code = traced(leader)[0]
            for start in range(0, len(waiting), _AT_ONCE):
                chunk = waiting[start : start + _AT_ONCE]
                unlike, leaves = _follow(code, [units[unit] for unit in (leader, *chunk)], named)
                kept = [place for place in range(1, len(chunk) + 1) if place not in unlike]
                left += [chunk[place - 1] for place in sorted(unlike)]
                if kept:
                    columns = [
                        [column[place] for place in kept] if unlike else column[1:] for column in leaves
                    ]
                    yield code, [chunk[place - 1] for place in kept], columns
                if len(left) > 0.9 * (start + len(chunk)):
                    # This code is rare, and those that follow may have a common one.
                    unmatched += left[:_AT_ONCE]
                    left = left[_AT_ONCE:] + waiting[start + _AT_ONCE :]
                    break
            waiting = left
        for unit in unmatched + waiting:
            code, objects = traced(unit)
            yield code, [unit], [(leaf,) for leaf in objects]


def _follow(code: Code, units: list[list[Any]], named: list[Any]) -> tuple[set[int], list[Column]]:
    """The places of the units that differ from the first, whose code this is, and a column for each leaf."""
    unlike: set[int] = set()
    # Leaves are numbered from the end, so this list takes any operand as an index.
    columns: list[Any] = [None] * (len(code.steps) + len(code.variable))

    def keeping(column: Column, fits: Any) -> Column:
        """Where a unit differs, the first stands in for it, so that the walk can go on."""
        wrong = {place for place, fit in enumerate(fits) if not fit}
        unlike.update(wrong)
        return [column[0 if place in wrong else place] for place in range(len(column))]

    def meet(operand: int, column: Column) -> None:
        while True:
            kinds = set(map(kind_of_class, set(map(type, column))))
            if "named" not in kinds:
                break
            named.extend(item for item in column if kind_of_class(type(item)) == "named")
            column = [item.expr if kind_of_class(type(item)) == "named" else item for item in column]
        if len(kinds) > 1:
            first = kind_of_class(type(column[0]))
            column = keeping(column, (kind_of_class(type(item)) == first for item in column))
        if columns[operand] is None:
            columns[operand] = column
        elif not all(map(is_, column, columns[operand], strict=True)):
            keeping(column, map(is_, column, columns[operand], strict=True))

    for operand, column in zip(code.roots, zip(*units, strict=True), strict=True):
        meet(operand, column)
    for index in reversed(range(len(code.steps))):
        (operator, *operands), column = code.steps[index], columns[index]
        if operator in _PLAIN:
            arguments: Column = list(map(_arguments, column))
        else:
            found = [_operation(item) for item in column]
            arguments = keeping([item[1] for item in found], (item[0] == operator for item in found))
        if operator not in _PLAIN[1:] and len(set(map(len, arguments))) > 1:
            arguments = keeping(arguments, (len(item) == len(operands) for item in arguments))
        for operand, below in zip(operands, zip(*arguments, strict=True), strict=True):
            meet(operand, below)
    return unlike, columns[: len(code.steps) - 1 if code.steps else None : -1]


def _operation(node: Any) -> tuple[Any, Any]:
    try:
        return operation(kind_of_class(type(node)), node)
    except Unsupported:
        return None, ()
