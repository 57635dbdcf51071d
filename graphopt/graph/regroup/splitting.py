"""Splits a plain Pyomo model into a graph whose nodes refer to its variables and constraints."""

from collections import defaultdict
from collections.abc import Hashable
from functools import cache
from itertools import chain
from numbers import Integral, Number
from typing import Any

import numpy as np
import pyomo.environ as pyo
import scipy
from pyomo.core.base.block import BlockData

from ...compile.reading.contents import Contents, Holder
from ...compile.reading.read import relation_of
from ...errors import ModelError
from ..store.components import attach, variables_in
from ..store.editing import check_name
from ..store.graph_data import GraphData
from ..store.origins import follow_origins
from .partitioning import balanced_labels
from .regrouping import part_name
from .split_model import Homes, SplitModel, additive_terms


def split(model: Any, parts: Any, depth: int, imbalance: float) -> GraphData:
    """Do the work of `ModelGraph.from_model`, which describes the arguments."""
    if not isinstance(model, BlockData) or not model.is_constructed():
        raise ModelError(f"from_model needs a ConcreteModel, not {type(model).__name__}")
    contents, graph = Contents(model), GraphData()
    if not contents.variables:
        raise ModelError("The model has no variables")
    variables = defaultdict(list)
    for label, variable in zip(
        _labels(model, contents, parts, depth, imbalance), contents.variables, strict=True
    ):
        variables[part_name(label)].append(variable)
    for name, own in variables.items():
        check_name(graph, name)
        node = attach(graph.root, name, Holder(concrete=True))
        node.variables = pyo.Reference(own, ctype=pyo.Var)
        graph.add_node(name, node)

    homes = Homes(list(graph.nodes.values()))
    constraints: dict[Any, list[Any]] = defaultdict(list)
    for row in contents.constraints:
        if len(found := homes.of(relation := relation_of(row))) > 1:
            graph.links[row] = None
        else:
            constraints[homes.settle(relation, found)].append(row)
    for node in homes.nodes:
        node.constraints = pyo.Reference(constraints[node], ctype=pyo.Constraint)
    costs = attach(graph.root, "costs", pyo.Block(concrete=True))
    graph.origin = SplitModel(
        model, costs, homes.nodes, contents.variables, contents.constraints, homes.borrowed()
    )
    follow_origins(graph)
    graph.origin.update()
    return graph


def _labels(model: Any, contents: Contents, parts: Any, depth: int, imbalance: float) -> list[Hashable]:
    """Return a label for each variable of the model. Those with one label make a node."""
    if callable(parts):
        return list(map(parts, contents.variables))
    if isinstance(parts, Number):
        sizes = np.ones(len(contents.variables))
        return list(balanced_labels(_incidence(contents), sizes, parts, imbalance).tolist())  # type: ignore[arg-type]
    if parts is not None:
        raise ModelError(f"parts must be a number, or a function from a variable to its label, not {parts!r}")
    return _block_labels(model, contents, depth)


def _incidence(contents: Contents) -> scipy.sparse.csr_array:
    """Return which free variables each constraint reads, and below that each term of the objectives."""
    index = {id(variable): place for place, variable in enumerate(contents.variables) if not variable.fixed}

    def places(expression: Any) -> set[int]:
        return {index[id(variable)] for variable in variables_in(expression) if id(variable) in index}

    edges = [sorted(places(relation_of(row))) for row in contents.constraints]
    for objective in contents.objectives:
        edges += [sorted(found) for _, found in additive_terms(objective.expr, places, [])]
    columns, starts = list(chain.from_iterable(edges)), np.cumsum([0, *map(len, edges)])
    return scipy.sparse.csr_array(
        (np.ones(len(columns)), columns, starts), (len(edges), len(contents.variables))
    )


def _block_labels(model: Any, contents: Contents, depth: int) -> list[Hashable]:
    """Label each variable by the block at this depth that holds it, or by its own if that is higher."""
    if not isinstance(depth, Integral) or depth < 1:
        raise ModelError(f"The depth must be a whole number, at least 1, not {depth!r}")
    main = "main"
    while hasattr(model, main):
        main += "_"

    @cache
    def label(block: Any) -> str:
        above = [block]
        while above[-1] is not model and above[-1] is not None:
            above.append(above[-1].parent_block())
        chosen = above[max(0, len(above) - 1 - depth)]
        return main if chosen is model else str(chosen.getname(True, relative_to=model))

    return [label(variable.parent_block()) for variable in contents.variables]
