import pytest
from checks import kkt_error
from hypothesis import given, settings
from hypothesis import strategies as st
from known_problems import SOLVERS
from random_graphs import random_graph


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
