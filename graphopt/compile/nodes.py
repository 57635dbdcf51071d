"""All of a graph's plain nodes and links as one table."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..solvers.arrays import Floats, Ints
from .read import Contents, Source, fix, foreign_variable_error, minimised, number, read_rows, read_variables
from .shapes import Terms, join, split_into_terms
from .table import Table
from .trace import Code


@dataclass(frozen=True, eq=False)
class Nodes:
    source: Source
    #: The position of each variable, by its `id`.
    index: dict[int, int]
    node_of: Ints
    #: Each node's number of variables and constraints.
    sizes: Floats
    #: The rows from here on are the links, and the graph's own objective if it has one.
    first_link: int
    end_of_links: int


def read_nodes(
    nodes: Sequence[Contents], links: Sequence[Any], objective: Any, describe: Callable[[Any], str]
) -> Nodes:
    """`objective` replaces the nodes' objectives unless it is None. A maximised one is negated."""
    variables = [variable for node in nodes for variable in node.variables]
    index = {id(variable): position for position, variable in enumerate(variables)}
    rows: list[Any] = []
    bounds: list[tuple[Any, Any]] = []
    constants: list[float] = []
    #: For each structure, the first row and the leaves of each of its uses.
    uses: dict[Code, list[list[int]]] = defaultdict(list)

    def add(constraints: Sequence[Any], objectives: Sequence[Any], allowed: range, advice: str) -> None:
        signed = [(item, minimised(item)) for item in objectives]
        code, leaves, row_bounds = read_rows(constraints, signed, describe)
        use = [len(rows)]
        for leaf, is_variable in zip(leaves, code.variable, strict=True):
            if not is_variable:
                use.append(len(variables) + len(constants))
                constants.append(number(leaf))
            elif (position := index.get(id(leaf), -1)) in allowed:
                use.append(position)
            else:
                reason = advice if position >= 0 else "which is on no node of this graph"
                raise foreign_variable_error(leaf, [*constraints, *objectives], describe, reason)
        uses[code].append(use)
        rows.extend([*constraints, *objectives])
        bounds.extend(row_bounds)

    end = 0
    for node in nodes:
        start, end = end, end + len(node.variables)
        advice = "which is on another node. Relate nodes with graph.link, or graph.set_objective"
        add(node.constraints, node.objectives if objective is None else [], range(start, end), advice)
    first_link, everything = len(rows), range(len(variables))
    for link in links:
        add([link], [], everything, "")
    if objective is not None:
        add([], [objective], everything, "")

    values, lower, upper = read_variables(variables, describe)[:, :, None]
    fix(variables, values, lower, upper, describe)
    limits = np.array([(number(low, -np.inf), number(high, np.inf)) for low, high in bounds]).reshape(
        -1, 2, 1
    )
    terms = join(
        [item for code, table in uses.items() for item in _repeat(split_into_terms(code), np.array(table))]
    )
    table = Table(
        terms, values, lower, upper, limits[:, 0], limits[:, 1], np.empty((0, 1)), np.array(constants)
    )
    node_of = np.repeat(np.arange(len(nodes)), [len(node.variables) for node in nodes])
    sizes = np.array([len(node.variables) + len(node.constraints) for node in nodes], float)
    source = Source(table, variables, rows, lambda item, _: describe(item))
    return Nodes(source, index, node_of, sizes, first_link, first_link + len(links))


def _repeat(terms: list[Terms], uses: Ints) -> list[Terms]:
    first_rows, leaves = uses[:, 0], uses[:, 1:].T
    return [
        Terms(
            item.shape,
            leaves[item.leaves].swapaxes(1, 2).reshape(len(item.leaves), -1),
            (item.rows[:, None] + first_rows[:, None]).reshape(len(item.rows), -1),
        )
        for item in terms
    ]
