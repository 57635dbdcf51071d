"""Notices the edits that give a traced component another meaning.

Pyomo's expressions are immutable, so each such edit replaces the `expr` of a constraint, an objective or a
named expression.
"""

from collections.abc import Sequence
from operator import attrgetter, is_
from typing import Any

_expression, _sense = attrgetter("expr"), attrgetter("sense")


def identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second, strict=True))


class EditDetector:
    def __init__(
        self, holders: Sequence[Any], objectives: Sequence[Any] = (), fixed: Sequence[Any] = ()
    ) -> None:
        """It holds while the `holders` keep their expressions, objectives their senses, and `fixed` that."""
        self._holders = list({id(holder): holder for holder in holders if hasattr(holder, "expr")}.values())
        self._expressions = list(map(_expression, self._holders))
        self._objectives, self._senses, self._fixed = objectives, list(map(_sense, objectives)), fixed

    def unchanged(self) -> bool:
        return (
            all(map(is_, map(_expression, self._holders), self._expressions, strict=True))
            and list(map(_sense, self._objectives)) == self._senses
            and all(variable.fixed for variable in self._fixed)
        )
