"""Records a function as atoms, from arithmetic on `Value`s or from Pyomo expressions, and tidies it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import casadi as ca
import numpy as np

from ....compile.expressions.code import Objects
from ....compile.expressions.constant_steps import build
from ....compile.expressions.formulas import Formulas
from ....compile.expressions.functions import FUNCTIONS, Curve
from ....errors import ModelError
from ....solvers.arrays import Floats
from ...model.user_functions import objects
from ...policy.activations import RELU
from . import kernel
from .curves import CURVES, POWER, SATURATION
from .forms import INPUT, UNKNOWN, Atom, Form, Terms
from .rounding import EXACT, LARGEST, PRECISIONS
from .tables import table_formula

# A shorter sum costs its readers less than a row of its own would.
_LONGEST_SUM = 2
# Fractions are compared with a whole number far faster than with a float.
_LARGEST_FACTOR = int(LARGEST)


class Unknown(NamedTuple):
    #: The row from which Newton's method starts.
    guess: int
    #: A usual size.
    scale: float


@dataclass(frozen=True, eq=False)
class Value:
    """A number in the function that a builder records. It has arithmetic, also within NumPy's arrays."""

    builder: Builder
    form: Form

    def _apply(self, name: Any, *operands: Any) -> Any:
        if any(isinstance(operand, np.ndarray) for operand in operands):
            return NotImplemented
        return self.builder.apply(name, *operands)

    def __add__(self, other: Any) -> Any:
        return self._apply("+", self, other)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __mul__(self, other: Any) -> Any:
        return self._apply("*", self, other)

    def __truediv__(self, other: Any) -> Any:
        return self._apply("/", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return self._apply("/", other, self)

    def __pow__(self, other: Any) -> Any:
        return self._apply("**", self, other)

    def __neg__(self) -> Any:
        return self._apply("neg", self)

    __radd__, __rmul__ = __add__, __mul__

    def into(self, name: str) -> Value:
        """Apply an elementary function."""
        return self.builder.apply(name, self)


class Builder:
    """Equal operations on equal arguments become one atom, so that their errors are known to be the same."""

    def __init__(self) -> None:
        #: By row. Row 0 stands for the number 1.
        self.atoms = [Atom(INPUT)]
        self.input_rows: list[int] = []
        #: Both are by the row of each unknown. The second holds the row of its equation.
        self.unknowns: dict[int, Unknown] = {}
        self.equations: dict[int, int] = {}
        self._known: dict[Any, Form] = {}
        self._precision = EXACT

    def inputs(self, count: int) -> Objects:
        """Return more arguments of the function."""
        values = objects(self._added(Atom(INPUT)) for _ in range(count))
        self.input_rows += [self.row_of(value) for value in values]
        return values

    def noise(self, lower: float, upper: float) -> Value:
        """Return a number that takes any value in a range, anew at each evaluation."""
        return self._added(Atom(kernel.NOISE, floor=lower, ceiling=upper))

    def unknown(self, guess: Value | float, scale: float) -> Value:
        """Return a number that an equation determines. The guess must depend on no unknown."""
        start = self.row_of(guess)
        value = self._added(Atom(UNKNOWN))
        self.unknowns[self.row_of(value)] = Unknown(start, scale)
        return value

    def equate(self, unknown: Value, residual: Value) -> None:
        """Require that a residual is zero. Each unknown needs one."""
        self.equations[self.row_of(unknown)] = self.row_of(self._added(self._linear(residual)))

    def unknown_values(self) -> list[Value]:
        return [Value(self, Form.of_row(row)) for row in self.unknowns]

    def row_of(self, value: Value | float) -> int:
        """Return the row that holds a value, which is added if there is none."""
        form = self._form(value)
        if form.is_row:
            return form.rows[0]
        return self.row_of(self._added(self._linear(value)))

    def stored(self, value: Value | float) -> Value:
        """Return the same value in a row of its own, so that it is computed, and rounded, only once."""
        return Value(self, Form.of_row(self.row_of(value)))

    def shortened(self, value: Value) -> Value:
        """Return the same value. A long sum gets a row, so that its readers need not add it up again."""
        return self._atom(kernel.LINEAR, value.form) if len(value.form.coefficients) > _LONGEST_SUM else value

    @contextmanager
    def on_chip(self, precision: str) -> Iterator[None]:
        """Within this, each operation may be rounded as by exported code. `stored` ends a formula."""
        self._precision = PRECISIONS[precision]
        try:
            yield
        finally:
            self._precision = EXACT

    def rounded(self, value: Value, operations: int) -> Value:
        """Return the same value, with so many more roundings in any formula that it enters."""
        return Value(self, Form(value.form.coefficients, value.form.operations + operations))

    def layer(self, weights: Floats, biases: Floats, values: Sequence[Value] | Objects) -> Objects:
        """Return `weights @ values + biases`, each in a row of its own."""
        used = np.flatnonzero(weights.any(axis=0))
        rows = np.array([0, *(self.row_of(values[column]) for column in used.tolist())])
        # A term is rounded as a weight, as a product, and in at most every addition.
        sums = (Terms(rows, row, np.abs(row), len(rows) + 2) for row in np.c_[biases, weights[:, used]])
        return objects(self._added(self._operation(kernel.LINEAR, (terms,))) for terms in sums)

    def curve(self, curve: Curve, value: Value) -> Value:
        """Apply an activation, or any other curve of the tables."""
        form, kind = value.form, CURVES.index(curve)
        source = self.atoms[form.rows[0]] if form.is_row else None
        if source is not None and source.kind == kernel.LINEAR and isinstance(source.operands[0], Terms):
            # A layer's unit reads its sum directly, which saves a row.
            return self._added(Atom(kind, source.operands, precision=source.precision))
        return self._atom(kind, form)

    def clipped(self, value: Value, lower: float, upper: float) -> Value:
        """Return the nearest value within bounds. A chip may round those inward."""
        value = result = self.stored(value)
        if min(-lower, upper) >= LARGEST:
            return value
        # Clipping is exact, but a bound that is rounded inward is off by up to two roundoffs.
        precision = EXACT._replace(roundoff=2 * self._precision.roundoff, underflow=self._precision.underflow)
        for bound, sign in (upper, 1), (lower, -1):
            if abs(bound) < LARGEST:
                excess = Atom(CURVES.index(RELU.curve), (((value - bound) * sign).form,), precision=precision)
                result -= sign * self._added(excess)
        # If the chip has no number between the bounds, it takes the nearest.
        spacing = precision.roundoff * min(abs(lower), abs(upper)) + precision.underflow
        beyond = spacing if upper - lower < 2 * spacing else 0.0
        return self._added(Atom(kernel.LINEAR, (result.form,), floor=lower - beyond, ceiling=upper + beyond))

    def traced(
        self, expressions: Sequence[Any] | Objects, variables: Sequence[Any] | Objects, values: Any
    ) -> Objects:
        """Return the values of some Pyomo expressions, given those of their variables."""
        found = Formulas(expressions, variables)(list(values), self.apply)
        return objects(Value(self, self._form(value)) for value in found)

    def apply(self, name: Any, *arguments: Value | float) -> Value:
        """Apply an operator of traced code, or an elementary function."""
        forms = [self._form(argument) for argument in arguments]
        if all(form.is_constant for form in forms):
            return self._number(float(build(name, [ca.DM(float(form.offset)) for form in forms])))
        operands = [Value(self, form) for form in forms]
        first, last = operands[0], operands[-1]
        match name:
            case "+":
                return self._checked(Form.sum(forms))
            case "neg":
                return self._scaled(first.form, Fraction(-1))
            case "*":
                return self._product(first.form, last.form)
            case "/":
                return self._quotient(first.form, last.form)
            case "**" if last.form.is_constant:
                return self._power(first.form, float(last.form.offset))
            case "**":
                return self.apply("exp", first.into("log") * last)
            case "**", float(exponent):
                return self._power(first.form, exponent)
            case "==" | "!=":
                return self._atom(kernel.EQUAL if name == "==" else kernel.UNEQUAL, (first - last).form)
            case "<=", strictness:
                sides = zip(strictness, operands, operands[1:], strict=False)
                tests = [
                    self._atom(kernel.LESS if strict else kernel.AT_MOST, (a - b).form)
                    for strict, a, b in sides
                ]
                return reduce(Value.__mul__, tests)
            case "if":
                return self._atom(kernel.CHOICE, forms[1], forms[2], forms[0], (operands[1] - last).form)
            case "max" | "min":
                return reduce(lambda a, b: self._extreme(a, b, 1 if name == "max" else -1), operands)
            case "table", spline:
                return self.apply("+", table_formula(spline, first, self.apply))
            case "tan":
                return self._product(first.into("sin").form, self._power(first.into("cos").form, -1.0).form)
            case "atan2":
                # This is undefined on the negative x axis, where the angle jumps.
                return self.apply("*", 2, (first / ((first**2 + last**2).into("sqrt") + last)).into("atan"))
            case str() if name in FUNCTIONS and (curve := FUNCTIONS[name].enclosure) is not None:
                return self.curve(curve, first)
        raise ModelError(f"A proof cannot enclose the operation {name!r}")

    def _extreme(self, a: Value, b: Value, sign: int) -> Value:
        """The larger or the smaller. A constant is the better base, since the range then ends at it."""
        base, other = (a, b) if a.form.is_constant else (b, a)
        return self.apply("+", base, sign * self.curve(RELU.curve, sign * (other - base)))

    def _product(self, left: Form, right: Form) -> Value:
        for factor, other in (left, right), (right, left):
            if factor.is_constant:
                return self._scaled(other, factor.offset)
        if left.direction == right.direction:
            base, other = sorted([left, right], key=lambda form: abs(form.offset / form.lead))
            scale, constant = other.in_terms_of(base)
            square = self._scaled(self._power(base, 2.0).form, scale)
            return self.apply("+", square, self._scaled(base, constant)) if constant else square
        # Constant factors are taken out, so that more products are found to be equal.
        factors = [form.monic for form in sorted((left, right), key=lambda form: form.direction)]
        if max(size for form in factors for _, size in form.coefficients.values()) > math.sqrt(LARGEST):
            return self._atom(kernel.PRODUCT, left, right)
        return self._scaled(self._atom(kernel.PRODUCT, *factors).form, left.lead * right.lead)

    def _quotient(self, top: Form, bottom: Form) -> Value:
        if bottom.is_constant:
            return self._scaled(top, 1 / bottom.offset) if bottom.offset else self._number(math.nan)
        if top.direction == bottom.direction and (parts := top.in_terms_of(bottom))[1]:
            # With top = scale × bottom + constant, the quotient is scale × z / (1 + z) for this z.
            scale, constant = parts
            return self._scaled(self.curve(SATURATION, self._scaled(top, -1 / constant)).form, scale)
        return self._product(top, self._power(bottom, -1.0).form)

    def _power(self, base: Form, exponent: float) -> Value:
        return Value(self, base) if exponent == 1 else self._atom(POWER, base, parameter=exponent)

    def _atom(self, kind: int, *forms: Form, parameter: float = 0.0) -> Value:
        atom = self._operation(kind, forms, parameter)
        if self._precision is not EXACT:
            return self._added(atom)
        key = kind, parameter, *((form.direction, form.lead, form.offset) for form in forms)
        if key not in self._known:
            self._known[key] = self._added(atom).form
        return Value(self, self._known[key])

    def _operation(self, kind: int, operands: tuple[Form | Terms, ...], parameter: float = 0.0) -> Atom:
        return Atom(kind, operands, parameter, precision=self._precision)

    def _linear(self, value: Value | float) -> Atom:
        return self._operation(kernel.LINEAR, (self._form(value),))

    def _added(self, atom: Atom) -> Value:
        self.atoms.append(atom)
        return Value(self, Form.of_row(len(self.atoms) - 1))

    def _form(self, value: Value | float) -> Form:
        return (value if isinstance(value, Value) else self._number(float(value))).form

    def _number(self, number: float) -> Value:
        if not math.isfinite(number):
            return self.noise(math.nan, math.nan)
        return Value(self, Form.of_number(Fraction(number)))

    def _scaled(self, form: Form, factor: Fraction) -> Value:
        return self._checked(form.scaled(factor)) if abs(factor) < _LARGEST_FACTOR else self._number(math.nan)

    def _checked(self, form: Form) -> Value:
        """The plant's own arithmetic might overflow at a huge coefficient, even if later ones undo it."""
        is_huge = any(size >= LARGEST for _, size in form.coefficients.values())
        return self._number(math.nan) if is_huge else Value(self, form)
