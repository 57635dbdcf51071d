"""Formulas in the interpreter's operations, and their derivatives."""

from collections.abc import Iterable
from functools import reduce
from heapq import heapify, heappop, heappush
from typing import Any

from ...errors import ModelError
from . import interpreter as m
from .functions import FUNCTIONS
from .splines import PIECE_SIZE, Spline

#: A whole power up to this one is computed by multiplying.
_HIGHEST_PRODUCT = 100
_SLOPES = {m.FUNCTION_OPERATIONS[name]: function.slopes for name, function in FUNCTIONS.items()}

#: Every circuit begins with these two numbers.
ONE, MINUS_ONE = range(2)


class Circuit:
    """A list of nodes (operation, a, b), each after those that it reads. Equal formulas are one node.

    A node is known by its place. That of a `LOAD` has its input as a, and that of a `CONSTANT` has its value.
    An `ADDRESS` has its spline. Signs are moved outwards, until a sum can take them as a subtraction.
    """

    def __init__(self) -> None:
        self.nodes: list[tuple[int, Any, int]] = []
        #: Which nodes depend on a variable.
        self.varies: list[bool] = []
        self._places: dict[tuple[int, Any, int], int] = {}
        self._negatives: dict[int, int] = {MINUS_ONE: ONE}
        self._partials: dict[int, list[tuple[int, int]]] = {}
        self.number(1.0)
        self.number(-1.0)

    def _place(self, node: tuple[int, Any, int], varies: bool) -> int:
        place = self._places.setdefault(node, len(self.nodes))
        if place == len(self.nodes):
            self.nodes.append(node)
            self.varies.append(varies)
        return place

    def number(self, value: float) -> int:
        return self._place((m.CONSTANT, value, 0), False)

    def input(self, index: int, varies: bool) -> int:
        return self._place((m.LOAD, index, 0), varies)

    def apply(self, operation: int, a: int, b: int) -> int:
        """An operation of one operand is given it twice."""
        return self._place((operation, a, b), self.varies[a] or self.varies[b])

    def negative(self, a: int) -> int:
        if a in self._negatives:
            return self._negatives[a]
        place = MINUS_ONE if a == ONE else self.apply(m.MULTIPLY, MINUS_ONE, a)
        self._negatives[place] = a
        return place

    def plus(self, a: int, b: int) -> int:
        negatives = self._negatives
        if a in negatives:
            if b in negatives:
                return self.negative(self.plus(negatives[a], negatives[b]))
            a, b = b, a
        if b in negatives:
            return self.apply(m.SUBTRACT, a, negatives[b])
        return self.apply(m.ADD, a, b) if a < b else self.apply(m.ADD, b, a)

    def times(self, a: int, b: int) -> int:
        if a > b:
            a, b = b, a
        if a == ONE:
            return b
        if a in self._negatives:
            return self.negative(self.times(self._negatives[a], b))
        if b in self._negatives:
            return self.negative(self.times(a, self._negatives[b]))
        return self.apply(m.MULTIPLY, a, b)

    def power(self, a: int, exponent: float) -> int:
        if abs(exponent) != 0.5 and not (exponent.is_integer() and abs(exponent) <= _HIGHEST_PRODUCT):
            return self.apply(m.POWER, a, self.number(exponent))
        if exponent < 0:
            return self.apply(m.DIVIDE, ONE, self.power(a, -exponent))
        if exponent == 0.5:
            return self.step("sqrt", [a])
        if exponent == 0:
            return ONE
        half = self.power(a, exponent // 2)
        return self.times(self.times(half, half), a if exponent % 2 else ONE)

    def _spline(self, spline: Spline, a: int) -> int:
        """The piece that holds a is looked up. Its numbers have no slopes, so derivatives are the cubic's."""
        piece = self.apply(m.PIECE, self._place((m.ADDRESS, spline, 0), False), a)
        origin, *terms = (self.apply(m.FETCH, piece, self.number(float(k))) for k in range(PIECE_SIZE))
        t = self.plus(a, self.negative(origin))
        return reduce(lambda inner, term: self.plus(self.times(inner, t), term), reversed(terms))

    def step(self, name: Any, operands: list[int]) -> int:
        """The node for one step of traced code."""
        match name:
            case "+":
                return reduce(self.plus, operands) if operands else self.number(0.0)
            case "*":
                return self.times(*operands)
            case "neg":
                return self.negative(*operands)
            case "/" | "**" | "==" | "!=":
                return self.apply(
                    {"/": m.DIVIDE, "**": m.POWER, "==": m.EQUAL, "!=": m.UNEQUAL}[name], *operands
                )
            case "**", exponent:
                return self.power(operands[0], exponent)
            case "table", spline:
                return self._spline(spline, operands[0])
            case str() if name in FUNCTIONS:
                operation = m.FUNCTION_OPERATIONS[name]
                return reduce(lambda a, b: self.apply(operation, a, b), operands[1:] or operands, operands[0])
            case "if":
                condition, then, otherwise = operands
                opposite = self.apply(m.EQUAL, condition, self.number(0.0))
                return self.plus(self.apply(m.WHEN, condition, then), self.apply(m.WHEN, opposite, otherwise))
            case "<=", strictness:
                sides = zip(strictness, operands, operands[1:], strict=False)
                tests = [self.apply(m.LESS if strict else m.AT_MOST, a, b) for strict, a, b in sides]
                return reduce(lambda a, b: self.apply(m.AND, a, b), tests)
        raise ModelError(f"graphopt cannot differentiate the operation {name!r}")

    def partials(self, place: int) -> list[tuple[int, int]]:
        """The operands of a node that vary and move it, each with the node's derivative by it."""
        if (found := self._partials.get(place)) is None:
            operation, a, b = self.nodes[place]
            slopes: tuple[int, ...]
            if operation == m.WHEN:
                a, slopes = b, (self.apply(m.WHEN, a, ONE),)
            else:
                slopes = self._slopes(place, operation, a, b)
            if a == b and len(slopes) == 2:
                slopes = (self.plus(*slopes),)
            pairs = zip((a, b), slopes, strict=False)
            found = self._partials[place] = [pair for pair in pairs if self.varies[pair[0]]]
        return found

    def _slopes(self, place: int, operation: int, a: int, b: int) -> tuple[int, ...]:
        """By each operand in turn. A function that is constant between its jumps has none."""
        if operation == m.MULTIPLY:
            return b, a
        if operation in (m.ADD, m.SUBTRACT):
            return ONE, ONE if operation == m.ADD else MINUS_ONE
        if operation == m.DIVIDE:
            inverse = self.apply(m.DIVIDE, ONE, b)
            return inverse, self.negative(self.times(place, inverse))
        if operation == m.POWER:
            lower = self.apply(m.POWER, a, self.plus(b, MINUS_ONE))
            return self.times(b, lower), self.times(place, self.step("log", [a]))
        if operation in _SLOPES:
            return tuple(
                slope.place for slope in _SLOPES[operation](*(Symbol(self, at) for at in (a, b, place)))
            )
        return ()

    def gradient(self, seeds: Iterable[tuple[int, int]]) -> dict[int, int]:
        """The derivatives of a sum of (node, factor), by input, in reverse mode."""
        adjoints: dict[int, int] = {}
        for place, factor in seeds:
            if self.varies[place]:
                adjoints[place] = self.plus(adjoints[place], factor) if place in adjoints else factor
        found, pending = {}, [-place for place in adjoints]
        heapify(pending)
        while pending:
            adjoint = adjoints[place := -heappop(pending)]
            if self.nodes[place][0] == m.LOAD:
                found[self.nodes[place][1]] = adjoint
            for operand, slope in self.partials(place):
                share = self.times(adjoint, slope)
                if operand in adjoints:
                    adjoints[operand] = self.plus(adjoints[operand], share)
                else:
                    adjoints[operand] = share
                    heappush(pending, -operand)
        return found

    def tangents(self, outputs: list[int]) -> list[dict[int, int]]:
        """The derivatives of each of some nodes, by input, in forward mode."""
        needed, pending = set(), [place for place in outputs if self.varies[place]]
        while pending:
            if (place := pending.pop()) not in needed:
                needed.add(place)
                pending += [operand for operand, _ in self.partials(place)]
        found: dict[int, dict[int, int]] = {}
        plus, times = self.plus, self.times
        for place in sorted(needed):
            total = found[place] = {self.nodes[place][1]: ONE} if self.nodes[place][0] == m.LOAD else {}
            for operand, slope in self.partials(place):
                if slope == ONE and not total:
                    total |= found[operand]
                    continue
                for index, tangent in found[operand].items():
                    share = times(slope, tangent)
                    total[index] = plus(total[index], share) if index in total else share
        return [found.get(place, {}) for place in outputs]

    def suits_forward_mode(self, outputs: list[int]) -> bool:
        """Whether its nodes depend on fewer variables, in all, than there are outputs that depend on them."""
        steps = [(at, *node) for at, node in enumerate(self.nodes) if self.varies[at] and node[0] != m.LOAD]
        # Sets of inputs and of outputs, as the bits of integers.
        inputs = [
            self.varies[at] << node[1] if node[0] == m.LOAD else 0 for at, node in enumerate(self.nodes)
        ]
        users = [0] * len(self.nodes)
        for index, place in enumerate(outputs):
            users[place] |= 1 << index
        for at, _, a, b in steps:
            inputs[at] = inputs[a] | inputs[b]
        for at, _, a, b in reversed(steps):
            users[a] |= users[at]
            users[b] |= users[at]
        return sum(inputs[at].bit_count() - users[at].bit_count() for at, *_ in steps) < 0


class Symbol:
    """A node with Python's operators, in which the table of functions writes derivatives."""

    def __init__(self, circuit: Circuit, place: int) -> None:
        self._circuit, self.place = circuit, place

    def _step(self, name: Any, *operands: Symbol | float) -> Symbol:
        circuit = self._circuit
        places = [
            item.place if isinstance(item, Symbol) else circuit.number(float(item)) for item in operands
        ]
        return Symbol(circuit, circuit.step(name, places))

    def into(self, function: str) -> Symbol:
        """One of the table's functions of it."""
        return self._step(function, self)

    def sign(self) -> Symbol:
        return Symbol(self._circuit, self._circuit.apply(m.SIGN, self.place, self.place))

    def __add__(self, other: Symbol | float) -> Symbol:
        return self._step("+", self, other)

    def __sub__(self, other: Symbol | float) -> Symbol:
        return self + -other

    def __rsub__(self, other: float) -> Symbol:
        return -self + other

    def __mul__(self, other: Symbol | float) -> Symbol:
        return self._step("*", self, other)

    def __rtruediv__(self, other: float) -> Symbol:
        return self._step("/", other, self)

    def __neg__(self) -> Symbol:
        return self._step("neg", self)

    def __pow__(self, exponent: float) -> Symbol:
        return self._step(("**", float(exponent)), self)
