"""The same plant, stated in other units or with other stand-ins for "no bound", trains as well."""

from functools import cache

import numpy as np
import pytest

from graphopt import InfeasibleError, ModelError
from graphopt.control import Controller, ControlProblem, simulate, train


def cart(metre=1.0, newton=1.0, euro=1.0, force=None, speed=None, speeds=(-0.5, 0.5)):
    """A double integrator whose position, force and cost are measured in these units."""
    return ControlProblem(
        states={"p": None, "v": speed},
        inputs={"f": force},
        dynamics=lambda x, u: {"p": metre * x.v, "v": u.f / newton},
        stage_cost=lambda x, u: euro * ((x.p / metre) ** 2 + 0.1 * (u.f / newton) ** 2),
        initial={"p": (metre, metre), "v": speeds},
        dt=0.1,
        horizon=20,
    )


@cache
def plain_cost(speeds):
    return train(cart(speeds=speeds), hidden=4).cost


@pytest.mark.parametrize(
    "changes",
    [
        {"newton": 1e6},
        {"newton": 1e-6},
        {"metre": 1e-8},
        {"euro": 1e-9},
        {"euro": 1e9},
        {"force": (-1e20, 1e20)},
        {"force": (-1e7, None)},
        {"speed": (-1e9, 1e9)},
    ],
    ids=str,
)
def test_units_and_huge_bounds(changes, tmp_path):
    result = train(cart(**changes), hidden=4)
    assert result.status == "optimal"
    assert result.cost / changes.get("euro", 1) == pytest.approx(plain_cost((-0.5, 0.5)), rel=2e-3)
    result.controller.save(tmp_path / "c.json")
    assert simulate(cart(**changes), Controller.load(tmp_path / "c.json"), result.starts).cost == result.cost


def test_a_narrow_initial_range_does_not_set_the_scale():
    result = train(cart(force=(-9, 9), speed=(-5, 5), speeds=(-1e-8, 1e-8)), hidden=4)
    assert (result.status, result.cost) == ("optimal", pytest.approx(plain_cost((0, 0)), rel=2e-3))


def test_starts_beyond_the_initial_box_set_the_scale_and_must_keep_the_bounds():
    starts = cart().grid(81)
    assert train(cart(speeds=(0, 0)), 4, starts=starts).cost == pytest.approx(
        plain_cost((-0.5, 0.5)), rel=2e-3
    )
    with pytest.raises(ModelError, match=r"starts of v.*outside its bounds"):
        train(cart(speed=(-1, 1)), starts=[[1, 50]])


def test_a_tiny_state_is_not_feasible_just_by_being_tiny():
    problem = ControlProblem(
        {"c": (0, None)},
        {"feed": (0, 1e-10)},
        lambda x, u: {"c": u.feed - 1e-9},
        lambda x, u: (1e9 * u.feed) ** 2,
        initial={"c": (1e-9, 1e-9)},
        dt=0.5,
        horizon=4,
    )
    with pytest.raises(InfeasibleError, match="by 8e-10"):
        train(problem, hidden=1, terminal="none")
    # By default it stops short of that least excess, as soon as the start is known to be lost.
    with pytest.raises(InfeasibleError, match="No controller can save 1 start"):
        train(problem, hidden=1)


def test_an_input_under_abs_leaves_zero():
    problem = ControlProblem(
        {"x": (-2, 2)},
        {"u": (-3, 3)},
        lambda x, u: {"x": abs(u.u)},
        lambda x, u: (x.x - 1.5) ** 2,
        initial={"x": (-1, 1)},
        dt=0.1,
        horizon=20,
    )
    run = simulate(problem, train(problem, hidden=4, terminal="none").controller)
    # The best law closes 0.3 of the gap a step.
    gaps = np.maximum(0, 1.5 - run.states[0] - 0.3 * np.arange(1, 21))
    assert run.cost == pytest.approx((gaps**2).sum(axis=1).mean(), rel=2e-3)
    assert np.median(np.abs(run.states[-1] - 1.5)) < 0.01


def test_a_state_and_an_input_whose_bounds_are_equal():
    problem = ControlProblem(
        {"x": (-2, 2), "gain": (1, 1)},
        {"u": (-3, 3), "offset": (0.5, 0.5)},
        lambda x, u: {"x": x.gain * x.x + u.u + u.offset, "gain": 0},
        lambda x, u: x.x**2,
        initial={"x": (-1, 1)},
        dt=0.1,
        horizon=20,
    )
    phases = set()
    result = train(problem, hidden=3, callback=lambda progress: phases.add(progress.phase))
    run = simulate(problem, result.controller)
    assert result.status == "optimal" and "reduced" in phases
    assert (run.inputs[:, :, 1] == 0.5).all() and np.abs(run.states[-1, :, 0]).max() < 0.01


def test_a_plain_function_saturates_in_simulation():
    assert np.abs(simulate(cart(force=(-2, 2)), lambda x: -50 * x[:, 0]).inputs).max() == 2
