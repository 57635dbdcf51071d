"""Presents each lane of a model to the independent check as a program of its own."""

from functools import cached_property

import numpy as np

from ...solvers.arrays import Floats
from ...solvers.check.evaluation import Bounds
from ..reading.read import Source


class LanePoint:
    """The `Evaluation` of a source, with a column for each lane. Objectives stay as unbounded rows."""

    def __init__(self, source: Source, x: Floats) -> None:
        arrays = source.arrays
        self.nlp, self.x = Bounds(arrays.lower, arrays.upper, arrays.row_lower, arrays.row_upper), x
        self._source, self._model = source, arrays.structure.model
        self._inputs = np.ascontiguousarray(np.vstack([x, arrays.data]))

    @cached_property
    def constraints(self) -> Floats:
        return self._model.values(self._inputs)[:-1]

    @property
    def objective(self) -> Floats:
        return np.asarray(self.constraints[self._source.is_objective].sum(axis=0))

    @cached_property
    def gradient(self) -> Floats:
        weights = np.broadcast_to(self._source.is_objective[:, None], self.nlp.row_lower.shape).astype(float)
        return self._model.jacobian_product.transposed.times(self._jacobian, weights, self._model.n_columns)

    @cached_property
    def _jacobian(self) -> Floats:
        # A fixed variable is a constant, and may sit where a slope is infinite.
        jacobian, fixed = self._model.jacobian(self._inputs), self.nlp.lower >= self.nlp.upper
        jacobian[fixed[self._model.jacobian_sparsity.columns]] = 0.0
        return jacobian

    @cached_property
    def _magnitudes(self) -> Floats:
        magnitudes = np.abs(self._jacobian)
        magnitudes[self._source.is_objective[self._model.jacobian_sparsity.rows]] = 0.0
        return magnitudes

    def moved_to(self, x: Floats) -> LanePoint:
        return LanePoint(self._source, x)

    def jacobian_transpose(self, y: Floats, absolute: bool = False) -> Floats:
        values = self._magnitudes if absolute else self._jacobian
        return self._model.jacobian_product.transposed.times(
            values, np.ascontiguousarray(y), self._model.n_columns
        )

    def term_sizes(self, sizes: Floats) -> Floats:
        return self._model.jacobian_product.times(
            self._magnitudes, np.ascontiguousarray(sizes), self._model.n_rows
        )
