"""Security-constrained dispatch, against the benchmark's power flow, differences and brute force."""

import json
import runpy
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from checks import run_python
from grids import case_text, grid_tables
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from typer.testing import CliRunner

from graphopt import ModelError
from graphopt.cli import app
from graphopt.power import OPF, read_case
from graphopt.power.security import SCOPF, Rule
from graphopt.power.security.attack import Attack, projected
from graphopt.power.security.certificates import Certifier
from graphopt.power.security.defence import Defence
from graphopt.power.security.flow import PowerFlow, grid_of
from graphopt.power.security.outages import outages_of
from graphopt.power.security.rule import OutageResult
from graphopt.power.security.search import Search
from graphopt.solvers import IpoptSolver

PEER = runpy.run_path(str(Path(__file__).parents[2] / "docs/benchmarks/outage_flow.py"))
OutageFlow, VIOLATING = PEER["OutageFlow"], PEER["VIOLATING"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(tables):
        path = tmp_path_factory.mktemp("cases") / "grid.m"
        path.write_text(case_text(tables))
        return path

    return save


def stressed(n_buses, seed):
    """Reactive limits that bind after outages, and a spur with load and a generator at its end."""
    tables = grid_tables(n_buses, seed)
    tables["gen"][:, 3:5] = 22, -10
    tables["gen"][1, 8:10] = 30
    bus, gen, branch = (tables[name][-1].copy() for name in ("bus", "gen", "branch"))
    bus[0] = gen[0] = branch[1] = 1000
    extra = {"bus": bus, "gen": gen, "branch": branch, "gencost": tables["gencost"][-1]}
    return {name: np.vstack([rows, extra[name]]) for name, rows in tables.items()}


def plain(path, rule=None):
    opf = OPF(path)
    step = Defence(opf, grid_of(opf.network, rule or Rule())).step_of(opf.solve())
    return opf, step.result, step.flow


def lost(flow, devices):
    return np.isin(np.arange(flow.n_devices), devices).astype(float)


@pytest.mark.parametrize("seed", [0, 1])
def test_outcomes_and_voltages_agree_with_another_power_flow(saved, seed):
    opf, result, flow = plain(saved(stressed(12, seed)), Rule(1.1, 0.01))
    peer = OutageFlow(opf.case, result.buses, result.generators, 1.1, 0.01)
    outages = outages_of(flow.n_devices, 3, 150, np.random.default_rng(seed))
    verdicts = flow.judge(outages)
    assert {
        OutageResult.SAFE,
        OutageResult.ISLANDED,
        OutageResult.OVERLOAD,
        OutageResult.LOAD_CUT_OFF,
    } <= set(verdicts.outcomes)
    for outage, outcome in zip(outages, verdicts.outcomes, strict=True):
        expected, voltages = peer.outcome(outage)
        if outcome >= OutageResult.OVERLOAD:
            assert expected in VIOLATING
        else:
            assert expected == OutageResult(outcome).name.lower()
        if outcome <= OutageResult.VOLTAGE:
            found = flow.relaxed(lost(flow, outage)).state.voltages[:, 1]
            assert found[voltages != 0] == pytest.approx(abs(voltages[voltages != 0]), abs=1e-3)


def test_slopes_match_differences(saved):
    _, result, at_optimum = plain(saved(stressed(12, 0)), Rule(1.0, 0.0))
    grid, angles = at_optimum.grid, np.radians(result.buses["Va"].to_numpy())
    grid.reactive_limits[2] = -0.02, -0.01
    # Away from the kinks at the generators' limits.
    real = 0.9 * at_optimum.real + 0.1 * grid.real_limits.mean(axis=1)
    random = np.random.default_rng(0)
    share = random.uniform(0.05, 0.4, at_optimum.n_devices)
    share[len(grid.ratings) :] /= 4

    def solved(by_real=0.0, by_voltage=0.0, by_share=0.0):
        flow = PowerFlow(grid, at_optimum.magnitudes + by_voltage, angles, real + by_real)
        return flow.relaxed(share + by_share)

    def difference(**moves):
        up, down = (solved(**{key: h * move for key, move in moves.items()}) for h in (1e-4, -1e-4))
        return (up.excesses - down.excesses) / 2e-4

    here = solved()
    assert here.excesses.max() > -0.04 and 0 < (here.state.modes[grid.generator_buses] == 0).mean() < 1
    limits = np.arange(len(here.excesses))
    moves = (
        random.normal(size=len(real)) * (np.ptp(grid.real_limits, axis=1) > 0),
        random.normal(size=13) / 10,
    )
    by_real, by_voltage = here.by_dispatch(limits, 1e-9)
    expected = difference(by_real=moves[0], by_voltage=moves[1])
    assert by_real @ moves[0] + by_voltage @ moves[1] == pytest.approx(expected, abs=5e-3)
    weights, move = random.uniform(size=len(limits)), random.normal(size=len(share))
    assert -here.by_service(limits, weights) @ move == pytest.approx(
        weights @ difference(by_share=move), 5e-3
    )


@settings(max_examples=25)
@given(st.lists(st.floats(-2, 3), min_size=1, max_size=6), st.integers(1, 3))
def test_the_projection_is_the_nearest_point(point, budget):
    within = {"type": "ineq", "fun": lambda y: budget - y.sum()}
    bounds, start = [(0, 1)] * len(point), np.zeros(len(point))
    nearest = minimize(
        lambda y: ((y - point) ** 2).sum(), start, bounds=bounds, constraints=within, tol=1e-12
    )
    assert projected(np.array(point), budget) == pytest.approx(nearest.x, abs=1e-4)


def test_the_attack_finds_pairs_that_chance_would_not(saved):
    _, _, flow = plain(saved(grid_tables(30, 1)))
    allowed = ~flow.judge(np.arange(flow.n_devices)[:, None]).violating
    pairs = np.array(list(combinations(np.flatnonzero(allowed), 2)))
    found = Attack(flow.grid, 2).run(flow, np.flatnonzero(allowed), allowed)
    assert allowed[found].all()
    assert flow.judge(found).violating.mean() > 4 * flow.judge(pairs).violating.mean() > 0


def test_no_dispatch_survives_a_certified_outage(saved):
    tables = grid_tables(9, 2)
    # A load on two feeders, either of which can carry its real power, but not its reactive power too.
    bus, feeder = tables["bus"][-1].copy(), tables["branch"][-1].copy()
    bus[0], bus[2:4], feeder[1], feeder[5] = 1000, (34, 20), 1000, 30
    tables["bus"], tables["branch"] = (
        np.vstack([tables["bus"], bus]),
        np.vstack([tables["branch"], feeder, feeder]),
    )
    opf, _, flow = plain(saved(tables))
    outages = np.arange(len(tables["branch"]))[:, None]
    certifier = Certifier(opf.network, flow.grid)
    certified = outages[certifier.covers(outages)]
    assert len(certified) == 2 and all(certifier.of(outage).capacity > 0 for outage in certified)
    for (branch,) in certified:
        relaxed = {name: rows.copy() for name, rows in tables.items()}
        relaxed["branch"][:, 5] *= 1.2
        relaxed["bus"][:, 11:13] += 0.03, -0.03
        relaxed["branch"][branch, 10] = 0
        assert OPF(saved(relaxed)).graph.solve(IpoptSolver(), check=False).status == "infeasible"


@pytest.fixture(scope="module")
def secured(saved):
    path = saved(stressed(14, 3))
    return path, SCOPF(path, 2).solve(effort=1000)


def test_the_counts_are_true_and_fall(secured):
    path, result = secured
    for dispatch, column in (result.plain, "plain_unfiltered"), (result, "unfiltered"):
        peer = OutageFlow(read_case(path), dispatch.buses, dispatch.generators)
        for size, row in result.counts.iterrows():
            outcomes = [peer.outcome(outage)[0] for outage in combinations(range(peer.n_devices), size)]
            assert row[column] == np.isin(outcomes, VIOLATING).sum()
            assert row["certified"] >= outcomes.count("certified")
    counts = result.counts
    assert result.exhaustive and result.status == "violations_remain" and result.cost_of_security > 0
    assert counts["violating"].sum() < 0.7 * counts["plain_violating"].sum()
    assert (counts["safe"] + counts["islanded"] + counts["unfiltered"] == counts["outages"]).all()
    assert len(result.outages) == (counts["outages"] - counts["safe"]).sum() and counts["islanded"][1] == 1


def test_the_dispatch_is_feasible_and_priced_with_no_penalty(secured):
    path, result = secured
    case, output = read_case(path), result.generators
    outcome, voltages = OutageFlow(case, result.buses, output, 1 + 4e-3, 1e-3).outcome([])
    assert outcome == "safe" and abs(voltages) == pytest.approx(result.buses["Vm"].to_numpy(), abs=1e-5)
    assert result.branches["loading"].max() < 1 + 1e-6
    for kind in "PQ":
        assert (
            output[f"{kind}g"]
            .between(*(case.generators[kind + side] + by for side, by in (("min", -1e-5), ("max", 1e-5))))
            .all()
        )
    cost = sum(np.polyval(cost.coefficients, P) for cost, P in zip(case.costs, output["Pg"], strict=True))
    assert result.objective == pytest.approx(cost, rel=1e-7)


def test_the_status_claims_no_more_than_was_checked(saved):
    tables = grid_tables(9, 0)
    tables["branch"][:, 5], tables["bus"][:, 2:4] = 0, tables["bus"][:, 2:4] / 4
    result = SCOPF(saved(tables)).solve()
    assert (result.status, result.cost_of_security, result.rounds) == ("secure", 0, 0)
    # A generator alone on a spur: its loss cuts off no load, but splits the network.
    spur = stressed(9, 0)
    spur["branch"][:, 5], spur["bus"][:, 2:4] = 0, spur["bus"][:, 2:4] / 4
    spur["bus"][-1, 2:4] = 0
    assert SCOPF(saved(spur)).solve().status == "islanding"
    tables["branch"] = np.vstack([tables["branch"]] * 3)
    result = SCOPF(saved(tables), 2).solve(samples=20, effort=20)
    assert result.status == "no_violation_found" and result.counts["exhaustive"].tolist() == [True, False]


def test_a_collapse_is_never_safe(saved):
    tables = grid_tables(9, 0)
    bus, strong = tables["bus"][-1].copy(), tables["branch"][-1].copy()
    bus[0], bus[2:4], strong[1] = 1000, (40, 5), 1000
    weak = strong.copy()
    weak[3] = 3.0
    tables["bus"], tables["branch"] = (
        np.vstack([tables["bus"], bus]),
        np.vstack([tables["branch"], weak, strong]),
    )
    result = SCOPF(saved(tables)).solve(effort=100)
    row = result.outages[result.outages["branches"] == str(len(tables["branch"]))].iloc[0]
    assert (row["outcome"], result.status) == ("not_converged", "violations_remain")
    assert result.counts["not_converged"][1] == 1


def two_buses(reactance, rating, load, second, costs):
    """Two lines from two cheap generators to a bus with a `second` one: its Qmax, Qmin, Pmax and Pmin."""
    bus = [[number, 4 - number, 0, 0, 0, 0, 1, 1, 0, 230, 1, 1.05, 0.95] for number in (1, 2)]
    bus[1][2] = load
    return {
        "bus": np.array(bus),
        "gen": np.array(
            [*[[1, 0, 0, 100, -100, 1, 100, 1, 400, 0]] * 2, [2, 0, 0, *second[:2], 1, 100, 1, *second[2:]]]
        ),
        "branch": np.array([[1, 2, 0.01, reactance, 0, rating, 0, 0, 0, 0, 1]] * 2),
        "gencost": np.array([[2, 0, 0, 2, cost, 0] for cost in costs]),
    }


def test_a_dispatchable_load_keeps_its_power_factor_after_an_outage(saved):
    result = SCOPF(saved(two_buses(0.42, 0, 0, (0, -30, 0, -60), (10, 11, 50)))).solve()
    assert result.status == "secure" and result.counts["plain_violating"][1] == 2
    # The voltage at the end of one line.
    S, Z, V = -complex(*result.generators.loc[3, ["Pg", "Qg"]]) / 100, 0.01 + 0.42j, 1.0
    for _ in range(100):
        V = result.buses["Vm"][1] - Z * (S / V).conjugate()
    assert 0.92 < abs(V) < 0.925 and S.imag == pytest.approx(S.real / 2)


@pytest.mark.parametrize("costs", [(10, 10, 30), (0, 0, 30)])
def test_a_collapse_is_cured(saved, costs):
    # With both voltages held, one line can carry 1.05² / 1.2 p.u. at most.
    tables = two_buses(1.2, 0, 120, (500, -500, 100, 0), costs)
    tables["gen"][:2, 3] = 500
    result = SCOPF(saved(tables)).solve()
    assert result.counts["plain_violating"][1] == 3 and result.outages["generators"].tolist() == ["3"]
    assert 60 < result.generators["Pg"][:2].sum() < 92


@pytest.mark.parametrize(
    ("load", "outcome"), [(99.9, OutageResult.SAFE), (100.02, OutageResult.NOT_CONVERGED)]
)
def test_an_outage_just_past_the_nose_has_no_power_flow(saved, load, outcome):
    # From 1 p.u., a reactance of 0.5 can bring 1 / (2 × 0.5) p.u. to a bus with no reactive power.
    tables = two_buses(0.5, 0, load, (0, 0, 0, 0), (10, 10, 30))
    tables["branch"][:, 2], tables["bus"][:, 11:13] = 0, [[1, 1], [1.5, 0.3]]
    assert plain(saved(tables))[2].judge(np.array([[0]])).outcomes.tolist() == [outcome]


def test_the_search_never_ends_worse_than_it_began(saved, monkeypatch):
    def spoil(search, *_):
        flow = search.step.flow
        search.step = search.step._replace(
            flow=PowerFlow(flow.grid, flow.magnitudes - 0.2, np.zeros(len(flow.magnitudes)), flow.real),
            cost=0.0,
        )

    monkeypatch.setattr(Search, "_descend", spoil)
    result = SCOPF(saved(stressed(14, 3))).solve()
    assert result.rounds and result.cost_of_security == 0


def test_bad_input(saved):
    path = saved(grid_tables(6, 0))
    for cause, call in {
        "k must": lambda: SCOPF(path, 0),
        "in service": lambda: SCOPF(path, 99),
        "loading": lambda: Rule(loading=0.9),
        "factor from 1": lambda: Rule(loading=120),
        "margin": lambda: Rule(voltage_margin=np.nan),
        "price": lambda: SCOPF(path).solve(price=0),
        "samples": lambda: SCOPF(path).solve(samples=1.5),
    }.items():
        with pytest.raises(ModelError, match=cause):
            call()


def test_the_command_gives_the_same_on_two_ranks(saved, tmp_path):
    arguments = [
        "scopf",
        str(saved(stressed(14, 3))),
        "-k",
        "2",
        "--samples",
        "60",
        "--rounds",
        "1",
        "--effort",
        "99",
    ]
    alone = json.loads(CliRunner().invoke(app, [*arguments, "--json", "--out", str(tmp_path)]).stdout)
    assert not alone["exhaustive"] and alone["objective"] > alone["plain_objective"]
    assert pd.read_csv(tmp_path / "counts.csv")["checked"].tolist() == [29, 60]
    assert "N-2, sampled" in CliRunner().invoke(app, arguments).stdout
    assert CliRunner().invoke(app, [*arguments, "--loading", "0"]).exit_code == 2
    ran = run_python("-m", "graphopt", *arguments, "--json", ranks=2)
    assert ran.returncode == 0, ran.stderr
    together = json.loads(ran.stdout)
    assert together["objective"] == pytest.approx(alone["objective"], rel=1e-5)
    assert together["counts"] == alone["counts"]
