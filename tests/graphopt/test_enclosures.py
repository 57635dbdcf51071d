"""No value of a function, and no trajectory, leaves its enclosure."""

from fractions import Fraction

import numpy as np
import pyomo.environ as pyo
import pytest

from graphopt.compile.expressions import functions
from graphopt.control.verification.enclosure import Builder, Enclosure, Zonotopes
from graphopt.control.verification.enclosure.program import Program

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Pyomo's abs is Python's own, so it has an entry below.
NAMES = [name for name, entry in functions.FUNCTIONS.items() if entry.enclosure and name != "abs"]
FUNCTIONS = {name: (lambda a, b, m, name=name: getattr(m, name)(a)) for name in NAMES} | {
    "abs": lambda a, b, m: abs(a - b),
    "product": lambda a, b, m: (a + 2 * b) * (a - b) * b,
    "quotient": lambda a, b, m: a / (b - 0.3),
    "tan": lambda a, b, m: m.tan(a),
    "saturation": lambda a, b, m: 1.6 * a / (1 + 0.6 * a) + b,
    "shared factor": lambda a, b, m: (0.2 * b + 0.4) * a - (b + 1) * m.sin(a),
    "repeated": lambda a, b, m: (2 * a) * b + b * a,
    "cancelling": lambda a, b, m: (a + 1e6 * b) - 1e6 * b + a * a,
    "variable power": lambda a, b, m: a**b + 2**a,
    **{f"power {n}": (lambda a, b, m, n=n: a**n) for n in (-2, -1, -0.5, 0.3, 2, 2.5, 3, 4, 7)},
    "if": lambda a, b, m: m.Expr_if(a <= b, a * b, m.exp(a)),
    "guard": lambda a, b, m: m.Expr_if(a > 0, m.sqrt(a), -b),
    "range": lambda a, b, m: m.Expr_if(m.inequality(-1, a, 1), b, 5),
}


class Numbers:
    Expr_if = staticmethod(np.where)

    def inequality(self, low, value, high):
        return (low <= value) & (value <= high)

    def __getattr__(self, name):
        return getattr(np, name)


def recorded(function):
    model, builder = pyo.ConcreteModel(), Builder()
    model.v = pyo.Var([0, 1])
    variables = list(model.v.values())
    return builder, builder.traced([function(*variables, pyo)], variables, builder.inputs(2))


def enclose(function, lower, upper):
    """Return the center, the inputs' generators, the rest's radius and the range, for columns of boxes."""
    found = Enclosure(*recorded(function))(Zonotopes.box(lower.T, upper.T, [0, 1]))
    generators = found.generators[:, 0].T
    error = found.error[:, 0] + np.abs(generators[2:]).sum(axis=0)
    return found.center[:, 0], generators[:2], error, found.lower[:, 0], found.upper[:, 0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_lies_between_its_lines_and_within_its_range(name):
    rng = np.random.default_rng(0)
    center, radius = (
        rng.normal(size=(2, 2000)) * rng.choice([0.5, 4], 2000),
        10 ** rng.uniform(-6, 1, (2, 2000)),
    )
    middle, generators, error, lower, upper = enclose(FUNCTIONS[name], center - radius, center + radius)
    symbols = np.clip(rng.uniform(-1.2, 1.2, (200, 2, 2000)), -1, 1)
    values = FUNCTIONS[name](*(center + radius * symbols).swapaxes(0, 1), Numbers())
    known = np.isfinite(upper)
    assert known.mean() > 0.1
    line = middle + (generators * symbols).sum(axis=1)
    # The points themselves are rounded.
    slack = 1e-14 * (np.abs(generators) * (1 + np.abs(center) / radius)).sum(axis=0)
    assert (np.abs(values - line) <= error + slack)[:, known].all()
    assert ((lower <= values) & (values <= upper))[:, known].all()


@pytest.mark.parametrize("name", ["tanh", "sin", "exp", "sqrt", "product", "quotient", "power 3"])
def test_the_error_is_of_second_order(name):
    center, radius = np.array([[0.7, 0.7], [1.1, 1.1]]), np.array([1e-2, 1e-3])
    wide, narrow = enclose(FUNCTIONS[name], center - radius, center + radius)[2]
    assert wide / narrow == pytest.approx(100, rel=0.1)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_difference_quotient_lies_within_the_bounds_on_the_slope(name):
    rng = np.random.default_rng(0)
    center, radius = rng.normal(size=(2, 500)) * rng.choice([0.5, 4], 500), 10 ** rng.uniform(-3, 1, (2, 500))
    function = FUNCTIONS[name]
    builder, (value,) = recorded(function)
    row = builder.row_of(value)
    program = Program(builder.atoms, builder.input_rows, [row], jumps=False)
    lower, upper = (side[:, 0].T for side in program.jacobians((center - radius).T, (center + radius).T, 2))
    points = center + radius * rng.uniform(-0.9, 0.9, (50, 2, 500))
    for axis, step in enumerate(0.1 * np.eye(2)[:, :, None] * radius):
        after, before = (function(*(points + sign * step).swapaxes(0, 1), Numbers()) for sign in (1, -1))
        quotients, known = (after - before) / (2 * step[axis]), np.isfinite(upper[axis])
        slack = 1e-9 * (1 + np.abs(after) + 1e3 * (name == "cancelling")) / step[axis]
        assert known.mean() > 0.1
        assert ((lower[axis] - slack <= quotients) & (quotients <= upper[axis] + slack))[:, known].all()


def test_a_slope_beyond_the_largest_value_is_not_cut_off():
    points = np.linspace(1e-20, 3e-20, 1001)
    middle, generators, error, _, _ = enclose(
        lambda a, b, m: a**-7, np.full((2, 1), 1e-20), np.full((2, 1), 3e-20)
    )
    assert (np.abs(points**-7 - middle - generators[0] * np.linspace(-1, 1, 1001)) <= error).all()


def test_rounding_is_outward():
    def function(a, b, _, number=float):
        return (number(0.1) * a + b / 3) * (a - number(0.7)) ** 2 / (b + 9)

    points = np.random.default_rng(0).normal(size=(2, 300))
    *_, lowers, uppers = enclose(function, points, points)
    for point, lower, upper in zip(points.T, lowers, uppers, strict=True):
        assert Fraction(lower) < function(*map(Fraction, point), None, Fraction) < Fraction(upper)
    assert (uppers - lowers).max() < 1e-11


@pytest.mark.parametrize(("name", "n_operations"), [("saturation", 1), ("shared factor", 2), ("repeated", 1)])
def test_tidying_leaves_few_nonlinear_operations(name, n_operations):
    tidied = Enclosure(*recorded(FUNCTIONS[name]))
    assert Program(tidied.atoms, tidied.input_rows, tidied.output_rows).is_curved.sum() == n_operations


def test_an_error_gets_a_symbol_only_where_its_uses_could_cancel():
    def found(function):
        return Enclosure(*recorded(function))(Zonotopes.box([[1, 1]], [[2, 2]], [0, 1]))

    assert found(lambda a, b, m: m.exp(m.sin(a) + m.sin(b)) + a * b).n_symbols == 2 + 1
    # The error of sin(a) cancels, and that of the wide tanh is next to nothing.
    twice = found(lambda a, b, m: 1e3 * m.tanh(m.sin(a) / 1e3) - m.sin(a))
    assert twice.n_symbols == 2 + 2 and twice.radius < 1e-6


def test_an_unknown_is_enclosed_with_its_dependence_on_the_inputs():
    builder = Builder()
    (x,) = builder.inputs(1)
    root = builder.unknown(1.0, scale=1.0)
    builder.equate(root, root * root - x)
    found = Enclosure(builder, [root, root - x / 4])(Zonotopes.box([[3.9], [-1]], [[4.1], [1]], [0]))
    assert found.defined.tolist() == [True, False]
    assert found.lower[0, 0] <= 3.9**0.5 and 4.1**0.5 <= found.upper[0, 0] < 2.026
    assert found.radius[0, 1] < 1e-3


def test_a_wide_layer_and_a_reduction_keep_every_point():
    rng, builder = np.random.default_rng(0), Builder()
    weights, biases = rng.normal(size=(2, 40, 40)) / 6, rng.normal(size=(2, 40))
    values, points = builder.inputs(40), rng.choice([-0.1, 0.1], (500, 40))
    for matrix, vector in zip(weights, biases, strict=True):
        values = [
            builder.curve(functions.TANH_CURVE, total) for total in builder.layer(matrix, vector, values)
        ]
        points = np.tanh(points @ matrix.T + vector)
    found = Enclosure(builder, values)(Zonotopes.box([[-0.1] * 40], [[0.1] * 40], range(40)))
    directions = rng.normal(size=(200, 40))
    for sets in found, found.reduced(70, 5, np.ones(40)):
        ranges, seen = sets.mapped(directions), points @ directions.T
        assert ((ranges.lower <= seen) & (seen <= ranges.upper)).all()
        assert (ranges.radius < np.abs(directions) @ found.radius[0]).all()
    assert sets.n_symbols <= 70
