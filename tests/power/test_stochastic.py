"""The stochastic optimal power flow, against a closed form, the circuit's equations and CasADi."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from checks import run_python
from grids import check_physics, grid_tables, with_dc_line_and_curves
from typer.testing import CliRunner

from graphopt import ModelError
from graphopt.cli import app
from graphopt.power import OPF, read_case
from graphopt.power.network import PowerNetwork
from graphopt.power.stochastic import PowerScenarios, StochasticOPF, read_scenarios, sample_scenarios
from graphopt.power.stochastic.scenarios import arrays_of

PEERS = runpy.run_path(str(Path(__file__).parents[2] / "docs/benchmarks/opf_peers.py"))


@pytest.fixture(scope="module")
def plant(saved):
    """A lossless line from a generator at 10 $/MWh to a load, which has one at 50 and a wind farm."""
    bus = [[1, 3, 0, 0, 0, 0, 1, 1, 0, 1, 1, 1.1, 0.9], [2, 2, 100, 10, 0, 0, 1, 1, 0, 1, 1, 1.1, 0.9]]
    gen = [[site, 0, 0, 99, -99, 1, 100, 1, most, 0] for site, most in ((1, 200), (2, 100), (2, 0))]
    costs = [[2, 0, 0, 2, cost, 0] for cost in (10, 50, 0)]
    return saved({"bus": bus, "gen": gen, "branch": [[1, 2, 0, 0.1, 0, 0, 0, 0, 0, 0, 1]], "gencost": costs})


def test_the_schedule_and_its_value_are_those_worked_by_hand(plant):
    """The net load is 60 or 130 MW, and each generator can move 20 MW either way.

    The schedule for the mean has the first at 95 MW and the second at 0. The first then runs at 75 and 115.
    """
    scenarios = PowerScenarios([[0, 100], [0, 130]], available={3: [40, 0]}, names=["windy", "calm"])
    problem = StochasticOPF(plant, scenarios, ramp=[20, 20, 0], shed_price=1000)
    result = problem.solve()
    # Curtailing 30 MW of wind lets the first run at 90 and 130, for less than the second would cost.
    assert result.generators["Pg"].tolist() == pytest.approx([90, 0, 10, 130, 0, 0], abs=1e-4)
    assert result.schedule["Pg"].tolist() == pytest.approx([110, 0], abs=1e-4)
    assert result.scenarios["cost"].tolist() == pytest.approx([900, 1300], abs=1e-2)
    assert result.objective == pytest.approx(1100, abs=1e-2)
    assert result.buses["price"].tolist() == pytest.approx([0, 0, 20, 20], abs=1e-3)
    table = problem.assess(result, PowerScenarios([[0, 140]], available={3: [0]}))
    mean_value = (750 + (1150 + 15 * 50)) / 2
    assert table["cost"].tolist() == pytest.approx([1100, mean_value, 1800, 1150 + 1000 + 5000], abs=0.05)
    assert table["extra_cost"]["seen", "mean_value"] == pytest.approx(mean_value - 1100, abs=0.05)
    assert table["shed"].tolist() == pytest.approx([0, 0, 0, 5], abs=1e-4)
    dropped = problem.evaluate({2: 0, 1: 130}).scenarios["dropped"]
    assert dropped.tolist() == pytest.approx([10, 0], abs=1e-4)


def test_each_scenario_obeys_the_circuit_and_the_ramps(saved):
    tables = with_dc_line_and_curves(grid_tables(12, 1))
    network = PowerNetwork(case := read_case(saved(tables)))
    scenarios = sample_scenarios(network, 5, 0.4, renewables=[2])
    result = StochasticOPF(case, scenarios, ramp=0.01, shed_price=35).solve()
    assert result.scenarios["shed"].max() > 1 and 2 not in result.schedule.index
    assert result.objective == pytest.approx(result.scenarios["cost"].mean(), rel=1e-7)
    for row, name in enumerate(result.scenarios.index):
        own = SimpleNamespace(**{key: table.loc[name] for key, table in list(result.tables().items())[2:]})
        served = 1 - own.buses["shed"].to_numpy() / scenarios.Pd[row]
        tables["bus"][:, 2], tables["bus"][:, 3] = served * scenarios.Pd[row], served * scenarios.Qd[row]
        check_physics(tables, own)
        moves = (own.generators["Pg"] - result.schedule["Pg"]).dropna()
        beyond = (moves.abs() - result.schedule["ramp"]).clip(lower=0)
        assert beyond.sum() == pytest.approx(result.scenarios["dropped"][name], abs=1e-3)
        assert own.generators["Pg"][2] < scenarios.available[2][row] + 1e-5


def test_the_optimum_is_that_of_casadi_and_free_ramps_give_separate_optima(saved):
    opf = OPF(path := saved(grid_tables(14, 0)))
    scenarios = sample_scenarios(opf.network, 4, 0.3)
    problem = StochasticOPF(path, scenarios, ramp=0.02)
    expected = PEERS["stochastic_with_casadi"](path, scenarios, problem.ramps, problem.shed_price)
    assert problem.solve().objective == pytest.approx(expected, rel=1e-5)
    costs = []
    for loads in zip(scenarios.Pd, scenarios.Qd, strict=True):
        opf.set_loads(*loads)
        costs.append(opf.solve().objective)
    assert StochasticOPF(path, scenarios, ramp=1).solve().scenarios["cost"].tolist() == pytest.approx(
        costs, 1e-6
    )
    assert np.mean(costs) < 0.999 * expected


def test_no_ramp_at_all_and_no_generator_to_schedule(plant, tmp_path):
    """The files give no loads, so the case's 100 MW hold."""
    (path := tmp_path / "a.csv").write_text("Pmax_3\n40\n10\n")
    assert StochasticOPF(plant, path, ramp=0).solve().objective == pytest.approx(900, abs=0.01)
    path.write_text("Pmax_1,Pmax_2,Pmax_3\n50,100,40\n200,0,0\n")
    result = StochasticOPF(plant, path).solve()
    assert result.schedule.empty and result.scenarios["cost"].tolist() == pytest.approx(
        [1000, 1000], abs=0.01
    )


def test_ramps_come_from_the_case(saved):
    tables = grid_tables(9, 0)
    rates = [[0.1, 0, 0], [9, 2, 0], [9, 9, 7], [0, 0, 0]]
    tables["gen"] = np.hstack([tables["gen"], np.zeros((4, 6)), rates])
    problem = StochasticOPF(saved(tables), PowerScenarios(tables["bus"][None, :, 2]))
    assert problem.ramps.tolist() == pytest.approx([3, 6, 7, tables["gen"][3, 8] / 10])


def test_unseen_scenarios_are_drawn_with_the_same_moments(plant):
    loads = np.random.default_rng(0).multivariate_normal([50, 100], [[4, 3], [3, 9]], 400)
    seen = arrays_of(PowerScenarios(loads), PowerNetwork(read_case(plant)))
    drawn = seen.alike(4000, 0).Pd
    assert drawn.mean(axis=0) == pytest.approx(loads.mean(axis=0), abs=0.15)
    assert np.cov(drawn.T) == pytest.approx(np.cov(loads.T), rel=0.1)


WIDE = "scenario,probability,Pd_2,Pmax_3\nwindy,0.25,100,40\ncalm,0.75,130,0\n"


@pytest.mark.parametrize(
    "text",
    [
        WIDE,
        "scenario;Pd_2 (kW);gen 3 (kW);Probability (%)\nwindy;100000;40000;25\ncalm;130000;0;75\n",
        "scenario,bus,Pd,weight,Pmax_3\nwindy,1,0,1,40\ncalm,2,130,3,0\nwindy,2,100,1,40\ncalm,1,0,3,0\n",
    ],
)
def test_each_form_of_a_file_gives_the_same_scenarios(plant, tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    found = read_scenarios(tmp_path / "a.csv", PowerNetwork(read_case(plant)))
    assert (found.names, list(found.available)) == (["windy", "calm"], [3])
    numbers = [*found.Pd[:, 1], *found.Qd[:, 1], *found.available[3], *found.probabilities]
    assert numbers == pytest.approx([100, 130, 10, 13, 40, 0, 0.25, 0.75])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (WIDE.replace("0.75", "0.5"), "add up to 0.75"),
        (WIDE.replace("Pmax_3", "Pmax_4"), "no generator 4"),
        (WIDE.replace("Pmax_3", "wind_3"), "'wind_3' is not"),
        (WIDE.replace(",40", ",-40"), "negative in the scenario windy"),
        ("scenario,bus,Pd,Pmax_3\na,1,0,40\na,2,90,30\n", "line 3: 'Pmax_3' differs"),
    ],
)
def test_a_faulty_file_is_refused(plant, tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ModelError, match=rf"a\.csv.*{cause}"):
        StochasticOPF(plant, tmp_path / "a.csv")


def test_labelled_data_goes_by_its_labels_and_bad_arguments_are_named(plant):
    loads = pd.DataFrame({2: [100, 130], 1: [0, 0]}, ["windy", "calm"])
    given = PowerScenarios(
        loads, None, {3: pd.Series({"calm": 0, "windy": 40})}, {"calm": 0.75, "windy": 0.25}
    )
    found = arrays_of(given, PowerNetwork(read_case(plant)))
    assert (found.names.tolist(), found.Pd.tolist()) == (["windy", "calm"], [[0, 100], [0, 130]])
    assert (found.available[3].tolist(), found.probabilities.tolist()) == ([40, 0], [0.25, 0.75])
    for cause, call in {
        "a row for each scenario": lambda: StochasticOPF(plant, PowerScenarios([0, 100])),
        "share of each": lambda: StochasticOPF(plant, given, ramp=20),
        "price of shedding": lambda: StochasticOPF(plant, given, shed_price=0),
        "must be 2 finite": lambda: StochasticOPF(plant, given).evaluate([1]),
        "renewable generators": lambda: StochasticOPF(plant, given).evaluate([1, 1], PowerScenarios(loads)),
    }.items():
        with pytest.raises(ModelError, match=cause):
            call()


def test_the_command_gives_the_same_on_two_ranks(plant, tmp_path):
    (tmp_path / "a.csv").write_text(WIDE)
    arguments = ["opf", str(plant), "--scenarios", str(tmp_path / "a.csv"), "--json"]
    alone = json.loads(CliRunner().invoke(app, [*arguments, "--out", str(tmp_path)]).stdout)
    assert alone["objective"] == pytest.approx(0.25 * 900 + 0.75 * 1300, abs=0.01)
    assert alone["value_of_stochastic_solution"] > 0 and len(pd.read_csv(tmp_path / "assessment.csv")) == 4
    ran = run_python("-m", "graphopt", *arguments, ranks=2)
    assert ran.returncode == 0, ran.stderr
    for key in "objective", "value_of_stochastic_solution", "unseen_cost":
        assert json.loads(ran.stdout)[key] == pytest.approx(alone[key], rel=1e-4)
    assert "On unseen scenarios" in CliRunner().invoke(app, ["opf", str(plant), "--samples", "3"]).stdout
    assert CliRunner().invoke(app, [*arguments, "--samples", "3"]).exit_code == 2
