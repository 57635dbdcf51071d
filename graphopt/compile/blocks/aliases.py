"""Links of the form a == b, which make two variables one.

Sharing a variable keeps the Schur matrix as small as the set of shared variables, however many nodes
hold a copy. The links' multipliers are recovered after the solve.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy

from ...solvers.arrays import Floats, Ints, components, others, positions
from ..reading.nodes import Nodes


class Aliases:
    """A link that has a parameter is none of them, since a change of data could part its variables."""

    def __init__(self, nodes: Nodes) -> None:
        self._size = nodes.source.arrays.structure.n_variables
        #: The links that say slope · (a − b) == 0, with a < b.
        self.rows: Ints = np.empty(0, int)
        #: The class of equal variables that each variable is in, numbered by first member.
        self.class_of: Ints = np.arange(self._size)
        if nodes.first_link < nodes.end_of_links:
            self._find(nodes)

    def _find(self, nodes: Nodes) -> None:
        arrays, structure = nodes.source.arrays, nodes.source.arrays.structure
        steady, n_read = nodes.has_literal_bounds.copy(), np.zeros(structure.n_rows, int)
        for item in nodes.link_terms:
            is_variable = item.leaves < structure.n_variables
            is_data = ~is_variable & (item.leaves < structure.n_variables + structure.n_data)
            steady[item.rows[:, is_data.any(axis=0) | item.shape.has_calls]] = False
            np.add.at(n_read, item.rows, np.broadcast_to(is_variable.sum(axis=0), item.rows.shape))
        # Only the links that read two variables are worth differentiating.
        steady &= n_read == 2
        terms = [item.take(steady[item.rows].any(axis=0).nonzero()[0]) for item in nodes.link_terms]
        model = replace(structure, terms=[item for item in terms if item.rows.size]).model
        origin = np.zeros((structure.n_variables + structure.n_data, 1))
        rows, columns = model.jacobian_sparsity
        slopes, offsets = model.jacobian(origin)[:, 0], model.values(origin)[:-1]
        pairs = np.flatnonzero((np.bincount(rows, minlength=structure.n_rows) == 2) & steady)
        first = np.searchsorted(rows, pairs)
        through_origin = ((offsets == arrays.row_lower) & (offsets == arrays.row_upper))[pairs, 0]
        linear = model.constant_entries[first] & model.constant_entries[first + 1]
        chosen = through_origin & linear & (slopes[first] == -slopes[first + 1]) & (slopes[first] != 0)
        self.rows = pairs[chosen]
        self._slopes = slopes[first[chosen]]
        self._a = columns[first[chosen]]
        self._b = columns[first[chosen] + 1]
        self.class_of = components(self._size, self._a, self._b)

    def _graph(self, links: Ints) -> scipy.sparse.coo_array:
        ends = self._a[links].astype(np.int32), self._b[links].astype(np.int32)
        return scipy.sparse.coo_array((links + 1.0, ends), (self._size, self._size))

    def multipliers(self, imbalance: Floats, roots: Ints) -> Floats:
        """The multipliers that cancel the Lagrangian's gradient `imbalance` at all variables but the roots.

        Each class has one root, whose bound takes up what is left. Redundant links get zero.
        """
        multipliers = np.zeros(len(self.rows))
        if len(self.rows):
            balanced = others(roots, self._size)
            multipliers[self._tree] = scipy.sparse.linalg.spsolve(
                self._incidence(balanced).tocsc(), -imbalance[balanced]
            )
        return multipliers

    def opened(self, offsets: Floats, roots: Ints) -> Floats:
        """A move of all variables but the roots that gives each link's body its offset."""
        move = np.zeros(self._size)
        if len(self.rows) and offsets.any():
            moving = others(roots, self._size)
            move[moving] = scipy.sparse.linalg.spsolve(self._incidence(moving).T.tocsc(), offsets[self._tree])
        return move

    @cached_property
    def _tree(self) -> Ints:
        """Links that span each class."""
        distinct = np.unique(self._a * self._size + self._b, return_index=True)[1]
        return np.asarray(scipy.sparse.csgraph.minimum_spanning_tree(self._graph(distinct)).data - 1, int)

    def _incidence(self, variables: Ints) -> scipy.sparse.coo_array:
        """The slopes of those links, by variable and link."""
        tree = self._tree
        rows = positions(variables, self._size)[np.append(self._a[tree], self._b[tree])]
        values, columns = np.append(self._slopes[tree], -self._slopes[tree]), np.tile(np.arange(len(tree)), 2)
        return scipy.sparse.coo_array(
            (values[rows >= 0], (rows[rows >= 0], columns[rows >= 0])), (len(tree),) * 2
        )
