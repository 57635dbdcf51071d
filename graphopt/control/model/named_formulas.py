"""An imported model's expressions, as the functions that a `ControlProblem` takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...compile.expressions.formulas import Formulas, expression_of

#: The arguments of `ControlProblem` that declare what p holds, in its order.
SIGNAL_KINDS = "references", "disturbances", "parameters", "noise"


def signal_names(declarations: Mapping[str, Any]) -> list[str]:
    """Return the names of the signals among a problem's arguments, in the order of p."""
    return [name for kind in SIGNAL_KINDS for name in declarations.get(kind, ())]


@dataclass(frozen=True)
class NamedFormulas:
    """A function from (x, u, p) to expressions by name. Unlike a closure, it can be pickled."""

    formulas: Formulas
    #: The names of the formulas' variables: those in x, those in u, and those in p.
    arguments: tuple[Sequence[str], Sequence[str], Sequence[str]]
    results: Sequence[str]
    #: If given, a step of traced code that compares each result with zero.
    relation: Any = None

    def __call__(self, x: Any, u: Any, p: Any = None) -> dict[str, Any]:
        values = [
            given[name] for given, names in zip((x, u, p), self.arguments, strict=True) for name in names
        ]
        found = self.formulas(values)
        if self.relation is not None:
            found = [expression_of(self.relation, value, 0.0) for value in found]
        return dict(zip(self.results, found, strict=True))
