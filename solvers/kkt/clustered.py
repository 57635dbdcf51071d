"""The clustering preconditioner (Cao, Laird and Zavala, 2016).

Blocks that act alike on the border are replaced by one of them, weighted by their number. P is the Schur
matrix of the small arrowhead that is left, which is factored as one sparse matrix:

    ┌ w_1 K_1             w_1 B_1      ┐
    │          w_2 K_2    w_2 B_2      │
    └ w_1 B_1ᵀ w_2 B_2ᵀ   Σ w C + rows ┘
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy

from ..arrays import Floats, Ints, largest
from .arrowhead import Arrowhead
from .batch_system import BatchSystem
from .clusters import cluster
from .definite import DefiniteFactors

# Blocks are compared by so many random sums of their effect on the border, which keep distances roughly.
_FEATURES = 48


class _WeightedBlocks(NamedTuple):
    """Weighted blocks. Their own indices count from zero, and ~i is index i of the border."""

    size: int
    n_constraints: int
    rows: Ints
    columns: Ints
    values: Floats


class Clustered:
    """A `Preconditioner` that chooses its clusters anew at each factorisation."""

    def __init__(self, arrowhead: Arrowhead) -> None:
        self._arrowhead, comm = arrowhead, arrowhead.nlp.comm
        self._batches = [blocks for blocks in arrowhead.batches if len(blocks.batch.border_variables)]
        self._starts = np.cumsum([0, *(blocks.batch.lanes for blocks in self._batches)])
        # Only blocks that read the same variables stand for each other. The border's own terms stay whole.
        keys = [
            [
                (blocks.matrix.n_own > 0, column.tobytes())
                for column in blocks.batch.border_variables.T.astype(int)
            ]
            for blocks in self._batches
        ]
        everywhere = comm.gather({key for part in keys for key in part})
        numbers = {key: number for number, key in enumerate(sorted(set().union(*everywhere)))}
        kinds = [
            np.broadcast_to([numbers[key] for key in part], blocks.batch.lanes)
            for part, blocks in zip(keys, self._batches, strict=True)
        ]
        self._kinds, self._n_kinds = np.concatenate([np.empty(0, int), *kinds]), len(numbers)
        self._has_own = np.repeat(
            [blocks.matrix.n_own > 0 for blocks in self._batches], np.diff(self._starts)
        )
        self._n_blocks = comm.sum(self._has_own.sum())
        #: The clusters beyond one for each kind.
        self._extra = 0
        self._most_extra = int(comm.sum(len(self._kinds))) - self._n_kinds
        self._generator = np.random.default_rng(0)
        widest = int(
            comm.max(max((len(blocks.batch.border_variables) for blocks in self._batches), default=0))
        )
        self._sketch = self._generator.standard_normal((widest, _FEATURES))
        #: The size of Z apart from the barrier, as the last run found it.
        self._stiffness = 1.0
        self._factors = DefiniteFactors(arrowhead.nlp.n_border_variables)
        self.factor_seconds = self.solve_seconds = 0.0
        self.compression: float | None = None

    def factor(self, rows: scipy.sparse.coo_array) -> int | None:
        arrowhead, nlp = self._arrowhead, self._arrowhead.nlp
        with nlp.stopwatch("clustering"):
            pieces = [piece for part in nlp.comm.gather(list(self._pieces())) for piece in part]
        starts = arrowhead.size + np.cumsum([0, *(piece.size for piece in pieces)])
        parts = [np.array([rows.row, rows.col])]
        for piece, start in zip(pieces, starts, strict=False):
            indices = np.array([piece.rows, piece.columns])
            parts.append(np.where(indices < 0, ~indices, start + indices))
        values = np.concatenate([rows.data, *(piece.values for piece in pieces)])
        of_pieces, factors = sum(piece.n_constraints for piece in pieces), self._factors
        n_rows = of_pieces + nlp.n_border_constraints
        negative = factors.factor(int(starts[-1]), np.hstack(parts), values, n_rows, self._typical)
        self.factor_seconds, self.solve_seconds = factors.factor_seconds, factors.solve_seconds
        return None if negative is None else negative - of_pieces

    def _features(self) -> Floats:
        """What each block makes of one random vector, in few numbers."""
        arrowhead, n = self._arrowhead, self._arrowhead.nlp.n_border_variables
        # A variable that the barrier holds still does not tell blocks apart.
        scales = 1 / np.sqrt(self._stiffness + arrowhead.diagonals[0][:n])
        probe = np.pad(scales * self._generator.choice([-1.0, 1.0], n), (0, arrowhead.size - n))
        features, total = [np.empty((0, _FEATURES))], 0.0
        for blocks in self._batches:
            derivatives, variables = arrowhead.derivatives(blocks), blocks.batch.border_variables
            local = blocks.batch.stack(probe[blocks.border])
            effect = blocks.matrix.corner_product.times(derivatives[0], local, blocks.matrix.n_border)
            if len(blocks.matrix.coupled):
                effect += blocks.schur_product(local, derivatives)
            effect = effect[: len(variables)]
            features.append((effect * scales[variables]).T @ self._sketch[: len(variables)])
            total += np.abs(effect).sum()
        self._typical = arrowhead.nlp.comm.sum(total) / max(1e-300, scales.sum()) or 1.0
        return np.nan_to_num(np.concatenate(features))

    def _pieces(self) -> Iterator[_WeightedBlocks]:
        comm = self._arrowhead.nlp.comm
        labels, chosen, sizes = cluster(comm, self._features(), self._kinds, self._n_kinds, self._extra)
        self.compression = 1 - comm.sum(self._has_own[chosen].sum()) / max(1.0, self._n_blocks)
        for blocks, start, stop in zip(self._batches, self._starts, self._starts[1:], strict=False):
            if len(items := chosen[(start <= chosen) & (chosen < stop)]):
                yield self._piece(blocks, items - start, sizes[labels[items]])

    def _piece(self, blocks: BatchSystem, lanes: Ints, weights: Floats) -> _WeightedBlocks:
        matrix, model = blocks.matrix, blocks.batch.model
        diagonal = blocks.diagonal(self._arrowhead.diagonals)[:, lanes]
        hessian, jacobian = (values[:, lanes] for values in self._arrowhead.derivatives(blocks))
        variables = blocks.batch.border_variables
        own = np.arange(matrix.n_own)[:, None] + matrix.n_own * np.arange(len(lanes))
        shared = ~np.broadcast_to(variables, (len(variables), blocks.batch.lanes))[:, lanes]
        # The border's constraints come last in a block, and are left out.
        indices = np.vstack([own, shared])
        rows, columns, values = [own], [own], [diagonal]
        for part, entries in zip(matrix.parts, (hessian, jacobian), strict=True):
            kept = part.rows < len(indices)
            rows.append(indices[part.rows[kept]])
            columns.append(indices[part.columns[kept]])
            values.append(entries[kept])
        return _WeightedBlocks(
            own.size,
            model.n_constraints * len(lanes),
            np.vstack(rows).T.ravel(),
            np.vstack(columns).T.ravel(),
            (np.vstack(values) * weights).T.ravel(),
        )

    def solve(self, rhs: Floats) -> Floats:
        return self._factors.solve(rhs)

    def learn(self, directions: Floats, products: Floats) -> None:
        self._stiffness = max(1e-12, largest(products) / max(1e-300, largest(directions)))

    def improve(self, seconds: float) -> bool:
        """Doubles the clusters while they cost much less than the iterations. Later steps only get harder."""
        if seconds < 2 * self.factor_seconds or self._extra >= self._most_extra:
            return False
        self._extra = min(self._most_extra, 2 * self._extra + 1)
        return True
