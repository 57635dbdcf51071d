"""The optimal power flow, against complex circuit equations, finite differences and a closed form."""

import json

import numpy as np
import pandas as pd
import pytest
from grids import check_physics, grid_tables, with_dc_line_and_curves
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from typer.testing import CliRunner

from graphopt import InfeasibleError, ModelError
from graphopt.cli import app
from graphopt.power import OPF
from graphopt.solvers import IpoptSolver, SchurSolver


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(4, 40), st.integers(0, 1000))
def test_both_solvers_and_the_areas_agree_and_obey_the_circuit(saved, size, seed):
    path = saved(tables := grid_tables(size, seed))
    check_physics(tables, result := OPF(path).solve(SchurSolver()))
    areas = (problem := OPF(path)).by_area()
    assert len(areas.subgraphs) == 2
    for other in OPF(path).solve(IpoptSolver()), problem.result_of(areas.solve()):
        assert other.objective == pytest.approx(result.objective, rel=1e-6)
        assert np.allclose(other.buses["price"], result.buses["price"], atol=1e-3)


def test_a_price_is_the_cost_of_more_load(saved):
    result = (problem := OPF(saved(grid_tables(30, 0)))).solve()
    assert np.ptp(result.buses["price"]) > 1
    for column, price in enumerate(["price", "reactive_price"]):
        costs = []
        for change in 0.01, -0.01:
            loads = problem.network.buses[["Pd", "Qd"]].to_numpy().T.copy()
            loads[column, 7] += change
            problem.set_loads(*loads)
            costs.append((moved := problem.solve()).objective)
            assert moved.solution.compilation == "none"
        assert (costs[0] - costs[1]) / 0.02 == pytest.approx(result.buses[price].iloc[7], abs=2e-3)


@pytest.mark.parametrize("quantities", [["Vm", "Pg", "angle", "curve"], ["MVA", "Pf"]])
def test_a_shadow_price_is_what_a_wider_limit_saves(saved, quantities):
    tables = with_dc_line_and_curves(grid_tables(12, 1))
    tables["branch"][4, 11:13], tables["gen"][2, 8] = (-0.3, 0.3), 30
    if "MVA" in quantities:
        tables["branch"][8, 5], tables["gen"][2, 8], tables["dcline"][0, 10] = 33, 33, 2
    check_physics(tables, result := OPF(saved(tables)).solve())
    limits = result.limits[result.limits["shadow_price"] > 0.01].reset_index()
    limits = limits.drop_duplicates("quantity").set_index("quantity")
    # The table, the columns of the lower and of the upper limit, and a small change.
    places = {
        "Vm": ("bus", [12], [11], 1e-5),
        "Pg": ("gen", [9], [8], 1e-2),
        "curve": ("gen", [12, 14], [13, 15], 1e-2),
        "MVA": ("branch", None, [5], 1e-2),
        "angle": ("branch", [11], [12], 1e-3),
        "Pf": ("dcline", [9], [10], 1e-2),
    }
    for quantity in quantities:
        (name, lower, upper, change), limit, costs = places[quantity], limits.loc[quantity], []
        row = tables["bus"][:, 0] == limit["number"] if name == "bus" else limit["number"] - 1
        columns, sign = (upper, 1) if limit["side"] == "upper" else (lower, -1)
        for step in -change, change:
            moved = tables | {name: tables[name].copy()}
            moved[name][row, columns] += sign * step
            costs.append(OPF(saved(moved)).solve().objective)
        assert (costs[0] - costs[1]) / (2 * change) == pytest.approx(limit["shadow_price"], 0.02), quantity


def two_buses():
    """A lossless line between a cheap generator and a load with a dear one."""
    return {
        "bus": np.array(
            [[7, 3, 0, 0, 0, 0, 1, 1, 0, 1, 1, 1, 1], [9, 2, 100, 0, 0, 0, 1, 1, 0, 1, 1, 1, 1]], float
        ),
        "gen": np.array([[bus, 0, 0, np.inf, -np.inf, 1, 100, 1, 200, 0] for bus in (7, 9)], float),
        "branch": np.array([[7, 9, 0, 0.5, 0, 0, 0, 0, 0, 0, 1, 0, 0]], float),
        "gencost": np.array([[2, 0, 0, 2, 10, 0, 0, 0, 0, 0], [2, 0, 0, 2, 30, 0, 0, 0, 0, 0]], float),
    }


@pytest.mark.parametrize(
    ("limits", "shift", "sent"),
    [
        ((0, 0), 0, 100),
        ((-360, 360), 0, 100),
        ((-5, 0), 0, 0),
        ((0, 10), 0, 200 * np.sin(np.radians(10))),
        ((0, 10), -5, 200 * np.sin(np.radians(15))),
    ],
)
def test_angle_limits_and_shifts(saved, limits, shift, sent):
    tables = two_buses()
    tables["branch"][0, [11, 12, 9]] = *limits, shift
    result = OPF(saved(tables)).solve()
    assert result.objective == pytest.approx(10 * sent + 30 * (100 - sent), rel=1e-6)
    assert ("angle" in set(result.limits["quantity"])) == (sent < 100)


@pytest.mark.parametrize(
    ("ends", "price", "flow", "cost"),
    [
        # 40 MW leave, and 40 − 1 − 2 arrive.
        ((7, 9), 0, 40, 10 * 40 + 30 * 63),
        ((7, 9), 2, 40, 12 * 40 + 30 * 63),
        # Backwards, MATPOWER limits what enters at the to end, and its formula for the losses still holds.
        ((9, 7), 0, -29 / 0.95, 10 * 30 + 30 * (100 - 29 / 0.95)),
    ],
)
def test_a_dc_line_joins_two_islands(saved, ends, price, flow, cost):
    tables = two_buses()
    tables["branch"][0, 10] = 0
    tables["dcline"] = np.array([[*ends, 1, 0, 0, 0, 0, 1, 1, -30, 40, 0, 0, 0, 0, 1, 0.05]])
    tables["dclinecost"] = np.array([[2, 0, 0, 2, price, 0]])
    check_physics(tables, result := OPF(saved(tables)).solve())
    assert (result.objective, result.dc_lines["Pf"][1]) == pytest.approx((cost, flow), rel=1e-6)
    tables["gen"][1, 8] = 50
    with pytest.raises(InfeasibleError, match=r"Pmax of generator 2|of DC line 1"):
        OPF(saved(tables)).solve()


def test_a_capability_curve_trades_real_power_for_reactive(saved):
    """The line absorbs 200 (1 − cos δ) MVAr at each end while it carries 200 sin δ MW."""
    tables = two_buses()
    # The most Q falls from 40 at P = 0 to 0 at P = 80. So 200 (1 − cos δ) = 40 − 100 sin δ.
    tables["gen"] = np.hstack([tables["gen"], [[0, 80, -99, 40, -99, 0], [0] * 6]])
    angle = brentq(lambda angle: 160 - 200 * np.cos(angle) + 100 * np.sin(angle), 0, 1)
    result = OPF(saved(tables)).solve()
    assert result.generators["Pg"][1] == pytest.approx(200 * np.sin(angle), rel=1e-6)
    assert result.limits["quantity"].tolist() == ["curve"]


def test_piecewise_and_reactive_costs(saved):
    tables = two_buses()
    tables["gencost"][0] = 1, 0, 0, 3, 0, 0, 60, 600, 200, 600 + 140 * 50
    assert OPF(saved(tables)).solve().objective == pytest.approx(600 + 40 * 30, rel=1e-6)
    tables["gencost"] = np.vstack([tables["gencost"], [[2, 0, 0, 2, 1, 0, 0, 0, 0, 0]] * 2])
    absorbed = 2 * 200 * (1 - np.cos(np.arcsin(60 / 200)))
    assert OPF(saved(tables)).solve().objective == pytest.approx(1800 + absorbed, rel=1e-6)


def test_what_is_out_of_service_and_a_second_island(saved):
    tables, island = grid_tables(8, 1), two_buses()
    expected = OPF(saved(tables)).solve().objective + 1000
    island["bus"][:, 0] += 100
    island["gen"][:, 0] += 100
    island["branch"][:, :2] += 100
    island["bus"][0, 1], island["gencost"] = 2, island["gencost"][:, :7]
    tables = {name: np.vstack([rows, island[name], island[name][:1]]) for name, rows in tables.items()}
    tables["bus"][-1, :3] = 500, 4, 999
    tables["gen"][-1, 7] = tables["branch"][-1, 10] = tables["gencost"][-1, 4] = 0
    check_physics(tables, result := OPF(saved(tables)).solve())
    assert result.objective == pytest.approx(expected, rel=1e-6)
    assert 500 not in result.buses.index


def test_stiff_transformers_do_not_stall_the_solver(saved):
    tables = grid_tables(300, 2)
    tables["branch"][3:300:7, 2:6] *= 1e-3, 1e-3, 1, 3
    tables["branch"][3:300:21, 8:10] = 1.01, 0.5
    check_physics(tables, result := OPF(path := saved(tables)).solve(SchurSolver()))
    assert result.solution.iterations < 50
    assert result.objective == pytest.approx(OPF(path).solve(IpoptSolver()).objective, rel=1e-6)


def test_too_much_load_and_bad_arguments(saved):
    problem = OPF(saved(grid_tables(6, 0)))
    with pytest.raises(ModelError, match="Pd must be 6 finite numbers"):
        problem.set_loads([1], [1])
    problem.set_loads(np.full(6, 500), np.zeros(6))
    with pytest.raises(InfeasibleError, match="balance"):
        problem.solve()


def test_one_load_beyond_its_lines_is_found_infeasible_in_a_network_with_much_freedom(saved):
    """The least violation leaves the rest of the dispatch undetermined."""
    tables = grid_tables(100, 0)
    feeding = (tables["branch"][:, :2] == tables["bus"][20, 0]).any(axis=1)
    tables["bus"][20, 2] = 1.1 * tables["branch"][feeding, 5].sum()
    assert OPF(saved(tables)).graph.solve(SchurSolver(max_iter=150), check=False).status == "infeasible"


def test_the_command(saved, tmp_path):
    path = saved(tables := grid_tables(30, 0))
    ran = CliRunner().invoke(app, ["opf", str(path), "--json", "--out", str(tmp_path)])
    found, expected = json.loads(ran.stdout), OPF(path).solve(IpoptSolver())
    assert (found["status"], found["objective"]) == ("optimal", pytest.approx(expected.objective, rel=1e-6))
    assert np.allclose(pd.read_csv(tmp_path / "generators.csv")["Pg"], expected.generators["Pg"], atol=1e-3)
    full = expected.branches.index[expected.branches["loading"] > 0.9999].tolist()
    assert [limit["number"] for limit in found["limits"] if limit["quantity"] == "MVA"] == full != []
    assert "Most loaded branches" in CliRunner().invoke(app, ["opf", str(path), "--solver", "IPOPT"]).stdout
    tables["bus"][:, 2] *= 10
    assert CliRunner().invoke(app, ["opf", str(saved(tables))]).exit_code == 1
    assert CliRunner().invoke(app, ["opf", str(tmp_path / "none.m")]).exit_code == 2


def feeder(load, resistance=0.0, rating=0, most=200, angle=360):
    """One generator at 1 per unit feeds a real load over a line."""
    bus = np.array(
        [[4, 3, 0, 0, 0, 0, 1, 1, 0, 11, 1, 1, 1], [9, 1, load, 0, 0, 0, 1, 1, 0, 11, 1, 1.1, 0.9]]
    )
    line = [4, 9, resistance, 0.1 * (resistance == 0), 0, rating, 0, 0, 0, 0, 1, -angle, angle]
    gen = [4, 0, 0, 900, -900, 1, 100, 1, most, 0]
    return {"bus": bus, "gen": [gen], "branch": [line], "gencost": [[2, 0, 0, 2, 20, 0]]}


@pytest.mark.parametrize(
    ("tables", "words", "needed"),
    [
        (feeder(80, most=50), "Pmax of generator 1 moved from 50 to 80 MW", 80),
        # V (1 − V) / r = P
        (feeder(80, resistance=0.2), "voltage limit Vmin of bus 9 moved from 0.9 to 0.8 per unit", 0.8),
        # With no reactive load, V = cos δ and sin 2δ = 2 x P.
        (feeder(80, rating=60), "rateA of branch 1 moved from 60", 80 / np.cos(np.arcsin(0.16) / 2)),
        (feeder(80, angle=3), "angmax of branch 1 moved from 3", np.degrees(np.arcsin(0.16) / 2)),
    ],
)
def test_an_infeasible_case_names_the_limit_to_change(saved, tables, words, needed):
    problem = OPF(saved(tables))
    with pytest.raises(InfeasibleError, match=words) as caught:
        problem.solve()
    assert problem.relaxations_table(caught.value.solution).needed.tolist() == pytest.approx([needed], 1e-5)


def test_a_voltage_that_nothing_can_hold_is_named(saved):
    tables = feeder(80, resistance=0.2)
    tables["bus"][1, 11:13] = 1
    with pytest.raises(InfeasibleError, match=r"Vmin of bus 9 moved from 1 to 0\.8"):
        OPF(saved(tables)).solve()


def test_a_voltage_that_a_distant_generator_holds_is_kept(saved):
    tables = feeder(20, resistance=0.2)
    tables["bus"][:, 11:13] = [1.1, 0.9], [1, 1]
    assert OPF(saved(tables)).solve().buses["Vm"].tolist() == pytest.approx([1.04, 1], abs=1e-7)


def test_a_load_that_no_voltage_can_carry_is_named(saved):
    """The line carries 125 MW at most, and 45 MW within the voltage limit."""
    with pytest.raises(InfeasibleError, match="Pd of bus 9 moved from 150 to 45 MW"):
        OPF(saved(feeder(150, resistance=0.2, most=900))).solve()
