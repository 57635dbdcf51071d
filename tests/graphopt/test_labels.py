"""Labelled data in any order gives what plain arrays give in the right order."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from grids import grid_text

from graphopt import ModelError, ModelGraph
from graphopt.control import Controller, ControlProblem, simulate
from graphopt.control.policy.forward import Layer
from graphopt.control.policy.signals import ControllerSignals, Signals
from graphopt.models import farmer
from graphopt.power import OPF

YEARS, SITES, HOURS = [2021, 2019, 2020], ["west", "east", "north"], [2, 1]
TARGETS = np.random.default_rng(0).normal(size=(3, 3, 2))
WEIGHTS = np.array([0.2, 0.3, 0.5])
TABLE = pd.DataFrame(TARGETS.reshape(3, -1), YEARS, pd.MultiIndex.from_product([SITES, HOURS]))
MEAN = np.tensordot(WEIGHTS, TARGETS, 1)


def template(sites=SITES):
    m = pyo.ConcreteModel()
    m.target, m.x = pyo.Param(sites, HOURS, mutable=True, initialize=0), pyo.Var(sites, HOURS)
    m.cost = pyo.Objective(expr=sum((m.x[key] - m.target[key]) ** 2 for key in m.x))
    return m


def averaging(data, weights, model=None, link=lambda x: x):
    graph = ModelGraph()
    graph.add_node("mean").x = x = pyo.Var(SITES, HOURS)
    return (
        graph,
        x,
        graph.add_scenarios("year", model or template(), {"target": data}, {"x": link(x)}, weights),
    )


def shuffled(table, seed):
    table = table.sample(frac=1, random_state=seed)
    return table.sample(frac=1, random_state=seed, axis=1) if table.ndim == 2 else table


FORMS = {
    "frame": lambda table: table,
    "dictionaries": lambda table: table.to_dict("index"),
    "series by year": lambda table: dict(table.iterrows()),
    "frames by year": lambda table: {year: row.unstack() for year, row in table.iterrows()},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("model", [None, lambda number: template(np.roll(SITES, number).tolist())])
def test_data_and_weights_go_by_their_labels(form, model):
    weights = pd.Series(WEIGHTS, YEARS)
    graph, x, years = averaging(form(shuffled(TABLE, 1)), shuffled(weights, 5), model)
    assert np.allclose(graph.solve().value(x), MEAN)
    years.set_data(target=form(2 * shuffled(TABLE, 3)))
    years.set_weights(shuffled(weights, 4).to_dict())
    assert np.allclose(graph.solve().value(x), 2 * MEAN)
    if model is None:
        years.set_data(target=TARGETS[[YEARS.index(year) for year in years.labels]])
        assert np.allclose(graph.solve().value(x), MEAN)


def test_default_labels_are_positions_and_shuffled_ones_are_not():
    plain = pd.DataFrame(TARGETS.reshape(3, -1))
    graph, x, _ = averaging(plain, pd.Series(WEIGHTS)[::-1])
    assert np.allclose(graph.solve().value(x), MEAN)


@pytest.mark.parametrize(
    ("data", "weights", "cause"),
    [
        (TABLE, pd.Series(WEIGHTS, [2021, 2019, 1999]), "lacks 2020 and has the unknown 1999"),
        (TABLE, pd.Series(WEIGHTS, [2021, 2019, 2019]), "repeats 2019"),
        (TABLE.rename(columns={"west": "West"}), None, r"lacks \('west', 2\)"),
        (TABLE.T.reset_index(drop=True).T.set_axis(range(1, 7), axis=1), None, "unknown 1, 2"),
        (dict.fromkeys(TABLE.columns, np.ones(6)), None, "labelled by its indices"),
    ],
)
def test_labels_that_do_not_fit_are_refused(data, weights, cause):
    with pytest.raises(ModelError, match=cause):
        averaging(data, weights)


def test_linked_variables_pair_by_key_in_copies_too():
    graph, x, _ = averaging(TARGETS, WEIGHTS, link=lambda x: dict(sorted(x.items())))
    copy = graph.copy()
    assert np.allclose(graph.solve().value(x), MEAN) and np.allclose(
        copy.solve().value(copy.twin_of(x)), MEAN
    )


def test_directions_and_weights_of_sensitivities():
    graph, x, years = averaging(shuffled(TABLE, 1), pd.Series(WEIGHTS, YEARS))
    solution = graph.solve()
    assert np.allclose(solution.derivative((years["target"], shuffled(TABLE, 3))).value(x), MEAN)
    gradient = solution.gradient(years["target"], values=[(x, shuffled(TABLE.loc[2019].unstack(), 3))])
    shares = pd.Series(WEIGHTS, YEARS)[years.labels].to_numpy()
    assert np.allclose(gradient, shares[:, None, None] * TARGETS[1])


def test_columns_of_sums_and_partitions():
    graph = ModelGraph()
    towns = graph.add_nodes("town", SITES)
    for town in towns.values():
        town.x = pyo.Var()
    pipes = pd.DataFrame({"to": SITES, "gain": [1.0, 2.0, 4.0]}, ["p", "q", "r"])
    by_town = {site: towns[site].x for site in sorted(SITES)}
    graph.link_sums("flow", [(pipes["to"], lambda x, gain: gain * x, by_town, pipes["gain"][::-1])], equals=4)
    assert np.allclose(graph.solve().value(list(towns[:].x)), [4, 2, 1])
    with pytest.raises(ModelError, match="lacks 'r'"):
        graph.link_sums("bad", [(pipes["to"], max, by_town, pipes["gain"].rename({"r": "s"}))], equals=4)
    parts = graph.partition(pd.Series({"town[north]": "a", "town[west]": "b", "town[east]": "b"}))
    assert parts["a"].all_nodes == [towns["north"]]


def test_the_farmer_reads_crops_by_name():
    yields = pd.DataFrame(farmer.TEXTBOOK_YIELDS, columns=farmer.CROPS).sort_index(axis=1)
    assert farmer.graph(yields=yields).solve().objective == pytest.approx(-108390)


def test_loads_go_by_bus_and_by_sample(tmp_path):
    (tmp_path / "grid.m").write_text(grid_text(5, 0))
    opf = OPF(tmp_path / "grid.m")
    Pd, Qd = opf.network.buses["Pd"], opf.network.buses["Qd"]
    opf.set_loads(shuffled(Pd, 1).to_dict(), shuffled(Qd, 2).rename(str))
    assert [100 * node.real_load.value for node in opf.graph.all_nodes] == pytest.approx(Pd.tolist())
    assert [100 * node.reactive_load.value for node in opf.graph.all_nodes] == pytest.approx(Qd.tolist())
    with pytest.raises(ModelError, match="unknown 999"):
        opf.set_loads(Pd.to_dict() | {999: 1.0}, Qd)
    table = pd.DataFrame([Pd, 2 * Pd], ["night", "noon"])
    assert np.array_equal(opf.network.loads_in_order(table, table.iloc[::-1, ::-1]), [table, table])


def test_dictionaries_need_no_pandas():
    code = (
        "import sys; from graphopt.io import in_order\n"
        "assert list(in_order({'b': 1, 'a': 2}, 'x', ['a', 'b'])) == [2, 1] and 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_layer_reads_its_inputs_by_index():
    layers = pytest.importorskip("graphopt.layers")
    graph = ModelGraph()
    m = graph.add_node("fit", template())
    (x,) = layers.GraphLayer(graph, [m.target], [m.x])(TABLE.sort_index(axis=1))
    assert np.allclose(x, TARGETS)


def test_controllers_and_starts_go_by_name():
    rng, box = np.random.default_rng(0), Signals.of_ranges
    parts = (box({f"{letter}{number}": (0, 1) for number in (1, 2)}) for letter in "xurd")
    ports = ControllerSignals(*parts, remembers=True, rate_limits=np.full(2, np.inf))
    controller = Controller(ports, [Layer(rng.normal(size=(2, 8)) / 20, np.zeros(2))])
    signals = {"x": ports.states, "previous": ports.inputs, "reference": ports.references}
    tables = {
        keyword: pd.DataFrame(own.physical(rng.uniform(-1, 1, (2, len(own)))), columns=own.names)
        for keyword, own in (signals | {"disturbance": ports.disturbances}).items()
    }
    expected = controller(**{keyword: table.to_numpy() for keyword, table in tables.items()})
    backwards = {keyword: table.iloc[:, ::-1] for keyword, table in tables.items()}
    assert np.array_equal(controller(**backwards), expected)
    assert np.array_equal(
        controller(**{key: each.to_dict("list") for key, each in backwards.items()}), expected
    )
    assert np.array_equal(controller(**{key: each.iloc[1] for key, each in backwards.items()}), expected[1])
    with pytest.raises(ModelError, match="unknown 'level'"):
        controller(**backwards | {"x": {"level": 1.0}})

    problem = ControlProblem(
        states={"a": (-9, 9), "b": (-9, 9)},
        inputs={"u": (-1, 1), "v": (-1, 1)},
        dynamics=lambda x, u: {"a": u.u, "b": u.v},
        stage_cost=lambda x, u: x.a**2 + x.b**2,
        dt=1,
        horizon=2,
    )
    run = simulate(problem, lambda x: {"v": [0.5], "u": [0.0]}, [{"b": 1.0, "a": -1.0}])
    assert np.allclose(run.states[:, 0], [[-1, 1], [-1, 1.5], [-1, 2]])


def test_a_plants_matrices_share_one_order_of_states():
    system = pytest.importorskip("graphopt.models.robust.system")
    A = pd.DataFrame([[1.0, 2.0], [3.0, 4.0]], ["x", "v"], ["x", "v"])
    B = pd.DataFrame({"force": {"v": 1.0, "x": 0.0}})
    plant = system.System(A[["v", "x"]], B, np.eye(2), np.eye(2))
    assert plant.A.tolist() == [[1, 2], [3, 4]] and plant.B.tolist() == [[0], [1]]
