"""The compiled loops of `split_into_terms`, on the arrays of a `Code`.

Leaves are numbered from the end, so an array over the steps and leaves takes any operand as an index.
"""

from typing import Any

import numpy as np

from ...solvers.arrays import Bools, Ints
from ...solvers.jit.kernels import kernel, kernel_part
from .code import NEGATIVE, OVER, PLUS, TIMES

# A subexpression of at most so many steps is repeated in each of its users,
_SMALL = 32
# if it has more of them than this. It would otherwise tie them into one huge shape.
_MANY_USERS = 16
#: A term repeats the signs and constant factors around its sum, so sums are opened through only this many.
_MOST_WRAPPERS = 8


@kernel_part(error_model="numpy")
def _doubled(values: Ints) -> Any:
    """A copy with room for as many again. Numba would take a second to compile `np.concatenate`."""
    longer = np.empty(2 * len(values), np.int64)
    for place in range(len(values)):
        longer[place] = values[place]
    return longer


@kernel_part(error_model="numpy")
def _uses(starts: Ints, operands: Ints, roots: Ints, variable: Bools) -> tuple[Bools, Ints, Bools]:
    """For each operand: whether it varies, its number of users, and whether it ties them together."""
    n = len(starts) - 1
    varies, ties = np.zeros(n + len(variable), np.bool_), np.zeros(n + len(variable), np.bool_)
    users, sizes = np.zeros(len(varies), np.int64), np.zeros(len(varies), np.int64)
    for leaf in range(len(variable)):
        varies[~leaf] = variable[leaf]
    for root in roots:
        users[root] += 1
    for step in range(n):
        sizes[step] = 1
        for place in range(starts[step], starts[step + 1]):
            operand = operands[place]
            users[operand] += 1
            sizes[step] = min(sizes[step] + sizes[operand], _SMALL + 1)
            varies[step] |= varies[operand]
    for step in range(n):
        ties[step] = varies[step] and (users[step] <= _MANY_USERS or sizes[step] > _SMALL)
    return varies, users, ties


@kernel_part(error_model="numpy")
def _is_complement(operators: Ints, starts: Ints, operands: Ints, varies: Bools, step: int) -> bool:
    """Whether a sum is like 1 − b. Times a big M and opened, it would round the rest of its row away."""
    first, last = operands[starts[step]], operands[starts[step + 1] - 1]
    if starts[step + 1] - starts[step] != 2 or varies[first] == varies[last]:
        return False
    term = first if varies[first] else last
    if term < 0:
        return True
    first, last = operands[starts[term]], operands[starts[term + 1] - 1]
    linear = operators[term] == NEGATIVE or (operators[term] == TIMES and varies[first] != varies[last])
    return bool(linear and max(first, last) < 0)


@kernel_part(error_model="numpy")
def _additive_terms(
    operators: Ints, starts: Ints, operands: Ints, roots: Ints, varies: Bools, users: Ints
) -> tuple[Ints, Ints]:
    """Sums are opened, through negation and constant factors, unless something else uses them too.

    The steps that are passed on the way are *wrappers*. Returns the (operand, innermost wrapper or -1, row)
    of each term, and for each wrapper (the next one outside it, its factor, its depth).
    """
    most = len(operands) + 1
    terms, count = np.empty((2 * most + len(roots), 3), np.int64), 0
    wrappers, pending = np.empty((len(operators) + 1, 3), np.int64), np.empty((most, 2), np.int64)
    wrappers[-1, 2] = 0
    for row in range(len(roots)):
        if count + most > len(terms):
            terms = _doubled(terms.ravel()).reshape(-1, 3)
        pending[0, 0], pending[0, 1], height = roots[row], -1, 1
        while height:
            height -= 1
            node, wrapper = pending[height, 0], pending[height, 1]
            is_own = users[node] == 1 or node == roots[row]
            if node >= 0 and varies[node] and is_own and wrappers[wrapper, 2] < _MOST_WRAPPERS:
                operator, first, last = (
                    operators[node],
                    operands[starts[node]],
                    operands[starts[node + 1] - 1],
                )
                if operator == PLUS and not (
                    wrapper >= 0 and _is_complement(operators, starts, operands, varies, node)
                ):
                    for place in range(starts[node + 1] - 1, starts[node] - 1, -1):
                        pending[height, 0], pending[height, 1] = operands[place], wrapper
                        height += 1
                    continue
                if operator == TIMES and not varies[first]:
                    first, last = last, first
                if operator == NEGATIVE or (TIMES <= operator <= OVER and not varies[last]):
                    wrappers[node, 0], wrappers[node, 1] = wrapper, last
                    wrappers[node, 2] = wrappers[wrapper, 2] + 1
                    pending[height, 0], pending[height, 1] = first, node
                    height += 1
                    continue
            terms[count, 0], terms[count, 1], terms[count, 2] = node, wrapper, row
            count += 1
    return terms[:count], wrappers


@kernel_part(error_model="numpy")
def _leader(leaders: Ints, term: int) -> int:
    while leaders[term] != term:
        leaders[term] = leaders[leaders[term]]
        term = leaders[term]
    return term


@kernel_part(error_model="numpy")
def _sharing_groups(starts: Ints, operands: Ints, terms: Ints, ties: Bools) -> tuple[Ints, Ints]:
    """The first term of each group that shared steps tie together, and for each term the next or -1."""
    leaders, first_user = np.arange(len(terms)), np.full(len(starts), -1)
    pending = np.empty(len(operands) + 1, np.int64)
    for term in range(len(terms)):
        pending[0], height = terms[term, 0], 1
        while height:
            height -= 1
            node = pending[height]
            if ties[node] and first_user[node] >= 0:
                ours, theirs = _leader(leaders, term), _leader(leaders, first_user[node])
                leaders[max(ours, theirs)] = min(ours, theirs)
            elif ties[node]:
                first_user[node] = term
                for place in range(starts[node], starts[node + 1]):
                    pending[height] = operands[place]
                    height += 1
    following = np.full(len(terms), -1)
    for term in range(len(terms) - 1, -1, -1):
        if leaders[term] != term:
            leader = _leader(leaders, term)
            following[term], following[leader] = following[leader], term
    firsts, count = np.empty(len(terms), np.int64), 0
    for term in range(len(terms)):
        firsts[count] = term
        count += leaders[term] == term
    return firsts[:count], following


@kernel_part(error_model="numpy")
def _written(
    code: tuple[Ints, Ints, Ints], n_leaves: int, terms: Ints, wrappers: Ints, firsts: Ints, following: Ints
) -> tuple[Ints, Ints, Ints, Ints]:
    """Write out each group, with its steps and leaves renumbered in the order in which a walk meets them.

    A group's *text* has (operator, number of operands, operands) for each step, then its outputs and their
    number. Its *record* has its leaves and then its rows. Returns the texts, the records and their ends.
    """
    operators, starts, operands = code
    n = len(operators)
    renamed, met_in = np.empty(n + n_leaves, np.int64), np.full(n + n_leaves, -1)
    cursors, stack = np.empty(n + n_leaves, np.int64), np.empty(n + 2, np.int64)
    outputs = np.empty(len(terms), np.int64)
    # No text is longer than this, and no record is longer than its text.
    longest = 2 * n + len(operands) + 2 * len(terms)
    for term in range(len(terms)):
        longest += 4 * wrappers[terms[term, 1], 2]
    texts, records = np.empty(2 * longest, np.int64), np.empty(2 * longest, np.int64)
    text_ends, record_ends = np.zeros(len(firsts) + 1, np.int64), np.zeros(len(firsts) + 1, np.int64)

    def walk(root: int, group: int, n_steps: int, text: int, record: int) -> tuple[int, int, int]:
        """Write what the group still lacks of one operand. Returns the last three arguments, advanced."""
        stack[0], cursors[root], depth = root, 0, 1
        while depth:
            node = stack[depth - 1]
            if met_in[node] == group:
                depth -= 1
            elif node < 0:
                met_in[node], renamed[node], records[record] = group, ~(record - record_ends[group]), ~node
                record += 1
            elif starts[node] + cursors[node] < starts[node + 1]:
                stack[depth] = operands[starts[node] + cursors[node]]
                cursors[stack[depth]] = 0
                cursors[node] += 1
                depth += 1
            else:
                texts[text], texts[text + 1] = operators[node], cursors[node]
                for k in range(cursors[node]):
                    texts[text + 2 + k] = renamed[operands[starts[node] + k]]
                met_in[node], renamed[node] = group, n_steps
                n_steps, text = n_steps + 1, text + 2 + cursors[node]
        return n_steps, text, record

    for group in range(len(firsts)):
        n_steps, n_outputs, text, record, term = 0, 0, text_ends[group], record_ends[group], firsts[group]
        if text + longest > len(texts):
            texts, records = _doubled(texts), _doubled(records)
        while term >= 0:
            n_steps, text, record = walk(terms[term, 0], group, n_steps, text, record)
            output, wrapper = renamed[terms[term, 0]], terms[term, 1]
            while wrapper >= 0:
                size = starts[wrapper + 1] - starts[wrapper]
                if size == 2:
                    n_steps, text, record = walk(wrappers[wrapper, 1], group, n_steps, text, record)
                    texts[text + 3] = renamed[wrappers[wrapper, 1]]
                texts[text], texts[text + 1], texts[text + 2] = operators[wrapper], size, output
                output, wrapper, n_steps, text = n_steps, wrappers[wrapper, 0], n_steps + 1, text + 2 + size
            outputs[n_outputs], n_outputs, term = output, n_outputs + 1, following[term]
        term = firsts[group]
        for k in range(n_outputs):
            texts[text + k], records[record + k], term = outputs[k], terms[term, 2], following[term]
        texts[text + n_outputs] = n_outputs
        text_ends[group + 1], record_ends[group + 1] = text + n_outputs + 1, record + n_outputs
    return texts, records, text_ends, record_ends


@kernel_part(error_model="numpy")
def _distinct(texts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Number the texts so that equal ones agree. Returns those numbers, and the first text that has each."""
    count, n_distinct = len(ends) - 1, 0
    numbers, firsts, table = np.empty(count, np.int64), np.empty(count, np.int64), np.full(2 * count, -1)
    for text in range(count):
        start, size, digest = ends[text], ends[text + 1] - ends[text], 0
        for k in range(size):
            digest = (digest * 1_000_003 + texts[start + k]) & (2**40 - 1)
        slot = digest % len(table)
        while table[slot] >= 0:
            other, k = firsts[table[slot]], 0
            if ends[other + 1] - ends[other] == size:
                while k < size and texts[ends[other] + k] == texts[start + k]:
                    k += 1
            if k == size:
                break
            slot = (slot + 1) % len(table)
        if table[slot] < 0:
            table[slot], firsts[n_distinct] = n_distinct, text
            n_distinct += 1
        numbers[text] = table[slot]
    return numbers, firsts[:n_distinct]


@kernel("(i8[::1], i8[::1], i8[::1], i8[::1], b1[::1], b1[::1], b1[::1])")
def split(
    operators: Ints,
    starts: Ints,
    operands: Ints,
    roots: Ints,
    variable: Bools,
    is_dear: Bools,
    is_free: Bools,
) -> tuple[Ints, Ints, Ints]:
    """Texts, matrices, and for each shape its number of instances and the spans of its text and its matrix.

    A shape's matrix has the record of each instance as a column. `_written` explains texts and records.
    A step whose operator `is_dear` is never repeated, however small it looks. One that `is_free` always is.
    """
    varies, users, ties = _uses(starts, operands, roots, variable)
    for step in range(len(operators)):
        ties[step] = (ties[step] or is_dear[operators[step]]) and not is_free[operators[step]]
    terms, wrappers = _additive_terms(operators, starts, operands, roots, varies, users)
    firsts, following = _sharing_groups(starts, operands, terms, ties)
    texts, records, text_ends, record_ends = _written(
        (operators, starts, operands), len(variable), terms, wrappers, firsts, following
    )
    shape_of, examples = _distinct(texts, text_ends)
    shapes, columns, end = np.zeros((len(examples), 5), np.int64), np.empty(len(examples), np.int64), 0
    for shape in shape_of:
        shapes[shape, 0] += 1
    for shape, group in enumerate(examples):
        shapes[shape, 1], shapes[shape, 2] = text_ends[group], text_ends[group + 1]
        shapes[shape, 3] = columns[shape] = end
        shapes[shape, 4] = end = end + shapes[shape, 0] * (record_ends[group + 1] - record_ends[group])
    matrices = np.empty(end, np.int64)
    for group, shape in enumerate(shape_of):
        for k in range(record_ends[group + 1] - record_ends[group]):
            matrices[columns[shape] + k * shapes[shape, 0]] = records[record_ends[group] + k]
        columns[shape] += 1
    return texts, matrices, shapes
