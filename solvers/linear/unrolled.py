"""The factorisation of one small matrix, written out as a flat list of multiplications.

The equalities of a KKT matrix have zeros on its diagonal, and so do half of the entries of its factors. The
list leaves out every product with such a zero, and it has none of the short loops that take most of the time
in `ldl`. Making it costs as much as several factorisations, so it suits matrices that are factored often.
"""

import numpy as np

from ..arrays import Bools, Floats, Ints
from ..jit.kernels import kernel
from .ldl import SMALLEST_PIVOT, EliminationPlan, Indices
from .sweep import Sweep

#: In place of a count of negative eigenvalues.
ZERO_PIVOT = -1


class UnrolledPlan:
    """It works on one vector of `n_values`, which holds the matrix and then the factors.

    Their entries are as in `EliminationPlan`, but without those that are sure to be zero.
    """

    def __init__(self, plan: EliminationPlan, is_given: Bools) -> None:
        """`is_given` marks the entries of the plan's pattern that may be other than zero."""
        size, (widths, counts, own) = plan.n_entries, _sizes_of_pivots(plan)
        may_be_set = np.zeros(2 * size, bool)
        may_be_set[plan.entries[is_given]] = True
        steps = np.empty((plan.products + int((counts * widths**2).sum()), 3), np.uint32)
        stops = np.empty(len(own), np.int64)
        _list_steps(*plan.kernel_arguments(), may_be_set, steps, stops)

        # A pivot keeps all its places, so that they stay side by side.
        is_kept = may_be_set.copy()
        is_kept.reshape(2, size)[:, own[0] :] = True
        places: Ints = np.cumsum(is_kept) - 1
        self.n_values = int(places[-1]) + 1
        #: Where each entry of the pattern goes.
        self.entries = places[plan.entries]
        #: Each is `values[t] += values[a] * values[b]`.
        self.steps: Indices = places.astype(np.uint32)[steps[: stops[-1]]]
        #: For each pivot: the end of the steps that come before it, its width, its place and its inverse's.
        self.pivots: Indices = np.column_stack([stops, widths, places[own], places[size + own]]).astype(
            np.uint32
        )

        def sweep_of(whole: Sweep) -> Sweep:
            targets, factors, sources = whole.only(may_be_set[size:]).steps.T
            return Sweep(targets, places[size + factors], sources)

        self.forward, self.diagonal = sweep_of(plan.forward), sweep_of(plan.diagonal)
        # Going back by the rows of L, no step has to wait for the sum of the one before it.
        by_rows = np.argsort(plan.places[self.forward.steps[:, 0]], kind="stable")
        self.backward = Sweep(*self.forward.steps[by_rows].T).transposed


def _sizes_of_pivots(plan: EliminationPlan) -> tuple[Ints, Ints, Ints]:
    """Each pivot's width, the number of rows below it, and its first entry."""
    _, widths, starts, stops, _, own, _ = plan.pivots.T.astype(np.int64)
    return widths, stops - starts, own


@kernel("void(u4[:, ::1], u4[::1], u4[:, ::1], u4[::1], u4[::1], b1[::1], u4[:, ::1], i8[::1])")
def _list_steps(
    pivots: Indices,
    below: Indices,
    updates: Indices,
    update_starts: Indices,
    targets: Indices,
    may_be_set: Bools,
    steps: Indices,
    stops: Ints,
) -> None:
    """Follow the elimination of `ldl`, and mark each value that it may set."""
    factors, count = len(may_be_set) // 2, 0

    def listed(count: int, target: int, a: int, b: int) -> int:
        if not (may_be_set[a] and may_be_set[b]):
            return count
        steps[count, 0], steps[count, 1], steps[count, 2], may_be_set[target] = target, a, b, True
        return count + 1

    for pivot in range(pivots.shape[0]):
        first, width, start, stop = pivots[pivot, 0], pivots[pivot, 1], pivots[pivot, 2], pivots[pivot, 3]
        entry, own = pivots[pivot, 4], pivots[pivot, 5]
        for side in range(width):
            column = first + side
            targets[column], targets[column + 1] = own + 2 * side, own + 1
            for item in range(start, stop):
                targets[below[item]] = entry + (item - start) * width + side
            for update in range(update_starts[column], update_starts[column + 1]):
                top, earlier = updates[update, 0], updates[update, 1]
                stride = pivots[earlier, 1]
                e = pivots[earlier, 4] + (top - pivots[earlier, 2]) * stride
                for k in range(stride):
                    for item in range(pivots[earlier, 3] - top):
                        count = listed(
                            count, targets[below[top + item]], factors + e + item * stride + k, e + k
                        )
        stops[pivot] = count
        # The inverse of [[a, b], [b, c]] is a multiple of [[c, −b], [−b, a]].
        for k in range(2 * width - 1):
            may_be_set[factors + own + k] = may_be_set[own + 2 * width - 2 - k]
        for k in range(width):
            for side in range(width):
                for row in range(entry, entry + (stop - start) * width, width):
                    count = listed(count, factors + row + side, row + k, factors + own + k + side)


def kernel_address() -> int:
    """Of the kernel that factors, for `call_kernel`."""
    return _factor.address


@kernel("i8(u4[:, ::1], u4[:, ::1], f8[::1])", is_callee=True, error_model="numpy", fastmath={"contract"})
def _factor(pivots: Indices, steps: Indices, values: Floats) -> int:
    """Return the number of negative eigenvalues, or `ZERO_PIVOT`. The factors must begin as zeros."""
    u = np.uint64
    negative, start = 0, u(0)
    for pivot in range(pivots.shape[0]):
        stop, own, inverse = u(pivots[pivot, 0]), u(pivots[pivot, 2]), u(pivots[pivot, 3])
        for step in range(start, stop):
            values[steps[step, 0]] += values[steps[step, 1]] * values[steps[step, 2]]
        start, a = stop, values[own]
        if pivots[pivot, 1] == 1:
            if abs(a) < SMALLEST_PIVOT:
                return ZERO_PIVOT
            negative += a < 0
            values[inverse] = -1 / a
            continue
        b, c = values[own + u(1)], values[own + u(2)]
        determinant = a * c - b * b
        if abs(determinant) < SMALLEST_PIVOT:
            return ZERO_PIVOT
        negative += 1 if determinant < 0 else 2 * (a < 0)
        factor = 1 / determinant
        values[inverse], values[inverse + u(1)], values[inverse + u(2)] = -c * factor, b * factor, -a * factor
    return negative
