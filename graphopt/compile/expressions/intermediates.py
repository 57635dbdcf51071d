"""Cuts wide shapes into narrow ones, by giving names to the steps that depend on many variables.

The Hessian of (Σ a x)² has an entry for each pair of variables, and a tape has instructions for each.
With the sum as an *intermediate* u, there are only the terms a x, which add to u, and the term u².
"""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Ints, positions
from .code import Code
from .shapes import Shape, Terms, join, split_into_terms

#: A step that depends on more of a block's own variables and intermediates than this becomes an intermediate.
_WIDEST = 24
#: Shared variables count only in a shape that reads more than this many, since many lanes share its tapes.
_MOST_SHARED = 512


class Lifted(NamedTuple):
    """Terms with a further column and a further row for each intermediate. The row is the column's value."""

    terms: list[Terms]
    #: Each intermediate reads only those of lower levels. They are sorted by level.
    levels: Ints
    #: The lowest row that each intermediate's term adds to, which is `OBJECTIVE` if it adds to that.
    served: Ints
    #: For each wide term that calls nothing, the number of variables that it reads.
    widths: Ints


class Cut(NamedTuple):
    """A shape's parts, whose leaves are its inputs and whose rows are its outputs, then the intermediates."""

    parts: list[Terms]
    levels: Ints


def lifted(terms: list[Terms], cuts: list[Cut | None], n_columns: int, n_rows: int) -> Lifted | None:
    """The terms, each cut as given. None if none is cut."""
    wide = [(item, cut) for item, cut in zip(terms, cuts, strict=True) if cut]
    if not wide:
        return None
    levels = np.concatenate([cut.levels.repeat(item.rows.shape[1]) for item, cut in wide])
    served = np.concatenate([np.tile(item.rows.min(axis=0), len(cut.levels)) for item, cut in wide])
    order, parts, start = levels.argsort(kind="stable"), [], 0
    numbers = positions(order, len(order))
    for item, cut in zip(terms, cuts, strict=True):
        leaves = np.where(item.leaves < n_columns, item.leaves, item.leaves + len(levels))
        if cut is None:
            parts.append(Terms(item.shape, leaves, item.rows))
            continue
        own = numbers[start : (start := start + len(cut.levels) * leaves.shape[1])].reshape(
            len(cut.levels), -1
        )
        leaves, rows = np.vstack([leaves, n_columns + own]), np.vstack([item.rows, n_rows + own])
        parts += [part.for_each(leaves, rows) for part in cut.parts]
    widths = [(item.leaves < n_columns).sum(axis=0) for item, _ in wide if not item.shape.has_calls]
    return Lifted(join(parts), levels[order], served[order], np.concatenate([np.empty(0, int), *widths]))


def cut_of(terms: Terms, n_variables: int, n_columns: int) -> Cut | None:
    """None if no step is wide or a call. The first `n_variables` columns are the block's own."""
    # The NaN of an untaken branch is cancelled only within one tape.
    may_be_wide = terms.shape.n_inputs > _WIDEST and not terms.shape.has_branches
    if not (has_calls := terms.shape.has_calls) and not may_be_wide:
        return None
    variable = (terms.leaves < n_columns).any(axis=1)
    own = (terms.leaves < n_variables).any(axis=1)
    counted = own if n_variables and (variable & ~own).sum() <= _MOST_SHARED else variable
    if not has_calls and counted.sum() <= _WIDEST:
        return None
    return _cut(terms.shape, variable.tobytes(), (counted & may_be_wide).tobytes())


@lru_cache(maxsize=16)
def _cut(shape: Shape, variable: bytes, counted: bytes) -> Cut | None:
    """The flags say which inputs are variables, and which count towards a step's width."""
    if not (levels := _wide_steps(shape, counted)):
        return None
    as_leaf = {step: ~(shape.n_inputs + number) for number, step in enumerate(levels)}
    steps = [(step[0], *[as_leaf.get(operand, operand) for operand in step[1:]]) for step in shape.steps]
    roots = [*(as_leaf.get(output, output) for output in shape.outputs), *levels]
    code = Code.of(steps, roots, np.append(np.frombuffer(variable, bool), np.ones(len(levels), bool)))
    return Cut(split_into_terms(code), np.array(list(levels.values())))


def _wide_steps(shape: Shape, counted: bytes) -> dict[int, int]:
    """The steps that become intermediates, and their levels."""
    steps, levels = shape.steps, {}
    users = Counter(operand for step in steps for operand in step[1:])
    in_sums = {operand for step in steps if step[0] == "+" for operand in step[1:]}
    around_calls = _around_calls(shape)
    # By operand: what it depends on, and the highest level among that.
    reads: list[frozenset[int]] = [frozenset()] * len(steps)
    reads += [frozenset((~index,) if flag else ()) for index, flag in enumerate(counted)][::-1]
    heights = [0] * len(reads)
    for index, (name, *operands) in enumerate(steps):
        reads[index] = frozenset().union(*map(reads.__getitem__, operands))
        heights[index] = max(map(heights.__getitem__, operands), default=0)
        is_forced = index in around_calls
        if name[0] in ("call", "weights") and not is_forced:
            # It is a vector, and only numbers become intermediates.
            reads[index] = frozenset()
        if not is_forced and (len(reads[index]) <= _WIDEST or not users[index]):
            continue
        if not is_forced and name == "+" and users[index] == 1 and index in in_sums:
            # It is part of a larger sum, which need only learn that it is wide.
            reads[index] = frozenset(range(_WIDEST + 1))
        else:
            levels[index] = heights[index] = heights[index] + 1
            reads[index] = frozenset((index,))
    return levels


def _around_calls(shape: Shape) -> set[int]:
    """The arguments and the results of black boxes. No tape can hold a call, so these are intermediates."""
    steps = shape.steps
    calls = {index for index, step in enumerate(steps) if step[0][0] == "call"}
    picked = {index: step[1] for index, step in enumerate(steps) if step[0][0] == "output"}
    lists = {index for index, step in enumerate(steps) if step[0][0] == "weights"}
    arguments = (steps[index][1:] for index in calls | lists)
    return calls.difference(picked.values()).union(picked, *arguments) - lists
