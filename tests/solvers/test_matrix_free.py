"""The matrix-free feasible-path step, against finite differences and the dense step."""

import numpy as np
import pytest
from estimation import TRUE_RATES, estimation_graph
from layered_models import scalar_layer, steering

from graphopt import DenseLayer
from graphopt.graph.solving.solve import compile_graph
from graphopt.solvers import SchurSolver
from graphopt.solvers.reduced import matrix_free, sketch
from graphopt.solvers.reduced.linearisation import Linearisation
from graphopt.solvers.reduced.model import DenseModel
from graphopt.solvers.reduced.penalty import BoundPenalty
from graphopt.solvers.reduced.space import ReducedSpace


def simulated(graph, method="auto"):
    nlp = compile_graph(graph._graph_data).nlp
    x = np.nan_to_num(nlp.start)
    space = ReducedSpace.find(nlp, x, method)
    return space, space.simulate(space.guess(x), x[: space.size])


@pytest.mark.parametrize("implicit", [False, True])
def test_sweeps_through_layers_agree_with_finite_differences(implicit):
    space, point = simulated(steering(hidden=(4, 3), implicit=implicit))
    scalar = simulated(steering(scalar_layer, hidden=(4, 3), implicit=implicit))[1]
    assert point.x[space.lifting.variables] == pytest.approx(scalar.x)

    random, linearisation = np.random.default_rng(0), Linearisation(space, point)
    step = random.normal(size=space.size)
    ahead, behind = (space.simulate(point.x, point.x[: space.size] + h * step) for h in (1e-5, -1e-5))
    change = (ahead.x - behind.x) / 2e-5
    assert linearisation.push(step)[: len(change)] == pytest.approx(change, abs=1e-5)
    weights = random.normal(size=len(change))
    gradient = linearisation.pull(weights, np.zeros(len(space.outputs)))
    assert gradient @ step == pytest.approx(weights @ change, rel=1e-5)


def step_of(kind, graph, damping=1e-3):
    """The step with tight limits, some of which it brings into play."""
    space, point = simulated(graph)
    limits, linearisation = BoundPenalty(space, point), Linearisation(space, point)
    limits.tune(30.0, 0.15)
    values = limits.values(point)
    model = kind(linearisation, None, limits, np.arange(len(values)))
    gradient = linearisation.pull(point.gradient, np.zeros(len(space.outputs)))
    return model.minimise(gradient, values, np.full(space.size, damping), np.zeros(space.size))


@pytest.mark.parametrize("layer", [DenseLayer, scalar_layer])
@pytest.mark.parametrize("rows", [3, 160], ids=["clustered", "several rows for each scenario"])
def test_conjugate_gradients_converge_to_the_dense_step(layer, rows, monkeypatch):
    monkeypatch.setattr("graphopt.solvers.reduced.model._ACTIVE_SET_PASSES", 50)
    monkeypatch.setattr(matrix_free, "_TRUNCATION", 1e-12)
    monkeypatch.setattr(matrix_free, "_MOST_DIRECTIONS", 300)
    monkeypatch.setattr(sketch, "_OBJECTIVE_ROWS", rows)
    monkeypatch.setattr(sketch, "_LIMIT_ROWS", rows)
    dense, fall = step_of(DenseModel, steering(scalar_layer, count=10))
    step, predicted = step_of(matrix_free.MatrixFreeModel, steering(layer, count=10))
    assert predicted == pytest.approx(fall, rel=1e-5) and step == pytest.approx(dense, abs=5e-3)


@pytest.mark.parametrize("implicit", [False, True])
def test_a_model_that_is_no_network_is_estimated_without_a_matrix(implicit, monkeypatch):
    monkeypatch.delattr(Linearisation, "matrices")
    graph, seen = estimation_graph(6, implicit), []
    solution = graph.solve(SchurSolver("clustering"), callback=seen.append)
    assert solution.status == "optimal"
    assert solution.value(graph.nodes["master"].k) == pytest.approx(TRUE_RATES, rel=1e-5)
    assert [now for now in seen if now.phase == "reduced"][-1].objective < 1e-8 * seen[0].objective
