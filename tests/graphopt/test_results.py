"""Tables, pictures and files."""

import re

import casadi
import highspy
import matplotlib.image
import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from known_problems import farmer, hs71, maximise
from matplotlib.collections import PathCollection
from random_graphs import SHAPES, nested_graph
from scipy.spatial import KDTree

from graphopt import ModelError, ModelGraph


@pytest.mark.parametrize("solver", [None, "appsi_highs"])
@pytest.mark.parametrize("style", ["template", "function"])
def test_tables_hold_every_value_and_dual(style, solver):
    graph = farmer(style).graph
    master, years = graph["master"], graph["year"]
    link = graph.link({"beets": master.acres[2] <= 240}, name="quota")["beets"]
    solution = graph.solve(solver)
    values, duals = solution.values_table(), solution.duals_table()
    assert (len(values), len(duals)) == (3 + 3 * 9, 2 + 3 * (3 + 3))
    assert values.iloc[2].tolist() == ["master", pd.NA, "acres", 2, pytest.approx(240)]
    sold = solution.values_table(years["sell"]).pivot(index="scenario", columns="index", values="value")
    np.testing.assert_array_equal(sold, solution.value(years["sell"]))
    by_name = duals.groupby("constraint").dual.apply(list)
    assert by_name["quota"] == [solution.dual(link)] and by_name["land"] == [solution.dual(master.land)]
    assert by_name["links.acres"] == solution.dual(years.links["acres"]).ravel().tolist()
    assert solution.duals_table(master).constraint.tolist() == ["land"]
    assert len(solution.values_table(years, master.acres[0])) == 28
    with pytest.raises(ModelError, match="not an active variable"):
        solution.values_table(master.land)


def test_a_subgraphs_table():
    graph = nested_graph(3).partition(2)
    solution, part = graph.solve(), graph["part1"]
    table = solution.values_table(part)
    assert table[table.scenario.isna()].value.tolist() == solution.value(part.all_variables).tolist()
    assert set(table.variable) == {"x"} and table.node.str.startswith("part1.").all()


@pytest.mark.parametrize("ending", ["lp", "MPS"])
@pytest.mark.parametrize(
    ("build", "optimum"), [(lambda: farmer("template"), -108390), (farmer, -108390), (maximise, 7)]
)
def test_highs_solves_an_exported_file(tmp_path, build, optimum, ending):
    build().graph.write(path := tmp_path / f"model.{ending}")
    highs = highspy.Highs()
    highs.silent()
    highs.readModel(str(path.rename(path.with_suffix(f".{ending.lower()}"))))
    highs.run()
    assert highs.getObjectiveValue() == pytest.approx(optimum)


def test_an_nl_file_solves_and_a_failed_export_leaves_the_old_file(tmp_path):
    graph = hs71().graph
    graph.write(tmp_path / "hs71.nl")
    # CasADi's reader takes no comments.
    (tmp_path / "hs71.nl").write_text(re.sub("#.*", "", (tmp_path / "hs71.nl").read_text()))
    (read := casadi.NlpBuilder()).import_nl(str(tmp_path / "hs71.nl"))
    problem = {"x": casadi.vertcat(*read.x), "f": read.f, "g": casadi.vertcat(*read.g)}
    solver = casadi.nlpsol("hs71", "ipopt", problem, {"ipopt.print_level": 0, "print_time": False})
    found = solver(x0=read.x_init, lbx=read.x_lb, ubx=read.x_ub, lbg=read.g_lb, ubg=read.g_ub)
    assert float(found["f"]) == pytest.approx(17.0140173)
    assert sorted((tmp_path / "hs71.col").read_text().split()) == [f"n{i}.x" for i in range(4)]
    (tmp_path / "hs71.lp").write_text("old")
    for name, cause in ("hs71.lp", "cannot be written as LP"), ("hs71.txt", "must end in"):
        with pytest.raises(ModelError, match=cause):
            graph.write(tmp_path / name)
    assert (tmp_path / "hs71.lp").read_text() == "old" and len(list(tmp_path.iterdir())) == 4


def shaped(shape, size):
    graph = ModelGraph()
    nodes = graph.add_nodes("$n", range(size), rule=lambda node, _: node.add_component("x", pyo.Var()))
    graph.link(nodes[i].x <= nodes[j].x for i, j in SHAPES[shape](size, np.random.default_rng(0)))
    return graph


@pytest.mark.parametrize("size", [9, 900])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_layout_keeps_nodes_apart_and_colours_them_by_part(shape, size):
    (ax,) = shaped(shape, size).draw(color=[index % 3 for index in range(size)]).axes
    dots = next(item for item in ax.collections if isinstance(item, PathCollection))
    points = np.asarray(dots.get_offsets())
    gaps = KDTree(points).query(points, 2)[0][:, 1] / np.ptp(points, axis=0).max()
    assert len(points) == size and np.median(gaps) > 0.2 / size**0.5
    assert np.unique(dots.get_facecolors(), axis=0, return_counts=True)[1].tolist() == [size // 3] * 3
    assert len(ax.texts) == (size if size < 40 else 0)


def test_the_kkt_picture_has_the_matrix_pattern():
    graph = ModelGraph()
    a, b = graph.add_node("a"), graph.add_node("b")
    a.x, b.x, b.held = pyo.Var(range(2)), pyo.Var(), pyo.Var(initialize=1)
    b.held.fix()
    a.row = pyo.Constraint(expr=a.x[0] * a.x[1] == 1)
    graph.link(a.x[1] + b.x >= b.held)
    image = graph.draw_kkt().axes[0].images[0].get_array()
    expected = [[1, 1, 1, 0, 0], [1, 1, 1, 0, 1], [1, 1, 0, 0, 0], [0, 0, 0, 1, 1], [0, 1, 0, 1, 0]]
    np.testing.assert_array_equal(image.min(axis=2) < 0.5, expected)


@pytest.mark.parametrize("seed", range(4))
def test_pictures_are_saved(tmp_path, seed):
    graph = nested_graph(seed)
    graph.add_node("alone")
    for draw in graph.draw, graph.draw_kkt:
        draw(tmp_path / "picture.png")
        assert (
            0.005
            < (matplotlib.image.imread(tmp_path / "picture.png")[..., :3].min(axis=2) < 0.9).mean()
            < 0.8
        )
        with pytest.raises(ModelError, match="must end in"):
            draw(tmp_path / "picture")


def test_names_that_a_format_cannot_tell_apart(tmp_path):
    graph = ModelGraph()
    for name, least in ("a b", 1), ("a_b", 2):
        node = graph.add_node(name)
        node.x = pyo.Var(bounds=(least, None))
        node.cost = pyo.Objective(expr=node.x)
    graph.write(tmp_path / "model.lp")
    (highs := highspy.Highs()).silent()
    highs.readModel(str(tmp_path / "model.lp"))
    highs.run()
    assert highs.getObjectiveValue() == 3
