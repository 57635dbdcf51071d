"""Proofs that lead through a basin. The search for violations is off throughout."""

import numpy as np
import pyomo.environ as pyo
import pytest
from plants import constant_controller

from graphopt.control import Controller, ControlProblem, simulate
from graphopt.control.verification.branching import Branching
from graphopt.control.verification.budget import Budget
from graphopt.control.verification.claims import Claim
from graphopt.control.verification.closed_loop import ClosedLoop
from graphopt.control.verification.descent import Basin, ways_through_basins
from graphopt.control.verification.enclosure import Zonotopes
from graphopt.control.verification.settling import Settling
from graphopt.control.verification.tube import Tube

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def spiral(gain, unit=1.0, inputs=None, **changes):
    """Each step turns (a, b) by half a radian about (rest, 0), and multiplies it by gain(a, b)."""

    def dynamics(x, u, *p):
        rest = p[0].rest if p else 0.0
        a = x.a / unit - rest
        cosine, sine = (gain(a, x.b) * value for value in (float(np.cos(0.5)), float(np.sin(0.5))))
        return {"a": unit * (rest + cosine * a + sine * x.b), "b": cosine * x.b - sine * a + 0.1 * u.u}

    return ControlProblem(
        {"a": (-2 * unit, 2 * unit), "b": (-2, 2)},
        inputs or {"u": (-1, 1)},
        dynamics,
        lambda x, u, *p: x.b**2,
        initial={"a": (-unit, unit), "b": (-1, 1)},
        horizon=10,
        integrator="discrete",
        **changes,
    )


def tube_to_the_tail(problem, controller, patience=40):
    loop = ClosedLoop(problem, controller)
    claim = Claim.over_the_horizon(problem, controller).lasting(5 * patience)
    return Tube(claim, loop, Settling.find(loop, Budget()), patience=patience)


def test_a_basin_makes_a_proof_smaller_for_an_undamped_plant_with_a_saturated_input():
    problem = spiral(lambda a, b: 1.0, inputs={"u": (-0.15, 0.15)})
    tube = tube_to_the_tail(problem, Controller(problem.ports, [([[0, -100]], [0])]), 150)
    basin, direct = Budget(), Budget()
    assert all(Branching(part, basin).run().upper <= 0 for part in next(ways_through_basins(tube, Budget())))
    assert Branching(tube, direct).run().upper <= 0 and direct.work_spent > 2 * basin.work_spent


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", ["cycle", "spike"])
def test_nothing_is_proved_through_a_basin_that_hides_a_fault(fault, seed):
    rng = np.random.default_rng(seed)
    radius, width, unit = float(rng.uniform(0.2, 0.6)), 1e-6, 10.0 ** int(rng.integers(-4, 5))

    def way(height):
        """Within a thin ring runs are held for ever, or from a small spot on it they are thrown out."""

        def gain(a, b):
            distance = (a**2 + b**2 - radius**2) ** 2 if fault == "cycle" else (a - radius) ** 2 + b**2
            return 0.9 + height * pyo.exp(-distance / width**2)

        problem = spiral(gain, unit)
        controller = constant_controller(problem, 0)
        tubes = next(ways_through_basins(tube_to_the_tail(problem, controller), Budget()))
        run = simulate(problem, controller, [[radius * unit, 0]], 100)
        return max(Branching(tube, Budget(0.1)).run().upper for tube in tubes), run

    upper, run = way(0.1 if fault == "cycle" else 20.0)
    assert upper > 0 and (run.violation > 0 or np.hypot(*run.states[5, 0] / [unit, 1]) > 0.99 * radius)
    assert way(1e-3)[0] <= 0


def test_a_basins_coordinates_hold_every_point_and_bound_its_norm():
    problem, rng = spiral(lambda a, b: 0.8, 1e3, parameters={"rest": (-0.2, 0.3)}), np.random.default_rng(0)
    settling = Settling.find(ClosedLoop(problem, constant_controller(problem, 0)), Budget())
    basin = Basin(settling, rng.normal(size=(2, 2)) * [[1e3], [1]])
    lower = rng.uniform([-1, -1, -0.2], [1, 1, 0.2], (50, 3))
    widths = rng.uniform(0, [0.5, 0.5, 0.1], (50, 3))
    boxes = Zonotopes.box(lower, lower + widths, range(3))
    sets = settling.displaced(boxes.entries(slice(2)).mapped(basin.axes), boxes.entries([2]))
    corners = lower + widths * rng.integers(2, size=(60, 50, 3))
    states = corners[..., :2] @ basin.axes.T + corners[..., 2:] * [1e3, 0]
    assert ((sets.lower[:, :2] <= states + 1e-9) & (states - 1e-9 <= sets.upper[:, :2])).all()
    assert basin.norms(sets) == pytest.approx(np.linalg.norm(corners[..., :2], axis=2).max(axis=0), rel=1e-6)
