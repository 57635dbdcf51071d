"""A graph's plain nodes and links as one `ModelArrays`, whose numbers can be read again after an edit."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, count, filterfalse, repeat
from operator import is_not
from typing import Any, NamedTuple

import numpy as np
from pyomo.core.expr import identify_variables

from ...errors import ModelError
from ...solvers.arrays import Bools, Floats, Ints, positions
from ..expressions.edit_detector import EditDetector, identical
from ..expressions.link_sums import sums_of, traced_sums
from ..expressions.shapes import Terms, TracedTerms, join, split_into_terms
from ..expressions.trace import Unsupported, trace_units
from .contents import Contents
from .model_arrays import ModelArrays, ModelStructure
from .read import (
    Inputs,
    Source,
    are_literal,
    fix,
    foreign_variable_error,
    numbers,
    read_bounds,
    read_integers,
    read_rows,
    read_scales,
    read_values,
)

#: Units are traced in batches of about this size, whose nodes and arrays stay in the processor's cache.
_OPERANDS_AT_ONCE = 16_000
#: The rows in the first batch, which shows how large a row is.
_FIRST_ROWS = 256
_ON_ANOTHER_NODE = (
    "which is on another node. Relate nodes with graph.link or graph.set_objective, "
    "or else split or aggregate again"
)


@dataclass(frozen=True, eq=False)
class Nodes:
    """The plain nodes and links are one model here. This records which node has each variable and row."""

    source: Source
    #: The position of each variable, by its `id`.
    index: dict[int, int]
    #: The node of each variable.
    node_of: Ints
    #: The node of each row before the links.
    node_of_row: Ints
    #: Each node's number of variables and constraints.
    sizes: Floats
    #: The links are followed by the objectives that belong to no node.
    end_of_links: int
    #: For each row, whether its bounds are plain numbers, which no change of data alters.
    has_literal_bounds: Bools

    @property
    def first_link(self) -> int:
        return len(self.node_of_row)

    @cached_property
    def link_terms(self) -> list[Terms]:
        """The terms of the links, and of the objectives that belong to no node."""
        terms = self.source.arrays.structure.terms
        found = ((item, (item.rows[0] >= self.first_link).nonzero()[0]) for item in terms)
        return [item.take(instances) for item, instances in found if len(instances)]


class NodeReader:
    """This traces the expressions of nodes and links once, and reads their numbers at each call of `read`.

    A maximised objective is negated.

    Args:
        nodes: What each node holds.
        links: The constraints that join nodes.
        objectives: The objectives that belong to no node.
        describe: Gives the words for a component in an error's message.
        adopts: If true, the nodes come with no variables. The reader takes those that the rows read, wherever
            they are declared, and leaves `Nodes.node_of` for its caller to decide.
    """

    def __init__(
        self,
        nodes: Sequence[Contents],
        links: Sequence[Any] = (),
        objectives: Sequence[Any] = (),
        describe: Callable[[Any], str] = str,
        adopts: bool = False,
    ) -> None:
        self._describe, self._adopts = describe, adopts
        self._variables, self._rows, self._counts = listed(nodes, links, objectives)
        self._index = {id(variable): position for position, variable in enumerate(self._variables)}
        if len(self._index) < len(self._variables):
            twice = next(item for at, item in enumerate(self._variables) if self._index[id(item)] != at)
            raise ModelError(f"The variable {twice.name} is on two nodes")
        n_variables, n_constraints, n_objectives = np.array(self._counts[:-1], int).reshape(-1, 3).T
        self._node_of, self._node_of_row = (
            np.repeat(np.arange(len(nodes)), counts) for counts in (n_variables, n_constraints + n_objectives)
        )
        self._sizes = (n_variables + n_constraints).astype(float)
        self._end_of_links = len(self._node_of_row) + len(links)

        self._is_objective = np.repeat(
            np.tile([False, True], len(nodes) + 1),
            [*np.column_stack([n_constraints, n_objectives]).ravel(), len(links), len(objectives)],
        )
        # Each node, each link and each further objective is a unit, which is known by its first row.
        units = np.arange(len(self._rows))
        units[: len(self._node_of_row)] = self._node_of_row.searchsorted(self._node_of_row)

        # The links of `link_sums` have no expression to read.
        sums = list(map(sums_of, links))
        summed = list(compress(range(len(self._node_of_row), self._end_of_links), sums))
        self._summed, self._sums = list(compress(links, sums)), list(filter(None, sums))
        is_written = np.ones(len(self._rows), bool)
        is_written[summed] = False
        written, places = list(compress(self._rows, is_written.tobytes())), is_written.nonzero()[0]
        bodies, pairs = read_rows(written, self._is_objective[places], describe)
        if summed:
            pairs += [each.bounds[link.number] for link, each in zip(self._summed, self._sums, strict=True)]
            pairs = list(map(pairs.__getitem__, np.argsort(np.append(places, summed)).tolist()))
        self._read_bounds(list(chain.from_iterable(pairs)))
        varying = [bound for bound in self._open_bounds[1].items if bound.is_potentially_variable()]
        if adopts:
            self._adopt([variable for bound in varying for variable in identify_variables(bound)])

        named: list[Any] = []
        fixed: list[Any] = []
        traced = chain(_traced(bodies, places, units, named), traced_sums(self._summed, summed, named))
        try:
            parts = [_Part.of(item, self._positions(item, units, fixed)) for item in traced]
        except Unsupported as error:
            raise ModelError(f"The {describe(self._rows[error.index])} {error}") from None
        self._structure, parameters = _structure(parts, len(self._variables), len(self._rows))
        self._parameters, self._inputs = _Constants(parameters), Inputs(parameters, pairs)
        # A fixed variable passes for a constant on another node, in a range's bounds, and under floor.
        if varying or not all(part.is_smooth for part in parts):
            fixed = [variable for variable in self._variables if variable.fixed]
        self._edit_detector = EditDetector(
            written + named, list(compress(self._rows, self._is_objective.tobytes())), fixed
        )

    def _read_bounds(self, bounds: list[Any]) -> None:
        """Sort the rows' bounds into numbers, and expressions to evaluate at each `read`.

        `bounds` has the lower and the upper one of each row in turn.
        """
        literal, objects = are_literal(bounds), np.fromiter(bounds, object, len(bounds))
        self._has_literal_bounds = literal[::2] & literal[1::2]
        self._open_bounds = (~literal).nonzero()[0], _Constants(objects[~literal].tolist())
        given = literal & np.fromiter(map(is_not, bounds, repeat(None)), bool, len(bounds))
        self._bounds = np.tile([-np.inf, np.inf], len(self._rows))
        self._bounds[given] = objects[given]

    def describes(self, nodes: Sequence[Contents], links: Sequence[Any], objectives: Sequence[Any]) -> bool:
        """Return whether these differ from what was traced in nothing but numbers and fixings."""
        variables, rows, counts = listed(nodes, links, objectives)
        return (
            counts == self._counts
            and (self._adopts or identical(variables, self._variables))
            and identical(rows, self._rows)
            and identical(list(map(sums_of, self._summed)), self._sums)
            and self._edit_detector.unchanged()
        )

    @cached_property
    def names(self) -> str:
        """A digest of the names of all the variables and rows, for the ranks to compare."""
        return hashlib.sha256(repr([item.name for item in self._variables + self._rows]).encode()).hexdigest()

    @property
    def parameters(self) -> list[Any]:
        """The mutable parameters that the rows' bodies read."""
        return self._parameters.items

    def read(self, scaled: bool = False) -> Nodes:
        """Return the model with its numbers as they are now, and with its scaling factors if `scaled`."""
        variables, describe = self._variables, self._describe
        values = read_values(variables, describe)[:, None]
        lower, upper = (side[:, None] for side in read_bounds(variables, describe))
        fix(variables, values, lower, upper, describe)
        bounds, (places, open_bounds) = self._bounds.copy(), self._open_bounds
        bounds[places] = open_bounds.values()
        data = self._parameters.values()[:, None]
        source = Source(
            ModelArrays(self._structure, values, lower, upper, bounds[::2, None], bounds[1::2, None], data),
            variables,
            self._rows,
            self._is_objective,
            read_integers(variables, describe),
            read_scales(variables, self._rows, describe) if scaled else None,
            self._inputs,
            lambda item, _: describe(item),
        )
        structure = self._node_of, self._node_of_row, self._sizes, self._end_of_links
        return Nodes(source, self._index, *structure, self._has_literal_bounds)

    def _adopt(self, variables: list[Any]) -> None:
        """Append those of some variables that are new, in order."""
        met = dict(zip(map(id, variables), variables, strict=True))
        new = list(filterfalse(self._index.__contains__, met))
        self._index.update(zip(new, count(len(self._variables))))
        self._variables += map(met.__getitem__, new)

    def _positions(self, part: TracedTerms, units: Ints, constant: list[Any]) -> Ints:
        """Return the positions of the leaves that are variables, and check that their rows may read them.

        `constant` gains the fixed variables that one node reads from another.
        """
        used, readers = part.leaves[part.variable].tolist(), part.units[part.variable]
        if self._adopts:
            self._adopt(used)
        places = np.fromiter(map(self._index.get, map(id, used), repeat(-1)), int, len(used))
        if self._adopts:
            return places
        foreign, on_nodes = places < 0, (readers < len(self._node_of_row)) & (places >= 0)
        foreign[on_nodes] = self._node_of[places[on_nodes]] != self._node_of_row[readers[on_nodes]]
        for leaf in foreign.nonzero()[0].tolist():
            if places[leaf] >= 0 and used[leaf].fixed:
                constant.append(used[leaf])
                continue
            reason = _ON_ANOTHER_NODE if places[leaf] >= 0 else "which is on no node of this graph"
            rows = list(compress(self._rows, units == readers[leaf]))
            raise foreign_variable_error(used[leaf], rows, self._describe, reason)
        return places


def _traced(bodies: list[Any], rows: Ints, units: Ints, named: list[Any]) -> Iterator[TracedTerms]:
    """Trace some whole units at a time, given the row of each body and the unit of each row.

    `named` gains the named expressions that are met.
    """
    units, start, n_rows = units[rows], 0, _FIRST_ROWS
    while start < len(bodies):
        end = int(units.searchsorted(units[min(start + n_rows, len(units)) - 1], "right"))
        try:
            code, leaves, readers = trace_units(bodies[start:end], units[start:end], named)
        except Unsupported as error:
            error.index = int(rows[start + error.index])
            raise
        terms = [Terms(item.shape, item.leaves, rows[start + item.rows]) for item in split_into_terms(code)]
        yield TracedTerms(terms, leaves, code.variable, readers, code.is_smooth)
        start, n_rows = end, 1 + (end - start) * _OPERANDS_AT_ONCE // (len(code.operands) + end - start)


def listed(
    nodes: Sequence[Contents], links: Sequence[Any], objectives: Sequence[Any]
) -> tuple[list[Any], list[Any], list[int]]:
    """Return the variables and the rows in the arrays' order, and how many each node has of each kind."""
    variables: list[Any] = []
    rows: list[Any] = []
    counts: list[int] = []
    for node in nodes:
        variables += node.variables
        rows += node.constraints
        rows += node.objectives
        counts += len(node.variables), len(node.constraints), len(node.objectives)
    return variables, [*rows, *links, *objectives], [*counts, len(links)]


class _Constants:
    """Parameters or expressions in them, each of which is evaluated once however often it is listed."""

    def __init__(self, listed: list[Any]) -> None:
        ids = np.fromiter(map(id, listed), np.uintp, len(listed))
        _, firsts, self._places = np.unique(ids, return_index=True, return_inverse=True)
        self.items = [listed[first] for first in firsts.tolist()]

    def values(self) -> Floats:
        return numbers(self.items)[self._places]


class _Part(NamedTuple):
    """Terms whose leaves are the positions of variables, or ~i for constant i."""

    terms: list[Terms]
    #: The constants that are plain numbers have values, and the others are parameters.
    literal: Bools
    values: Floats
    parameters: list[Any]
    #: The unit that reads each constant.
    units: Ints
    is_smooth: bool

    @classmethod
    def of(cls, traced: TracedTerms, of_variables: Ints) -> _Part:
        leaves, constant = np.empty(len(traced.leaves), int), ~traced.variable
        constants = traced.leaves[constant]
        leaves[traced.variable], leaves[constant] = of_variables, ~np.arange(len(constants))
        literal = are_literal(constants.tolist())
        return cls(
            [Terms(item.shape, leaves[item.leaves], item.rows) for item in traced.terms],
            literal,
            constants[literal].astype(float),
            constants[~literal].tolist(),
            traced.units[constant],
            traced.is_smooth,
        )


def _structure(parts: list[_Part], n_variables: int, n_rows: int) -> tuple[ModelStructure, list[Any]]:
    """Join the parts, and return their structure and the parameter in each row of its data.

    Constants come in the order of their units, so that alike blocks number them alike.
    """
    if not parts:
        return ModelStructure([], n_variables, 0, n_rows, np.empty(0)), []
    literal = np.concatenate([part.literal for part in parts])
    units = np.concatenate([part.units for part in parts])
    parameters = [parameter for part in parts for parameter in part.parameters]
    of_data, of_literals = (units[chosen].argsort(kind="stable") for chosen in (~literal, literal))
    order = np.append((~literal).nonzero()[0][of_data], literal.nonzero()[0][of_literals])
    leaf_of, terms, start = n_variables + positions(order, len(order)), [], 0
    for part in parts:
        for item in part.terms:
            constant = item.leaves < 0
            item.leaves[constant] = leaf_of[start + ~item.leaves[constant]]
        terms += part.terms
        start += len(part.literal)
    literals = np.concatenate([part.values for part in parts])[of_literals]
    structure = ModelStructure(join(terms), n_variables, len(parameters), n_rows, literals)
    return structure, list(map(parameters.__getitem__, of_data.tolist()))
