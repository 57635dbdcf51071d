"""The matrix-free feasible-path step, against finite differences and the dense step."""

import numpy as np
import pyomo.environ as pyo
import pytest
from estimation import TRUE_RATES, estimation_graph
from layered_models import scalar_layer, steering
from scipy.special import lambertw

from graphopt import DenseLayer, ModelGraph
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


def test_wide_sums_inside_implicit_steps_become_variables_of_the_simulation():
    """Each of 30 shares depends on the logarithm of their weighted total, which is undefined at zero."""
    m, true = pyo.ConcreteModel(), np.linspace(0.5, 1.5, 30)
    m.rate, m.x = pyo.Var(range(30)), pyo.Var(range(30), initialize=1.0)
    m.feed, m.seen = (
        pyo.Param(mutable=True, initialize=1.0),
        pyo.Param(range(30), mutable=True, initialize=0.0),
    )
    total = sum(m.rate[i] * m.x[i] for i in range(30))
    m.balance = pyo.Constraint(range(30), rule=lambda m, i: m.x[i] * pyo.log(total) == m.feed * m.rate[i])
    m.miss = pyo.Objective(expr=sum((m.x[i] - m.seen[i]) ** 2 for i in range(30)))
    feeds = np.array([2.0, 3.0, 5.0])
    # The total t solves t log t = feed × Σ rate².
    logarithms = lambertw(feeds * (true @ true)).real
    graph = ModelGraph()
    master = graph.add_node("master")
    master.rate = pyo.Var(range(30), initialize=1.0)
    data = {"feed": feeds, "seen": np.outer(feeds / logarithms, true)}
    graph.add_scenarios("run", m, data, {"rate": master.rate}, copy=False)

    assert simulated(graph, "clustering")[0].blocks[0].batch.model.n_variables > 30
    solution = graph.solve(SchurSolver("clustering"), callback=lambda now: now.phase != "reduced")
    assert solution.value(master.rate) == pytest.approx(true, abs=1e-3)
