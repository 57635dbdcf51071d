"""A fit that starts far from its data's scale must not stop where only a ratio of its parameters matters."""

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy.optimize import least_squares

from graphopt import ModelGraph
from graphopt.solvers import IpoptSolver, SchurSolver

LAWS = {
    "Michaelis-Menten": lambda top, half, s, exp: top * s / (half + s),
    "rise": lambda top, half, s, exp: top * (1 - exp(-s / half)),
}
SUBSTRATE = np.array([0.1, 0.25, 0.5, 1, 2, 4, 8, 16])


def assert_fits(law, top, half, has_rows, lower, solver):
    rates = law(1, 1, SUBSTRATE, np.exp) * (1 + 0.02 * np.random.default_rng(0).normal(size=8))
    expected = least_squares(lambda p: law(*p, SUBSTRATE, np.exp) - rates, [1, 1], xtol=1e-14).x * [top, half]
    graph = ModelGraph()
    fit = graph.add_node("fit")
    fit.p = pyo.Var(range(2), initialize=1, bounds=(lower, None))
    predicted = [law(fit.p[0], fit.p[1], s, pyo.exp) for s in (half * SUBSTRATE).tolist()]
    if has_rows:
        fit.rate = pyo.Var(range(8), initialize=1)
        fit.law = pyo.Constraint(range(8), rule=lambda _, i: fit.rate[i] == predicted[i])
        predicted = fit.rate.values()
    fit.cost = pyo.Objective(
        expr=sum((a - b) ** 2 for a, b in zip(predicted, (top * rates).tolist(), strict=True))
    )
    solution = graph.solve(solver)
    assert solution.status == "optimal"
    assert solution.value(fit.p) == pytest.approx(expected, rel=1e-4, abs=0)


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize(("top", "half"), [(1e-6, 1e-5), (1e-3, 1e-3), (1e4, 1e6)])
@pytest.mark.parametrize("has_rows", [False, True])
@pytest.mark.parametrize("lower", [None, 0])
def test_a_fit_in_si_units_from_a_start_of_one(law, top, half, has_rows, lower):
    assert_fits(LAWS[law], top, half, has_rows, lower, SchurSolver())


def test_ipopt_is_led_off_the_plateau_too():
    assert_fits(LAWS["Michaelis-Menten"], 1e-6, 1e-5, False, 0, IpoptSolver())


def test_a_valley_that_is_truly_level_is_optimal():
    graph = ModelGraph()
    fit = graph.add_node("fit")
    fit.a, fit.b = pyo.Var(initialize=1), pyo.Var(initialize=1)
    fit.cost = pyo.Objective(expr=(fit.a * fit.b - 2) ** 2 + (fit.a * fit.b - 4) ** 2)
    solution = graph.solve()
    assert (solution.status, solution.objective) == ("optimal", pytest.approx(2))
    assert 0.1 < solution.value(fit.a) < 10
