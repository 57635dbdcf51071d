import dataclasses
import sys
from datetime import date

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize, stats
from typer.testing import CliRunner

from graphopt import ModelError
from graphopt.models.forecasting.__main__ import app
from graphopt.models.forecasting.days import Days, read_days
from graphopt.models.forecasting.features import features
from graphopt.models.forecasting.network import MeanNetwork, SigmaNetwork
from graphopt.models.forecasting.scheduling import Market, Scheduler
from graphopt.models.forecasting.study import METHODS, TASK, compare
from graphopt.models.forecasting.synthetic import synthetic_days
from graphopt.models.forecasting.training import Examples, cross_fit, fit_sigma, negative_log_likelihood

ZONE = "America/New_York"


def hourly(start, days):
    """The load is 100 plus the hour on the clock."""
    times = pd.date_range(start, pd.Timestamp(start) + pd.Timedelta(days=days), freq="h", tz=ZONE)[:-1]
    return pd.DataFrame({"load": 100.0 + times.hour, "temperature": times.day + times.hour / 24}, times)


@pytest.mark.parametrize(("schedule", "sigma"), [(1.0, 0.3), (1.5, 0.05), (1.7, 0.1)])
def test_the_expected_cost_is_the_integral_of_the_cost(schedule, sigma):
    def weighted(load):
        cost = 50 * max(load - schedule, 0) + 0.5 * max(schedule - load, 0) + (schedule - load) ** 2 / 2
        return cost * stats.norm.pdf(load, 1.5, sigma)

    integral, _ = integrate.quad(weighted, 1.5 - 10 * sigma, 1.5 + 10 * sigma, points=[schedule])
    arguments = torch.tensor([schedule, 1.5, sigma], dtype=torch.float64)
    assert float(Market().expected_cost(*arguments)) == pytest.approx(integral, rel=1e-8)
    assert Market().cost(torch.tensor([1.0, 4.0]), torch.tensor(2.0)).tolist() == [50.5, 3]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    ramp=st.floats(0.01, 1),
    spread=st.sampled_from([1e-4, 1e-2, 0.1, 1]),
    prices=st.sampled_from([(50, 0.5), (0, 0), (0, 5), (1000, 0)]),
)
def test_schedules_meet_the_conditions_for_an_optimum(seed, ramp, spread, prices):
    rng = np.random.default_rng(seed)
    mean, sigma = rng.uniform(1, 3, (3, 24)), spread * rng.uniform(0.5, 2, 24)
    schedules = Scheduler(Market(*prices, ramp))(torch.tensor(mean), torch.tensor(sigma)).numpy()
    rises = np.diff(np.eye(24), axis=0)
    ramps = np.vstack([rises, -rises])
    for schedule, excess in zip(schedules, schedules - mean, strict=True):
        assert (ramps @ schedule).max() <= ramp + 1e-8
        slope = sum(prices) * stats.norm.cdf(excess / sigma) - prices[0] + excess
        _, residual = optimize.nnls(ramps.T * (ramps @ schedule > ramp - 1e-8), -slope)
        assert residual < 1e-6


def test_the_schedules_gradients_match_finite_differences():
    mean = torch.tensor([[1.0, 1.1, 2.0, 1.9, 1.0], [1.0, 1.1, 1.2, 1.3, 1.2]], dtype=torch.float64)
    sigma = torch.tensor([0.05, 0.1, 0.2, 0.1, 0.15], dtype=torch.float64)
    binding = Scheduler()(mean, sigma).diff().abs() > 0.4 - 1e-9
    assert binding.any(dim=1).tolist() == [True, False]
    assert torch.autograd.gradcheck(Scheduler(), (mean.requires_grad_(), sigma.requires_grad_()))


@pytest.mark.parametrize("start", ["2017-03-11", "2017-11-04"])
def test_clock_changes_repeats_and_short_gaps_leave_whole_days(tmp_path, start):
    table = hourly(start, 3).rename(columns={"load": "Demand (MW)", "temperature": "Temp_F"})
    table = table.drop(table.index[5:8]).tz_localize(None)
    table[:40].to_csv(tmp_path / "early.csv", sep=";", decimal=",")
    pd.concat([table[35:], table[50:52]]).to_csv(tmp_path / "late.csv")
    days = read_days(tmp_path / "late.csv", tmp_path / "early.csv")
    assert days.dates[0] == pd.Timestamp(start)
    np.testing.assert_allclose(days.load, np.tile(100 + np.arange(24), (3, 1)))


def test_a_long_gap_spoils_its_day_and_the_features_of_the_next():
    table = hourly("2017-01-01", 4)
    table.iloc[30:34, 0] = np.nan
    days = Days.from_table(table)
    assert np.isnan(days.load).any(axis=1).tolist() == [False, True, False, False]
    assert np.isnan(features(days)).any(axis=1).tolist() == [True, False, True, False]


def test_features_hold_the_calendar_and_nothing_of_the_days_own_load():
    table = hourly("2017-11-03", 8)
    table.iloc[-25, 0] = np.nan
    days = Days.from_table(table)
    found = features(days)
    assert found.shape == (8, 149)
    weekend, holiday, summer = (np.flatnonzero(flag).tolist() for flag in found[:, 144:147].T)
    assert (weekend, holiday, summer) == ([1, 2], [7], [0, 1])  # Veterans Day is kept on Friday the 10th
    assert np.flatnonzero(features(days, [date(2017, 11, 6)])[:, 145]).tolist() == [3]
    table.iloc[-24:, 0] = 999
    np.testing.assert_array_equal(features(Days.from_table(table)), found)


def test_the_linear_path_starts_at_least_squares_and_ignores_a_constant_feature():
    rng = np.random.default_rng(0)
    inputs = np.column_stack([rng.normal(3, 2, (50, 4)), np.full(50, 1.4)])
    load = rng.normal(size=(50, 24))
    model = MeanNetwork(torch.tensor(inputs).float(), torch.tensor(load).float())
    found = model.eval()(torch.tensor(inputs).float() + torch.eye(5)[4])
    np.testing.assert_allclose(found.detach(), inputs @ np.linalg.lstsq(inputs, load)[0], atol=1e-5)


def task_cost(mean, sigma, load):
    return Market().cost(Scheduler()(mean, sigma), load)


def test_training_for_the_task_nears_the_best_schedule_for_skewed_errors():
    torch.manual_seed(0)
    load, fresh = (1 + 0.05 * torch.empty(days, 4).exponential_() for days in (1000, 5000))
    conditions, mean = torch.randn(5000, 4, 3), torch.full((5000, 4), 1.05)
    start = SigmaNetwork(conditions, load - 1.05)
    task = fit_sigma(start, conditions, mean, load, task_cost, 0.01, 30, lambda steps: None)
    with torch.no_grad():
        before, after = (task_cost(mean, sigma(conditions.flip(0)), fresh).mean() for sigma in (start, task))
    least = min(Market().cost(level, fresh).mean() for level in torch.linspace(1, 1.5, 100))
    assert after < 1.15 * least < before


@pytest.mark.parametrize("loss", [negative_log_likelihood, task_cost])
def test_sigma_learns_the_conditions_that_make_errors_large(loss):
    torch.manual_seed(0)
    conditions, mean = torch.rand(2000, 4, 2), torch.ones(2000, 4)
    truth = 0.01 * 4 ** conditions[..., 0]
    load = mean + truth * torch.randn(2000, 4)
    start = SigmaNetwork(conditions, load - mean)
    found = fit_sigma(start, conditions, mean, load, loss, 0.01, 80, lambda steps: None)
    before, after = ((sigma(conditions) / truth).log().abs().mean() for sigma in (start, found))
    assert after < 0.1 and before > 0.3


def test_cross_fitting_shows_the_errors_that_overfitting_hides():
    torch.manual_seed(0)
    noise = Examples(torch.randn(70, 40), torch.randn(70, 4))
    networks, unseen = cross_fit(noise, 5, lambda steps: None)
    fitted = torch.stack([network(noise.features) for network in networks]).mean(dim=0)
    # Nothing can forecast this load with an error below 1.
    assert (fitted - noise.load).std() < 0.8 and (unseen - noise.load).std() > 1


def test_the_test_days_play_no_part_in_training():
    days = synthetic_days(60)
    load, temperature = days.load.copy(), days.temperature.copy()
    load[50:] *= 3
    temperature[51:] += 9
    first, second = (
        compare(each, test_from=days.dates[50], unit=500, steps=20)
        for each in (days, dataclasses.replace(days, load=load, temperature=temperature))
    )
    for method in METHODS:
        np.testing.assert_array_equal(first.plans[method].schedule[:, 0], second.plans[method].schedule[:, 0])


def test_the_unit_of_load_changes_no_cost():
    days = synthetic_days(60)
    megawatts, kilowatts = (
        compare(dataclasses.replace(days, load=scale * days.load), steps=5) for scale in (1, 1000)
    )
    np.testing.assert_allclose(kilowatts.scores()["cost"], megawatts.scores()["cost"], rtol=1e-4)
    np.testing.assert_allclose(kilowatts.schedules(), 1000 * megawatts.schedules(), rtol=1e-4)


def test_the_command_schedules_a_day_whose_load_is_not_yet_known(tmp_path):
    days = synthetic_days(60)
    table = pd.DataFrame({"load": days.load.ravel(), "temp": days.temperature.ravel()})
    table.index = pd.date_range(days.dates[0], periods=len(table), freq="h")
    table.iloc[-24:, 0] = np.nan
    table.to_csv(tmp_path / "load.csv")
    options = ["--steps", "5", "--seeds", "2", "--unit", "100", "--ramp", "0.3", "--out", str(tmp_path)]
    run = CliRunner().invoke(app, [str(tmp_path / "load.csv"), *options])
    assert run.exit_code == 0, run.output
    assert "synthetic" not in run.output and "under a year" in run.stderr
    plans = pd.read_csv(tmp_path / "schedules.csv", index_col="date").query("method == @TASK")
    assert plans.loc["2021-03-01", "load"].isna().all()
    assert plans.loc["2021-03-01", "schedule"].diff().abs().max() == pytest.approx(30, abs=1e-3)
    excess = (plans["schedule"] - plans["load"]).dropna() / 100
    cost = 24 * (np.maximum(-50 * excess, 0.5 * excess) + excess**2 / 2).mean()
    scores = pd.read_csv(tmp_path / "scores.csv", index_col=["method", "seed"])
    assert scores.loc[(TASK, 0), "cost"] == pytest.approx(cost, rel=1e-4)
    assert scores.loc[(TASK, 1), "cost"] != scores.loc[(TASK, 0), "cost"]
    assert (tmp_path / "costs.png").read_bytes().startswith(b"\x89PNG")


def test_generated_data_is_labelled(tmp_path):
    run = CliRunner().invoke(app, ["--steps", "1", "--out", str(tmp_path)])
    assert "on synthetic data" in run.output
    assert set(pd.read_csv(tmp_path / "schedules.csv")["data"]) == {"synthetic data"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.csv", "absent.csv: No such file"),
        ("short.csv", "only 4 of 5 days"),
        ("short.csv kilowatts.csv", "kilowatts.csv: its load is over ten times"),
        ("marked.csv", "-500 at 2017-01-01 00:00"),
        ("short.csv --zone Eastern", "not a time zone"),
        ("--holidays short.csv", "each line must be a date"),
        ("--test-from 2030-01-01", "0 to test on"),
        ("--ramp 0", "ramp limit"),
        ("--shortfall nan", "price of shortfall"),
        ("--unit 0", "unit of load"),
        ("--seeds 0", "one seed"),
        ("--out short.csv", "short.csv"),
    ],
)
def test_bad_input_gives_one_line(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    table = hourly("2017-01-01", 5)
    table.to_csv("short.csv")
    (table * [1000, 1]).to_csv("kilowatts.csv")
    table.assign(temperature=-500).to_csv("marked.csv")
    run = CliRunner().invoke(app, arguments.split())
    assert run.exit_code == 2
    assert cause in run.stderr and run.stderr.count("\n") == 1


def test_the_scheduler_refuses_a_bad_forecast():
    with pytest.raises(ModelError, match="positive"):
        Scheduler()(torch.ones(2, 24), torch.zeros(24))
    with pytest.raises(ModelError, match=r"not \(2, 24\) and \(2,\)"):
        Scheduler()(torch.ones(2, 24), torch.ones(2))


def test_the_command_names_the_extra_when_torch_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    run = CliRunner().invoke(app, [])
    assert run.exit_code == 2
    assert 'pip install ".[studies]"' in run.stderr
