import numpy as np
import pyomo.environ as pyo
import pytest

from graphopt import ModelError, ModelGraph
from graphopt.solvers import IpoptSolver

TIMES = np.linspace(0.5, 4, 12)
NOISE = np.random.default_rng(0).normal(0, 0.2, len(TIMES))
FORMS = ["squares", "residuals", "scenarios"]
#: Those of the first parameter, and of the measurements.
UNITS = [(1, 1), (1e6, 1), (1e-6, 1e4), (1, 1e-5)]


def fit(law, measured, start, form="squares", times=TIMES, bounds=None):
    graph = ModelGraph()
    node = graph.add_node("fit")
    node.theta = pyo.Var(range(len(start)), initialize=dict(enumerate(start)), bounds=bounds)
    if form == "scenarios":
        point = pyo.ConcreteModel()
        point.theta = pyo.Var(range(len(start)))
        point.t, point.y = (pyo.Param(mutable=True, initialize=0) for _ in "ty")
        point.error = pyo.Objective(expr=(law(point.theta, point.t) - point.y) ** 2)
        data, weights = {"t": times, "y": measured}, np.ones(len(times))
        graph.add_scenarios("point", point, data, {"theta": node.theta}, weights)
        return graph, node
    errors = [law(node.theta, float(t)) - float(y) for t, y in zip(times, measured, strict=True)]
    if form == "residuals":
        node.r = pyo.Var(range(len(times)))
        node.define = pyo.Constraint(range(len(times)), rule=lambda _, i: node.r[i] == errors[i])
        errors = node.r.values()
    node.error = pyo.Objective(expr=sum(error**2 for error in errors))
    return graph, node


def line_covariance(*columns):
    design = np.column_stack(columns)
    return 0.04 * np.linalg.inv(design.T @ design)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("unit", "scale"), UNITS)
def test_linear_regression_has_the_closed_form(form, unit, scale):
    def law(theta, t):
        return scale * (theta[0] / unit + theta[1] * t + theta[2] * t**2)

    bounds = {0: (-50 * unit, 50 * unit), 1: (0, None), 2: (None, None)}
    graph, node = fit(law, scale * (1 + 2 * TIMES + NOISE), [unit, 1, 1], form, bounds=bounds)
    found = graph.solve().covariance(node.theta, variance=0.04 * scale**2)
    np.testing.assert_allclose(found, line_covariance(TIMES**0 / unit, TIMES, TIMES**2), rtol=1e-5)


@pytest.mark.parametrize("solver", [None, IpoptSolver()])
def test_a_nonlinear_fit_agrees_with_monte_carlo(solver):
    truth, sigma = np.array([3.0, 0.7]), 0.02
    exact = truth[0] * np.exp(-truth[1] * TIMES)
    graph, node = fit(lambda theta, t: theta[0] * pyo.exp(-theta[1] * t), exact + NOISE / 50, [1, 1])
    found = graph.solve(solver).covariance(node.theta, variance=sigma**2)

    # Gauss-Newton's method on 20,000 noisy experiments at once.
    measured = exact + np.random.default_rng(1).normal(0, sigma, (20_000, len(TIMES)))
    estimates = np.tile(truth, (len(measured), 1))
    for _ in range(6):
        height, decay = estimates[:, :1], np.exp(-estimates[:, 1:] * TIMES)
        slopes = np.stack([decay, -height * TIMES * decay], axis=1)
        step = np.linalg.solve(slopes @ slopes.mT, slopes @ (measured - height * decay)[:, :, None])
        estimates += step[:, :, 0]
    np.testing.assert_allclose(found, np.cov(estimates.T), rtol=0.04)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("unit", "scale"), [(1, 1), (1e6, 1), (1e-4, 1e3), (1, 1e-5)])
@pytest.mark.parametrize("mix", [lambda a, b: a + 3 * b, lambda a, b: a * b], ids=["sum", "product"])
@pytest.mark.parametrize("bounded", [False, True])
def test_parameters_that_the_data_cannot_tell_apart(form, unit, scale, mix, bounded):
    def law(theta, t):
        return scale * (mix(theta[0] / unit, theta[1]) * t + theta[2])

    bounds = {0: (0, 10 * unit), 1: (0, 10), 2: (-10, 10)} if bounded else None
    graph, node = fit(law, scale * (1 + 2 * TIMES + NOISE), [unit, 1.5, 0.5], form, bounds=bounds)
    solution, variance = graph.solve(), 0.04 * scale**2
    with pytest.raises(ModelError, match=r"theta\[0\] of node fit is not identifiable"):
        solution.covariance(node.theta[0], variance=variance)
    intercept = solution.covariance(node.theta[2], variance=variance)
    assert intercept == pytest.approx(line_covariance(TIMES, TIMES**0)[1, 1], rel=1e-3)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("unit", "scale"), UNITS)
def test_an_active_bound_is_named_and_holds_for_the_others(form, unit, scale):
    def law(theta, t):
        return scale * (theta[0] / unit + theta[1] * t)

    bounds = {0: (1.5 * unit, None), 1: (None, None)}
    graph, node = fit(law, scale * (1 + 2 * TIMES + NOISE), [2 * unit, 1], form, bounds=bounds)
    solution, variance = graph.solve(), 0.04 * scale**2
    with pytest.raises(ModelError, match=r"theta\[0\] of node fit is held by an active bound"):
        solution.covariance(node.theta, variance=variance)
    slope = solution.covariance([node.theta[1]], variance=variance)
    np.testing.assert_allclose(slope, line_covariance(TIMES), rtol=1e-4)


def test_later_solves_do_not_change_it_and_bad_requests_are_refused():
    graph, node = fit(lambda theta, t: theta[0] + theta[1] * t, 1 + TIMES + NOISE, [1, 1, 1], "scenarios")
    node.spare, points = pyo.Var(), graph.scenarios["point"]
    node.theta[2].fix()
    solution = graph.solve()
    points.set_data({"t": 2 * TIMES})
    graph.solve()
    found = solution.covariance([node.theta[1], node.theta[0]], variance=0.04)
    np.testing.assert_allclose(found, line_covariance(TIMES, TIMES**0), rtol=1e-6)
    for item, cause in (node.theta, "is fixed"), (node.spare, "nothing"), (points["theta"], "of scenarios"):
        with pytest.raises(ModelError, match=cause):
            solution.covariance(item, variance=1)
    with pytest.raises(ValueError, match="variance must be"):
        solution.covariance(node.theta[0], variance=-1)
