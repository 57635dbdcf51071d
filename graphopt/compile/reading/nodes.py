"""A graph's plain nodes and links as one `ModelArrays`, whose numbers can be read again after an edit."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, count, filterfalse, repeat
from typing import Any

import numpy as np
from pyomo.core.expr import identify_variables

from ...errors import ModelError
from ...solvers.arrays import Bools, Floats, Ints
from ..expressions.edit_detector import EditDetector, identical
from ..expressions.link_sums import sums_of, traced_sums
from ..expressions.shapes import Terms, join, split_into_terms
from ..expressions.trace import Code, Unsupported
from ..expressions.trace_alike import Traced, trace_all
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
    node_of: Ints
    #: Of the rows before the links.
    node_of_row: Ints
    #: Each node's number of variables and constraints.
    sizes: Floats
    #: The links are followed by the objectives that belong to no node.
    end_of_links: int
    has_literal_bounds: Bools

    @property
    def first_link(self) -> int:
        return len(self.node_of_row)


class NodeReader:
    """Traces the expressions once. A maximised objective is negated.

    A reader that `adopts` is given nodes with no variables. It takes those that the rows read, wherever they
    are declared, and leaves `Nodes.node_of` for its caller to decide.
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

        # The rows are read in units: each node's, then each link, then each objective.
        units = [(node.constraints, node.objectives) for node in nodes]
        units += [([link], []) for link in links] + [([], [objective]) for objective in objectives]
        self._summed = [link for link in links if sums_of(link)]
        self._sums = list(map(sums_of, self._summed))
        known = [None] * len(nodes) + list(map(sums_of, links)) + [None] * len(objectives)
        # Those of `link_sums` have no expression to read.
        read = [
            ([], [sums.bounds[unit[0][0].number]]) if sums else read_rows(*unit, describe)
            for unit, sums in zip(units, known, strict=True)
        ]
        self._is_objective = np.repeat(
            np.tile([False, True], len(units)), [len(part) for unit in units for part in unit]
        )
        bounds = [bound for _, pairs in read for pair in pairs for bound in pair]
        literal = are_literal(bounds)
        self._has_literal_bounds = literal[::2] & literal[1::2]
        self._open_bounds = np.flatnonzero(~literal), _Constants(list(compress(bounds, ~literal)))
        self._bounds = np.array(
            [bound if flag else 0 for bound, flag in zip(bounds, literal, strict=True)], float
        )
        absent = np.fromiter((bound is None for bound in bounds), bool, len(bounds))
        self._bounds[absent] = np.tile([-np.inf, np.inf], len(self._rows))[absent]

        varying = [bound for bound in self._open_bounds[1].items if bound.is_potentially_variable()]
        if adopts:
            self._adopt([variable for bound in varying for variable in identify_variables(bound)])

        named: list[Any] = []
        fixed: list[Any] = []
        hints = n_variables.tolist() + [
            len(getattr(bodies[0], "args", ())) if bodies else 0 for bodies, _ in read[len(nodes) :]
        ]
        codes = chain(
            trace_all([expressions for expressions, _ in read], hints, named),
            traced_sums(self._summed, [unit for unit, sums in enumerate(known) if sums], named),
        )
        firsts = np.cumsum([0, *(len(pairs) for _, pairs in read)])
        self._structure, parameters, smooth = self._traced(codes, firsts, fixed)
        self._parameters = _Constants(parameters)
        self._inputs = Inputs(parameters, [pair for _, pairs in read for pair in pairs])
        # A fixed variable passes for a constant on another node, in a range's bounds, and under floor.
        rigid = not smooth or bool(varying)
        fixed = [variable for variable in self._variables if variable.fixed] if rigid else fixed
        written = [row for row in self._rows if not sums_of(row)]
        self._edit_detector = EditDetector(
            written + named, list(compress(self._rows, self._is_objective)), fixed
        )

    def describes(self, nodes: Sequence[Contents], links: Sequence[Any], objectives: Sequence[Any]) -> bool:
        """Whether these differ from what was traced in nothing but numbers and fixings."""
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
        return hashlib.sha256(repr([item.name for item in self._variables + self._rows]).encode()).hexdigest()

    @property
    def parameters(self) -> list[Any]:
        """Those that the rows' bodies read."""
        return self._parameters.items

    def read(self, scaled: bool = False) -> Nodes:
        """With the numbers as they are now."""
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
        met = dict(zip(map(id, variables), variables, strict=True))
        new = list(filterfalse(self._index.__contains__, met))
        self._index.update(zip(new, count(len(self._variables))))
        self._variables += map(met.__getitem__, new)

    def _traced(
        self, codes: Iterable[Traced], firsts: Ints, constant: list[Any]
    ) -> tuple[ModelStructure, list[Any], bool]:
        """The structure, the parameter in each row of its data, and whether all its code is smooth.

        `firsts` are the units' first rows. `constant` gains the fixed variables that nodes read from others.
        """
        owners = np.append(self._node_of, -1)
        #: For each code: its units, and by leaf their variables' positions and their constants' in this list.
        uses: dict[Code, list[tuple[Ints, Ints, Ints]]] = defaultdict(list)
        constants: list[Any] = []
        try:
            for code, members, leaves in codes:
                unit, first = np.array(members), len(constants)
                used: list[Any] = []
                for column, variable in zip(leaves, code.variable, strict=True):
                    (used if variable else constants).extend(column)
                if self._adopts:
                    self._adopt(used)
                found = np.fromiter(map(self._index.get, map(id, used), repeat(-1)), int, len(used))
                places = found.reshape(-1, len(unit))
                foreign = places < 0
                if not self._adopts:
                    foreign |= (owners[places] != unit) & (unit < len(self._sizes))
                for leaf, member in np.argwhere(foreign) if foreign.any() else ():
                    if places[leaf, member] >= 0 and used[leaf * len(unit) + member].fixed:
                        constant.append(used[leaf * len(unit) + member])
                        continue
                    reason = (
                        _ON_ANOTHER_NODE if places[leaf, member] >= 0 else "which is on no node of this graph"
                    )
                    rows = self._rows[firsts[unit[member]] : firsts[unit[member] + 1]]
                    raise foreign_variable_error(
                        used[leaf * len(unit) + member], rows, self._describe, reason
                    )
                uses[code].append((unit, places, np.arange(first, len(constants)).reshape(-1, len(unit))))
        except Unsupported as error:
            row = self._rows[firsts[error.unit] + error.index]
            raise ModelError(f"The {self._describe(row)} {error}") from None
        structure, parameters = _structure(uses, constants, firsts, len(self._variables))
        return structure, parameters, all(code.is_smooth for code in uses)


def listed(
    nodes: Sequence[Contents], links: Sequence[Any], objectives: Sequence[Any]
) -> tuple[list[Any], list[Any], list[int]]:
    """The variables and the rows in the order of the arrays, and how many each node has of each kind."""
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


def _structure(
    uses: dict[Code, list[tuple[Ints, Ints, Ints]]], constants: list[Any], first_rows: Ints, n_variables: int
) -> tuple[ModelStructure, list[Any]]:
    """Instances and constants come in the order of their units, so that alike blocks number them alike."""
    joined = {code: [np.hstack(part) for part in zip(*parts, strict=True)] for code, parts in uses.items()}
    unit_of = np.empty(len(constants), int)
    for units, _, slots in joined.values():
        unit_of[slots] = units
    literal = are_literal(constants)
    order, n_data = np.lexsort((unit_of, literal)), int((~literal).sum())
    leaf_of, terms = n_variables + np.argsort(order), []
    for code, (units, places, slots) in sorted(joined.items(), key=lambda item: item[1][0].min()):
        variable, leaves = np.array(code.variable, bool), np.empty((len(code.variable), len(units)), int)
        leaves[variable], leaves[~variable] = places, leaf_of[slots]
        by_unit = np.argsort(units, kind="stable")
        terms += _repeat(split_into_terms(code), first_rows[units[by_unit]], leaves[:, by_unit])
    ordered = list(map(constants.__getitem__, order.tolist()))
    return ModelStructure(
        join(terms), n_variables, n_data, int(first_rows[-1]), numbers(ordered[n_data:])
    ), ordered[:n_data]


def _repeat(terms: list[Terms], first_rows: Ints, leaves: Ints) -> list[Terms]:
    return [
        Terms(
            item.shape,
            leaves[item.leaves].swapaxes(1, 2).reshape(len(item.leaves), -1),
            (item.rows[:, None] + first_rows[:, None]).reshape(len(item.rows), -1),
        )
        for item in terms
    ]
