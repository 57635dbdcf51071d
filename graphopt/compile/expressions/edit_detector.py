"""Notices the edits that give a traced component another meaning.

Pyomo's expressions are immutable, so each such edit replaces the `expr` of a constraint, an objective or a
named expression.
"""

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter, is_
from typing import Any

_expression, _sense = attrgetter("expr"), attrgetter("sense")


def identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two sequences hold the same objects in the same order."""
    return len(first) == len(second) and all(map(is_, first, second, strict=True))


class EditDetector:
    """The model must be traced again if an expression or a sense changes, or a fixed variable is freed."""

    def __init__(
        self, components: Sequence[Any], objectives: Sequence[Any] = (), fixed: Sequence[Any] = ()
    ) -> None:
        # The rows of a `MatrixConstraint` have no expression.
        examples = dict(zip(map(type, components), components, strict=True))
        classes = {cls for cls, item in examples.items() if hasattr(item, "expr")}
        self._components = list(compress(components, map(classes.__contains__, map(type, components))))
        self._expressions = list(map(_expression, self._components))
        self._objectives, self._senses, self._fixed = objectives, list(map(_sense, objectives)), fixed

    def unchanged(self) -> bool:
        return (
            all(map(is_, map(_expression, self._components), self._expressions, strict=True))
            and list(map(_sense, self._objectives)) == self._senses
            and all(variable.fixed for variable in self._fixed)
        )
