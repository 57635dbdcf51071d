"""The Taylor coefficients of the solution of a differential equation, recorded on a builder."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from ...compile.expressions.formulas import Formulas
from ...compile.expressions.functions import FUNCTIONS
from .enclosure import Builder, Value
from .enclosure.tables import table_formula

#: A coefficient. None is an exact zero, as all but the first of a polynomial's are in the end.
Term = Value | None


def _total(terms: Any) -> Term:
    present = [term for term in terms if term is not None]
    return present[0].builder.apply("+", *present) if present else None


class Series:
    """A function of time. Its coefficients are found on demand, from earlier ones of other series."""

    def __init__(self, algebra: SeriesAlgebra, first: Value, later: Callable[[int], Term]) -> None:
        self._algebra, self._later = algebra, later
        self._terms: list[Term] = [first]
        self.first = first

    def __getitem__(self, k: int) -> Term:
        while len(self._terms) <= k:
            term = self._later(len(self._terms))
            self._terms.append(term and self._algebra.builder.shortened(term))
        return self._terms[k]

    # The table of functions states derivatives with these operators.
    def __add__(self, other: Any) -> Any:
        return self._algebra.apply("+", self, other)

    def __neg__(self) -> Any:
        return self._algebra.apply("neg", self)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __mul__(self, other: Any) -> Any:
        return self._algebra.apply("*", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return self._algebra.apply("/", other, self)

    def __pow__(self, exponent: float) -> Any:
        return self._algebra.apply(("**", float(exponent)), self)

    __radd__, __rmul__ = __add__, __mul__

    def into(self, name: str) -> Any:
        return self._algebra.apply(name, self)

    def sign(self) -> Any:
        """Return a slope of `abs`. It is right at almost all times, as a first derivative must be."""
        self._algebra.has_kinks = True
        return 2 * self._algebra.builder.apply(("<=", (True,)), 0.0, self.first) - 1


class SeriesAlgebra:
    """Takes the steps of traced code on series.

    Anything that is constant over the step is a plain `Value` or a number, and not a `Series`.
    """

    def __init__(self, builder: Builder) -> None:
        self.builder, self._known = builder, dict[Any, Any]()
        #: Whether a slope may jump, so that no coefficient past the second holds. Finding that one shows it.
        self.has_kinks = False
        #: The truth of each condition on the states. The rates may jump where one of those changes.
        self.switches: list[Value] = []

    def apply(self, name: Any, *operands: Any) -> Any:
        """Take a step of traced code. Equal steps give one series, so that sin and cos need no more."""
        if not any(isinstance(operand, Series) for operand in operands):
            return self.builder.apply(name, *operands)
        key = name, *operands
        if key not in self._known:
            self._known[key] = self._series(name, *operands)
        return self._known[key]

    def first(self, operand: Any) -> Value:
        return operand.first if isinstance(operand, Series) else self.builder.apply("+", operand)

    def term(self, operand: Any, k: int) -> Term:
        if isinstance(operand, Series):
            return operand[k]
        return None if k else self.first(operand)

    def _products(self, left: Any, right: Any, k: int, weight: Callable[[int], int]) -> Term:
        """Return the sum over j of weight(j) × left's coefficient j × right's coefficient k − j."""
        pairs = ((self.term(left, j), j) for j in range(k + 1) if weight(j))
        found = ((a, self.term(right, k - j), weight(j)) for a, j in pairs if a is not None)
        return _total(a * b * factor for a, b, factor in found if b is not None)

    def _series(self, name: Any, *operands: Any) -> Any:
        a, b = operands[0], operands[-1]
        match name:
            case "max" | "min" if len(operands) > 2:
                return reduce(partial(self.apply, name), operands)
            case "**":
                return self.apply("exp", self.apply("*", self.apply("log", a), b))
            case "**", 0.0 | 1.0 as exponent:
                return a if exponent else 1.0
            case "table", spline:
                return table_formula(spline, a, self.apply)
        first = self.builder.apply(name, *(self.first(operand) for operand in operands))

        def later(k: int) -> Term:
            match name:
                case "+":
                    return _total(self.term(operand, k) for operand in operands)
                case "neg":
                    return None if a[k] is None else -a[k]
                case "*":
                    return self._products(a, b, k, lambda _: 1)
                case "**", 2.0:
                    return self._products(a, a, k, lambda j: 2 * (2 * j < k) + (2 * j == k))
                case "/":
                    # From a = b × result.
                    rest = _total([self.term(a, k), self._products(b, result, k, lambda j: -bool(j))])
                    return None if rest is None else rest / self.first(b)
                case "if":
                    return self._branch(k, *operands)
                case "==" | "!=" | ("<=", _):
                    return None
            # The chain rule: result′ is the sum of slope × operand′.
            slopes = self._slopes(name, a, b, result)
            parts = (
                self._products(x, slope, k, lambda j: j) for x, slope in zip(operands, slopes, strict=True)
            )
            return None if (total := _total(parts)) is None else total / k

        result = Series(self, first, later)
        return result

    def _slopes(self, name: Any, a: Any, b: Any, result: Series) -> list[Any]:
        match name:
            case "**", -1.0:
                return [-(result**2)]
            case "**", exponent if exponent.is_integer():
                return [exponent * a ** (exponent - 1)]
            case "**", exponent:
                # With the exponent less 1, rounding would make it another function.
                return [exponent * result * a**-1]
        a, b = (x if isinstance(x, Series) else Series(self, self.first(x), lambda _: None) for x in (a, b))
        return FUNCTIONS[name].slopes(a, b, result)

    def _branch(self, k: int, condition: Any, then: Any, otherwise: Any) -> Term:
        """Return a coefficient of a choice. It is undefined on a set where the choice may change."""
        truth, branches = self.first(condition), (self.term(branch, k) for branch in (then, otherwise))
        chosen = self.builder.apply("if", truth, *(0.0 if term is None else term for term in branches))
        if not isinstance(condition, Series):
            return chosen
        self.has_kinks = True
        is_taken = self.builder.apply("!=", truth, 0.0)
        self.switches.append(is_taken)
        return self.builder.apply("+", chosen, 0 * (is_taken - 0.5) ** -1)


class Expansion(SeriesAlgebra):
    """The series of the states about one point, in a time that runs from 0 to 1 over a step."""

    def __init__(
        self, builder: Builder, rates: Formulas, x: Any, held: Any, dt: float, substeps: int
    ) -> None:
        """`rates` is a function of the states, and then of what is `held`. The step is dt / substeps."""
        super().__init__(builder)

        def state(index: int) -> Series:
            def later(k: int) -> Term:
                rate = self.term(derivatives[index], k - 1)
                return None if rate is None else rate * dt / (substeps * k)

            return Series(self, x[index], later)

        self._states = [state(index) for index in range(len(x))]
        derivatives = rates([*self._states, *held], self.apply)

    def coefficients(self, k: int) -> list[Term]:
        return [state[k] for state in self._states]


def derivatives_by(builder: Builder, formulas: Formulas, point: list[Any], place: int) -> list[Value]:
    """Return each formula's derivative by one argument. It is undefined where the formula is, or may jump."""
    algebra, point = SeriesAlgebra(builder), list(point)
    point[place] = Series(algebra, point[place], lambda k: builder.apply("+", 1.0) if k == 1 else None)
    return [
        0 * algebra.first(value) + (algebra.term(value, 1) or 0.0) for value in formulas(point, algebra.apply)
    ]
