import pytest
from known_problems import PROBLEMS, SOLVERS


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("build", PROBLEMS)
def test_known_optimum(build, solver):
    known = build()
    solution = known.graph.solve(solver())
    assert solution.status == "optimal"
    assert solution.objective == pytest.approx(known.objective, rel=known.tolerance)
    assert solution.violation <= 1e-5
    for item, value in known.values:
        assert solution.value(item) == pytest.approx(value, rel=1e-5)
    for item, dual in known.duals:
        assert solution.dual(item) == pytest.approx(dual, rel=1e-5)
