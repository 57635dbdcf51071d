import base64
import itertools
import json
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import torch
from grids import case_text, grid_tables, grid_text, with_dc_line_and_curves
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from typer.testing import CliRunner

from graphopt import ModelError, SolveError
from graphopt.cli import app
from graphopt.power import OPF, read_case
from graphopt.power.network import PowerNetwork
from graphopt.power.proxy import Proxy, kernels, read_loads, sample_loads, storage, train, training
from graphopt.solvers.convex import boxed

#: The length of y in the grid of most tests.
SIZE = 2 * (9 + len(grid_tables(9, 0)["gen"]))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("proxy") / "grid.m").write_text(grid_text(9, 0))
    return path


@pytest.fixture(scope="module")
def proxy(file):
    trained = train(file, spread=0.4, steps=150, width=32)
    trained.save(file.with_name("proxy.json"))
    return trained


def test_the_default_steps_go_by_the_size_of_the_case_and_not_by_the_clock(file, monkeypatch):
    def shares(**options):
        seen = []
        train(file, width=4, callback=lambda now: seen.append(now.share), **options)
        return seen

    hours = itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: 3600.0 * next(hours))
    monkeypatch.setattr(training, "_DEFAULT_BUS_STEPS", 4 * 9)
    assert shares() == [0.25, 0.5, 0.75, 1]
    assert shares(time_limit=7200) == [0.5, 1]


def case_of(tables, folder):
    (folder / "case.m").write_text(case_text(tables))
    return read_case(folder / "case.m")


def assert_feasible(found, Pd, Qd):
    """In complex numbers, from the case's tables alone."""
    network = found.network
    buses, units, base = network.buses, network.generators, network.case.base_mva
    voltages = found.Vm * np.exp(1j * np.radians(found.Va))
    surplus = -(Pd + 1j * Qd) - found.Vm**2 * (buses["Gs"] - 1j * buses["Bs"]).to_numpy()
    np.add.at(surplus.T, buses.index.get_indexer(units["bus"]), (found.Pg + 1j * found.Qg).T)
    for branch in network.branches.itertuples():
        i, j = buses.index.get_indexer([branch.from_bus, branch.to_bus])
        near, far = (
            voltages[:, i] / ((branch.tap or 1) * np.exp(1j * np.radians(branch.shift))),
            voltages[:, j],
        )
        for bus, here, there in (i, near, far), (j, far, near):
            flow = base * here * np.conj((here - there) / (branch.r + 1j * branch.x) + 0.5j * branch.b * here)
            surplus[:, bus] -= flow
            assert (abs(flow) < (branch.rateA or np.inf) + 1e-4 * base).all()
        difference = found.Va[:, i] - found.Va[:, j]
        assert (branch.angmin - 0.01 < difference).all() and (difference < branch.angmax + 0.01).all()
    assert abs(surplus).max() < 1.5e-6 * base
    for values, table, name, unit in (
        (found.Vm, buses, "V", 1),
        (found.Pg, units, "P", base),
        (found.Qg, units, "Q", base),
    ):
        least, most = table[[f"{name}min", f"{name}max"]].to_numpy().T
        assert (values > least - 1e-4 * unit).all() and (values < most + 1e-4 * unit).all()
    references = (buses["type"] == 3).to_numpy()
    assert abs(found.Va - buses["Va"].to_numpy())[:, references].max(initial=0) < 0.01


def optima(case, Pd, Qd):
    opf = OPF(case)
    return np.array([opf.set_loads(*loads) or opf.solve().objective for loads in zip(Pd, Qd, strict=True)])


def test_training_brings_feasible_predictions_close_to_the_optima(file, proxy):
    loads = sample_loads(proxy.network, 10, 0.4, seed=9)
    found, best = proxy.predict(*loads, repair=False), optima(file, *loads)
    assert set(found.status) == {"feasible"} and found.is_familiar.all()
    assert_feasible(found, *loads)
    gaps = found.cost / best - 1
    before = train(file, spread=0.4, steps=0, width=32).predict(*loads, repair=False).cost / best - 1
    assert gaps.min() > -1e-5 and gaps.mean() < min(0.002, before.mean() / 2)
    assert proxy.assess(*loads) == pytest.approx((10, 10, 10, gaps.mean(), gaps.max()), abs=1e-6)


def awkward(seed):
    """Two islands, of which one has two references and no generator at the first."""
    first, second = grid_tables(10, seed), grid_tables(5, seed + 1)
    for name, columns in ("bus", [0]), ("gen", [0]), ("branch", [0, 1]):
        second[name][:, columns] += 100
    first["bus"][0, 1], first["bus"][[1, 6], 1], first["bus"][[1, 6], 8] = 2, 3, 5.0
    second["bus"][0, 1], second["branch"][:, 5], second["bus"][3, 11:13] = 2, 0, 1.02
    tables = {name: np.vstack([first[name], second[name]]) for name in first}
    gen, costs = tables["gen"], np.pad(tables["gencost"], ((0, 0), (0, 3)))
    gen[1, 8:10], gen[3, 3:5] = 20, 5
    # A dispatchable load, a generator that is off, and a piecewise-linear cost.
    gen[4, 3:5], gen[4, 8:10], costs[4, 4:7] = (0, -4), (0, -10), (0, 35, 0)
    gen[-1, 7], costs[2] = 0, (1, 0, 0, 3, 0, 0, 50, 900, 200, 6000)
    reactive = np.tile([2, 0, 0, 3, 0.01, 0, 0, 0, 0, 0], (len(gen), 1))
    return tables | {"gencost": np.vstack([costs, reactive])}


def test_an_awkward_case(tmp_path):
    case = case_of(awkward(3), tmp_path)
    trained = train(case, spread=0.1, steps=30, width=16)
    loads = sample_loads(trained.network, 4, 0.1, seed=1)
    found = trained.predict(*loads, repair=False)
    assert found.is_feasible.all()
    assert_feasible(found, *loads)
    assert found.Qg[:, 4] == pytest.approx(0.4 * found.Pg[:, 4], abs=1e-4)
    assert found.cost == pytest.approx(optima(case, *loads), rel=0.01)

    problem, x = trained.problem, torch.tensor(trained.problem.loads(*loads)[:1])
    y = trained.answer(x)
    assert torch.allclose(problem._quick_equalities(1.01 * y, x), problem.equalities(1.01 * y, x))
    assert torch.allclose(problem._quick_inequalities(y, x), problem.inequalities(y, x))
    jacobians = problem._of_equalities(), problem._of_inequalities()
    for function, given_one in zip((problem.equalities, problem.inequalities), jacobians, strict=True):
        exact = torch.func.jacrev(function)(y, x)[0, :, 0].numpy()
        np.subtract.at(exact, given_one[:2], given_one.values(y, x)[0].numpy())
        assert abs(exact).max() < 1e-9


def test_linear_costs_are_dispatched_by_merit_before_any_training(tmp_path):
    tables = grid_tables(30, 2)
    tables["gencost"][:, 4] = 0
    untrained = train(case := case_of(tables, tmp_path), steps=0, width=4)
    loads = sample_loads(untrained.network, 4, seed=1)
    found, best = untrained.predict(*loads, repair=False), optima(case, *loads)
    assert_feasible(found, *loads)
    untrained.guess.head.bias.data.zero_()
    unpulled = untrained.predict(*loads, repair=False)
    assert (found.cost - best).mean() < (unpulled.cost - best).mean() / 2


def test_dc_lines_and_capability_curves_are_kept(tmp_path):
    tables = with_dc_line_and_curves(grid_tables(12, 1))
    trained = train(case := case_of(tables, tmp_path), spread=0.1, steps=10, width=8)
    loads = sample_loads(trained.network, 2, 0.1, seed=1)
    found = trained.predict(*loads, repair=False)
    assert found.is_feasible.all() and found.cost == pytest.approx(optima(case, *loads), rel=0.01)
    assert (found.Qg - (25 - found.Pg / 4)).max() == pytest.approx(0, abs=0.5)
    assert found.dc_lines["Pt"] == pytest.approx(0.98 * found.dc_lines["Pf"] - 0.2, abs=1e-4)
    assert len(found.tables()["dc_lines"]) == 2
    trained.save(tmp_path / "proxy.json")
    with pytest.raises(ModelError, match="whose DC lines"):
        Proxy.load(tmp_path, case_of({name: tables[name] for name in tables if name != "dcline"}, tmp_path))


def test_failures_are_repaired_or_marked(file, proxy):
    uncorrected = Proxy.load(file.with_name("proxy.json"), file)
    uncorrected.layer.steps = 0
    Pd, Qd = proxy.network.buses[["Pd", "Qd"]].to_numpy().T[:, None] * np.array([[0.05], [4.0], [1e3]])
    raw, found = uncorrected.predict(Pd, Qd, repair=False), uncorrected.predict(Pd, Qd)
    assert raw.status.tolist() == ["violated"] * 3 and raw.violation[0] > 1e-4 and not raw.is_familiar.any()
    assert found.status.tolist() == ["repaired", "unrepairable", "unrepairable"]
    assert found.is_feasible.tolist() == [True, False, False] and np.isnan(found.Pg[2]).all()
    assert found.cost[0] == pytest.approx(optima(file, Pd[:1], Qd[:1])[0], rel=1e-6)
    assert_feasible(uncorrected.predict(Pd[0], Qd[0]), Pd[0], Qd[0])


def test_the_check_does_not_trust_the_layer(proxy, monkeypatch):
    answer = proxy.answer
    monkeypatch.setattr(proxy, "answer", lambda x: answer(x + 3e-6))
    assert proxy.predict(*sample_loads(proxy.network, 1), repair=False).status == ["violated"]


def test_bad_arguments(file, proxy, tmp_path):
    Pd, Qd = sample_loads(proxy.network, 2)
    for arguments, message in [
        ((Pd, Qd[0]), "same shape"),
        ((Pd.T, Qd.T), "each of the 9 buses"),
        ((Pd, Qd * [[1], [np.nan]]), "Qd at bus .* sample 1"),
    ]:
        with pytest.raises(ModelError, match=message):
            proxy.predict(*arguments)
    for options, message in (
        ({"spread": 20}, "spread"),
        ({"device": "abacus"}, "abacus"),
        ({"device": "meta"}, "meta"),
    ):
        with pytest.raises(ModelError, match=message):
            train(file, **options)
    with pytest.raises(SolveError, match="any of 2 training loads"):
        train(file, (9 * Pd, 9 * Qd))
    tables = grid_tables(5, 0)
    tables["bus"] = np.vstack([tables["bus"], [99, 1, 0, 0, *tables["bus"][0, 4:]]])
    with pytest.raises(ModelError, match="bus 99 has no generator"):
        train(case_of(tables, tmp_path))


def test_a_seed_gives_one_proxy_and_a_callback_stops_it(file):
    seen = []
    files = [
        train(file, width=8, seed=seed, callback=lambda now: seen.append(now.step) or now.step == 2).encoded()
        for seed in (1, 1, 2)
    ]
    assert files[0] == files[1] != files[2] and seen == [1, 2] * 3


def test_loads_are_drawn_as_by_rejection(proxy):
    P, Q = sample_loads(proxy.network, 4000, 0.7, 0.8)
    ours = P / proxy.network.buses["Pd"].to_numpy()
    covariance = (0.7 / 1.645) ** 2 * (np.eye(9) + 1) / 2
    draws = np.random.default_rng(0).multivariate_normal(np.ones(9), covariance, 8000)
    kept = draws[(abs(draws - 1) < 0.7).all(axis=1)]
    for statistic in np.mean, np.std, np.max:
        assert ks_2samp(statistic(ours, axis=1), statistic(kept, axis=1)).pvalue > 0.01
    assert np.quantile(P / np.hypot(P, Q), [0, 0.5, 1]) == pytest.approx([0.8, 0.9, 1], abs=0.005)


def test_a_saved_proxy_predicts_the_same_for_its_own_case_alone(file, proxy, tmp_path):
    tables, loads = grid_tables(9, 0), sample_loads(proxy.network, 3)
    tables["bus"][:, 2] += 1
    loaded = Proxy.load(file.with_name("proxy.json"), case_of(tables, tmp_path))
    assert np.array_equal(loaded.predict(*loads).Pg, proxy.predict(*loads).Pg)
    tables["branch"][3, 5] += 1
    tables["gencost"][0, 5] += 1
    with pytest.raises(ModelError, match="trained for grid, whose branches, costs are not"):
        Proxy.load(file.with_name("proxy.json"), case_of(tables, tmp_path))


@pytest.mark.parametrize(
    ("changes", "resign", "message"),
    [
        ({"format": "other"}, False, "not a proxy"),
        ({"format_version": 3}, False, "newer graphopt"),
        ({"width": "32"}, False, "At width"),
        ({"width": 31}, False, "checksum"),
        ({"width": 2**19}, True, "no first.weight of the shape"),
        ({"arrays": {}}, True, "no scale"),
        ({"arrays": {"scale": base64.b64encode(np.full(SIZE, np.nan)).decode()}}, True, "not finite"),
        ({"arrays": {"scale": base64.b64encode(np.zeros(SIZE)).decode()}}, True, "no scale that is positive"),
    ],
)
def test_a_bad_file_is_refused(file, proxy, tmp_path, changes, resign, message):
    content = json.loads(proxy.encoded()) | changes
    if resign:
        content["checksum"] = storage._ProxyFile(**content).digest()
    (path := tmp_path / "proxy.json").write_text(json.dumps(content))
    with pytest.raises(ModelError, match=message):
        Proxy.load(path, file)
    path.write_bytes(proxy.encoded()[:-9])
    with pytest.raises(ModelError, match="cut short"):
        Proxy.load(path, file)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """For the buses 1, 2 and 30, with loads of 10 MW and 2 MVAr."""
    tables, folder = grid_tables(3, 0), tmp_path_factory.mktemp("loads")
    renamed = np.vectorize(dict(zip(tables["bus"][:, 0], [1, 2, 30], strict=True)).get)
    for name, columns in ("bus", [0]), ("gen", [0]), ("branch", [0, 1]):
        tables[name][:, columns] = renamed(tables[name][:, columns])
    tables["bus"][:, 2:4] = 10, 2
    network = PowerNetwork(case_of(tables, folder))

    def read(text, encoding="utf-8"):
        (folder / "loads.csv").write_bytes(text.encode(encoding))
        return read_loads(folder / "loads.csv", network)

    return read


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "scenario,bus,Pd,Qd\na,30,1.5,0.3\nb,30,1200,240\n",
        "Loads for Monday\r\n\r\nBus ID;P (kW);Q [kVAr];Scenario\r\n"
        "30;1500,0;300;a\r\n;;;\r\n30;1.200.000;240000;b\r\n",
        ",scenario,bus,load_MW\n0,a,30.0,1.5\n1,b,30.0,1.2e3\nTotal,,,1201.5\n",
        'name,Qd_30,Pd_30,Pd_1\na,0.3,1.5,10\nb,240,"1,200",10\n',
        "t,Pd_30,scaling\na,1.5,1\nb,1200,1.0\nAverage,600.75,1\n",
        "hour\tBus 30 P (p.u.)\n# a note\na\t0.015\nb\t12\n",
        "scenario  bus  Pd (MW)\na   30   1.5\nb   30   1200\n",
    ],
)
def test_loads_as_people_save_them(read, text, encoding):
    Pd, Qd, names = read(text, encoding)
    assert names == ["a", "b"]
    assert np.allclose(Pd, [[10, 10, 1.5], [10, 10, 1200]]) and np.allclose(Qd, Pd / 5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n4,5,6\n", "no header"),
        ("bus,Pd\n", "no loads"),
        ("bus,Pd\n7,1\n", "line 2: case has no bus 7"),
        ("bus,Pd\n1,1\n1,2\n", "line 3: bus 1 has a second Pd"),
        ("bus,Pd,Qd\n1,,2\n", "line 2, Pd: the cell is empty"),
        ("bus,Pd,Qd\n1,1,5,2\n", "line 2 has 4 cells"),
        ("bus,Pd,Qd\n1,1,5\n2,1", "line 3 has 2 cells"),
        ("bus;Pd\n1;1,234\n", "decimal comma or a thousands"),
        ("bus,Pd\n1,1e999\n", "too large"),
        ("bus,Pd (%)\n1,5\n", "must be in MW"),
        ("bus,Pd,Qdem\n1,5,1\n", "may be the reactive load"),
        ("Pd_1,Pdd_2\n1,5\n", "'Pdd_2' is not a load's heading"),
        ("scenario,bus,Pd\nam,1,5\nAM,2,5\n", "'am' has no row for bus 2"),
        ("hour,bus,Pd\n1,1,5\n,2,5\n", "line 3 has no hour"),
        ("day,bus,Pd\n1,1,5\n2,2,5\n", "'1' has no row for bus 2"),
        ("bus,Pd,cos phi\n1,5,0.8\n", "'cos phi' is not read"),
        ("bus,Pd,scaling,in_service\n1,5,1.0,False\n", "'in_service' is not read"),
        ("Loads in kW\nbus,Pd\n1,5\n", "title speaks of kW"),
        ("bus;Pd (kW)\n1;80.000\n", "decimal point or a thousands"),
    ],
)
def test_unclear_loads_are_refused(read, text, message):
    with pytest.raises(ModelError, match=message):
        read(text)


@settings(max_examples=30)
@given(st.lists(st.floats(-998, 1e6), min_size=6, max_size=6), st.sampled_from([",.", ";,", "\t,", "|."]))
def test_loads_come_back_from_pandas(read, numbers, marks):
    table = pd.DataFrame(
        [numbers, [0.5] * 6], columns=[f"{kind}d_{bus}" for kind in "PQ" for bus in (1, 2, 30)]
    )
    assert np.array_equal(np.hstack(read(table.to_csv(sep=marks[0], decimal=marks[1]))[:2]), table)


def test_commands(file, proxy, tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, ["proxy", *map(str, arguments)])
        return result.exit_code, json.loads(result.stdout) if "--json" in arguments else result.stdout

    loads, buses = tmp_path / "loads.csv", proxy.network.buses
    table = pd.DataFrame(sample_loads(proxy.network, 20)[0], columns=buses.index).add_prefix("Pd_")
    table.to_csv(loads, index=False)
    code, trained = run("train", file, "--loads", loads, "--steps", 3, "--out", tmp_path, "--json")
    assert code == 0 and trained["steps"] == 3 and trained["assessment"]["feasible"] == 4
    assert run("train", file, "--loads", loads, "--spread", 0.1)[0] == 2
    code, text = run("predict", file, trained["proxy"])
    assert code == 0 and "1 feasible" in text

    table[:2].mul([1, 5], axis=0).to_csv(loads, index=False)
    code, found = run("predict", file, tmp_path, loads, "--out", tmp_path, "--json")
    assert code == 1 and found["counts"] == {"feasible": 1, "unrepairable": 1}
    served = pd.read_csv(tmp_path / "generators.csv").query("status == 'feasible'")["Pg"].sum()
    assert 1 < served / table.iloc[0].sum() < 1.05
    assert run("predict", file, tmp_path, loads, "--no-repair", "--json")[1]["counts"]["violated"] == 1
    code, found = run("predict", file, loads, "--json")
    assert code == 2 and "not valid JSON" in found["error"]


def test_loads_that_are_labelled_by_bus_follow_their_labels(file, proxy):
    loads = proxy.network.buses[["Pd", "Qd"]]
    shuffled, opf = loads.sort_values("Pd"), OPF(file)
    assert proxy.predict(shuffled["Pd"], shuffled[["Qd"]].T).cost == proxy.predict(*loads.to_numpy().T).cost
    objective = opf.solve().objective
    opf.set_loads(shuffled["Pd"], shuffled["Qd"])
    assert opf.solve().objective == pytest.approx(objective)
    with pytest.raises(ModelError, match=r"Pd must be labelled by 1, 2, 4.* lacks 1, 4"):
        opf.set_loads(loads["Pd"].rename(lambda bus: bus + 1), loads["Qd"])


def test_a_scenarios_name_stays_text_in_a_spreadsheet(file, proxy, tmp_path):
    proxy.save(tmp_path / "proxy.json")
    bus, load = next(proxy.network.buses["Pd"].items())
    names = ["=1+1", "@a", "-b", "-1.5", "noon"]
    (tmp_path / "a.csv").write_text(f"name,Pd_{bus}\n" + "".join(f"{name},{load}\n" for name in names))
    CliRunner().invoke(
        app, ["proxy", "predict", *map(str, (file, tmp_path, tmp_path / "a.csv", "--out", tmp_path))]
    )
    for table in "scenarios", "buses":
        written = pd.read_csv(tmp_path / f"{table}.csv")["scenario"].unique().tolist()
        assert written == ["'=1+1", "'@a", "'-b", "-1.5", "noon"]


def test_the_kernels_predict_the_same_as_python(proxy, monkeypatch):
    loads = sample_loads(proxy.network, 2, 0.4, seed=3)
    expected = proxy.predict(*loads, repair=False)
    for kernel in *kernels.ALL, boxed.project_each:
        monkeypatch.setattr(kernel, "run", kernel.__wrapped__)
    assert proxy.predict(*loads, repair=False).Pg == pytest.approx(expected.Pg, abs=1e-8)


def test_a_batch_is_the_same_on_any_number_of_cores(proxy, monkeypatch, use_cores):
    monkeypatch.setattr("graphopt.power.proxy.proxy._PIECE", 1)
    loads, found = sample_loads(proxy.network, 32, 0.4), []
    for count in 1, 3:
        use_cores(count)
        found.append(proxy.predict(*loads, repair=False))
    assert found[0].is_feasible.any() and np.array_equal(found[0].Pg, found[1].Pg)


def test_only_proxies_need_pytorch(file):
    script = """
import sys
import time

class NoTorch:
    def find_spec(self, name, *_):
        if name == "torch":
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, NoTorch())
import graphopt.power
from graphopt.cli import app
app()
"""
    run = subprocess.run(
        [sys.executable, "-c", script, "proxy", "train", file], capture_output=True, text=True
    )
    assert run.returncode == 2 and 'pip install ".[layers]"' in run.stderr
