"""A few solves with each block, which show its term Z_s of the Schur matrix as

    Z_s = R Rᵀ + E[u uᵀ].

A scenario *pins* the border where its active constraints leave it no way to follow a move. If such a pin
involves the rows that B does not reach, such as a grid's balances, it ties many variables together. Relaxing
those rows along a few random directions X frees it, and takes R Rᵀ off the term, where

    R = Bᵀ K⁻¹ X (−Xᵀ K⁻¹ X)^−½.

What is left is the energy in the barrier's and the Hessian's springs. So if each spring is given a random
force whose square is its stiffness, the force u on the border is a sample of it. Sums of squares stay
definite, and keep their accuracy, however widely the stiffnesses differ.
"""

from functools import cache, cached_property

import numpy as np
import scipy
from numpy.random import default_rng

from ..arrays import Floats, Ints
from ..linear.sweep import Sweep
from .batch_system import BatchSystem, Derivatives
from .block_matrix import BlockMatrix

#: Of u. Their mean square is then nearly always within a factor of five.
N_SAMPLES = 3
_N_SIGNS = 1009  # a prime, so that no regular pattern of the model keeps step with it
# Variables that meet in a row of B may be pinned together. Up to this many keep their cross terms.
_LARGEST_GROUP = 8
# A relaxed direction whose effect is below this share of the strongest one's is rounding.
_NEGLIGIBLE = 1e-12


class Sketcher:
    """It serves all the batches that have one matrix, also from several threads."""

    def __init__(self, matrix: BlockMatrix) -> None:
        self._matrix, model = matrix, matrix.model
        self._n_shared = model.n_columns - model.n_variables
        is_far_row = np.arange(matrix.n_own) >= model.n_variables
        is_far_row[matrix.coupling.rows] = False
        # The Hessian is taken for a spring on each index, and one between each two that it joins.
        hessian, size = matrix.parts[0], matrix.n_own + matrix.n_border
        self._joins = np.flatnonzero(hessian.rows != hessian.columns)
        self._on_diagonal = np.flatnonzero(hessian.rows == hessian.columns)
        ends = np.append(hessian.rows[self._joins], hessian.columns[self._joins])
        self._ends = scipy.sparse.coo_array(
            (np.ones(len(ends)), (ends, np.arange(len(ends)))), (size, len(ends))
        ).tocsr()
        springs = np.append(np.arange(size), np.tile(size + np.arange(len(self._joins)), 2))
        self._forces = Sweep(np.append(np.arange(size), ends), np.arange(len(springs)), springs % _N_SIGNS)
        self._signs = cache(_random_signs)
        self._directions = cache(lambda rank: default_rng(0).normal(size=(rank, matrix.n_own)) * is_far_row)

    @cached_property
    def pairs(self) -> tuple[Ints, Ints]:
        """The lower triangle of each group of shared variables, which include those that are alone."""
        matrix, n = self._matrix, self._n_shared
        rows = np.append(matrix.coupling.rows, matrix.n_own + matrix.corner.rows)
        columns = matrix.n_own + np.append(matrix.coupled[matrix.coupling.columns], matrix.corner.columns)
        shared = np.maximum(rows, columns) < matrix.n_own + n
        graph = scipy.sparse.coo_array(
            (np.ones(shared.sum()), (rows[shared], columns[shared])), (matrix.n_own + n,) * 2
        )
        count, labels = scipy.sparse.csgraph.connected_components(graph, directed=False)
        labels = labels[matrix.n_own :]
        labels = np.where(np.bincount(labels)[labels] > _LARGEST_GROUP, count + np.arange(n), labels)
        members = scipy.sparse.coo_array((np.ones(n), (np.arange(n), labels)), (n, count + n)).tocsr()
        first, second = (members @ members.T).tocoo().coords
        return first[first >= second].astype(int), second[first >= second].astype(int)

    def sketch(
        self, blocks: BatchSystem, diagonal: Floats, derivatives: Derivatives, rank: int
    ) -> tuple[Floats, Floats]:
        """R with `rank` columns, and the samples u over the root of their number. Both are by lane."""
        n_own, lanes = diagonal.shape
        directions = self._directions(rank)
        forces = self._random_forces(diagonal, derivatives[0])
        effects = np.zeros((rank + N_SAMPLES, self._n_shared, lanes))
        effects[rank:] = forces[:, n_own : n_own + self._n_shared]
        overlaps = np.empty((rank + N_SAMPLES, rank, lanes))
        sides = (*(np.repeat(side[:, None], lanes, axis=1) for side in directions), *forces[:, :n_own])
        for effect, overlap, side in zip(effects, overlaps, sides, strict=True):
            response = blocks.solve(side, derivatives)
            effect -= blocks.to_border(response, derivatives)[: self._n_shared]
            overlap[:] = directions @ response
        overlaps = np.nan_to_num(overlaps.T)
        sizes, axes = np.linalg.eigh(-overlaps[:, :, :rank])
        usable = sizes > _NEGLIGIBLE * np.abs(sizes).max(axis=1, keepdims=True)
        axes *= (usable / np.sqrt(np.where(usable, sizes, 1.0)))[:, None]
        by_lane = np.ascontiguousarray(effects.T)
        pins = by_lane[:, :, :rank] @ axes
        samples = by_lane[:, :, rank:] + pins @ (axes.swapaxes(1, 2) @ overlaps[:, :, rank:])
        return pins, samples / np.sqrt(N_SAMPLES)

    def _random_forces(self, diagonal: Floats, hessian: Floats) -> Floats:
        """Their covariance is the block's springs, made definite where the Hessian is not dominant."""
        n_own, lanes = diagonal.shape
        joins = hessian[self._joins]
        springs = -(self._ends @ np.abs(np.vstack([joins, joins])))
        springs[self._matrix.parts[0].rows[self._on_diagonal]] += hessian[self._on_diagonal]
        np.maximum(springs, 0.0, out=springs)
        springs[:n_own] += np.abs(diagonal)
        roots = np.sqrt(np.abs(joins))
        sizes = np.vstack([np.sqrt(springs), roots, np.copysign(roots, joins)])
        return self._forces.times(sizes, self._signs(lanes), len(springs))


def _random_signs(lanes: int) -> Floats:
    """A short table serves any number of springs. Two that share an entry seldom act on one variable."""
    return default_rng(1).choice(np.array([-1.0, 1.0]), (N_SAMPLES, _N_SIGNS, lanes))
