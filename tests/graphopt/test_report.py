"""Units, and the pictures and tables of a report."""

import pickle
from dataclasses import replace
from html import escape

import numpy as np
import pytest
from matplotlib import rc_context

from graphopt import ModelError
from graphopt.control import Controller, ControlProblem, changes_since, local_law, simulate, verify
from graphopt.control.model.lqr import derived, settling_law
from graphopt.control.observers.full_state import full_state_problem
from graphopt.control.policy.export.c import c_files
from graphopt.control.report import ControllerReport, figures, page

# A formula that Matplotlib could not parse, and a tag.
ODD_UNIT = r"$\nope$<b>"


def tank(**changes):
    """Left alone, its level rises by 0.1 a step, and by up to 0.05 more with the rain."""
    statement = {
        "states": {"level": (None, 2)},
        "inputs": {"drain": (0, 1)},
        "dynamics": lambda x, u, p: {"level": 0.99 * x.level + 0.11 - u.drain + p.rain},
        "stage_cost": lambda x, u, p: x.level**2,
        "noise": {"rain": (-0.05, 0.05)},
        "measurements": lambda x, p: {"gauge": 100 * x.level},
        "move_penalty": {"drain": 1},
        "initial": {"level": (0, 1)},
        "integrator": "discrete",
        "dt": 5,
        "horizon": 3,
        "units": {"level": "m", "gauge": "cm", "drain": ODD_UNIT},
        "time_unit": "min",
    }
    return ControlProblem(**statement | changes)


@pytest.fixture(scope="module")
def report():
    problem = tank()
    shut = Controller(problem.sensed_ports, [([[0, 0]], [-20])])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "_MOST_NMPC_WORK", 0.1)
        return ControllerReport(problem, shut, verify(problem, shut), "tank")


def test_every_picture_has_a_legend_and_axes_with_units(report):
    with rc_context(figures.STYLE):
        drawn = report._figures()
    labels = {
        name: [(panel.get_xlabel(), panel.get_ylabel()) for panel in figure.axes]
        for name, figure in drawn.items()
    }
    over_time = [("time (min)", "level (m)"), ("time (min)", f"drain ({ODD_UNIT})")]
    assert labels == {
        "trajectories": over_time,
        "worst": over_time,
        "margins": [("time (min)", "% of the limit's scale")],
        "settling": [("time (min)", "% of the state's scale"), ("real part", "imaginary part")],
        # The second is the colour bar, which stands for a legend.
        "policy": [("gauge (cm)", f"previous drain ({ODD_UNIT})"), ("", f"drain ({ODD_UNIT})")],
    }
    legends = {
        name: [text.get_text() for legend in figure.legends for text in legend.get_texts()]
        for name, figure in drawn.items()
    }
    assert legends["trajectories"][2:] == ["controller, start 3", "NMPC, same start", "test starts", "bound"]
    assert legends["margins"] == ["the upper bound of level", "no room"]
    assert "state level" in legends["settling"] and legends["worst"] == ["controller", "bound"]


def test_the_page_shows_units_as_text(report):
    html = report.html().decode()
    assert "<b>" not in html and f"drain ({escape(ODD_UNIT)})" in html
    assert "<td>5 min</td>" in html and "level = 1 m, " in html


def test_the_worst_case_is_drawn_up_to_a_violation_after_the_horizon(report):
    witness = report.verdict.witness
    assert report.verdict.status == "violated" and witness.step > report.problem.horizon
    assert report.worst.excesses[witness.step - 1].max() == pytest.approx(witness.excess)


def test_the_worst_case_is_drawn_under_the_noise_of_its_witness(report):
    witness = report.verdict.witness._replace(step=3, noise={"rain": np.array([0.05, -0.05, 0.02])})
    other = ControllerReport.__new__(ControllerReport)
    other.problem, other.controller = report.problem, report.controller
    other.verdict = replace(report.verdict, witness=witness)
    assert other.worst.signals[:, 0, 0].tolist() == [0.05, -0.05, 0.02]


def test_units_change_no_number_and_no_fingerprint(report):
    plain = tank(units={}, time_unit=None)
    assert changes_since(report.verdict.record, plain) == []
    assert simulate(plain, report.controller).costs.tolist() == report.test.costs.tolist()
    assert plain.start_box.describe([1, 0.5, 0]) == "level = 1, previous drain = 0.5, rain = 0"
    assert pickle.loads(pickle.dumps(tank().labels)).axis("gauge") == "gauge (cm)"
    # Training for an observer drops the measurements, and must drop their units too.
    assert full_state_problem(tank(), 0.0).measurements is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"units": {"levle": "m"}}, "units names 'levle'.* level, drain, rain, gauge"),
        ({"units": ["m"]}, "units must be a dictionary"),
        ({"units": {"level": 0.01}}, r"units\['level'\] must be a line of text"),
        ({"units": {"level": "m\n"}}, "must be a line of text"),
        ({"time_unit": "s" * 10**6}, "time_unit must be .* at most 40 characters"),
    ],
)
def test_bad_units_are_refused(changes, message):
    with pytest.raises(ModelError, match=message):
        tank(**changes)


def test_the_c_header_tells_starts_from_signals_and_words_a_missing_bound(report):
    controller = report.controller.with_verdict(report.verdict)
    header = c_files(controller, "tank", allow_violated=True)["tank.h"].decode()
    for line in (
        "Bounds of level: at most 2.0",
        "Starts of previous drain: 0.0 to 1.0",
        "Range of rain: -0.05",
    ):
        assert line in header


def test_a_plant_with_signals_that_cannot_be_stabilised_is_named():
    problem = ControlProblem(
        states={"x": (-1, 1)},
        inputs={"u": (-1, 1)},
        dynamics=lambda x, u, p: {"x": p.rate * x.x},
        stage_cost=lambda x, u, p: x.x**2 + u.u**2,
        parameters={"rate": 1.0},
        units={"x": "m"},
        dt=0.1,
        horizon=5,
    )
    with pytest.raises(ModelError, match=r"its inputs can stabilise at the steady state, x = \S+ m$"):
        local_law(problem)
    assert settling_law(derived(problem)) is None
