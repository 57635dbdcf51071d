"""Pyomo expressions as a function of enclosures.

Sums and constant factors are folded into matrices over the *atoms*: the number 1, the variables and the
results of nonlinear operations. Operations of one kind and depth then run as one vector operation.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import casadi as ca
import numpy as np
import pyomo.environ as pyo
from scipy.sparse import csr_array

from ...compile.expressions.constant_steps import build
from ...compile.expressions.trace import trace
from ...solvers.arrays import Floats
from .affine import LARGEST, Affine, Linear
from .relaxations import operation
from .slopes import chain_rule


class _Combination(NamedTuple):
    """A linear combination of atoms. Atom 0 is the number 1."""

    #: For each atom: its factor, and the size of the terms that cancelled in that.
    factors: dict[int, tuple[float, float]]
    #: The longest chain of roundings in a factor.
    operations: int = 0

    @property
    def constant(self) -> float | None:
        return self.factors[0][0] if self.factors.keys() == {0} else None

    def scaled(self, by: float) -> _Combination:
        factors = {atom: (by * value, abs(by) * lost) for atom, (value, lost) in self.factors.items()}
        # The plant's own arithmetic might overflow here, even if later factors would undo it.
        huge = not all(abs(value) < LARGEST for value, _ in factors.values())
        return _number(np.nan) if huge else _Combination(factors, self.operations + 2)


def _number(value: float) -> _Combination:
    return _Combination({0: (float(value), 0.0)})


def _sum(combinations: Sequence[_Combination]) -> _Combination:
    factors: dict[int, tuple[float, float]] = {}
    for combination in combinations:
        for atom, (value, lost) in combination.factors.items():
            total, so_far = factors.get(atom, (0.0, 0.0))
            cancelled = 2 * min(abs(total), abs(value)) * (total * value < 0)
            factors[atom] = total + value, so_far + lost + cancelled
    return _Combination(
        factors, max(combination.operations for combination in combinations) + len(combinations)
    )


class _Rows:
    """Some linear combinations, evaluated together as the rows of a matrix."""

    def __init__(self, combinations: Sequence[_Combination]) -> None:
        entries = [
            (row, atom, *pair)
            for row, combination in enumerate(combinations)
            for atom, pair in combination.factors.items()
        ]
        rows, atoms, values, lost = np.array(entries).reshape(-1, 4).T
        self._atoms, self._linear = atoms.astype(int), None
        # A factor of 1 is exact only if no arithmetic led to it.
        operations = max((combination.operations for combination in combinations), default=0)
        if operations or (values != 1).any():
            self._atoms, columns = np.unique(self._atoms, return_inverse=True)
            matrix, cancelled = (csr_array((data, (rows.astype(int), columns))) for data in (values, lost))
            self._linear = Linear(matrix, cancelled if lost.any() else None, operations)

    def __call__(self, atoms: Affine) -> Affine:
        return atoms[self._atoms] if self._linear is None else self._linear(atoms[self._atoms])


class EnclosureProgram:
    def __init__(self, expressions: Sequence[Any], variables: Sequence[Any], jumps: bool = True) -> None:
        """Without `jumps`, the result is defined only on boxes where it is continuous."""
        code, leaves = trace(expressions)
        atom_of = {id(variable): atom for atom, variable in enumerate(variables, 1)}
        self._depths = [0] * (1 + len(variables))
        self._pending: dict[tuple[int, Any], list[tuple[int, Sequence[_Combination]]]] = defaultdict(list)
        # Equal subexpressions become one object, so that their errors are known to be the same.
        known: dict[Any, _Combination] = {}
        combinations: list[Any] = [None] * len(code.steps)
        for leaf in reversed(leaves):
            if id(leaf) in atom_of:
                combinations.append(_Combination({atom_of[id(leaf)]: (1.0, 0.0)}))
            else:
                combinations.append(known.setdefault(pyo.value(leaf), _number(pyo.value(leaf))))
        for index, (name, *operands) in enumerate(code.steps):
            key = name, *(id(combinations[operand]) for operand in operands)
            if key not in known:
                known[key] = self._combine(name, [combinations[operand] for operand in operands])
            combinations[index] = known[key]
        self._steps = []
        for (_, name), members in sorted(self._pending.items(), key=lambda item: item[0][0]):
            atoms, arguments = zip(*members, strict=True)
            self._steps.append(
                (list(atoms), name, operation(name, jumps), list(map(_Rows, zip(*arguments, strict=True))))
            )
        self._outputs = _Rows([combinations[root] for root in code.roots])

    @property
    def n_atoms(self) -> int:
        return len(self._depths)

    def _combine(self, name: Any, operands: list[_Combination]) -> _Combination:
        constants = [operand.constant for operand in operands]
        if name != "if" and any(value != value for value in constants):
            # A comparison would hide it.
            return _number(np.nan)
        if None not in constants and constants[0] == constants[0]:
            return _number(float(build(name, [ca.DM(operand.factors[0][0]) for operand in operands])))
        first, last = operands[0], operands[-1]
        if name == "+":
            return _sum(operands)
        if name == "neg":
            return first.scaled(-1.0)
        if name == "*":
            return self._product(first, last)
        if name == "/":
            if constants[1] is None:
                return self._product(first, self._atom(("**", -1.0), last))
            return first.scaled(1 / constants[1] if constants[1] else np.nan)
        if name == "**":
            if constants[1] is not None:
                return self._atom(("**", constants[1]), first)
            return self._atom("exp", self._product(self._combine("log", [first]), last))
        if name in ("==", "!="):
            return self._atom(name, _sum([first, last.scaled(-1.0)]))
        if name[0] == "<=":
            tests = [
                self._atom("<" if strict else "<=", _sum([low, high.scaled(-1.0)]))
                for strict, low, high in zip(name[1], operands, operands[1:], strict=False)
            ]
            return reduce(self._product, tests)
        return self._atom(name, *operands)

    def _product(self, left: _Combination, right: _Combination) -> _Combination:
        for factor, other in (left.constant, right), (right.constant, left):
            if factor is not None:
                return other.scaled(factor)
        return self._atom(("**", 2.0), left) if left is right else self._atom("*", left, right)

    def _atom(self, name: Any, *operands: _Combination) -> _Combination:
        depth = 1 + max(self._depths[atom] for operand in operands for atom in operand.factors)
        self._pending[depth, name].append((len(self._depths), operands))
        self._depths.append(depth)
        return _Combination({len(self._depths) - 1: (1.0, 0.0)})

    def __call__(self, variables: Affine) -> Affine:
        return self._outputs(self._atoms(variables))

    def slopes(self, lower: Floats, upper: Floats, sizes: Floats) -> Affine:
        """Bound the derivatives by the first variables over some boxes, each multiplied by its size.

        The result has all the boxes for the first of those variables, then all for the second, and so on.
        It is NaN where an expression may be undefined, or may jump.
        """
        count, n_boxes = len(sizes), lower.shape[1]
        values = self._atoms(Affine.box(lower, upper)).of_boxes(np.tile(np.arange(n_boxes), count))
        seeds = np.repeat(np.eye(1 + len(lower), count, -1) * sizes, n_boxes, axis=1)
        slopes = values.blank(self.n_atoms)
        slopes[: len(seeds)] = Affine.box(seeds, seeds)
        for results, name, _, arguments in self._steps:
            operands = ([rows(atoms) for rows in arguments] for atoms in (values, slopes))
            # A value that is NaN makes its slope NaN too.
            slopes[results] = chain_rule(name, *operands) + values[results] * 0.0
        return self._outputs(slopes)

    def _atoms(self, variables: Affine) -> Affine:
        atoms, one = variables.blank(self.n_atoms), np.ones((1, variables.terms.shape[2]))
        atoms[: 1 + len(variables)] = Affine.concatenate([Affine.box(one, one), variables])
        for results, _, function, arguments in self._steps:
            atoms[results] = function(*(rows(atoms) for rows in arguments))
        return atoms
