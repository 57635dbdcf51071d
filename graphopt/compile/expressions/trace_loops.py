"""The compiled loops of `trace`."""

import numpy as np

from ...solvers.arrays import Ints
from ...solvers.jit.kernels import kernel, kernel_part

#: The kinds of leaves, above those of steps. Each occurrence of a plain number is a leaf of its own.
NUMBER, CONSTANT, VARIABLE = range(100, 103)
#: In place of an operator: a named expression, which is its one operand, and what cannot be compiled.
ALIAS, REFUSED = -1, -2

_UNSEEN = np.iinfo(np.int64).min
_OPEN = _UNSEEN + 1


@kernel_part(error_model="numpy")
def _hash(address: int, unit: int) -> int:
    # Neighbours in memory get neighbouring rows, which spares the processor's cache.
    return (address >> 4) + (((address >> 9) + (unit << 20)) * 0x1E3779B97F4A7C15 >> 24)


@kernel("(i8[:, ::1], i8[::1], i8[::1], u1[::1], i8[::1])")
def numbered(seen: Ints, counts: Ints, ids: Ints, kinds: Ints, units: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Give each of some nodes its operand, and say which are new steps and which are new leaves.

    `seen` is a hash table of (id, unit, operand), which is returned first since it may have to grow.
    `counts` has the numbers of its entries, of steps and of leaves so far.
    """
    size = max(len(seen), 64)
    while size < 2 * (counts[0] + len(ids)):
        size *= 2
    if size > len(seen):
        old, seen = seen, np.zeros((size, 3), np.int64)
        for row in range(len(old)):
            if old[row, 0]:
                slot = _hash(old[row, 0], old[row, 1]) & (size - 1)
                while seen[slot, 0]:
                    slot = (slot + 1) & (size - 1)
                seen[slot, 0], seen[slot, 1], seen[slot, 2] = old[row, 0], old[row, 1], old[row, 2]
    operands = np.empty(len(ids), np.int64)
    steps, leaves = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
    n_entries, n_steps, n_leaves = counts[0], 0, 0
    for place in range(len(ids)):
        slot = -1
        if kinds[place] != NUMBER:
            slot = _hash(ids[place], units[place]) & (size - 1)
            while seen[slot, 0] and (seen[slot, 0] != ids[place] or seen[slot, 1] != units[place]):
                slot = (slot + 1) & (size - 1)
            if seen[slot, 0]:
                operands[place] = seen[slot, 2]
                continue
        if kinds[place] < NUMBER:
            operands[place], steps[n_steps] = counts[1] + n_steps, place
            n_steps += 1
        else:
            operands[place], leaves[n_leaves] = ~(counts[2] + n_leaves), place
            n_leaves += 1
        if slot >= 0:
            seen[slot, 0], seen[slot, 1], seen[slot, 2] = ids[place], units[place], operands[place]
            n_entries += 1
    counts[0], counts[1], counts[2] = n_entries, counts[1] + n_steps, counts[2] + n_leaves
    return seen, operands, steps[:n_steps], leaves[:n_leaves]


@kernel("(i8[::1], i8[::1], i8[::1], i8, i8)")
def in_order(
    operators: Ints, sizes: Ints, operands: Ints, n_roots: int, n_leaves: int
) -> tuple[int, Ints, Ints, Ints, Ints, Ints]:
    """Renumber steps and leaves as a depth-first walk finishes them. `operands` begins with the roots.

    Returns a culprit, the operators, starts, operands and roots of a `Code`, and the leaves' old numbers.
    The roots end early if one holds the culprit, which is a refused step or one that contains itself.
    """
    n = len(operators)
    ends = n_roots + np.cumsum(sizes)
    cursors, stack = ends - sizes, np.empty(n + 1, np.int64)
    # Leaves are numbered from the end, so this array takes any operand as an index.
    renamed = np.full(n + n_leaves, _UNSEEN)
    new_operators, starts = np.empty(n, np.int64), np.zeros(n + 1, np.int64)
    new_operands, roots = np.empty(len(operands), np.int64), np.empty(n_roots, np.int64)
    order = np.empty(n_leaves, np.int64)
    n_steps = n_met = 0
    for root in range(n_roots):
        stack[0], depth = operands[root], 1
        while depth:
            node = stack[depth - 1]
            if renamed[node] > _OPEN:
                depth -= 1
            elif node < 0:
                order[n_met], renamed[node] = ~node, ~n_met
                n_met += 1
            elif cursors[node] < ends[node]:
                renamed[node], below = _OPEN, operands[cursors[node]]
                if renamed[below] == _OPEN:
                    return node, new_operators, starts, new_operands, roots[:root], order
                stack[depth] = below
                cursors[node] += 1
                depth += 1
            elif operators[node] == REFUSED:
                return node, new_operators, starts, new_operands, roots[:root], order
            elif operators[node] == ALIAS:
                renamed[node] = renamed[operands[ends[node] - 1]]
            else:
                for k in range(sizes[node]):
                    new_operands[starts[n_steps] + k] = renamed[operands[ends[node] - sizes[node] + k]]
                new_operators[n_steps], renamed[node] = operators[node], n_steps
                starts[n_steps + 1] = starts[n_steps] + sizes[node]
                n_steps += 1
        roots[root] = renamed[operands[root]]
    return -1, new_operators[:n_steps], starts[: n_steps + 1], new_operands[: starts[n_steps]], roots, order
