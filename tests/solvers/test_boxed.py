import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

from graphopt.solvers.convex import codes
from graphopt.solvers.convex.boxed import BoxedProblem, gradients, project


def problems(rng, count, n_rows, n):
    """Rows have any scale, one is repeated, and some bounds are absent or hold the aim exactly."""
    scales = 10 ** rng.uniform(-4, 4, (count, n_rows))
    rows = rng.normal(size=(count, n_rows, n)) * scales[..., None]
    limits = rng.normal(0.5, 1, (count, n_rows)) * scales
    rows[:, -1], limits[:, -1] = rows[:, 0], limits[:, 0]
    lower, upper = rng.choice([0, 0.3, 1, np.inf], (2, count, n), p=[0.1, 0.3, 0.3, 0.3])
    return BoxedProblem(rng.normal(size=(count, n)) * rng.integers(3), rows, limits, -lower - 0.01, upper)


@settings(max_examples=40)
@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 10**6))
def test_answers_meet_the_conditions_for_an_optimum_or_there_is_no_point(n_rows, n, seed):
    batch = problems(np.random.default_rng(seed), 4, n_rows, n)
    found, (points, multipliers, _) = project(batch)
    for code, d, y, aim, rows, limits, lower, upper in zip(found, points, multipliers, *batch, strict=True):
        lengths = np.linalg.norm(rows, axis=1)
        if code == codes.SOLVED:
            excess = (rows @ d - limits) / lengths
            assert d == pytest.approx(np.clip(aim - y @ rows, lower, upper), abs=1e-7)
            assert y.min() >= 0 and excess.max() < 1e-7 and abs(excess[y > 0]).max(initial=0) < 1e-7
        else:
            box = np.column_stack([lower, upper])
            assert code == codes.INFEASIBLE
            assert linprog(0 * aim, rows / lengths[:, None], limits / lengths, bounds=box).status == 2


def test_gradients_agree_with_differences():
    rng = np.random.default_rng(0)
    batch = problems(rng, 30, 5, 8)
    batch = batch._replace(
        aim=rng.normal(size=(30, 8)), rows=batch.rows[:, 1:].copy(), limits=batch.limits[:, 1:].copy()
    )
    (_, found), weights = project(batch), rng.normal(size=(30, 8))
    for name, gradient in gradients(batch.rows, found, weights)._asdict().items():
        values = getattr(batch, name)
        move = 1e-6 * np.nan_to_num(values, posinf=0, neginf=0) * rng.normal(size=values.shape)
        (solved, ahead), (_, behind) = (project(batch._replace(**{name: values + s * move})) for s in (1, -1))
        expected = np.vecdot(weights, ahead.d - behind.d)[solved == codes.SOLVED] / 2
        assert expected.any()
        assert (gradient * move).reshape(30, -1).sum(1)[solved == codes.SOLVED] == pytest.approx(
            expected, abs=1e-10
        )


def test_a_row_of_zeros_holds_or_not_and_nan_is_reported():
    rows, limits = np.array([[[0.0]], [[0.0]], [[np.nan]]]), np.array([[1.0], [-1.0], [1.0]])
    found, _ = project(BoxedProblem(np.ones((3, 1)), rows, limits, np.zeros((3, 1)), np.ones((3, 1))))
    assert found.tolist() == [codes.SOLVED, codes.INFEASIBLE, codes.NOT_FINITE]
