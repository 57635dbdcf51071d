"""The KKT matrix of an NLP that is one small block, factored whole and with no help from Python."""

from typing import Annotated

import numpy as np

from ..arrays import Bools, Floats, Ints, largest
from ..jit.calls import call_c, call_kernel
from ..jit.structs import Indices, Layout, Struct, Vector, in_python
from ..jit.vectors import add_at, add_products, assign, each, fill, is_zero_at, where
from ..linear import ldl, sweep, unrolled
from ..linear.dense import negative_pivots
from ..linear.sweep import Sweep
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
# Up to so many multiplications, a list of them takes little memory and little time to make.
_MOST_UNROLLED = 1_000_000
_LAPACK_BLOCK = 64  # columns of workspace

_Table = Annotated[Ints, Layout(np.uint32, 2)]
_List = Annotated[Ints, Layout(np.uint32)]
_Integers = Annotated[Ints, Layout(np.int32)]


class _Sweeps(Struct):
    """The steps of a solve with the factors L and D."""

    _kernel: int
    _forward: _Table
    _diagonal: _Table
    _backward: _Table
    _scaled: Vector

    def __init__(self, forward: Sweep, diagonal: Sweep, backward: Sweep, size: int) -> None:
        self._kernel, self._scaled = sweep.kernel_address(), np.empty(size)
        self._forward, self._diagonal, self._backward = forward.steps, diagonal.steps, backward.steps

    def solve(self, factors: Floats, side: Floats) -> None:
        scaled = self._scaled
        self._sweep(self._forward, factors, side, side)
        fill(scaled, 0.0)
        self._sweep(self._diagonal, factors, side, scaled)
        self._sweep(self._backward, factors, scaled, scaled)
        for i in each(side):
            side[i] = -scaled[i]

    def _sweep(self, steps: Ints, factors: Floats, source: Floats, target: Floats) -> None:
        call_kernel(self._kernel, (steps, factors[:, None], source[None, :, None], target[None, :, None]))


class _FixedFactors(Struct):
    """The factors for an `EliminationPlan`, in one lane."""

    eliminate: int
    pivots: _Table
    below: _List
    updates: _Table
    update_starts: _List
    targets: _List
    factors: Vector
    #: Equalities leave many of the factors zero. The sweeps skip those that have been so far.
    sweeps: _Sweeps
    _skipped: Indices

    def __init__(self, plan: ldl.EliminationPlan) -> None:
        self.eliminate, self.plan = ldl.kernel_address(), plan
        self.pivots, self.below, self.updates, self.update_starts, self.targets = plan.kernel_arguments()
        self.factors, self._used = (
            np.zeros(plan.n_entries),
            np.full(plan.n_entries, plan.n_entries < _FEW_ENTRIES),
        )
        self._use_more_factors()

    def factor(self, matrix: Floats) -> int:
        plan = self.pivots, self.below, self.updates, self.update_starts, self.targets
        negative: int = call_kernel(self.eliminate, (*plan, matrix[:, None], self.factors[:, None]))
        if not is_zero_at(self.factors, self._skipped):
            self._use_more_factors()
        return negative if largest(self.factors) < np.inf else SINGULAR

    @in_python
    def _use_more_factors(self) -> None:
        plan, self._used = self.plan, self._used | (self.factors != 0)
        self._skipped = (~self._used).nonzero()[0]
        forward, diagonal = plan.forward.only(self._used), plan.diagonal.only(self._used)
        self.sweeps = _Sweeps(forward, diagonal, forward.transposed, len(plan.places))


class _Assembled(Struct):
    """A matrix in the layout that some factors need."""

    values: Vector
    _diagonal_places: Indices
    _places: Indices

    def __init__(self, size: int, diagonal_places: Ints, places: Ints) -> None:
        self.values, self._diagonal_places, self._places = np.empty(size), diagonal_places, places

    def fill_in(self, diagonal: Floats, entries: Floats) -> None:
        fill(self.values, 0.0)
        add_at(self.values, self._diagonal_places, diagonal)
        add_at(self.values, self._places, entries)


class _UnrolledFactors(Struct):
    """The factors for an `UnrolledPlan`. They serve while some of the diagonal is zero."""

    matrix: _Assembled
    sweeps: _Sweeps
    _zeros: Indices
    _kernel: int
    _pivots: _Table
    _steps: _Table

    def __init__(self, plan: ldl.EliminationPlan, is_zero: Bools, places: Ints) -> None:
        """The plan's pattern begins with the diagonal, and has the other entries at these places."""
        is_given = np.pad(~is_zero, (0, len(plan.entries) - len(is_zero)), constant_values=True)
        own = unrolled.UnrolledPlan(plan, is_given)
        self.matrix = _Assembled(own.n_values, own.entries[: len(is_zero)], own.entries[places])
        self.sweeps = _Sweeps(own.forward, own.diagonal, own.backward, len(is_zero))
        self._zeros = is_zero.nonzero()[0]
        self._kernel, self._pivots, self._steps = unrolled.kernel_address(), own.pivots, own.steps

    def factor(self, diagonal: Floats, entries: Floats) -> int:
        """It gives `SINGULAR` for any matrix that it cannot factor."""
        if not is_zero_at(diagonal, self._zeros):
            return SINGULAR
        self.matrix.fill_in(diagonal, entries)
        negative: int = call_kernel(self._kernel, (self._pivots, self._steps, self.matrix.values))
        is_regular = negative != unrolled.ZERO_PIVOT and largest(self.matrix.values) < np.inf
        return negative if is_regular else SINGULAR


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


class DirectSystem(Struct):
    """The KKT matrix of one block, with fixed sparse pivots or else as a dense matrix.

    Its vectors hold the variables' part and then the rows'. Its `entries` are those of the Hessian H and
    then those of the Jacobian J, at these `rows` and `columns`.
    """

    rows: Indices
    columns: Indices
    entries: Vector
    hessian: Vector
    jacobian: Vector
    #: Whether it has had to shrink its shifts or to leave its first pivots.
    has_adapted: bool
    _matrix: _Assembled
    #: As in `Plan`.
    _shifts: Vector
    _is_dense: bool
    _dense: _DenseFactors
    _fixed: _FixedFactors
    _has_unrolled: bool
    _unrolled: _UnrolledFactors
    #: Whether those are the factors of the last matrix.
    _is_unrolled: bool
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

    def choose_pivots(self, jacobian: Floats, unrolls: bool = False) -> bool:
        """Choose pivots for these values of the Jacobian. False if MUMPS would do better.

        If it `unrolls`, it spends more time now to make each factorisation faster.
        """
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
        places, self._fixed, self._shifts = matrix.inner_places(), _FixedFactors(plan), shifts[:, 0]
        self._matrix = _Assembled(plan.n_entries, plan.entries[:size], plan.entries[places])
        self._may_shrink_shifts = bool(shifts.any())
        if unrolls and plan.products <= _MOST_UNROLLED:
            is_zero = np.pad(is_equality, (len(bounded), 0)) & (self._shifts == 0)
            self._has_unrolled, self._unrolled = True, _UnrolledFactors(plan, is_zero, places)
        return True

    def _use_dense(self) -> bool:
        if (size := len(self._shifted)) > _LARGEST_DENSE:
            return False
        self._is_dense, self._dense, self._has_unrolled = True, _DenseFactors(size), False
        self._matrix = _Assembled(size**2, np.arange(size) * (size + 1), self.columns * size + self.rows)
        self._shifts = np.zeros(size)
        return True

    def shrink_shifts(self) -> bool:
        """As in `BatchSystem`."""
        changed, self._may_shrink_shifts = self._may_shrink_shifts, False
        if changed:
            self._shifts *= SHIFT_SHRINKAGE
            self.has_adapted = True
        return changed

    def leave_fixed_pivots(self) -> bool:
        """Go on with dense factors. False if it has done so already, or is too large to."""
        self.has_adapted = True
        return not self._is_dense and self._use_dense()

    def load(self, jacobian: Floats) -> None:
        """To be called once the `hessian` has been filled in."""
        assign(self.jacobian, jacobian)
        # One triangle and its transpose make up the matrix, so each has half of the diagonal.
        for k in each(self.entries):
            self._halves[k] = where(self.rows[k] == self.columns[k], -0.5, -1.0) * self.entries[k]

    def factor(self, diagonal: Floats) -> int:
        """Factor with this on the diagonal. Returns the number of negative eigenvalues, or `SINGULAR`."""
        for i in each(diagonal):
            self._shifted[i] = diagonal[i] - self._shifts[i]
        negative = self._unrolled.factor(self._shifted, self.entries) if self._has_unrolled else SINGULAR
        self._is_unrolled = negative != SINGULAR
        if self._is_unrolled:
            return negative
        self._matrix.fill_in(self._shifted, self.entries)
        values = self._matrix.values
        return self._dense.factor(values) if self._is_dense else self._fixed.factor(values)

    def solve(self, side: Floats) -> None:
        """Overwrite a right side with the solution."""
        if self._is_unrolled:
            self._unrolled.sweeps.solve(self._unrolled.matrix.values, side)
        elif self._is_dense:
            self._dense.solve(self._matrix.values, side)
        else:
            self._fixed.sweeps.solve(self._fixed.factors, side)

    def residual(self, diagonal: Floats, side: Floats, step: Floats, out: Floats) -> None:
        """Write what the step leaves of the right side to `out`."""
        for i in each(out):
            out[i] = side[i] - diagonal[i] * step[i]
        add_products(out, self.rows, self._halves, step, self.columns, False)
        add_products(out, self.columns, self._halves, step, self.rows, False)
