"""Gives the solver a variable for each of a few very wide sums, so that its matrix stays sparse.

The Hessian of f(Σ x) is dense, and takes cubic time to factor. With a variable u and the row Σ x − u = 0, the
matrix has only as many entries as the model has text. That is the *lifted* model. It has the same solutions.
"""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from ...solvers.arrays import Floats, Ints, distinct, positions
from ...solvers.nlp import excess
from ...solvers.start import push_inside
from ..expressions.chained_block import ChainedBlock
from ..expressions.intermediates import Lifted, cut_of, lifted
from ..expressions.shapes import NEGATED, Terms
from .model_arrays import ModelArrays, ModelStructure
from .nodes import Nodes

# A dense Hessian of fewer variables than this costs little, so the model is then solved as written.
_DENSE_WIDTH = 128
# Lifting pays if the sums have this many variables for each new one, which least squares does not.
_VARIABLES_PER_SUM = 4


class Lifting:
    """The map between a model and its lifted form.

    The new variables come last. Each new row follows the row that it serves, or else the last link.
    """

    def __init__(self, nodes: Nodes, parts: Lifted) -> None:
        source, structure = nodes.source, nodes.source.arrays.structure
        n, m, count = structure.n_variables, structure.n_rows, len(parts.levels)
        # Terms that call black boxes are not cut, and read no new variable.
        plain = [item for item in parts.terms if not item.shape.has_calls]
        self._model = ChainedBlock(structure.whole_block(n, m), parts._replace(terms=plain))
        self._calls = replace(structure, terms=[item for item in structure.terms if item.shape.has_calls])
        # The half puts the rows that serve the graph's objectives between the last link and those objectives.
        ranks = np.append(np.arange(m), np.minimum(parts.served, nodes.end_of_links - 0.5))
        order = ranks.argsort(kind="stable")
        places = positions(order, m + count)
        #: Where the model's own rows are, and the row that each row is or serves.
        self._own_rows, self._origins = places[:m], np.append(np.arange(m), parts.served)[order]
        terms = [*parts.terms, Terms(NEGATED, n + np.arange(count)[None], m + np.arange(count)[None])]
        terms = [replace(item, rows=places[item.rows]) for item in terms]
        self._structure = replace(structure, terms=terms, n_variables=n + count, n_rows=m + count)
        # A new variable or row goes by the name of the row that it serves.
        self._variables = [*source.variables, *(source.rows[row] for row in parts.served.tolist())]
        self._rows = [source.rows[row] for row in self._origins.tolist()]
        # A link's sum goes to the first node, since the border takes the variable of the earlier block.
        self._homes = np.append(nodes.node_of_row, np.zeros(m - nodes.first_link, int))[parts.served]

    def nodes(self, nodes: Nodes) -> Nodes:
        """Return the lifted model, with the present numbers of these nodes."""
        source, arrays = nodes.source, nodes.source.arrays
        unbounded = np.full((len(self._homes), 1), np.inf)
        lifted_arrays = ModelArrays(
            self._structure,
            self._initial_values(arrays),
            np.vstack([arrays.lower, -unbounded]),
            np.vstack([arrays.upper, unbounded]),
            self._in_rows(arrays.row_lower),
            self._in_rows(arrays.row_upper),
            arrays.data,
        )
        lifted_source = replace(
            source,
            arrays=lifted_arrays,
            variables=self._variables,
            rows=self._rows,
            is_objective=self._in_rows(source.is_objective),
        )
        return replace(
            nodes,
            source=lifted_source,
            node_of=np.append(nodes.node_of, self._homes),
            node_of_row=nodes.node_of_row[self._origins[self._origins < nodes.first_link]],
            end_of_links=nodes.end_of_links + len(self._homes),
            has_literal_bounds=self._in_rows(nodes.has_literal_bounds),
        )

    def _initial_values(self, arrays: ModelArrays) -> Floats:
        """Return the model's initial values, and below them the sums at the solver's first point."""
        values = arrays.initial_values
        with np.errstate(all="ignore"):
            start = push_inside(np.nan_to_num(values), arrays.lower, arrays.upper)
        sums = self._model.intermediates(np.vstack([start, arrays.data]))
        return np.vstack([values, np.where(np.isfinite(sums), sums, np.nan)])

    def in_the_model(self, nodes: Nodes, lifted_values: Floats) -> tuple[float, float]:
        """Put the true sums in place of the new variables, and measure the model as the user wrote it.

        Returns:
            The change that this makes to the objective, and the largest violation of a row.
        """
        source, arrays = nodes.source, nodes.source.arrays
        values = lifted_values[: arrays.structure.n_variables]
        rows = self._model.values(np.vstack([values, arrays.data]))[:-1]
        lifted_rows = self._model.rows_given_intermediates(np.vstack([lifted_values, arrays.data]))
        with np.errstate(invalid="ignore"):
            called = self._calls.model.values(np.vstack([values, arrays.data]))[:-1]
            violations = excess(rows + called, arrays.row_lower, arrays.row_upper)[~source.is_objective]
            change = (rows - lifted_rows)[source.is_objective].sum()
            return float(change), float(abs(violations).max(initial=0))

    def of_own_rows(self, matrix: Floats) -> Floats:
        """Return the rows of a matrix that belong to the model's own rows, and not to the new ones."""
        return matrix[self._own_rows]

    def _in_rows[T: np.generic](self, own: np.typing.NDArray[T]) -> np.typing.NDArray[T]:
        """Spread an array over the lifted model's rows. The new rows get zero."""
        extended = np.zeros((len(self._origins), *own.shape[1:]), own.dtype)
        extended[self._own_rows] = own
        return extended


_known: WeakKeyDictionary[ModelStructure, Lifting | None] = WeakKeyDictionary()


def lifting_of(nodes: Nodes) -> Lifting | None:
    """Return the lifting of these nodes, or None if it would not pay.

    A model with scaling factors is not lifted, since those would say nothing of the new variables.
    """
    structure = nodes.source.arrays.structure
    if nodes.source.scales or structure.n_variables < _DENSE_WIDTH:
        return None
    if structure not in _known:
        parts = _few_wide_sums(structure)
        _known[structure] = parts and Lifting(nodes, parts)
    return _known[structure]


def _few_wide_sums(structure: ModelStructure) -> Lifted | None:
    """Return the terms with their wide sums cut out, or None if those are too many to be worth it."""
    n = structure.n_variables
    wide = [
        item for item in structure.terms if item.shape.n_inputs >= _DENSE_WIDTH and not item.shape.has_calls
    ]
    wide = [item for item in wide if len(_variables_in([item.leaves[:, 0]], n)) >= _DENSE_WIDTH]
    allowed = len(_variables_in([item.leaves for item in wide], n)) // _VARIABLES_PER_SUM
    if sum(item.rows.shape[1] for item in wide) > allowed:
        return None
    cuts = {item: cut for item in wide if (cut := cut_of(item, n, n))}
    if sum(len(cut.levels) * item.rows.shape[1] for item, cut in cuts.items()) > allowed:
        return None
    return lifted(structure.terms, list(map(cuts.get, structure.terms)), n, structure.n_rows)


def _variables_in(leaves: list[Ints], n_variables: int) -> Ints:
    return distinct(np.empty(0, int), *(part[part < n_variables] for part in leaves))
