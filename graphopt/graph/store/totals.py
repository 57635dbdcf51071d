"""Weighted sums over a set of scenarios, as variables that links and objectives may read.

A total t has the row −t. Each scenario adds its weighted share to that row, and the solvers hold the sum at
zero. The row itself has no bounds, since it is a definition and not a limit that could be relaxed.
"""

import math
from typing import Any, NamedTuple

import pyomo.environ as pyo

from .components import attach


class Total(NamedTuple):
    """One weighted sum, as a variable with the row that defines it."""

    #: The name of the template's scalar component that is summed.
    name: str
    variable: Any
    row: Any


class Totals:
    """The totals that have been asked of one set. They live on a block of the graph's private model."""

    def __init__(self, name: str, root: Any) -> None:
        self._name, self._root = name, root
        self._block: Any = None
        self.by_name: dict[str, Total] = {}

    @property
    def block(self) -> Any:
        """The block that stands for the set among the nodes of a solve. It is made on first use."""
        if self._block is None:
            self._block = attach(self._root, f"total_of_{self._name}", pyo.Block(concrete=True))
        return self._block

    def of(self, name: str) -> Total:
        """Return the total of a scalar component, and make it if this is the first request."""
        if name not in self.by_name:
            variable = attach(self.block, name, pyo.Var())
            row = attach(self.block, f"{name}_sum", pyo.Constraint(expr=-variable <= math.inf))
            self.by_name[name] = Total(name, variable, row)
        return self.by_name[name]

    def find(self, variable: Any) -> Total | None:
        return next((total for total in self.by_name.values() if total.variable is variable), None)

    def copied(self, twin: Any) -> Totals:
        """Return the totals of a copied set. `twin` gives the copy of a component."""
        new = Totals(self._name, twin(self._root))
        new._block = twin(self._block)
        new.by_name = {
            name: Total(name, twin(variable), twin(row)) for name, variable, row in self.by_name.values()
        }
        return new


class SetUse(NamedTuple):
    """What one solve needs of a set, besides its constraints."""

    totals: tuple[Total, ...] = ()
    #: False if `set_objective` has replaced them.
    keeps_objectives: bool = True

    @property
    def key(self) -> tuple[list[str], bool]:
        """A value that is equal for equal uses. Comparing the tuples would make Pyomo expressions."""
        return [total.name for total in self.totals], self.keeps_objectives
