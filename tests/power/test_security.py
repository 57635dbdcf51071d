"""Security-constrained dispatch, against the benchmark's power flow, differences and brute force."""

import json
import runpy
from itertools import combinations
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from checks import run_python
from grids import grid_tables, with_dc_line_and_curves
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from typer.testing import CliRunner

from graphopt import ModelError
from graphopt.cli import app
from graphopt.power import OPF, read_case
from graphopt.power.flow.state import grid_of
from graphopt.power.security import SCOPF, Rule, read_outages
from graphopt.power.security.attack import Attack, projected
from graphopt.power.security.certificates import Certifier
from graphopt.power.security.defence import Defence
from graphopt.power.security.flow import PowerFlow, rules_of
from graphopt.power.security.islands import cycle_marks
from graphopt.power.security.rule import OutageResult
from graphopt.power.security.sampling import sample_of
from graphopt.power.security.search import Search
from graphopt.solvers import IpoptSolver

PEER = runpy.run_path(str(Path(__file__).parents[2] / "docs/benchmarks/outage_flow.py"))
OutageFlow, VIOLATING = PEER["OutageFlow"], PEER["VIOLATING"]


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
    step = Defence(opf, grid_of(opf.network), rules_of(opf.network, rule or Rule())).step_of(opf.solve())
    return opf, step.result, step.flow


def lost(flow, devices):
    return np.isin(np.arange(flow.n_devices), devices).astype(float)


@pytest.mark.parametrize("seed", [0, 1])
def test_outcomes_and_voltages_agree_with_another_power_flow(saved, seed):
    opf, result, flow = plain(saved(stressed(12, seed)), Rule(1.1, 0.01))
    peer = OutageFlow(opf.case, result.buses, result.generators, 1.1, 0.01)
    outages = sample_of(np.zeros(flow.n_devices, int), 3, 150, np.random.default_rng(seed)).outages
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


def test_threads_give_the_same_verdicts(saved, use_cores, monkeypatch):
    flow = plain(saved(stressed(14, 3)))[2]
    pairs = np.array(list(combinations(range(flow.n_devices), 2)))
    whole = flow.judge(pairs)
    monkeypatch.setattr("graphopt.power.security.flow._BATCH_WORK", 0)
    use_cores(3)
    assert np.array_equal(flow.judge(pairs), whole) and whole.violating.any()


def test_slopes_match_differences(saved):
    _, result, at_optimum = plain(saved(stressed(12, 0)), Rule(1.0, 0.0))
    grid, angles = at_optimum.grid, np.radians(result.buses["Va"].to_numpy())
    grid.reactive_limits[2] = -0.02, -0.01
    # Away from the kinks at the generators' limits.
    real = 0.9 * grid.real + 0.1 * grid.real_limits.mean(axis=1)
    random = np.random.default_rng(0)
    share = random.uniform(0.05, 0.4, at_optimum.n_devices)
    share[len(grid.admittances) :] /= 4

    def solved(by_real=0.0, by_voltage=0.0, by_share=0.0):
        flow = PowerFlow(grid, at_optimum.rules, grid.set_points + by_voltage, angles, real + by_real)
        return flow.relaxed(share + by_share, is_precise=True)

    def difference(**moves):
        up, down = (solved(**{key: h * move for key, move in moves.items()}) for h in (1e-4, -1e-4))
        return (up.excesses - down.excesses) / 2e-4

    here = solved()
    assert here.excesses.max() > -0.04 and 0 < (here.state.modes[grid.source_buses] == 0).mean() < 1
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
    found = Attack(flow, 2).run(flow, np.flatnonzero(allowed), allowed)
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
    certifier = Certifier(opf.network, flow.grid, flow.rules)
    certified = outages[certifier.covers(outages)]
    assert len(certified) == 2 and certifier.of(certified).capacities == pytest.approx([0.36] * 2)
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
        grid, rules = search.step.flow.grid, search.step.flow.rules
        search.step = search.step._replace(
            flow=PowerFlow(grid, rules, grid.set_points - 0.2, np.zeros(len(grid.loads)), grid.real),
            cost=0.0,
        )

    monkeypatch.setattr(Search, "_descend", spoil)
    result = SCOPF(saved(stressed(14, 3))).solve()
    assert result.rounds and result.cost_of_security == 0


def test_the_marks_of_a_cut_cancel_and_no_others_do():
    graph = nx.disjoint_union(nx.gnm_random_graph(9, 12, seed=1), nx.cycle_graph(3))
    edges = [*graph.edges, (9, 10)]
    marks = cycle_marks(np.array(edges).T, len(graph))
    for pair in combinations(range(len(edges)), 2):
        left = nx.empty_graph(len(graph))
        left.add_edges_from(edge for place, edge in enumerate(edges) if place not in pair)
        one, other = marks[list(pair)]
        splits = nx.number_connected_components(left) > nx.number_connected_components(graph)
        assert splits == (one == 0 or other == 0 or one == other)


def test_a_stratified_sample_is_unbiased_and_its_intervals_hold():
    classes = np.repeat([0, 2, 3], [2, 8, 50])

    def hits(outages):
        return (outages[:, 0] < 2) & (outages[:, 1] % 3 > 0) | (outages.sum(axis=1) % 40 == 0)

    true, estimates = hits(np.array(list(combinations(range(60), 3)))).sum(), []
    for seed in range(400):
        sample = sample_of(classes, 3, 200, np.random.default_rng(seed))
        assert len(np.unique(sample.outages, axis=0)) == 200 and (np.diff(sample.outages) > 0).all()
        estimates.append(sample.estimate(hits(sample.outages)))
    values, low, high = np.array(estimates).T
    assert abs(values.mean() - true) < 3 * values.std() / 20
    assert ((low <= true) & (true <= high)).mean() >= 0.95 and (high - low).mean() < 7 * values.std()


@pytest.mark.parametrize("weakening", [4, 10])
def test_a_small_sample_finds_the_violations_and_brackets_their_count(saved, weakening):
    """Few pairs violate, so a uniform sample of this size often has none. At first no single outage does."""
    tables = grid_tables(40, 1)
    tables["branch"][:, 5] *= 2
    tables["branch"][12, 5] /= weakening
    problem = SCOPF(saved(tables), 2)
    true, sampled = (problem.solve(rounds=0, samples=n, effort=20).counts.loc[2] for n in (10_000, 20))
    assert true["exhaustive"] and true["violating"] == true["low"] == true["high"] < true["outages"] / 8
    assert 0 < sampled["low"] <= true["violating"] <= sampled["high"]


def test_the_loss_of_a_dc_line_is_an_outage_and_curves_hold(saved):
    tables = with_dc_line_and_curves(grid_tables(12, 1))
    opf, result, flow = plain(saved(tables))
    assert flow.n_devices == len(tables["branch"]) + len(tables["gen"]) + 1
    state = flow.relaxed(lost(flow, [flow.n_devices - 1]), is_precise=True).state
    ends = opf.network.source_buses[-2:]
    assert abs(result.dc_lines["Pf"][1]) > 1 and abs(state.needs[ends]).max() < 1e-6
    # A generator alone on its bus stays under its curve, which falls from 25 MVAr by 1 for each 4 MW.
    P, Q = 100 * state.needs[opf.network.generator_buses[1:-1]].T
    assert (Q - (25 - P / 4)).max() == pytest.approx(0, abs=1e-4)


CHANGES = """function chgtab = outages
define_constants;
chgtab = [
    7 0.1 CT_TBRCH 1 BR_STATUS CT_REP 0;
    9 0.1 CT_TGEN 2 GEN_STATUS CT_REP 0;
    7 0.1 CT_TBRCH 3 BR_STATUS CT_REP 0;
];
"""


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.m", CHANGES),
        ("a.csv", "outage,element,number\n7,line,1\n9,Generator,2\n7,transformer,3.0E+00\n"),
        ("a.csv", "Studied outages\n\nLabel;Branches;Generators\n7;1 3;\n9;;2,0\nFrom the planning office\n"),
        ("a.csv", "contingency,from bus,to bus,ckt,gen\n7,{1},{0},1,\n7,{2},{3},,\n9,,,,2\n"),
    ],
)
def test_lists_of_outages_in_each_form(saved, tmp_path, name, text):
    case = read_case(saved(grid_tables(9, 0)))
    (tmp_path / name).write_text(text.format(*case.buses.index))
    assert read_outages(tmp_path / name, case) == {
        "7": [("branch", 1), ("branch", 3)],
        "9": [("generator", 2)],
    }


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.m", CHANGES.replace("GEN_STATUS", "PMAX"), "line 5: this change is no outage"),
        ("a.m", CHANGES.replace("CT_TBRCH 3", "CT_TBRCH 0"), "line 6: this row names no one branch"),
        ("a.csv", "branch\n1\n99\n", "line 3: grid has no branch 99"),
        ("a.csv", "element,number\nshunt,1\n", "line 2: 'shunt' is not"),
        ("a.csv", "from,to\n{0},{1}\n", "joined by 2 branches"),
        ("a.csv", "branch,status\n1,0\n", "'status' is not read"),
        ("a.csv", "branch\n1\n#REF!\n3\n", "line 3: '#REF!' is not"),
        ("a.csv", "outage,branch\na,1\nb,2\nTotal,3\n", "line 4: 'Total' may be a total"),
        ("a.csv", "1,2\n3,4\n", "found no header"),
    ],
)
def test_a_list_that_is_unclear_is_refused(saved, tmp_path, name, text, cause):
    case = read_case(saved(grid_tables(9, 0)))
    (tmp_path / name).write_text(text.format(*case.buses.index))
    with pytest.raises(ModelError, match=cause):
        read_outages(tmp_path / name, case)


def test_only_the_listed_outages_are_defended(saved, tmp_path):
    tables = two_buses(0.1, 60, 100, (50, -50, 200, 0), (10, 10, 30))
    path, listed = str(saved(tables)), tmp_path / "outages.csv"
    free = SCOPF(path, outages={"unit": [("generator", 1)]}).solve()
    assert (free.status, free.cost_of_security) == ("secure", 0)
    listed.write_text("outage,branches,generators\nline,1,\nall,1 2,3\n")
    found = json.loads(CliRunner().invoke(app, ["scopf", path, "--outages", str(listed), "--json"]).stdout)
    # One line may carry 72 MVA.
    assert 70 < sum(unit["Pg"] for unit in found["generators"][:2]) < 72
    assert [(row["size"], row["checked"], row["plain_violating"]) for row in found["counts"]] == [
        (1, 1, 1),
        (3, 1, 0),
    ]
    assert [(row["label"], row["outcome"]) for row in found["outages"]] == [("all", "load_cut_off")]
    assert "generator 3 (all)" in CliRunner().invoke(app, ["scopf", path, "--outages", str(listed)]).stdout


def test_bad_input(saved):
    path = saved(grid_tables(6, 0))
    for cause, call in {
        "k must": lambda: SCOPF(path, 0),
        "in service": lambda: SCOPF(path, 99),
        "either k": lambda: SCOPF(path, 2, outages={"a": [("branch", 1)]}),
        "has bus 1": lambda: SCOPF(path, outages={"a": [("bus", 1)]}),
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
    assert "N-2, sampled" in CliRunner().invoke(app, [*arguments, "--rounds", "0"]).stdout
    assert CliRunner().invoke(app, [*arguments, "--loading", "0"]).exit_code == 2
    ran = run_python("-m", "graphopt", *arguments, "--json", ranks=2)
    assert ran.returncode == 0, ran.stderr
    together = json.loads(ran.stdout)
    assert together["objective"] == pytest.approx(alone["objective"], rel=1e-5)
    assert together["counts"] == alone["counts"]


@pytest.mark.parametrize("twin", ["STORM", "storm."])
def test_a_slip_in_a_label_does_not_split_an_outage(saved, tmp_path, twin):
    (path := tmp_path / "list.csv").write_text(f"outage,element,number\nstorm,branch,1\n{twin},branch,2\n")
    with pytest.raises(ModelError, match="one outage or two"):
        SCOPF(saved(grid_tables(4, 0)), outages=path)
