"""A plant's algebraic variables: those that a formula gives, and the *unknowns* that each step solves for.

A formula takes its variable's place in every function of the problem. The unknowns come at the end of x.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from pyomo.core.expr import EqualityExpression, UnaryFunctionExpression

from ...compile.expressions.formulas import Formulas
from ...compile.expressions.trace import Unsupported
from ...errors import ModelError
from ...solvers.arrays import Floats
from ..policy.signals import Bounds, read_box
from .elimination import solve_by_formula
from .user_functions import Named, by_name, objects


class NamedStates(Named):
    """The states, which also give the algebraic variables by name. Only the states are unpacked."""

    __slots__ = ("_algebraic", "_look_up")

    def __init__(
        self, names: Any, values: Any, algebraic: Sequence[str], look_up: Callable[[str], Any]
    ) -> None:
        super().__init__(names, values)
        self._algebraic, self._look_up = algebraic, look_up

    def __getattr__(self, name: str) -> Any:
        if name in self._algebraic:
            return self._look_up(name)
        raise AttributeError(f"{name!r} is not one of {', '.join([*vars(self), *self._algebraic])}")


class Loop(NamedTuple):
    """Equations that must be solved together, and their variables, each by its number."""

    equations: list[int]
    variables: list[int]


def residuals_of(result: Any) -> list[Any]:
    """Return the result of `equations` as expressions that must be zero."""
    residuals = []
    for name, relation in by_name(result).items():
        if not isinstance(relation, EqualityExpression):
            raise ModelError(
                f"equations must give a list of equalities, written with ==, and for {name} it gives "
                f"{type(relation).__name__}"
            )
        residuals.append(relation.args[0] - relation.args[1])
    return residuals


class AlgebraicSystem:
    """The equations in block-triangular order, with each block solved by a formula if it can be."""

    def __init__(
        self, bounds: Mapping[str, Bounds], residuals: list[Any], x: Any, z: Any, u: Any, p: Any
    ) -> None:
        """The residuals are expressions in the states x, the algebraic variables z, and u and p."""
        self.names, self._n_states, self._n_inputs = tuple(bounds), len(x), len(u)
        self._lower: Floats
        self._upper: Floats
        self._lower, self._upper = read_box(bounds, "algebraic") if bounds else (np.empty(0), np.empty(0))
        variables = [*z, *x, *u, *p]
        try:
            reads = Formulas(residuals, variables).variables_read()
        except Unsupported as error:
            raise ModelError(f"Number {error.index + 1} of the equations {error}") from None
        # Each formula replaces its variable here, so that later loops are solved in terms of it.
        values = list(variables)
        unknown: list[int] = []
        remaining: list[Any] = []
        #: The loops that have no formula, in the order of solution, by their places among the unknowns.
        self.loops: list[range] = []
        for loop in _loops(self.names, [{place for place in read if place < len(z)} for read in reads]):
            equations = Formulas([residuals[number] for number in loop.equations], variables)
            solved = solve_by_formula(
                equations, values, loop.variables, [self._lower[place] >= 0 for place in loop.variables]
            )
            if solved is None:
                self.loops.append(range(len(unknown), len(unknown) + len(loop.variables)))
                unknown += loop.variables
                remaining += equations(values)
            else:
                for place, value in zip(loop.variables, solved, strict=True):
                    values[place] = value
        #: The names of the unknowns, and their bounds.
        self.unknowns = tuple(self.names[place] for place in unknown)
        self.lower, self.upper = self._lower[unknown], self._upper[unknown]
        arguments = [*x, *z[unknown], *u, *p]
        self._values, self._residuals = Formulas(values[: len(z)], arguments), Formulas(remaining, arguments)
        # A bound of zero on a square root says nothing, so it is no limit.
        self._is_root = [_is_square_root(value) for value in values[: len(z)]]

    def named(self, states: Any, x: Any, u: Any, p: Any) -> Named:
        """Return x as a user's function sees it. x may lack the unknowns, and u may be None."""

        @cache
        def values() -> dict[str, Any]:
            return dict(zip(self.names, self._values(self._arguments(x, u, p)), strict=True))

        def look_up(name: str) -> Any:
            if (value := values()[name]) is None:
                needs = "depends on the inputs or " if u is None else ""
                raise ModelError(f"{name} cannot be read here, since it {needs}has no formula")
            return value

        return NamedStates(states, x[: self._n_states], self.names, look_up)

    def residuals(self, x: Any, u: Any, p: Any) -> Any:
        """Return what must be zero for the unknowns at the end of x, with an entry for each."""
        return objects(self._residuals(self._arguments(x, u, p)))

    def excesses(self, states: Any, x: Any, u: Any, p: Any) -> list[tuple[str, Any]]:
        """Return the bounds of the algebraic variables, as names with functions that must not be positive."""
        named, rows = self.named(states, x, u, p), []
        for name, lower, upper, is_root in zip(
            self.names, self._lower.tolist(), self._upper.tolist(), self._is_root, strict=True
        ):
            if lower > (0 if is_root else -np.inf):
                rows.append((name, lower - named[name]))
            if upper < np.inf:
                rows.append((name, named[name] - upper))
        return rows

    def _arguments(self, x: Any, u: Any, p: Any) -> list[Any]:
        """Return the arguments of the formulas, with None for each that is not known."""
        missing = [None] * (self._n_states + len(self.unknowns) - len(x))
        return [*x, *missing, *([None] * self._n_inputs if u is None else u), *p]


def _is_square_root(value: Any) -> bool:
    return isinstance(value, UnaryFunctionExpression) and value.getname() == "sqrt"


def _loops(names: Sequence[str], reads: list[set[int]]) -> list[Loop]:
    """Return the blocks in the order of solution, given the variables that each equation reads.

    Each variable is matched with an equation. It then needs the others that this equation reads, and the
    strongly connected components of those needs are the blocks.
    """
    if len(reads) != len(names):
        raise ModelError(
            f"There must be one equation for each algebraic variable, and there are {len(reads)} for "
            f"{len(names)}: {', '.join(names)}"
        )
    # Variable i is the vertex i, and equation i the vertex ~i.
    import networkx as nx  # It is slow to import, and few plants need it.

    incidence = nx.Graph((~number, variable) for number, read in enumerate(reads) for variable in read)
    matched = nx.bipartite.maximum_matching(incidence, [vertex for vertex in incidence if vertex < 0])
    if free := [name for variable, name in enumerate(names) if variable not in matched]:
        raise ModelError(
            f"The equations do not determine {', '.join(free)} from the states and the inputs, so the model "
            "is not of index 1. Differentiate each equation that binds the states alone, or use it to remove "
            "a state"
        )
    needs = nx.DiGraph(
        (other, variable) for variable in range(len(names)) for other in reads[~matched[variable]]
    )
    blocks = nx.condensation(needs)
    members = (sorted(blocks.nodes[block]["members"]) for block in nx.topological_sort(blocks))
    return [Loop([~matched[variable] for variable in variables], variables) for variables in members]
