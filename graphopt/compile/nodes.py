"""All of a graph's plain nodes and links as one table."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from ..errors import ModelError
from ..solvers.arrays import Floats, Ints
from .lockstep import trace_all
from .read import Contents, Source, fix, foreign_variable_error, numbers, read_rows, read_variables
from .shapes import Terms, join, split_into_terms
from .table import Table
from .trace import Code, Unsupported

_ON_ANOTHER_NODE = "which is on another node. Relate nodes with graph.link, or graph.set_objective"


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
    # The rows are read in units: each node's, then each link, then the objective.
    units = [(node.constraints, node.objectives if objective is None else []) for node in nodes]
    units += [([link], []) for link in links] + [([], [objective])] * (objective is not None)
    rows = [row for constraints, objectives in units for row in (*constraints, *objectives)]
    read = [read_rows(*unit, describe) for unit in units]
    firsts = np.cumsum([0, *(len(expressions) for expressions, _ in read)])
    counts = [len(node.variables) for node in nodes]
    node_of = np.repeat(np.arange(len(nodes)), counts)

    #: For each code: its units, and their variables' positions and their constants by leaf.
    uses: dict[Code, list[tuple[Ints, Ints, Floats]]] = defaultdict(list)
    owners, hints = np.append(node_of, -1), counts + [-1] * (len(units) - len(nodes))
    try:
        for code, members, leaves in trace_all([expressions for expressions, _ in read], hints):
            unit = np.array(members)
            used, constants = (
                [
                    leaf
                    for column, variable in zip(leaves, code.variable, strict=True)
                    if variable is wanted
                    for leaf in column
                ]
                for wanted in (True, False)
            )
            places = np.fromiter(map(index.get, map(id, used), repeat(-1)), int, len(used)).reshape(
                -1, len(unit)
            )
            if (foreign := (places < 0) | ((owners[places] != unit) & (unit < len(nodes)))).any():
                leaf, member = np.argwhere(foreign)[0]
                reason = (
                    _ON_ANOTHER_NODE if places[leaf, member] >= 0 else "which is on no node of this graph"
                )
                own_rows = rows[firsts[unit[member]] : firsts[unit[member] + 1]]
                raise foreign_variable_error(used[leaf * len(unit) + member], own_rows, describe, reason)
            uses[code].append((unit, places, numbers(constants).reshape(-1, len(unit))))
    except Unsupported as error:
        raise ModelError(f"The {describe(rows[firsts[error.unit] + error.index])} {error}") from None

    values, lower, upper = read_variables(variables, describe)[:, :, None]
    fix(variables, values, lower, upper, describe)
    row_lower, row_upper = (
        numbers([pair[side] for _, bounds in read for pair in bounds], default)[:, None]
        for side, default in enumerate((-np.inf, np.inf))
    )
    terms, shared = _terms(uses, firsts, len(variables))
    table = Table(terms, values, lower, upper, row_lower, row_upper, np.empty((0, 1)), shared)
    sizes = np.array([len(node.variables) + len(node.constraints) for node in nodes], float)
    source, first_link = (
        Source(table, variables, rows, lambda item, _: describe(item)),
        int(firsts[len(nodes)]),
    )
    return Nodes(source, index, node_of, sizes, first_link, first_link + len(links))


def _terms(
    uses: dict[Code, list[tuple[Ints, Ints, Floats]]], first_rows: Ints, n_variables: int
) -> tuple[list[Terms], Floats]:
    """Instances and constants come in the order of their units, so that alike blocks number them alike."""
    joined = {code: [np.hstack(part) for part in zip(*parts, strict=True)] for code, parts in uses.items()}
    counts = np.zeros(len(first_rows), int)
    for units, _, constants in joined.values():
        counts[units + 1] = len(constants)
    starts, shared, terms = np.cumsum(counts), np.empty(counts.sum()), []
    for code, (units, places, constants) in sorted(joined.items(), key=lambda item: item[1][0].min()):
        slots = starts[units] + np.arange(len(constants))[:, None]
        shared[slots] = constants
        variable, leaves = np.array(code.variable, bool), np.empty((len(code.variable), len(units)), int)
        leaves[variable], leaves[~variable] = places, n_variables + slots
        order = np.argsort(units)
        terms += _repeat(split_into_terms(code), first_rows[units[order]], leaves[:, order])
    return join(terms), shared


def _repeat(terms: list[Terms], first_rows: Ints, leaves: Ints) -> list[Terms]:
    return [
        Terms(
            item.shape,
            leaves[item.leaves].swapaxes(1, 2).reshape(len(item.leaves), -1),
            (item.rows[:, None] + first_rows[:, None]).reshape(len(item.rows), -1),
        )
        for item in terms
    ]
