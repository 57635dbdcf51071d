"""Differentiates a shape with CasADi, and turns the results into tapes."""

import operator
from collections import defaultdict
from functools import cached_property, lru_cache, reduce
from typing import Any, NamedTuple

import casadi as ca
import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Bools, Ints
from . import interpreter as m
from .functions import FUNCTIONS
from .shapes import Shape

_BUILDERS: dict[str, Any] = {
    "+": lambda *terms: reduce(operator.add, terms, ca.SX(0)),
    "*": operator.mul,
    "/": operator.truediv,
    "neg": operator.neg,
    "**": operator.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "if": ca.if_else,
} | {name: function.symbolic for name, function in FUNCTIONS.items()}
_PARTIAL_DOMAINS = {"**"} | {name for name, function in FUNCTIONS.items() if function.partial_domain}

#: The interpreter's operation for each of CasADi's.
_DIRECT = {
    ca.OP_ADD: m.ADD, ca.OP_SUB: m.SUBTRACT, ca.OP_MUL: m.MULTIPLY, ca.OP_DIV: m.DIVIDE,
    ca.OP_SQ: m.MULTIPLY, ca.OP_TWICE: m.ADD, ca.OP_POW: m.POWER, ca.OP_CONSTPOW: m.POWER,
    ca.OP_SIGN: m.SIGN, ca.OP_AND: m.AND, ca.OP_IF_ELSE_ZERO: m.WHEN,
    ca.OP_LT: m.LESS, ca.OP_LE: m.AT_MOST, ca.OP_EQ: m.EQUAL, ca.OP_NE: m.UNEQUAL,
}  # fmt: skip
_DIRECT |= {
    function.casadi_operation: m.FUNCTION_OPERATIONS[name]
    for name, function in FUNCTIONS.items()
    if function.casadi_operation is not None
}
#: Unary operations that are a binary one with a constant on the left.
_WITH_CONSTANT = {ca.OP_NEG: (m.MULTIPLY, -1.0), ca.OP_INV: (m.DIVIDE, 1.0), ca.OP_NOT: (m.EQUAL, 0.0)}
_ZERO_WINS = {m.MULTIPLY: m.TIMES_OR_ZERO, m.DIVIDE: m.OVER_OR_ZERO}


#: An operand of a shape, and a factor on it.
_Term = tuple[int, Any]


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
        self._shape = shape
        self._roles = np.array(roles, int)
        self._inputs: Any = ca.SX.sym("input", shape.n_inputs)
        inputs = ca.vertsplit(self._inputs)
        self._free = np.flatnonzero(self._roles == np.arange(len(roles)))
        self._variables = ca.vertcat(ca.SX(0, 1), *(inputs[i] for i in self._free))
        values: list[Any] = [None] * len(shape.steps)
        values += [inputs[i if roles[i] < 0 else roles[i]] for i in reversed(range(shape.n_inputs))]
        for index, (name, *operands) in enumerate(shape.steps):
            values[index] = build(name, [values[operand] for operand in operands])
        self._values = values
        self._outputs: Any = ca.vertcat(*(values[output] for output in shape.outputs))
        self._hessians: dict[tuple[tuple[bool, ...], bool], DerivativeTape] = {}

    @cached_property
    def values(self) -> m.Tape:
        return _record(self._inputs, ca.densify(self._outputs), self._roles >= 0)[0]

    @cached_property
    def jacobian(self) -> DerivativeTape:
        # In (p·x)**0.6 with p = 0 the power's slope is infinite, and in reverse mode p can cancel it.
        options = {"allow_forward": not self.fragile.any()}
        return self._derivative(self._inputs, ca.jacobian(self._outputs, self._variables, options), None)

    def hessian(self, wanted: tuple[bool, ...], gauss_newton: bool) -> DerivativeTape:
        """Of a weighted sum of the wanted outputs. The weights follow the inputs, one for each output."""
        if (wanted, gauss_newton) not in self._hessians:
            weights = ca.SX.sym("weight", len(wanted))
            terms = [(self._shape.outputs[i], weights[int(i)]) for i in np.flatnonzero(wanted)]
            matrix = ca.SX(len(self._free), len(self._free))
            if gauss_newton:
                terms, squares = self._squares(terms)
                for base, factor in squares:
                    slopes = ca.jacobian(self._values[base], self._variables)
                    matrix += ca.mtimes(2 * factor * slopes.T, slopes)
            total = sum((factor * self._values[operand] for operand, factor in terms), ca.SX(0))
            matrix = ca.sparsify(ca.tril(matrix + ca.hessian(total, self._variables)[0]))
            inputs = ca.vertcat(self._inputs, weights)
            self._hessians[wanted, gauss_newton] = self._derivative(inputs, matrix, self._free)
        return self._hessians[wanted, gauss_newton]

    def _squares(self, terms: list[_Term]) -> tuple[list[_Term], list[_Term]]:
        """Rewrite Σ factor · operand as other such terms, and terms factor · operand²."""
        steps, values = self._shape.steps, self._values
        varies = [False] * len(steps) + (self._roles >= 0)[::-1].tolist()
        for index, step in enumerate(steps):
            varies[index] = any(varies[operand] for operand in step[1:])
        factors: dict[int, Any] = defaultdict(int)
        for operand, factor in terms:
            factors[operand] += factor
        others, squares = [], []
        for index in reversed(range(len(steps))):
            if index not in factors:
                continue
            factor, (name, *operands) = factors.pop(index), steps[index]
            if name == "*" and not varies[operands[0]]:
                operands.reverse()
            if name == ("**", 2.0) or (name == "*" and operands[0] == operands[1]):
                squares.append((operands[0], factor))
            elif name in ("+", "neg"):
                for operand in operands:
                    factors[operand] += factor if name == "+" else -factor
            elif name in ("*", "/") and not varies[operands[1]]:
                factors[operands[0]] += _BUILDERS[name](factor, values[operands[1]])
            else:
                others.append((index, factor))
        return others, squares

    def _derivative(self, inputs: Any, matrix: Any, row_inputs: Ints | None) -> DerivativeTape:
        rows, columns = (np.array(indices, int) for indices in matrix.sparsity().get_triplet())
        # The untaken branch of an `if` has a factor of zero, which must cancel any NaN in it.
        branches = any(step[0] == "if" for step in self._shape.steps)
        varies = np.append(self._roles >= 0, np.zeros(inputs.numel() - len(self._roles), bool))
        tape, constant = _record(inputs, matrix, varies, branches, bool(self.fragile.any()))
        return DerivativeTape(
            tape,
            rows if row_inputs is None else row_inputs[rows],
            self._free[columns],
            constant & (not branches),
        )

    @cached_property
    def fragile(self) -> Bools:
        """The inputs that reach a function which is not defined everywhere."""
        steps = self._shape.steps
        reached = np.zeros(len(steps) + self._shape.n_inputs, bool)
        for index in reversed(range(len(steps))):
            name, *operands = steps[index]
            root = name[0] == "**" and name != "**" and (name[1] < 0 or not name[1].is_integer())
            if reached[index] or root or name in _PARTIAL_DOMAINS:
                reached[operands] = True
            elif name == "/":
                reached[operands[1]] = True
        return reached[len(steps) :][::-1] & (self._roles >= 0)


kernel_for = lru_cache(maxsize=4096)(Kernel)


def build(name: Any, operands: list[Any]) -> Any:
    """One step of traced code, on CasADi's symbols or numbers."""
    match name:
        case str() if name in _BUILDERS:
            return _BUILDERS[name](*operands)
        case "**", exponent:
            return operands[0] ** exponent
        case "<=", strictness:
            sides = zip(strictness, operands, operands[1:], strict=False)
            return reduce(
                ca.logic_and, [low < high if strict else low <= high for strict, low, high in sides]
            )
    raise ModelError(f"graphopt cannot differentiate the operation {name!r}")


def _record(
    inputs: Any, outputs: Any, varies: Bools, zero_wins: bool = False, zero_constant_wins: bool = False
) -> tuple[m.Tape, Bools]:
    """The tape for the nonzeros of `outputs`, and which of them depend on no input that varies.

    A factor of zero can be made to cancel NaN and infinity: any such factor, or only a constant one.
    """
    function = ca.Function("shape", [inputs], [outputs], {"cse": True})
    instructions: list[tuple[int, int, int, int]] = []
    constants: list[float] = []
    constant_outputs = np.ones(outputs.nnz(), bool)
    # CasADi overwrites operands in place, which a vector loop cannot afford. So each of its slots maps to
    # a register, and a result goes to a spare register that then trades places with the slot's.
    n_slots = function.sz_w()
    registers, spare, scratch = list(range(n_slots)), n_slots, n_slots + 1
    slot_varies = [False] * n_slots
    for index in range(function.n_instructions()):
        code, sources, targets = (
            function.instruction_id(index),
            function.instruction_input(index),
            function.instruction_output(index),
        )
        if code == ca.OP_OUTPUT:
            instructions.append((m.STORE, registers[sources[0]], targets[1], 0))
            constant_outputs[targets[1]] = not slot_varies[sources[0]]
            continue
        slot = targets[0]
        if code == ca.OP_INPUT:
            instructions.append((m.LOAD, registers[slot], sources[1], 0))
            slot_varies[slot] = varies[sources[1]]
        elif code == ca.OP_CONST:
            instructions.append((m.CONSTANT, registers[slot], len(constants), 0))
            constants.append(function.instruction_constant(index))
            slot_varies[slot] = False
        else:
            a, b = registers[sources[0]], registers[sources[-1]]
            if code in _WITH_CONSTANT:
                (operation, constant), a = _WITH_CONSTANT[code], scratch
                instructions.append((m.CONSTANT, scratch, len(constants), 0))
                constants.append(constant)
            elif code in _DIRECT:
                operation = _DIRECT[code]
                left, right = slot_varies[sources[0]], slot_varies[sources[-1]]
                if operation == m.MULTIPLY and zero_constant_wins and not zero_wins and left != right:
                    operation, a, b = (m.SCALE, b, a) if left else (m.SCALE, a, b)
            else:
                raise ModelError(f"graphopt cannot evaluate CasADi's operation number {code}")
            instructions.append(
                (_ZERO_WINS.get(operation, operation) if zero_wins else operation, spare, a, b)
            )
            registers[slot], spare = spare, registers[slot]
            slot_varies[slot] = slot_varies[sources[0]] or slot_varies[sources[-1]]
    return m.Tape(
        np.array(instructions, np.int32).reshape(-1, 4), np.array(constants), n_slots + 2
    ), constant_outputs
