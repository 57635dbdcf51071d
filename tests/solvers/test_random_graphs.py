import numpy as np
import pyomo.environ as pyo
import pytest
from checks import kkt_error
from hypothesis import given, settings
from hypothesis import strategies as st
from known_problems import SOLVERS
from random_graphs import random_graph
from scipy.optimize import linprog

from graphopt import ModelGraph


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_both_solvers_reach_one_kkt_point(seed):
    objectives = []
    for solver in SOLVERS:
        graph = random_graph(seed)
        solution = graph.solve(solver())
        assert solution.status == "optimal"
        assert kkt_error(graph.flatten(), solution.dual) < 1e-5
        objectives.append(solution.objective)
    assert objectives[0] == pytest.approx(objectives[1], rel=1e-6)


@settings(max_examples=150)
@given(st.integers(0, 10**6))
def test_degenerate_linear_programs_agree_with_highs(seed):
    """Every row passes through one integer point, which often lies on the variables' bounds too."""
    rng, graph = np.random.default_rng(seed), ModelGraph()
    point, costs = rng.integers(0, 3, 6), rng.integers(-2, 3, 6)
    matrix = rng.integers(-2, 3, (5, 6)) * (rng.random((5, 6)) < 0.5)
    equal, x = rng.random(5) < 0.4, []
    for index in range(3):
        node = graph.add_node(f"n{index}")
        node.x = pyo.Var(range(2), bounds=(0, 2))
        x += node.x.values()
    graph.set_objective(sum(costs * x))
    for row, is_equal in zip(matrix, equal, strict=True):
        if row.any():
            graph.link(sum(row * x) == row @ point if is_equal else sum(row * x) <= row @ point)
    levels = matrix @ point
    expected = linprog(costs, matrix[~equal], levels[~equal], matrix[equal], levels[equal], bounds=(0, 2)).fun
    assert graph.solve().objective == pytest.approx(expected, abs=1e-5)
