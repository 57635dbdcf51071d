"""A linear program as arrays, and its functions at a point."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import scipy

from ..arrays import Bools, Floats, Ints
from ..comm import Communicator
from ..interface import Result, Status
from ..nlp import Units

#: Only the optimum of a program without integers has multipliers. Every other result has these.
NO_MULTIPLIERS: Floats = np.empty(0)


@dataclass(frozen=True, eq=False)
class LinearProgram:
    """The program: minimise costᵀx + offset, with x and matrix · x within their bounds.

    Its first `n_shared` columns and rows are the same on every rank, and the others are this rank's alone.
    """

    cost: Floats
    offset: float
    matrix: "scipy.sparse.csr_array"  # noqa: UP037  # `dataclass` would import it.
    lower: Floats
    upper: Floats
    row_lower: Floats
    row_upper: Floats
    integer: Bools
    n_shared: tuple[int, int] = (0, 0)
    comm: Communicator = field(default_factory=Communicator)

    @property
    def origin(self) -> Floats:
        """The point within the bounds that is nearest to zero."""
        return np.clip(np.zeros(len(self.cost)), self.lower, self.upper)

    @cached_property
    def has_integers(self) -> bool:
        """Whether any rank has an integer variable. The first use is collective."""
        return self.comm.any(bool(self.integer.any()))

    @cached_property
    def magnitudes(self) -> scipy.sparse.csr_array:
        return abs(self.matrix)

    @cached_property
    def entry_rows(self) -> Ints:
        """The row of each of the matrix's entries."""
        return np.repeat(np.arange(len(self.row_lower)), np.diff(self.matrix.indptr))

    @cached_property
    def whole(self) -> Bools:
        """The integer variables, and those that links make equal to one."""
        matrix, whole = self.matrix, self.integer.copy()
        if not whole.any():
            return whole
        # Such a link is a row a·x − a·y = 0. `first` has the place of its first entry.
        is_pair = (np.diff(matrix.indptr) == 2) & (self.row_lower == 0) & (self.row_upper == 0)
        first = matrix.indptr[:-1][is_pair]
        first = first[matrix.data[first] == -matrix.data[first + 1]]
        ends = matrix.indices[np.array([first, first + 1])]
        while (spreading := whole[ends[0]] != whole[ends[1]]).any():
            whole[ends[:, spreading]] = True
        return whole

    def total(self, of_columns: Floats) -> float:
        """Add up a value for each column over all ranks, with each shared column counted once."""
        n = self.n_shared[0]
        return float(of_columns[:n].sum()) + self.comm.sum(float(of_columns[n:].sum()))

    def least(self, of_columns: Floats) -> Floats:
        """Give each shared column the least value that any rank has for it."""
        self.comm.least(of_columns[: self.n_shared[0]])
        return of_columns

    def with_entries(self, values: Floats) -> LinearProgram:
        """Return the program with other values at the matrix's entries."""
        matrix = self.matrix
        return replace(
            self, matrix=scipy.sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)
        )

    def in_units(self, units: Units) -> LinearProgram:
        """Return the program with each variable, each row and the objective divided by its unit."""
        variables, rows, objective = units
        return replace(
            self.with_entries(self.matrix.data * variables[self.matrix.indices] / rows[self.entry_rows]),
            cost=self.cost * variables / objective,
            offset=self.offset / objective,
            lower=self.lower / variables,
            upper=self.upper / variables,
            row_lower=self.row_lower / rows,
            row_upper=self.row_upper / rows,
        )

    def rounded(self, x: Floats) -> Floats:
        """Return x within its bounds, and with whole numbers for the integer variables and their copies."""
        x = np.clip(x, self.lower, self.upper)
        return np.where(self.whole, x.round() + 0.0, x)

    def unsolved(self, status: Status, detail: str = "") -> Result:
        """Return the result of a solve that found no point."""
        return Result(status, self.origin, NO_MULTIPLIERS, detail=detail)


@dataclass(frozen=True, eq=False)
class LinearPoint:
    """A linear program at one x, as the check's `Evaluation`."""

    nlp: LinearProgram
    x: Floats

    @cached_property
    def objective(self) -> float:
        return self.nlp.offset + self.nlp.total(self.nlp.cost * self.x)

    @cached_property
    def constraints(self) -> Floats:
        return np.asarray(self.nlp.matrix @ self.x)

    @property
    def gradient(self) -> Floats:
        return self.nlp.cost

    def moved_to(self, x: Floats) -> LinearPoint:
        return LinearPoint(self.nlp, x)

    def jacobian_transpose(self, y: Floats, absolute: bool = False) -> Floats:
        """Return matrixᵀ y, or the same with the entries' magnitudes. Rank 0 counts the shared rows."""
        program, (n, m) = self.nlp, self.nlp.n_shared
        if program.comm.rank:
            y = np.append(np.zeros(m), y[m:])
        product: Floats = y @ (program.magnitudes if absolute else program.matrix)
        program.comm.add_up(product[:n])
        return product

    def term_sizes(self, sizes: Floats) -> Floats:
        return np.asarray(self.nlp.magnitudes @ sizes)
