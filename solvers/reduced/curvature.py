"""A block's Hessian H, projected onto the border for the dense step, or in products for the other."""

import numpy as np

from ..arrays import Floats
from ..blocks import BlockModel
from ..linear.sweep import Sweep, symmetric_product


class HessianProduct:
    """Multiplies the block's columns by H. Every array has a column for each lane."""

    def __init__(self, model: BlockModel, gauss_newton: bool) -> None:
        rows, columns = model.hessian_sparsity(gauss_newton)
        self._sweep, self._size = symmetric_product(rows, columns), model.n_columns
        self._entries = np.flatnonzero(rows == columns)
        self._places = rows[self._entries]

    def __call__(self, hessian: Floats, vector: Floats) -> Floats:
        return self._sweep.times(hessian, vector, self._size)

    def diagonal(self, hessian: Floats) -> Floats:
        diagonal = np.zeros((self._size, hessian.shape[1]))
        diagonal[self._places] = hessian[self._entries]
        return diagonal

    def root_scales(self, hessian: Floats) -> Floats:
        """Return a diagonal S for which H S is about a square root of H.

        H S² H equals H where that is diagonal or made of separate squares, and never exceeds a convex H.
        """
        roots = np.sqrt(np.abs(self.diagonal(hessian)))
        inverses = np.divide(1.0, roots, out=np.zeros(roots.shape), where=roots > 0)
        sums = self(np.abs(hessian), inverses)
        return np.sqrt(np.divide(inverses, sums, out=np.zeros(sums.shape), where=sums > 0))


class Projection:
    """Gives Sᵀ H S, where S holds the columns' responses to the border."""

    def __init__(self, model: BlockModel, gauss_newton: bool) -> None:
        n = model.n_variables
        rows, columns = model.hessian_sparsity(gauss_newton)
        self._own = np.flatnonzero(rows < n)
        self._cross = np.flatnonzero((rows >= n) & (columns < n))
        self._corner = np.flatnonzero(columns >= n)
        self._corner_places = rows[self._corner] - n, columns[self._corner] - n
        self._curved = np.union1d(rows[self._own], columns[columns < n])
        self._cross_places = rows[self._cross] - n, np.searchsorted(self._curved, columns[self._cross])
        mirrored = self._own[rows[self._own] != columns[self._own]]
        self._separable = not len(mirrored) and not len(self._cross)
        self._product = Sweep(
            np.searchsorted(self._curved, np.append(rows[self._own], columns[mirrored])),
            np.arange(len(self._own) + len(mirrored)),
            np.append(columns[self._own], rows[mirrored]),
        )
        self._factors = np.append(self._own, mirrored)

    def __call__(self, hessian: Floats, responses: Floats) -> Floats:
        size, factors = len(responses), hessian[self._factors]
        if self._separable and factors.min(initial=0.0) >= 0:
            # A sum of squares: R Rᵀ takes half the work of a general product.
            root = self._product.times(np.sqrt(factors), responses, len(self._curved)).reshape(size, -1)
            matrix = root @ root.T
        else:
            product = np.zeros((size, len(self._curved), hessian.shape[1]))
            product[self._cross_places] = 2 * hessian[self._cross]
            self._product.add(factors, responses, product)
            matrix = responses[:, self._curved].reshape(size, -1) @ product.reshape(size, -1).T
            matrix = (matrix + matrix.T) / 2
        rows, columns = self._corner_places
        corner = hessian[self._corner].sum(axis=1)
        matrix[rows, columns] += corner
        matrix[columns, rows] += corner * (rows != columns)
        return matrix
