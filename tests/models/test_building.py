"""The building study, against ODE solutions, SciPy's solvers and hand-made files."""

from dataclasses import astuple, replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.optimize import linprog, nnls
from typer.testing import CliRunner

from graphopt import ModelError
from graphopt.models.building import __main__ as command
from graphopt.models.building import policy as policies
from graphopt.models.building.bound import least_energy
from graphopt.models.building.first_order import FirstOrder, fit_first_order, published_first_order
from graphopt.models.building.identification import fit_plant, free_run_errors, plant_errors
from graphopt.models.building.limits import Limits
from graphopt.models.building.planning import Planner
from graphopt.models.building.plant import Plant
from graphopt.models.building.policy import train_policy
from graphopt.models.building.records import Record, read_logs, read_weather
from graphopt.models.building.simulation import Run, Season
from graphopt.models.building.synthetic import OFFICE, synthetic_logs
from graphopt.models.building.thermostat import Thermostat, tune_thermostat

LIMITS = Limits()
LOGS = synthetic_logs(days=10)
SHORT = Season(OFFICE, Record("short", LOGS.table.iloc[:192]), LIMITS)
MODEL = FirstOrder(0.95, 0.3, {"outdoor": 0.012}, 0.9)
PLANNER = Planner(MODEL, SHORT)


def saved(table, path):
    table.rename_axis("time").to_csv(path)
    return path


def reading_at(step, indoor):
    _, reading = SHORT.start(torch.tensor([step]))
    return reading._replace(indoor=torch.tensor([indoor], dtype=torch.float64))


def predicted(step, indoor, plan):
    path = []
    for action, outdoor in zip(plan, LOGS["outdoor"][step:], strict=False):
        path.append(indoor := 0.95 * indoor + 0.3 * action + 0.012 * outdoor + 0.9)
    return np.array(path)


def band_rows(step, indoor):
    """G and h, with Gu ≤ h for the plans that keep the band."""
    unheated = predicted(step, indoor, np.zeros(12))
    effect = np.column_stack([predicted(step, indoor, unit) - unheated for unit in np.eye(12)])
    occupied = LOGS["occupancy"][step + 1 : step + 13] > 0
    room = [unheated - np.where(occupied, 21.9, 18.7), np.where(occupied, 25.5, 28.7) - unheated]
    return np.vstack([-effect, effect, np.eye(12), -np.eye(12)]), np.r_[*room, np.ones(12), np.zeros(12)]


def test_a_run_follows_the_heat_balances():
    actions = np.random.default_rng(0).choice([0, 0.1, 0.3, 1], len(SHORT))
    run = SHORT.run(lambda reading: torch.tensor(actions)[reading.step])

    def rates(_, x, heat, outdoor, diffuse, direct, occupied):
        air, radiators, structure = x
        given_off, stored = 5 * (radiators - air), 12 * (air - structure)
        gains = 0.02 * diffuse + 0.005 * direct + 4 * occupied + 0.5
        return [
            (given_off - stored - 0.7 * (air - outdoor) + gains) / 6,
            (heat - given_off) / 2,
            (stored - 0.2 * (structure - outdoor) + 0.01 * diffuse + 0.005 * direct) / 45,
        ]

    x, energy, indoor = np.full(3, 21.9), 0, []
    for action, drivers in zip(actions, SHORT.record.drivers, strict=True):
        heat = 1.3 * max(0, 20 + 45 * action - max(x[1], 20))
        x = solve_ivp(rates, (0, 0.25), x, args=(heat, *drivers), rtol=1e-9).y[:, -1]
        energy += heat / 4
        indoor.append(x[0])
    occupied = LOGS["occupancy"][1:193] > 0
    cold = np.maximum(np.where(occupied, 21.9, 18.7) - indoor, 0).sum() / 4
    warm = np.maximum(indoor - np.where(occupied, 25.5, 28.7), 0).sum() / 4
    assert run.indoor == pytest.approx(indoor, abs=1e-5)
    assert cold > 0
    assert (run.energy, run.too_cold, run.too_warm) == pytest.approx((energy, cold, warm), abs=1e-3)


@settings(max_examples=30)
@given(st.lists(st.floats(-3, 3), min_size=14, max_size=14))
def test_any_plant_is_stable_and_heat_never_cools_it(logarithms):
    dynamics = Plant(*astuple(OFFICE) * np.exp(logarithms)).dynamics(SHORT.record, 20)
    assert abs(np.linalg.eigvals(dynamics.transition)).max() < 1
    assert dynamics.transition.min() > -1e-14 and dynamics.heating.min() > 0


@pytest.mark.parametrize("scale", [0.05, 1])
def test_the_fit_finds_the_plant_behind_logs_with_a_gap(scale):
    truth = Plant(*scale * np.array(astuple(OFFICE)))
    table = synthetic_logs(10, 0, truth).table
    plant = fit_plant(Record("gapped", table.drop(table.index[400:500])), LIMITS)
    assert plant.time_constants == pytest.approx(truth.time_constants, rel=0.15)
    assert plant.water_radiators == pytest.approx(truth.water_radiators, rel=0.03)
    held_out = synthetic_logs(5, 1, truth)
    # The sensor's noise is 0.03 K.
    assert all(0.02 < error < 0.06 for error in plant_errors(plant, held_out, LIMITS, [1, 12, 96]))
    assert abs(free_run_errors(plant, held_out, LIMITS)[1]) < 0.01


def test_a_fit_without_a_heat_meter_still_predicts_the_room():
    plant = fit_plant(Record("no meter", LOGS.table.drop(columns="heat")), LIMITS)
    assert plant_errors(plant, synthetic_logs(5, 1), LIMITS, [96])[0] < 0.06


def test_the_first_order_fit_finds_a_first_order_building():
    table = LOGS.table[["outdoor", "occupancy", "supply"]]
    indoor = np.r_[21, predicted(0, 21, (table["supply"] - 20) / 45)[:-1]]
    logs = Record("first order", table.assign(indoor=indoor))
    model = fit_first_order(logs, LIMITS)
    found = model.decay, model.gain, model.effects["outdoor"], model.effects["occupancy"], model.constant
    assert found == pytest.approx((0.95, 0.3, 0.012, 0, 0.9), abs=1e-3)
    # An error of 0.1 K in each step adds up as a geometric series.
    errors = replace(MODEL, constant=1.0).errors(logs, LIMITS, [1, 12])
    assert errors == pytest.approx([0.1, 0.1 * (1 - 0.95**12) / 0.05])


def test_the_published_model_matches_its_scaled_form():
    names = "outdoor", "humidity", "wind_speed", "wind_direction", "diffuse", "direct", "occupancy"
    midpoints = dict(zip(names, [4.65, 58.5, 11.55, 180, 194.5, 452.5, 0.5], strict=True))
    model = published_first_order()
    drift = model.drift(Record("middle", pd.DataFrame(midpoints, index=SHORT.record.times)))[0]
    scaled = 0.5 * (0.934899 + 0.024423 + 0.048153949)
    assert model.decay * 22.2345 + model.gain / 2 + drift == pytest.approx(16.44 + 11.589 * scaled)


@settings(max_examples=60)
@given(st.integers(0, 170), st.floats(22, 25), st.lists(st.floats(-1, 2), min_size=12, max_size=12))
def test_the_projection_is_the_nearest_plan_in_the_band(step, indoor, proposal):
    plan = PLANNER.project(torch.tensor([proposal], dtype=torch.float64), reading_at(step, indoor))[0].numpy()
    rows, room = band_rows(step, indoor)
    assert (rows @ plan <= room + 1e-7).all()
    # The move must be a non-negative mix of the active constraints' normals.
    normals = np.vstack([np.zeros(12), rows[rows @ plan > room - 1e-7]])
    assert nnls(normals.T, proposal - plan)[1] < 1e-6


@pytest.mark.parametrize(("indoor", "action"), [(10, 1), (40, 0)])
def test_a_band_out_of_reach_gives_the_plan_that_comes_closest(indoor, action):
    plan = PLANNER.project(torch.full((1, 12), 1.0 - action, dtype=torch.float64), reading_at(40, indoor))
    assert plan[0].tolist() == pytest.approx([action] * 12, abs=1e-7)


@settings(max_examples=20)
@given(st.integers(0, 170), st.floats(22, 24))
def test_mpc_plans_the_least_heating(step, indoor):
    zero = torch.zeros(1, dtype=torch.float64)
    plan = PLANNER.cheapest(reading_at(step, indoor), zero, zero)
    assert float(plan.sum()) == pytest.approx(linprog(np.ones(12), *band_rows(step, indoor)).fun, abs=1e-6)


def test_the_tuned_thermostat_beats_its_neighbours_but_not_the_bound():
    def cost(thermostat):
        run = SHORT.run(thermostat.controller(SHORT))
        return run.energy + 50 * run.discomfort

    tuned = tune_thermostat(SHORT, 50)
    changes = {"set_point": 0.1, "setback": 0.3, "lead": 2, "gain": tuned.gain / 3}
    others = [
        replace(tuned, **{name: getattr(tuned, name) + sign * change})
        for name, change in changes.items()
        for sign in (-1, 1)
    ]
    assert cost(tuned) <= min(map(cost, [*others, Thermostat(22.2, 19, 12, 3)])) * (1 + 1e-4)
    run = SHORT.run(tuned.controller(SHORT))
    assert 0.85 * run.energy < least_energy(SHORT, run.discomfort) < run.energy


def test_the_bound_is_the_steady_loss_when_nothing_changes():
    # Without gains, and with a structure that touches only the air, holding 21.9 °C takes 0.7 kW/K × 20 K.
    plant = replace(OFFICE, occupants=1e-9, base_load=1e-9, structure_outdoors=1e-9)
    record = Record("steady", pd.DataFrame({"outdoor": 1.9, "occupancy": 1.0}, index=SHORT.record.times))
    assert least_energy(Season(plant, record, LIMITS), 0.2) == pytest.approx(0.7 * 20 * 48, rel=0.015)


def test_a_limit_on_the_cold_alone_raises_the_bound():
    # This plant is never too warm, so all its discomfort is cold.
    assert (
        least_energy(SHORT, 3) < least_energy(SHORT, 3, too_cold=1) == pytest.approx(least_energy(SHORT, 1))
    )


def test_a_tolerance_widens_the_band_at_each_lead():
    tolerance, zero = np.linspace(0.1, 0.4, 12), torch.zeros(1, 12, dtype=torch.float64)
    plan = Planner(MODEL, SHORT, tolerance).project(zero, reading_at(40, 22))[0].numpy()
    assert (predicted(40, 22, plan) + tolerance).min() == pytest.approx(21.9)


def test_the_windows_gradients_settle_on_that_of_the_whole_season(monkeypatch):
    # This light building soon forgets its start, so the second lap of a season stands for an endless cycle.
    plant = replace(OFFICE, structure_capacity=1, air_capacity=2)
    season = Season(plant, SHORT.record, LIMITS)
    monkeypatch.setattr(policies, "LEARNING_RATE", 0.0)
    monkeypatch.setattr(policies, "FEEDBACK", 0.3)
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_: None)
    policy = train_policy(MODEL, season, 10, updates=8, tolerance=50)
    bias = policy.network[-1].bias
    found = float(bias.grad[0])

    def cost(shift):
        with torch.no_grad():
            bias[0] += shift
            act, total = policy.controller(season, projected=False), 0
            temperatures, reading = season.start(torch.tensor([0]))
            for step in range(2 * len(season)):
                temperatures, reading, heat, outside = season.advance(temperatures, reading, act(reading))
                total += (step >= len(season)) * float(heat + 10 * outside.abs())
            bias[0] -= shift
        return total / season.full_power

    assert found == pytest.approx((cost(1e-5) - cost(-1e-5)) / 2e-5, rel=0.01)


def test_training_lowers_the_cost_and_the_projection_protects_an_untrained_policy(monkeypatch):
    # With its feedback, even an untrained policy is close to the bound.
    monkeypatch.setattr(policies, "FEEDBACK", 0.0)
    model, price = fit_first_order(LOGS, LIMITS), SHORT.full_power
    before, after = (
        SHORT.run(train_policy(model, SHORT, price, updates=updates).controller(SHORT)) for updates in (0, 10)
    )
    assert after.energy + price * after.discomfort < 0.9 * (before.energy + price * before.discomfort)

    idle = train_policy(model, SHORT, price, updates=0)
    torch.nn.init.constant_(idle.network[-1].bias, -20)
    alone, projected = (SHORT.run(idle.controller(SHORT, projected=p)) for p in (False, True))
    assert projected.too_cold < 0.2 * alone.too_cold


def test_the_price_of_discomfort_follows_the_comfort_to_match(monkeypatch):
    monkeypatch.setattr(policies, "PRICE_RATE", 2.0)
    model, idle = fit_first_order(LOGS, LIMITS), np.zeros(len(SHORT))
    strict, lax = (
        SHORT.run(
            train_policy(
                model, SHORT, SHORT.full_power / 20, updates=6, tolerance=50, as_comfortable_as=run
            ).controller(SHORT, projected=False)
        )
        for run in (Run(idle, idle, idle, idle - cold) for cold in (0, 50))
    )
    assert strict.too_cold < lax.too_cold and strict.energy > lax.energy


def test_hourly_logs_are_filled_and_a_long_gap_is_left_out(tmp_path):
    hours = np.arange(100.0)
    columns = {"Outdoor Temp.": hours / 10, "Occupancy Flag": hours % 2, "Indoor Air Temp.": 20 + hours / 100}
    columns |= {"HW Supply Setpoint": 20 + hours, "Heating Demand": hours}
    table = pd.DataFrame(columns, index=pd.date_range("2020-01-01", periods=100, freq="h"))
    logs = read_logs(saved(table.drop(table.index[60:69]), tmp_path / "logs.csv"))
    assert logs["outdoor"][:6] == pytest.approx(np.arange(6) / 40)
    assert logs["indoor"][:6] == pytest.approx(20 + np.arange(6) / 400)
    assert logs["supply"][:6].tolist() == [20, 20, 20, 20, 21, 21]
    assert logs["occupancy"][:6].tolist() == [0, 0, 0, 0, 1, 1]
    assert logs["heat"][:6].tolist() == [1, 1, 1, 1, 2, 2]
    assert logs.steps_left_out == 39
    assert [len(stretch) for stretch in logs.stretches()] == [59 * 4 + 1]


def test_fine_logs_are_averaged(tmp_path):
    times = pd.date_range("2020-01-01", periods=600, freq="5min")
    ramp = np.arange(600) / 100
    table = pd.DataFrame(
        dict.fromkeys(["outdoor", "occupancy", "indoor", "supply", "heat"], ramp), index=times
    )
    second = read_logs(saved(table, tmp_path / "logs.csv")).table.iloc[1]
    assert second[["indoor", "supply", "heat", "occupancy"]].tolist() == pytest.approx([0.03, 0.04, 0.05, 1])


def test_weather_alone_takes_the_usual_week_of_the_logs(tmp_path):
    table = LOGS.table[["outdoor", "diffuse", "direct"]].shift(3, "D")
    weather = read_weather(saved(table, tmp_path / "weather.csv"), LOGS)
    times = weather.times
    assert (weather["occupancy"] == (times.day_of_week < 5) & (times.hour >= 8) & (times.hour < 18)).all()


def test_a_short_gap_in_the_logs_does_not_break_a_stretch(tmp_path):
    table = LOGS.table.copy()
    table.iloc[100:104], table.iloc[700:900, table.columns.get_loc("indoor")] = np.nan, np.nan
    logs = read_logs(saved(table, tmp_path / "logs.csv"))
    assert len(logs) == 960
    assert [len(stretch) for stretch in logs.stretches()] == [700]


def test_the_command_labels_synthetic_data(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "synthetic_logs", lambda seed: synthetic_logs(3, seed))
    result = CliRunner().invoke(command.app, ["--updates", "1", "--out", str(tmp_path)])
    assert result.exit_code == 0, result.output
    assert "Tested on synthetic data" in result.output
    assert (tmp_path / "heating.png").read_bytes().startswith(b"\x89PNG")
    scores = pd.read_csv(tmp_path / "scores.csv", index_col=0)
    assert scores["data"].str.startswith("synthetic").all()
    assert scores.loc["bound on any controller", "saving"] > 0
    assert scores.loc["MPC", "energy"] == pytest.approx(scores.loc["thermostat", "energy"], rel=0.1)


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda table: table.drop(columns="supply"), [], "supply"),
        (lambda table: table.assign(indoor=np.nan), [], "indoor"),
        (lambda table: table.assign(indoor=table["indoor"] * 1.8 + 32), [], "°C"),
        (lambda table: table.assign(supply=50), [], "hardly varies"),
        (lambda table: table.assign(heat=0), [], "no heat"),
        (lambda table: table.iloc[:100], [], "at least 2"),
        (lambda table: table.iloc[::24], [], "at least 2"),
        (lambda table: table, ["--occupied", "25", "20"], "occupied range"),
        (lambda table: table, ["--comfort-price", "nan"], "comfort price"),
        (lambda table: table, ["--published-model"], "humidity"),
    ],
)
def test_bad_input_is_named_in_one_line(change, options, cause, tmp_path):
    path = saved(change(LOGS.table), tmp_path / "logs.csv")
    result = CliRunner().invoke(command.app, [str(path), "--out", str(tmp_path), *options])
    assert result.exit_code == 2
    assert cause in result.output and result.output.count("\n") == 1


def test_a_missing_torch_names_the_extra(monkeypatch):
    monkeypatch.setattr("graphopt.models.command.find_spec", lambda name: None)
    result = CliRunner().invoke(command.app, [])
    assert result.exit_code == 2 and 'pip install ".[studies]"' in result.output


def test_a_plant_refuses_a_negative_parameter():
    with pytest.raises(ModelError, match="air_outdoors"):
        replace(OFFICE, air_outdoors=-1)
