"""Reads a plain model as the nodes and links of a graph, without touching it."""

from dataclasses import replace
from itertools import groupby
from operator import methodcaller
from typing import Any

import numpy as np
import pyomo.environ as pyo

from ..compile.reading.contents import Contents, refuse
from ..compile.reading.nodes import NodeReader, Nodes
from ..compile.reading.read import SCALING_SUFFIX, kind_of
from ..errors import ModelError
from ..solvers.arrays import Bools, Ints, positions
from .options import Options
from .structure import SHARED, Incidence, find_blocks, is_worth_a_search


class _Rows(Contents):
    """Some rows that are traced together."""

    __slots__ = ()

    def __init__(self, constraints: list[Any], objectives: list[Any]) -> None:
        self.variables, self.constraints, self.objectives = [], constraints, objectives


class ModelReader:
    """It reads one model again and again, and traces it only when an expression or a row has changed.

    As for the ipopt program, the model's variables are those that its active rows read.
    """

    def __init__(self) -> None:
        self._reader: NodeReader | None = None
        self._division: _Division | None = None

    def read(self, model: Any, options: Options) -> Nodes:
        contents = _checked_contents(model)
        # The rows of each Pyomo block go together, since alike blocks are traced side by side.
        by_block = groupby(contents.constraints, methodcaller("parent_block"))
        units = [*(_Rows(list(rows), []) for _, rows in by_block), _Rows([], contents.objectives)]
        if self._reader is None or not self._reader.describes(units, (), ()):
            # The old ones may be large.
            self._reader = self._division = None
            self._reader = NodeReader(units, describe=_describe, adopts=True)
        is_scaled = any(suffix.local_name == SCALING_SUFFIX for suffix in contents.suffixes)
        nodes = self._reader.read(is_scaled and options.nlp_scaling_method != "none")
        arrays = nodes.source.arrays
        free = (arrays.lower < arrays.upper)[:, 0]
        searched = options.structure == "yes" and is_worth_a_search(free) and not len(nodes.source.integers)
        if not searched:
            return _as_one_node(nodes)
        if self._division is None or not np.array_equal(self._division.free, free):
            self._division = _Division(model, nodes, free)
        return self._division.of(nodes)


def _checked_contents(model: Any) -> Contents:
    contents = Contents(model)
    refuse(contents.others)
    if len(contents.objectives) > 1:
        first, second = contents.objectives[:2]
        raise ModelError(f"The objectives {first.name} and {second.name} are both active. Deactivate one.")
    return contents


def _describe(item: Any) -> str:
    return f"{kind_of(item)} {item.name}"


def maximises(nodes: Nodes) -> bool:
    """Whether the model's objective is to be maximised."""
    places = np.flatnonzero(nodes.source.is_objective).tolist()
    return any(nodes.source.rows[place].sense == pyo.maximize for place in places)


def _as_one_node(nodes: Nodes) -> Nodes:
    n_variables, n_rows = len(nodes.source.variables), len(nodes.source.rows)
    return replace(
        nodes,
        node_of=np.zeros(n_variables, int),
        node_of_row=np.zeros(n_rows, int),
        sizes=np.array([n_variables + n_rows], float),
    )


class _Division:
    """A node for each block that was found, and a link for each constraint that joins nodes."""

    def __init__(self, model: Any, nodes: Nodes, free: Bools) -> None:
        source, self.free = nodes.source, free
        structure = source.arrays.structure
        incidence = Incidence(structure, source.is_objective, free)
        self._labels = find_blocks(model, source.variables, incidence)
        if self._labels is None:
            return
        lowest, highest = (ends[incidence.edge_of_row] for ends in incidence.span(self._labels))
        is_link = lowest < highest
        #: The links come last.
        self._order: Ints = np.argsort(is_link, kind="stable")
        self._node_of_row = highest[~is_link]
        self._sizes = np.bincount(np.append(self._labels, self._node_of_row), minlength=SHARED + 1)
        places = positions(self._order, structure.n_rows)
        terms = [replace(item, rows=places[item.rows]) for item in structure.terms]
        self._structure = replace(structure, terms=terms)
        self._rows = [source.rows[place] for place in self._order.tolist()]
        row_bounds = [source.inputs.row_bounds[place] for place in self._order.tolist()]
        self._inputs = source.inputs._replace(row_bounds=row_bounds)
        # A link with literal bounds may be taken out as a mere copy, and its terms with it. So one whose
        # terms serve other rows too must not pass for such a link.
        self._may_be_copy = nodes.has_literal_bounds.copy()
        self._may_be_copy[incidence.entangled_rows] = False

    def of(self, nodes: Nodes) -> Nodes:
        """These nodes' numbers in this division."""
        if self._labels is None:
            return _as_one_node(nodes)
        source, arrays, order = nodes.source, nodes.source.arrays, self._order
        arrays = replace(
            arrays,
            structure=self._structure,
            row_lower=arrays.row_lower[order],
            row_upper=arrays.row_upper[order],
        )
        source = replace(
            source,
            arrays=arrays,
            rows=self._rows,
            is_objective=source.is_objective[order],
            scales=source.scales and source.scales._replace(rows=source.scales.rows[order]),
            inputs=self._inputs,
        )
        return replace(
            nodes,
            source=source,
            node_of=self._labels,
            node_of_row=self._node_of_row,
            sizes=self._sizes.astype(float),
            has_literal_bounds=self._may_be_copy[order],
        )
