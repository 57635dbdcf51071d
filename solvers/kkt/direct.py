"""The KKT matrix of an NLP that is one small block, factored whole and with no help from Python."""

from typing import Annotated

import numpy as np

from ..arrays import Bools, Floats, Ints, largest
from ..jit.calls import call_c, call_kernel
from ..jit.structs import Indices, Layout, Struct, Vector, in_python
from ..jit.vectors import add_at, add_products, assign, each, fill, is_zero_at, where
from ..linear import ldl, sweep
from ..linear.dense import negative_pivots
from ..native import lapack_address
from ..nlp import BlockNLP
from .block_matrix import SHIFT_SHRINKAGE, BlockMatrix

#: In place of a count of negative eigenvalues.
SINGULAR = -1
# Up to this size, dense factors cost less than the analysis of sparse ones would.
_ALWAYS_DENSE = 40
# Up to this size, they cost less than MUMPS's.
_LARGEST_DENSE = 200
# In fewer factors than this, zeros are not worth looking for.
_FEW_ENTRIES = 500
_LAPACK_BLOCK = 64  # columns of workspace

_Table = Annotated[Ints, Layout(np.uint32, 2)]
_List = Annotated[Ints, Layout(np.uint32)]
_Integers = Annotated[Ints, Layout(np.int32)]


class _Sweeps(Struct):
    """The steps of a solve that read some of the factors. Equalities leave many of the others zero."""

    forward: _Table
    diagonal: _Table
    backward: _Table
    skipped: Indices

    def __init__(self, plan: ldl.EliminationPlan, used: Bools) -> None:
        forward, self.skipped = plan.forward.only(used), (~used).nonzero()[0]
        self.forward, self.diagonal, self.backward = (
            forward.steps,
            plan.diagonal.only(used).steps,
            forward.transposed.steps,
        )


class _FixedFactors(Struct):
    """The factors for an `EliminationPlan`, in one lane."""

    eliminate: int
    run_steps: int
    pivots: _Table
    below: _List
    updates: _Table
    update_starts: _List
    targets: _List
    sweeps: _Sweeps
    factors: Vector
    scaled: Vector

    def __init__(self, plan: ldl.EliminationPlan) -> None:
        self.eliminate, self.run_steps = ldl.kernel_address(), sweep.kernel_address()
        self.pivots, self.below, self.updates, self.update_starts, self.targets = plan.kernel_arguments()
        self._plan, self._used = plan, np.full(plan.n_entries, plan.n_entries < _FEW_ENTRIES)
        self.sweeps = _Sweeps(plan, self._used)
        self.factors, self.scaled = np.empty(plan.n_entries), np.empty(len(plan.places))

    def factor(self, matrix: Floats) -> int:
        plan = self.pivots, self.below, self.updates, self.update_starts, self.targets
        negative: int = call_kernel(self.eliminate, (*plan, matrix[:, None], self.factors[:, None]))
        if not is_zero_at(self.factors, self.sweeps.skipped):
            self._use_more_factors()
        return negative if largest(self.factors) < np.inf else SINGULAR

    @in_python
    def _use_more_factors(self) -> None:
        self._used |= self.factors != 0
        self.sweeps = _Sweeps(self._plan, self._used)

    def solve(self, side: Floats) -> None:
        scaled = self.scaled
        self._sweep(self.sweeps.forward, side, side)
        fill(scaled, 0.0)
        self._sweep(self.sweeps.diagonal, side, scaled)
        self._sweep(self.sweeps.backward, scaled, scaled)
        for i in each(side):
            side[i] = -scaled[i]

    def _sweep(self, steps: Ints, source: Floats, target: Floats) -> None:
        call_kernel(
            self.run_steps, (steps, self.factors[:, None], source[None, :, None], target[None, :, None])
        )


class _DenseFactors(Struct):
    """LAPACK's factors with Bunch and Kaufman's pivots. Fortran takes every argument by its address."""

    dsytrf: int
    dsytrs: int
    lower: _Integers
    size: _Integers
    one: _Integers
    workspace_size: _Integers
    info: _Integers
    pivots: _Integers
    workspace: Vector

    def __init__(self, size: int) -> None:
        self.dsytrf, self.dsytrs = lapack_address("dsytrf"), lapack_address("dsytrs")
        self.pivots, self.workspace = np.empty(size, np.int32), np.empty(_LAPACK_BLOCK * size)
        self.lower = np.frombuffer(bytearray(b"LLLL"), np.int32)
        numbers = np.array([[size], [1], [len(self.workspace)], [0]], np.int32)
        self.size, self.one, self.workspace_size, self.info = numbers

    def factor(self, matrix: Floats) -> int:
        size, pivots = self.size, self.pivots
        call_c(
            self.dsytrf,
            (self.lower, size, matrix, size, pivots, self.workspace, self.workspace_size, self.info),
        )
        return negative_pivots(matrix, pivots) if self.info[0] == 0 and largest(matrix) < np.inf else SINGULAR

    def solve(self, matrix: Floats, side: Floats) -> None:
        size = self.size
        call_c(self.dsytrs, (self.lower, size, self.one, matrix, size, self.pivots, side, size, self.info))


class _Factors(Struct):
    """One way to factor the matrix, and where each of its entries goes for that."""

    is_dense: bool
    dense: _DenseFactors
    fixed: _FixedFactors
    matrix: Vector
    diagonal_places: Indices
    places: Indices
    #: As in `Plan`.
    shifts: Vector


class DirectSystem(Struct):
    """Its vectors hold the variables' part and then the rows'. Its `entries` are those of H and of J."""

    rows: Indices
    columns: Indices
    entries: Vector
    hessian: Vector
    jacobian: Vector
    factors: _Factors
    _halves: Vector
    _shifted: Vector

    def __init__(self, nlp: BlockNLP) -> None:
        self._nlp, self._model, n = nlp, nlp.batches[0].model, len(nlp.lower)
        hessian, jacobian = self._model.hessian_sparsity(), self._model.jacobian_sparsity
        self.rows = np.concatenate([hessian.rows, n + jacobian.rows], dtype=np.int64)
        self.columns = np.concatenate([hessian.columns, jacobian.columns], dtype=np.int64)
        self.entries, self._halves = np.empty((2, len(self.rows)))
        self.hessian, self.jacobian = self.entries[: len(hessian.rows)], self.entries[len(hessian.rows) :]
        self._shifted = np.empty(n + len(nlp.row_lower))
        self._may_shrink_shifts = False

    def choose_pivots(self, jacobian: Floats) -> bool:
        """For these values of the Jacobian. False if MUMPS would do better."""
        nlp, size = self._nlp, len(self._shifted)
        is_equality = nlp.row_lower == nlp.row_upper
        # Dense factors do not notice equalities that depend on each other.
        if size <= _ALWAYS_DENSE and np.count_nonzero(is_equality) <= 1:
            return self._use_dense()
        matrix = BlockMatrix(self._model)
        bounded = np.isfinite(nlp.lower) | np.isfinite(nlp.upper)
        plan, shifts = matrix.pivots(jacobian[:, None], is_equality[:, None], bounded[:, None])
        if plan is None:
            return self._use_dense()
        factors = self.factors = _Factors()
        factors.fixed, factors.matrix = _FixedFactors(plan), np.empty(plan.n_entries)
        factors.diagonal_places, factors.shifts = plan.entries[:size], shifts[:, 0]
        factors.places = plan.entries[matrix.inner_places()]
        self._may_shrink_shifts = bool(shifts.any())
        return True

    def _use_dense(self) -> bool:
        if (size := len(self._shifted)) > _LARGEST_DENSE:
            return False
        factors = self.factors = _Factors()
        factors.is_dense, factors.dense, factors.matrix = True, _DenseFactors(size), np.empty(size**2)
        factors.diagonal_places, factors.shifts = np.arange(size) * (size + 1), np.zeros(size)
        factors.places = self.columns * size + self.rows
        return True

    def shrink_shifts(self) -> bool:
        """As in `BatchSystem`."""
        changed, self._may_shrink_shifts = self._may_shrink_shifts, False
        if changed:
            self.factors.shifts *= SHIFT_SHRINKAGE
        return changed

    def leave_fixed_pivots(self) -> bool:
        """False if it has done so already, or is too large to."""
        return not self.factors.is_dense and self._use_dense()

    def load(self, jacobian: Floats) -> None:
        """To be called once the `hessian` has been filled in."""
        assign(self.jacobian, jacobian)
        # One triangle and its transpose make up the matrix, so each has half of the diagonal.
        for k in each(self.entries):
            self._halves[k] = where(self.rows[k] == self.columns[k], -0.5, -1.0) * self.entries[k]

    def factor(self, diagonal: Floats) -> int:
        """The number of negative eigenvalues, or `SINGULAR`."""
        factors = self.factors
        for i in each(diagonal):
            self._shifted[i] = diagonal[i] - factors.shifts[i]
        fill(factors.matrix, 0.0)
        add_at(factors.matrix, factors.diagonal_places, self._shifted)
        add_at(factors.matrix, factors.places, self.entries)
        return (
            factors.dense.factor(factors.matrix) if factors.is_dense else factors.fixed.factor(factors.matrix)
        )

    def solve(self, side: Floats) -> None:
        """In place."""
        factors = self.factors
        if factors.is_dense:
            factors.dense.solve(factors.matrix, side)
        else:
            factors.fixed.solve(side)

    def residual(self, diagonal: Floats, side: Floats, step: Floats, out: Floats) -> None:
        for i in each(out):
            out[i] = side[i] - diagonal[i] * step[i]
        add_products(out, self.rows, self._halves, step, self.columns, False)
        add_products(out, self.columns, self._halves, step, self.rows, False)
