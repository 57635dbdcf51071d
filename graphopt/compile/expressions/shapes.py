"""Splits traced rows into additive terms, and groups the terms that have the same shape.

Terms that share a subexpression stay together as one shape with several outputs, so that the stages
of a Runge-Kutta step or the hidden layer of a network are evaluated once.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Ints
from .trace import Code, Step

#: The row of an objective's terms.
OBJECTIVE = -1

# A small subexpression with many users is repeated in each, since it would tie them into one huge shape.
_SMALL, _MANY_USERS = 32, 16


class Shape(NamedTuple):
    """Code whose leaves are its inputs."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    n_inputs: int


@dataclass(frozen=True, eq=False)
class Terms:
    """All the instances of one shape: a column for each."""

    shape: Shape
    #: The leaf that each input reads.
    leaves: Ints
    #: The row that each output adds to.
    rows: Ints

    def take(self, instances: Ints) -> Terms:
        return Terms(self.shape, self.leaves[:, instances], self.rows[:, instances])

    def renumber(self, leaves: Ints, rows: Ints) -> Terms:
        return Terms(self.shape, leaves[self.leaves], np.append(rows, OBJECTIVE)[self.rows])


def join(terms: list[Terms]) -> list[Terms]:
    """One `Terms` for each shape."""
    by_shape: dict[Shape, list[Terms]] = defaultdict(list)
    for item in terms:
        by_shape[item.shape].append(item)
    return [
        Terms(shape, np.hstack([item.leaves for item in items]), np.hstack([item.rows for item in items]))
        for shape, items in by_shape.items()
    ]


@lru_cache(maxsize=64)
def split_into_terms(code: Code) -> list[Terms]:
    """The terms of each root, which is their row."""
    splitter = _Splitter(code)
    rows, roots = [], []
    for index, root in enumerate(code.roots):
        for term in splitter.additive_terms(root):
            rows.append(index)
            roots.append(term)
    instances: dict[Shape, list[list[int]]] = defaultdict(list)
    for members in splitter.sharing_groups(roots):
        shape, leaves = splitter.shape_of([roots[member] for member in members])
        instances[shape].append(leaves + [rows[member] for member in members])
    return [
        Terms(shape, *np.split(np.array(indices).T, [shape.n_inputs])) for shape, indices in instances.items()
    ]


class _Splitter:
    def __init__(self, code: Code) -> None:
        self._steps = list(code.steps)
        # Leaves are numbered from the end, so these lists take any operand as an index.
        self._varies = [False] * len(code.steps) + list(reversed(code.variable))
        self._sizes = [0] * len(self._varies)
        self._users = [0] * len(self._varies)
        varies, sizes, users = self._varies, self._sizes, self._users
        for index, step in enumerate(code.steps):
            size = 1
            for operand in step[1:]:
                users[operand] += 1
                size += sizes[operand]
                if varies[operand]:
                    varies[index] = True
            sizes[index] = min(size, _SMALL + 1)
        for root in code.roots:
            users[root] += 1
        self._n_traced = len(code.steps)

    def additive_terms(self, root: int) -> Iterator[int]:
        """Sums are opened, through negation and constant factors, unless something else uses them too."""
        steps, varies = self._steps, self._varies
        pending: list[tuple[int, tuple[Step, ...]]] = [(root, ())]
        while pending:
            operand, wrappers = pending.pop()
            if operand >= 0 and varies[operand] and len(wrappers) < 8:
                operator, *operands = steps[operand]
                if self._users[operand] == 1 or operand == root:
                    if operator == "+" and not (wrappers and self._is_complement(operands)):
                        pending += [(term, wrappers) for term in reversed(operands)]
                        continue
                    if operator == "*" and not varies[operands[0]]:
                        operands.reverse()
                    if operator == "neg" or (operator in ("*", "/") and not varies[operands[1]]):
                        pending.append((operands[0], ((operator, *operands[1:]), *wrappers)))
                        continue
            for operator, *others in wrappers:
                steps.append((operator, operand, *others))
                operand = len(steps) - 1
            yield operand

    def _is_complement(self, operands: list[int]) -> bool:
        """Whether a sum is like 1 − b. Times a big M and opened, it would round the rest of its row away."""
        if len(operands) != 2 or self._varies[operands[0]] == self._varies[operands[1]]:
            return False
        term = operands[self._varies[operands[1]]]
        if term < 0:
            return True
        operator, *factors = self._steps[term]
        return operator in ("neg", "*") and max(factors) < 0 and sum(self._varies[at] for at in factors) == 1

    def sharing_groups(self, roots: list[int]) -> list[list[int]]:
        leaders = list(range(len(roots)))

        def leader(term: int) -> int:
            while leaders[term] != term:
                leaders[term] = leaders[leaders[term]]
                term = leaders[term]
            return term

        first_user: dict[int, int] = {}
        for term, root in enumerate(roots):
            pending = [root]
            while pending:
                operand = pending.pop()
                if operand < 0:
                    continue
                if operand < self._n_traced:
                    if not self._varies[operand]:
                        continue
                    if self._users[operand] > _MANY_USERS and self._sizes[operand] <= _SMALL:
                        continue
                    if operand in first_user:
                        leaders[leader(term)] = leader(first_user[operand])
                        continue
                    first_user[operand] = term
                pending += self._steps[operand][1:]
        members = defaultdict(list)
        for term in range(len(roots)):
            members[leader(term)].append(term)
        return list(members.values())

    def shape_of(self, roots: list[int]) -> tuple[Shape, list[int]]:
        """Renumber the steps and leaves under some roots in the order in which a walk meets them."""
        steps: list[Step] = []
        leaves: list[int] = []
        renamed: dict[int, int] = {}
        pending = [(root, False) for root in reversed(roots)]
        while pending:
            operand, ready = pending.pop()
            if operand in renamed:
                continue
            if operand < 0:
                leaves.append(~operand)
                renamed[operand] = -len(leaves)
                continue
            step = self._steps[operand]
            if ready:
                renamed[operand] = len(steps)
                steps.append((step[0], *[renamed[other] for other in step[1:]]))
            else:
                pending.append((operand, True))
                pending += [(other, False) for other in step[:0:-1]]
        return Shape(tuple(steps), tuple(renamed[root] for root in roots), len(leaves)), leaves
