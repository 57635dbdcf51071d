"""A `BlockNLP` held by one rank, behind PyNumero's `ExtendedNLP` interface."""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import numpy as np
import scipy
from pyomo.contrib.pynumero.interfaces.nlp import ExtendedNLP

from .arrays import Bools, Floats, Ints, positions
from .blocks import Batch, Sparsity
from .nlp import BlockNLP, Point
from .start import starting_point


class Names(Protocol):
    """What an NLP's variables and rows are called, in its order."""

    def of_variables(self) -> list[str]: ...
    def of_rows(self) -> list[str]: ...


class FlatNLP(ExtendedNLP):  # type: ignore[misc]
    """A whole `BlockNLP` as a PyNumero `ExtendedNLP`, with SciPy matrices for its derivatives.

    Matrices may repeat an entry; as usual in the COO format, repeats add up. The default `start` is the
    model's, with missing values chosen where its functions are defined. Without `names`, variables and rows
    go by their numbers.
    """

    def __init__(
        self,
        nlp: BlockNLP,
        start: Floats | None = None,
        multipliers: Floats | None = None,
        names: Names | None = None,
    ) -> None:
        if nlp.comm.size > 1:
            raise ValueError("A flat NLP needs all the blocks on one rank")
        self._nlp, self._names = nlp, names
        self._start = start = starting_point(nlp) if start is None else start
        self._point = Point(nlp, start)
        self._initial_duals = np.zeros(len(nlp.row_lower)) if multipliers is None else multipliers
        self._duals = self._initial_duals.copy()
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
            "eq_constraints": self.n_eq_constraints(),
            "duals_eq": self.n_eq_constraints(),
            "ineq_constraints": self.n_ineq_constraints(),
            "duals_ineq": self.n_ineq_constraints(),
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

    def evaluate_jacobian(self, out: scipy.sparse.coo_matrix | None = None) -> scipy.sparse.coo_matrix:
        if out is None:
            shape = self.n_constraints(), self.n_primals()
            out = scipy.sparse.coo_matrix((np.zeros(self.nnz_jacobian()), self.jacobian_sparsity), shape)
        np.concatenate(
            [np.empty(0), *(values for _, values in self._point.jacobians())], axis=None, out=out.data
        )
        return out

    def evaluate_hessian_lag(self, out: scipy.sparse.coo_matrix | None = None) -> scipy.sparse.coo_matrix:
        lower = self.evaluate_hessian_triangle()
        rows, columns = self.triangle_sparsity
        mirror = self._off_diagonal
        if out is None:
            indices = np.append(rows, columns[mirror]), np.append(columns, rows[mirror])
            out = scipy.sparse.coo_matrix(
                (np.zeros(self.nnz_hessian_lag()), indices), (self.n_primals(),) * 2
            )
        np.concatenate([lower, lower[mirror]], out=out.data)
        return out

    def evaluate_hessian_triangle(self, out: Floats | None = None) -> Floats:
        """The values at `triangle_sparsity`."""
        parts = [
            batch.model.hessian(batch.inputs(self._point.x), batch.rows(self._duals), self._objective_factor)
            for batch in self._nlp.batches
        ]
        return np.concatenate([np.empty(0), *parts], axis=None, out=out)

    def primals_names(self) -> list[str]:
        return self._names.of_variables() if self._names else list(super().primals_names())

    def constraint_names(self) -> list[str]:
        return self._names.of_rows() if self._names else list(super().constraint_names())

    def equality_constraint_names(self) -> list[str]:
        """Return the names of the equalities, in their order."""
        return list(map(self.constraint_names().__getitem__, self._equalities.rows))

    def inequality_constraint_names(self) -> list[str]:
        """Return the names of the inequalities, in their order."""
        return list(map(self.constraint_names().__getitem__, self._inequalities.rows))

    def n_eq_constraints(self) -> int:
        return len(self._equalities.rows)

    def n_ineq_constraints(self) -> int:
        return len(self._inequalities.rows)

    def nnz_jacobian_eq(self) -> int:
        return len(self._equalities.entries)

    def nnz_jacobian_ineq(self) -> int:
        return len(self._inequalities.entries)

    def ineq_lb(self) -> Floats:
        return self._nlp.row_lower[self._inequalities.rows]

    def ineq_ub(self) -> Floats:
        return self._nlp.row_upper[self._inequalities.rows]

    def init_duals_eq(self) -> Floats:
        return self._initial_duals[self._equalities.rows]

    def init_duals_ineq(self) -> Floats:
        return self._initial_duals[self._inequalities.rows]

    def set_duals_eq(self, duals_eq: Floats) -> None:
        self._duals[self._equalities.rows] = duals_eq

    def get_duals_eq(self) -> Floats:
        return self._duals[self._equalities.rows]

    def set_duals_ineq(self, duals_ineq: Floats) -> None:
        self._duals[self._inequalities.rows] = duals_ineq

    def get_duals_ineq(self) -> Floats:
        return self._duals[self._inequalities.rows]

    def get_eq_constraints_scaling(self) -> None:
        return None

    def get_ineq_constraints_scaling(self) -> None:
        return None

    def evaluate_eq_constraints(self, out: Floats | None = None) -> Floats:
        """Each equality's body less its right-hand side, so zero where it holds."""
        rows = self._equalities.rows
        residuals: Floats = np.subtract(self._point.constraints[rows], self._nlp.row_lower[rows], out=out)
        return residuals

    def evaluate_ineq_constraints(self, out: Floats | None = None) -> Floats:
        return np.concatenate([self._point.constraints[self._inequalities.rows]], out=out)

    def evaluate_jacobian_eq(self, out: scipy.sparse.coo_matrix | None = None) -> scipy.sparse.coo_matrix:
        return self._equalities.part_of(self.evaluate_jacobian(), out)

    def evaluate_jacobian_ineq(self, out: scipy.sparse.coo_matrix | None = None) -> scipy.sparse.coo_matrix:
        return self._inequalities.part_of(self.evaluate_jacobian(), out)

    @cached_property
    def _equalities(self) -> _RowSubset:
        return _RowSubset(self._nlp.row_lower == self._nlp.row_upper, self.jacobian_sparsity)

    @cached_property
    def _inequalities(self) -> _RowSubset:
        return _RowSubset(self._nlp.row_lower != self._nlp.row_upper, self.jacobian_sparsity)

    @cached_property
    def jacobian_sparsity(self) -> Sparsity:
        """The row and the column of each entry of the Jacobian."""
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


class _RowSubset:
    """Some of the rows, and their entries in the Jacobian."""

    def __init__(self, chosen: Bools, sparsity: Sparsity) -> None:
        self.rows, self.entries = np.flatnonzero(chosen), np.flatnonzero(chosen[sparsity.rows])
        renumbered = positions(self.rows, len(chosen))[sparsity.rows[self.entries]]
        self._sparsity = Sparsity(renumbered, sparsity.columns[self.entries])

    def part_of(
        self, jacobian: scipy.sparse.coo_matrix, out: scipy.sparse.coo_matrix | None
    ) -> scipy.sparse.coo_matrix:
        if out is None:
            return scipy.sparse.coo_matrix(
                (jacobian.data[self.entries], self._sparsity), (len(self.rows), jacobian.shape[1])
            )
        out.data[:] = jacobian.data[self.entries]
        return out
