"""The power flow of a case as it stands, against the circuit's equations and closed forms."""

import json

import numpy as np
import pytest
from grids import check_physics, grid_tables, with_dc_line_and_curves
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from graphopt import ModelError, SolveError
from graphopt.cli import app
from graphopt.power.flow import power_flow


def dispatched(n_buses, seed):
    tables, random = grid_tables(n_buses, seed), np.random.default_rng(seed)
    tables["gen"][:, 1] = tables["bus"][:, 2].sum() / len(tables["gen"])
    tables["gen"][:, 2], tables["gen"][:, 5] = 3, random.uniform(1, 1.04, len(tables["gen"])).round(3)
    tables["bus"][0, 8] = 10
    return tables


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(7, 60), st.integers(0, 1000))
def test_each_bus_keeps_what_its_type_fixes_and_the_circuit_holds(saved, size, seed):
    tables = with_dc_line_and_curves(dispatched(size, seed))
    tables["dcline"][0, 1], tables["bus"][3, 1] = tables["bus"][5, 0], 1
    tables["gen"] = tables["gen"][:, :10]
    result, gen = power_flow(saved(tables)), tables["gen"]
    check_physics(tables, result, has_limits=False, accuracy=1e-7)
    assert result.generators["Pg"].to_numpy()[1:] == pytest.approx(gen[1:, 1], abs=1e-9)
    # The second generator is on a PQ bus, and the last sets the voltage of the bus that it shares.
    assert (
        result.generators["Qg"][2] == pytest.approx(3)
        and result.generators["Qg"][1] == result.generators["Qg"].iloc[-1]
    )
    assert result.buses["Vm"][gen[2:, 0]].to_numpy() == pytest.approx(gen[2:, 5], abs=1e-10)
    assert result.buses["Vm"][tables["dcline"][0, :2]].tolist() == pytest.approx([1, 1], abs=1e-10)
    assert (result.buses["Va"].iloc[0], result.dc_lines["Pf"][1]) == pytest.approx((10, 8), abs=1e-10)


def test_reactive_limits_release_the_voltage_only_if_asked(saved):
    tables = dispatched(30, 0)
    tables["gen"][:, 3:5] = 12, -3
    free, limited = (power_flow(saved(tables), reactive_limits=flag) for flag in (False, True))
    beyond = free.generators[~free.generators["Qg"].between(-3, 12)]
    assert free.limits.query("quantity == 'Qg'")["value"].tolist() == beyond["Qg"].tolist() != []
    check_physics(tables, limited, has_limits=False, accuracy=1e-7)
    Q = limited.generators["Qg"].to_numpy()[1:-1]
    gaps = limited.buses["Vm"][tables["gen"][1:-1, 0]].to_numpy() - tables["gen"][1:-1, 5]
    assert set(np.sign(gaps.round(9))) == {-1, 0, 1} and ((Q > -3 - 1e-7) & (Q < 12 + 1e-7)).all()
    assert Q[gaps < -1e-9] == pytest.approx(12) and Q[gaps > 1e-9] == pytest.approx(-3)


def line(load, shift=0):
    """From 1 p.u., a reactance of 0.5 can bring 100 MW to a bus with no reactive power. Bus 3 is dark."""
    bus = [
        [number, kind, Pd, 0, 0, 0, 1, 1, 0, 230, 1, 1.1, 0.9]
        for number, kind, Pd in ((1, 3, 0), (2, 1, load), (3, 1, 0))
    ]
    gen, branch = [1, 0, 0, np.inf, -np.inf, 1, 100, 1, 200, 0], [1, 2, 0, 0.5, 0, 0, 0, 0, 0, shift, 1]
    return {"bus": np.array(bus, float), "gen": np.array([gen]), "branch": np.array([branch])}


@pytest.mark.parametrize("shift", [0, 150])
@pytest.mark.parametrize("load", [30, 99])
def test_the_upper_solution_is_found_from_a_flat_start(saved, load, shift):
    result = power_flow(saved(line(load, shift)))
    angle = np.arcsin(load / 100) / 2
    assert result.buses["Vm"].tolist() == pytest.approx([1, np.cos(angle), 0]) and result.objective is None
    assert result.buses["Va"][2] == pytest.approx(-shift - np.degrees(angle))


def test_a_case_with_no_power_flow_says_why(saved):
    with pytest.raises(SolveError, match=r"does not converge.*bus 2"):
        power_flow(saved(line(101)))
    tables = line(30)
    tables["bus"][2, 2] = 5
    with pytest.raises(ModelError, match="island of bus 3 has no generator"):
        power_flow(saved(tables))


def test_the_command(saved, tmp_path):
    path = str(saved(dispatched(9, 0)))
    flow, optimum = (
        json.loads(CliRunner().invoke(app, [name, path, "--json"]).stdout) for name in ("pf", "opf")
    )
    assert flow.keys() == optimum.keys() and flow["status"] == "converged"
    assert flow["objective"] > optimum["objective"]
    assert "Exceeded limits" in CliRunner().invoke(app, ["pf", path, "--out", str(tmp_path)]).stdout
    assert (tmp_path / "buses.csv").exists()
    assert CliRunner().invoke(app, ["pf", str(saved(line(101)))]).exit_code == 1
    assert "graphopt pf" in CliRunner().invoke(app, ["opf", str(saved(line(30)))]).stderr
