"""Splits traced rows into additive terms, and groups the terms that have the same shape.

Terms that share a subexpression stay together as one shape with several outputs, so that the stages
of a Runge-Kutta step or the hidden layer of a network are evaluated once.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Bools, Ints
from .code import Code, Objects, Step
from .shape_loops import split

#: The row of an objective's terms.
OBJECTIVE = -1


class Shape(NamedTuple):
    """Code whose leaves are its inputs."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    n_inputs: int

    @property
    def has_branches(self) -> bool:
        return any(step[0] == "if" for step in self.steps)

    @property
    def has_calls(self) -> bool:
        """Of black boxes. The operator is ("call", box), and ("output", k) picks one of its results.

        A call of dense layers also reads a step ("weights", shape) for each, which stands for its operands.
        """
        return any(step[0][0] == "call" for step in self.steps)


NEGATED = Shape((("neg", ~0),), (0,), 1)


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

    def for_each(self, leaves: Ints, rows: Ints) -> Terms:
        """A copy of these for each column of some new leaves and rows."""
        return Terms(
            self.shape,
            leaves[self.leaves].swapaxes(1, 2).reshape(len(self.leaves), -1),
            rows[self.rows].swapaxes(1, 2).reshape(len(self.rows), -1),
        )

    def renumber(self, leaves: Ints, rows: Ints) -> Terms:
        return Terms(self.shape, leaves[self.leaves], np.append(rows, OBJECTIVE)[self.rows])


class TracedTerms(NamedTuple):
    """Terms whose leaves are places in a list of variables, numbers and parameters."""

    terms: list[Terms]
    leaves: Objects
    #: Which leaves are variables, and the first row of the node or link that reads each.
    variable: Bools
    units: Ints
    is_smooth: bool


def join(terms: list[Terms]) -> list[Terms]:
    """One `Terms` for each shape."""
    by_shape: dict[Shape, list[Terms]] = defaultdict(list)
    for item in terms:
        by_shape[item.shape].append(item)
    return [
        Terms(shape, np.hstack([item.leaves for item in items]), np.hstack([item.rows for item in items]))
        if len(items) > 1
        else items[0]
        for shape, items in by_shape.items()
    ]


def split_into_terms(code: Code) -> list[Terms]:
    """The terms of each root, which is their row. Shapes and instances come in the order of their rows."""
    roots = np.array(code.roots, np.int64)
    # One call of a black box gives all its outputs, so their terms stay together.
    is_dear = np.array(
        [name[0] == "output" or (name[0] == "call" and name[1].n_outputs > 1) for name in code.names]
    )
    # A layer's weights are only a list, which must not join all the layer's calls into one shape.
    is_free = np.array([name[0] == "weights" for name in code.names])
    texts, matrices, shapes = split(
        code.operators, code.starts, code.operands, roots, code.variable, is_dear, is_free
    )
    found = []
    for count, text_start, text_end, start, end in shapes.tolist():
        *text, n_outputs = texts[text_start:text_end].tolist()
        place, steps = 0, []
        while place < len(text) - n_outputs:
            operands = text[place + 2 : place + 2 + text[place + 1]]
            steps.append((code.names[text[place]], *operands))
            place += 2 + len(operands)
        matrix = matrices[start:end].reshape(-1, count)
        shape = Shape(tuple(steps), tuple(text[place:]), len(matrix) - n_outputs)
        found.append(Terms(shape, matrix[: shape.n_inputs], matrix[shape.n_inputs :]))
    return found
