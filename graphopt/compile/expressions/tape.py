"""Differentiates a shape, and turns the results into tapes."""

from collections import defaultdict
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Bools, Ints
from . import interpreter as m
from .circuit import ONE, Circuit
from .functions import FUNCTIONS
from .shapes import Shape

_PARTIAL_DOMAINS = {"**"} | {name for name, function in FUNCTIONS.items() if function.partial_domain}
_LEAVES = m.LOAD, m.CONSTANT, m.ADDRESS
_ZERO_WINS = {m.MULTIPLY: m.TIMES_OR_ZERO, m.DIVIDE: m.OVER_OR_ZERO}

#: An operand of a shape, and the node of a factor on it.
_Term = tuple[int, int]


class DerivativeTape(NamedTuple):
    """A tape with one output for each entry of a sparse matrix."""

    tape: m.Tape
    rows: Ints
    columns: Ints
    #: Which entries depend on no variable.
    constant: Bools


class Kernel:
    """A shape, with each input known to be a constant or a variable.

    `roles[i]` is -1 for a constant, and otherwise the first input that holds the same variable.
    Derivatives are indexed by input.
    """

    def __init__(self, shape: Shape, roles: tuple[int, ...]) -> None:
        self._shape, self._roles = shape, roles
        self._hessians: dict[tuple[tuple[bool, ...], bool], DerivativeTape] = {}

    def _circuit(self) -> tuple[Circuit, list[int]]:
        """A new one for each tape, since it is far larger than the tape. With it come the operands' nodes."""
        circuit, steps = Circuit(), self._shape.steps
        inputs = [circuit.input(i if role < 0 else role, role >= 0) for i, role in enumerate(self._roles)]
        nodes = [ONE] * len(steps) + inputs[::-1]
        for index, step in enumerate(steps):
            nodes[index] = circuit.step(step[0], [nodes[operand] for operand in step[1:]])
        return circuit, nodes

    @cached_property
    def values(self) -> m.Tape:
        circuit, nodes = self._circuit()
        return _record(circuit, [nodes[output] for output in self._shape.outputs])

    @cached_property
    def jacobian(self) -> DerivativeTape:
        circuit, nodes = self._circuit()
        outputs = [nodes[output] for output in self._shape.outputs]
        # In (p·x)**0.6 with p = 0 the power's slope is infinite, and in reverse mode p can cancel it.
        if len(outputs) > 1 and not self.fragile and circuit.suits_forward_mode(outputs):
            rows = circuit.tangents(outputs)
        else:
            rows = [circuit.gradient([(output, ONE)]) for output in outputs]
        return self._derivative(
            circuit, {(row, column): node for row, found in enumerate(rows) for column, node in found.items()}
        )

    def hessian(self, wanted: tuple[bool, ...], gauss_newton: bool) -> DerivativeTape:
        """Of a weighted sum of the wanted outputs. The weights follow the inputs, one for each output."""
        if (wanted, gauss_newton) not in self._hessians:
            circuit, nodes = self._circuit()
            terms = [
                (output, circuit.input(len(self._roles) + index, varies=False))
                for index, output in enumerate(self._shape.outputs)
                if wanted[index]
            ]
            terms, squares = self._squares(circuit, nodes, terms) if gauss_newton else (terms, [])
            gradient = circuit.gradient((nodes[operand], factor) for operand, factor in terms)
            entries = {
                (row, column): node
                for row, found in zip(gradient, circuit.tangents(list(gradient.values())), strict=True)
                for column, node in found.items()
                if column <= row
            }
            for base, factor in squares:
                slopes = circuit.gradient([(nodes[base], ONE)]).items()
                for row, first in slopes:
                    scaled = circuit.times(circuit.plus(factor, factor), first)
                    for column, second in slopes:
                        if column <= row:
                            share, known = circuit.times(scaled, second), entries.get((row, column))
                            entries[row, column] = share if known is None else circuit.plus(known, share)
            self._hessians[wanted, gauss_newton] = self._derivative(circuit, entries)
        return self._hessians[wanted, gauss_newton]

    def _squares(
        self, circuit: Circuit, nodes: list[int], terms: list[_Term]
    ) -> tuple[list[_Term], list[_Term]]:
        """Rewrite Σ factor · operand as other such terms, and terms factor · operand²."""
        factors = defaultdict(list)
        for operand, factor in terms:
            factors[operand].append(factor)
        others, squares = [], []
        for index in reversed(range(len(self._shape.steps))):
            if index not in factors:
                continue
            factor, (name, *operands) = circuit.step("+", factors.pop(index)), self._shape.steps[index]
            if name == "*" and not circuit.varies[nodes[operands[0]]]:
                operands.reverse()
            if name == ("**", 2.0) or (name == "*" and operands[0] == operands[1]):
                squares.append((operands[0], factor))
            elif name in ("+", "neg"):
                for operand in operands:
                    factors[operand].append(circuit.step(name, [factor]))
            elif name in ("*", "/") and not circuit.varies[nodes[operands[1]]]:
                factors[operands[0]].append(circuit.step(name, [factor, nodes[operands[1]]]))
            else:
                others.append((index, factor))
        return others, squares

    def _derivative(self, circuit: Circuit, entries: dict[tuple[int, int], int]) -> DerivativeTape:
        # Entries of one column share most of their work, so this order needs the fewest registers.
        places = sorted(entries, key=lambda place: place[::-1])
        outputs = [entries[place] for place in places]
        # The untaken branch of an `if` has a factor of zero, which must cancel any NaN in it.
        branches = self._shape.has_branches
        # So has the argument that `min` or `max` passes over, as in sqrt(max(x, 0)).
        chooses = any(step[0] in ("min", "max") for step in self._shape.steps)
        rows, columns = np.array(places, int).reshape(-1, 2).T
        constant = np.array([not (branches or circuit.varies[node]) for node in outputs], bool)
        return DerivativeTape(
            _record(circuit, outputs, branches or chooses, bool(self.fragile)), rows, columns, constant
        )

    @cached_property
    def fragile(self) -> list[int]:
        """The variable inputs that reach a function which is not defined everywhere."""
        steps, reached = self._shape.steps, set()
        for index in reversed(range(len(steps))):
            name, *operands = steps[index]
            root = name[0] == "**" and name != "**" and (name[1] < 0 or not name[1].is_integer())
            if index in reached or root or name in _PARTIAL_DOMAINS:
                reached.update(operands)
            elif name == "/":
                reached.add(operands[1])
        return [index for index, role in enumerate(self._roles) if role >= 0 and ~index in reached]


kernel_for = lru_cache(maxsize=4096)(Kernel)


def _record(
    circuit: Circuit, outputs: list[int], zero_wins: bool = False, zero_constant_wins: bool = False
) -> m.Tape:
    """The tape that computes some nodes.

    A factor of zero can be made to cancel NaN and infinity: any such factor, or only a constant one.
    """
    nodes, varies = circuit.nodes, circuit.varies
    order, users = _schedule(nodes, outputs)
    code: list[int] = []
    constants: list[float] = []
    registers: dict[int, int] = {}
    free: list[int] = []
    for place in order:
        if place < 0:
            read: tuple[int, ...] = (outputs[~place],)
            code += m.STORE, registers[read[0]], ~place, 0
        else:
            # The operands still hold their registers, since a vector loop cannot afford to overwrite them.
            register = registers[place] = free.pop() if free else len(registers)
            (operation, a, b), read = nodes[place], ()
            if operation == m.CONSTANT:
                code += operation, register, len(constants), 0
                constants.append(a)
            elif operation == m.ADDRESS:
                code += operation, register, len(constants), 0
                constants += a
            elif operation == m.LOAD:
                code += operation, register, a, 0
            else:
                if zero_wins:
                    operation = _ZERO_WINS.get(operation, operation)
                elif zero_constant_wins and operation == m.MULTIPLY and varies[a] != varies[b]:
                    operation, a, b = (m.SCALE, b, a) if varies[a] else (m.SCALE, a, b)
                code += operation, register, registers[a], registers[b]
                read = a, b
        for operand in read:
            users[operand] -= 1
            if not users[operand]:
                free.append(registers.pop(operand))
    return m.Tape(np.array(code, np.int32).reshape(-1, 4), np.array(constants, float), len(free))


def _schedule(nodes: list[tuple[int, int, int]], outputs: list[int]) -> tuple[list[int], dict[int, int]]:
    """The nodes that the outputs need, depth first, with ~i to store output i; and how often each is read."""
    order: list[int] = []
    users: dict[int, int] = {}
    for index, output in enumerate(outputs):
        # A node comes up again, inverted, once its operands are done.
        pending = [output]
        while pending:
            place = pending.pop()
            if place < 0:
                order.append(~place)
            elif place in users:
                users[place] += 1
            else:
                users[place], (operation, a, b) = 1, nodes[place]
                pending += (~place,) if operation in _LEAVES else (~place, b, a)
        order.append(~index)
    return order, users
