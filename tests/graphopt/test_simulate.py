"""What `simulate` accepts from a user's function, and the counts of starts."""

import numpy as np
import pytest

from graphopt import ModelError
from graphopt.control import ControlProblem, simulate

PROBLEM = ControlProblem(
    states={"a": (-9, 9)},
    inputs={"u": (-9, 9), "v": (-9, 9)},
    dynamics=lambda x, u: {"a": u.u - 2 * u.v},
    stage_cost=lambda x, u: x.a**2,
    integrator="discrete",
    horizon=1,
)
STARTS = [[1.0], [2.0], [3.0]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x, r"inputs u, v .* shape \(3, 2\), and it returned the shape \(3, 1\)"),
        (lambda x: [x[:, 0], -x[:, 0]], r"returned the shape \(2, 3\)"),
        (lambda x: [0.0, 1.0], r"returned the shape \(2,\)"),
        (lambda x: None, "returned None"),
        (lambda x: "up", "not an array of numbers"),
    ],
)
def test_inputs_of_the_wrong_shape_are_refused_and_never_spread_or_reordered(function, message):
    with pytest.raises(ModelError, match=message):
        simulate(PROBLEM, function, STARTS)


def test_an_axis_of_length_one_may_be_left_out():
    assert simulate(PROBLEM, lambda x: [1.0, 3.0], STARTS[:1]).states[1].tolist() == [[-5]]
    assert simulate(PROBLEM, lambda x: np.hstack([x, -x]), STARTS).states[1, :, 0] == pytest.approx([3, 6, 9])


def test_a_count_of_starts_must_be_whole():
    with pytest.raises(ModelError, match=r"cannot have 2\.5"):
        PROBLEM.grid(2.5)
    with pytest.raises(ModelError, match=r"not 2\.5"):
        PROBLEM.sample(2.5)
