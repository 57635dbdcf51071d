"""A `BlockNLP` held by one rank, behind PyNumero's `NLP` interface."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from pyomo.contrib.pynumero.interfaces.nlp import NLP
from scipy.sparse import coo_matrix

from .arrays import Bools, Floats, Ints
from .blocks import Batch, Sparsity
from .nlp import BlockNLP, Point
from .start import starting_point


class FlatNLP(NLP):  # type: ignore[misc]
    """A whole `BlockNLP` as a PyNumero `NLP`, with SciPy matrices for its derivatives.

    Matrices may repeat an entry; as usual in the COO format, repeats add up. The default `start` is the
    model's, with missing values chosen where its functions are defined.
    """

    def __init__(self, nlp: BlockNLP, start: Floats | None = None, multipliers: Floats | None = None) -> None:
        if nlp.comm.size > 1:
            raise ValueError("A flat NLP needs all the blocks on one rank")
        self._nlp = nlp
        self._start = start = starting_point(nlp) if start is None else start
        self._point = Point(nlp, start)
        self._duals = self._initial_duals = (
            np.zeros(len(nlp.row_lower)) if multipliers is None else multipliers
        )
        self._objective_factor = 1.0

    def n_primals(self) -> int:
        return len(self._start)

    def n_constraints(self) -> int:
        return len(self._duals)

    def nnz_jacobian(self) -> int:
        return len(self.jacobian_sparsity.rows)

    def nnz_hessian_lag(self) -> int:
        return len(self.triangle_sparsity.rows) + int(self._off_diagonal.sum())

    def primals_lb(self) -> Floats:
        return self._nlp.lower

    def primals_ub(self) -> Floats:
        return self._nlp.upper

    def constraints_lb(self) -> Floats:
        return self._nlp.row_lower

    def constraints_ub(self) -> Floats:
        return self._nlp.row_upper

    def init_primals(self) -> Floats:
        return self._start

    def init_duals(self) -> Floats:
        return self._initial_duals

    def create_new_vector(self, vector_type: str) -> Floats:
        sizes = {
            "primals": self.n_primals(),
            "constraints": self.n_constraints(),
            "duals": self.n_constraints(),
        }
        return np.zeros(sizes[vector_type])

    def set_primals(self, primals: Floats) -> None:
        self._point = Point(self._nlp, primals.copy())

    def get_primals(self) -> Floats:
        return self._point.x.copy()

    def set_duals(self, duals: Floats) -> None:
        self._duals = duals.copy()

    def get_duals(self) -> Floats:
        return self._duals.copy()

    def set_obj_factor(self, obj_factor: float) -> None:
        self._objective_factor = obj_factor

    def get_obj_factor(self) -> float:
        return self._objective_factor

    def get_obj_scaling(self) -> None:
        return None

    def get_primals_scaling(self) -> None:
        return None

    def get_constraints_scaling(self) -> None:
        return None

    def report_solver_status(self, status_code: int, status_message: str) -> None:
        """Nothing to record: the status reaches the caller in the solver's result."""

    def evaluate_objective(self) -> float:
        return self._point.objective

    def evaluate_grad_objective(self, out: Floats | None = None) -> Floats:
        return np.concatenate([self._point.gradient], out=out)

    def evaluate_constraints(self, out: Floats | None = None) -> Floats:
        return np.concatenate([self._point.constraints], out=out)

    def evaluate_jacobian(self, out: coo_matrix | None = None) -> coo_matrix:
        if out is None:
            shape = self.n_constraints(), self.n_primals()
            out = coo_matrix((np.zeros(self.nnz_jacobian()), self.jacobian_sparsity), shape)
        np.concatenate(
            [np.empty(0), *(values for _, values in self._point.jacobians())], axis=None, out=out.data
        )
        return out

    def evaluate_hessian_lag(self, out: coo_matrix | None = None) -> coo_matrix:
        lower = self.evaluate_hessian_triangle()
        rows, columns = self.triangle_sparsity
        mirror = self._off_diagonal
        if out is None:
            indices = np.append(rows, columns[mirror]), np.append(columns, rows[mirror])
            out = coo_matrix((np.zeros(self.nnz_hessian_lag()), indices), (self.n_primals(),) * 2)
        np.concatenate([lower, lower[mirror]], out=out.data)
        return out

    def evaluate_hessian_triangle(self, out: Floats | None = None) -> Floats:
        """The values at `triangle_sparsity`."""
        parts = [
            batch.model.hessian(batch.inputs(self._point.x), batch.rows(self._duals), self._objective_factor)
            for batch in self._nlp.batches
        ]
        return np.concatenate([np.empty(0), *parts], axis=None, out=out)

    @cached_property
    def jacobian_sparsity(self) -> Sparsity:
        duals = np.arange(self.n_constraints(), dtype=float)
        return self._sparsity(lambda batch: batch.model.jacobian_sparsity, lambda batch: batch.rows(duals))

    @cached_property
    def triangle_sparsity(self) -> Sparsity:
        """The lower triangle of the Hessian."""
        rows, columns = self._sparsity(lambda batch: batch.model.hessian_sparsity(), self._columns)
        return Sparsity(np.maximum(rows, columns), np.minimum(rows, columns))

    @cached_property
    def _off_diagonal(self) -> Bools:
        return np.not_equal(*self.triangle_sparsity)

    @cached_property
    def _primal_indices(self) -> Floats:
        return np.arange(self.n_primals(), dtype=float)

    def _columns(self, batch: Batch) -> Floats:
        return batch.columns(self._primal_indices)

    def _sparsity(self, local: Callable[[Batch], Sparsity], rows_of: Callable[[Batch], Floats]) -> Sparsity:
        def join(parts: list[Floats]) -> Ints:
            return np.concatenate([np.empty(0), *parts], axis=None).astype(np.int32)

        batches = self._nlp.batches
        return Sparsity(
            join([rows_of(batch)[local(batch).rows] for batch in batches]),
            join([self._columns(batch)[local(batch).columns] for batch in batches]),
        )
