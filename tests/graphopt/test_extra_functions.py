"""atan2, minimum, maximum and lookup tables, against NumPy, SciPy and other solvers."""

import pickle
import shutil

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.repn.ampl import evaluate_ampl_nl_expression
from scipy.interpolate import CubicSpline, PchipInterpolator, RectBivariateSpline
from scipy.optimize import minimize

from graphopt import LookupTable, ModelError, ModelGraph, atan2, maximum, minimum
from graphopt.compile.reading.contents import Contents
from graphopt.compile.reading.nodes import NodeReader

ROWS, COLUMNS = np.array([-2, -1.2, 0, 0.3, 1, 2]), np.array([-2, -0.5, 0.2, 1.1, 2])
VALUES = np.random.default_rng(0).normal(size=(6, 5))
CURVE, SURFACE = LookupTable(ROWS, VALUES[:, 0]), LookupTable((ROWS, COLUMNS), VALUES)

#: Each function, and the same by other means.
CASES = {
    "atan2": (atan2, np.arctan2),
    "minimum": (lambda a, b: minimum(a * a, b, 0.5), lambda a, b: np.clip(a * a, None, np.minimum(b, 0.5))),
    "root": (lambda a, b: maximum(a * b, 0) ** 0.5, lambda a, b: np.sqrt(np.abs(a * b)) * (a * b > 0)),
    "curve": (lambda a, b: CURVE(a) * b, lambda a, b: CubicSpline(ROWS, VALUES[:, 0])(a) * b),
    "monotone": (
        lambda a, b: LookupTable(ROWS[::-1], VALUES[::-1, 1], monotone=True)(a * b / 2),
        lambda a, b: PchipInterpolator(ROWS, VALUES[:, 1])(a * b / 2),
    ),
    "surface": (SURFACE, RectBivariateSpline(ROWS, COLUMNS, VALUES).ev),
}


def model_of(function):
    model = pyo.ConcreteModel()
    model.v = pyo.Var(range(2), initialize=0.7)
    model.cost = pyo.Objective(expr=function(*model.v.values()))
    return model


@pytest.mark.parametrize("name", CASES)
def test_values_and_two_derivatives_agree_with_other_libraries(name):
    function, reference = CASES[name]
    points = np.random.default_rng(1).uniform(-1.99, 1.99, (2, 300))
    expected, model = reference(*points), model_of(function)
    assert function(*points) == pytest.approx(expected, abs=1e-12)
    assert pyo.value(pickle.loads(pickle.dumps(model.clone())).cost) == pytest.approx(reference(0.7, 0.7))

    compiled = NodeReader([Contents(model)]).read().source.arrays.settled().model
    assert compiled.values(points)[0] == pytest.approx(expected, abs=1e-12)
    nudges = 1e-7 * np.eye(2)[:, :, None]
    slopes = [(reference(*(points + nudge)) - reference(*(points - nudge))) / 2e-7 for nudge in nudges]
    assert compiled.jacobian(points) == pytest.approx(np.array(slopes), rel=1e-5, abs=1e-6)
    differences = [(compiled.jacobian(points + h) - compiled.jacobian(points - h)) / 2e-7 for h in nudges]
    weights = np.ones((compiled.n_rows, 300))
    rows, columns = compiled.hessian_sparsity()
    curvatures = np.array(differences)[rows, columns]
    assert compiled.hessian(points, weights) == pytest.approx(curvatures, rel=1e-4, abs=1e-5)


def test_a_table_goes_on_along_its_tangents():
    spline = CubicSpline(ROWS, VALUES[:, 0])
    assert CURVE([-5, 9]) == pytest.approx(spline([-2, 2]) + spline([-2, 2], 1) * [-3, 7])
    assert LookupTable([0, 2], [1, 5])(3) == pytest.approx(7)
    assert LookupTable(([0, 1], [0, 1]), np.zeros((2, 2)))(0.5, 4) == 0


@pytest.mark.parametrize("function", [minimum, maximum, lambda a, b: CURVE(a + b)])
def test_an_undefined_argument_is_not_hidden(function):
    compiled = NodeReader([Contents(model_of(function))]).read().source.arrays.settled().model
    assert np.isnan(compiled.values(np.array([[np.nan, 1.0], [1.0, np.nan]]))[0]).all()


def mixed_cost(a, b, target=1.0):
    return (
        SURFACE(a, b) / 9 + (atan2(a, b + 3) - 0.2) ** 2 + maximum(a, b, -9) ** 2 + (b - target) ** 2 + a**2
    )


@pytest.mark.parametrize("solver", [None, "ipopt"])
def test_scenarios_with_all_the_functions_reach_scipys_optimum(solver):
    if solver and not shutil.which(solver):
        pytest.skip("The ipopt program is not installed")
    template = pyo.ConcreteModel()
    template.v, template.target = pyo.Var(range(2), initialize=0.7), pyo.Param(mutable=True, initialize=1.0)
    template.cost = pyo.Objective(expr=mixed_cost(*template.v.values(), CURVE(template.target) + 2))
    graph = ModelGraph()
    cases = graph.add_scenarios("case", template, {"target": [0.1, 1.5]})
    solution = graph.solve(pyo.SolverFactory(solver)) if solver else graph.solve()
    for found, target in zip(solution.value(cases["v"]), CURVE([0.1, 1.5]) + 2, strict=True):
        best = minimize(lambda v, target=target: mixed_cost(*v, target), [0.7, 0.7], tol=1e-10)
        assert found == pytest.approx(best.x, abs=1e-5)


def test_an_nl_file_states_the_same_function(tmp_path):
    model = model_of(lambda a, b: mixed_cost(2 * a, b) + minimum(a, b))
    model.write(str(tmp_path / "model.nl"))
    objective = (tmp_path / "model.nl").read_text().partition("\nO0 0\n")[2].partition("\nx")[0]
    for a, b in np.random.default_rng(2).uniform(-3, 3, (10, 2)).tolist():
        text = objective.replace("v0", f"n{a}").replace("v1", f"n{b}")
        assert evaluate_ampl_nl_expression(text, {}) == pytest.approx(mixed_cost(2 * a, b) + min(a, b))


@pytest.mark.parametrize(
    ("points", "values", "message"),
    [
        ([0, 1, 1], [1, 2, 3], "rise or fall"),
        ([0, 1], [1, 2, 3], "one for each value"),
        ([0], [1], "at least two"),
        ([0, 1], [1, np.nan], "finite"),
        ([0, 1], ["low", "high"], "must be numbers"),
        ([0, 1], [[1, 2], [3, 4]], "pair of axes"),
        ([0, 1], np.zeros((2, 2, 2)), "a list or a matrix"),
    ],
)
def test_a_bad_table_is_refused(points, values, message):
    with pytest.raises(ModelError, match=message):
        LookupTable(points, values)
