"""`DenseLayer` against the same models written in scalars."""

import pickle
import shutil

import numpy as np
import pyomo.environ as pyo
import pytest
from layered_models import SCALAR_ACTIVATIONS, chain_of, scalar_layer, steering

from graphopt import DenseLayer, ModelError, ModelGraph, SolveError
from graphopt.solvers import IpoptSolver, SchurSolver


def mixed_graph(layer, seed):
    """Two alike nodes whose weights are variables, some repeated, parameters, numbers and expressions."""
    graph = ModelGraph()
    for number in range(2):
        random, own = np.random.default_rng(seed), np.random.default_rng([seed, number])
        node, widths = graph.add_node(f"n{number}"), random.integers(1, 4, size=2 + seed % 3)
        node.x = pyo.Var(range(8), initialize=lambda *_, own=own: own.normal())
        node.p = pyo.Param(mutable=True, initialize=own.normal())
        pool = [*node.x.values(), node.p, 0.7, -0.4, node.x[0] * node.x[1]]

        def drawn(count, pool=pool, random=random):
            return [pool[place] for place in random.integers(len(pool), size=count)]

        activations = np.roll(list(SCALAR_ACTIVATIONS), seed).tolist()
        chain = chain_of(layer, drawn(40), widths, activations)
        first, second = (chain([node.x[k], *drawn(widths[0] - 1)]) for k in range(2))
        node.row = pyo.Constraint(expr=first[0] * node.x[2] + sum(second) + sum(node.x.values()) <= 1)
        node.cost = pyo.Objective(expr=sum(output**2 for output in first) + second[-1])
    return graph


@pytest.mark.parametrize("seed", range(10))
def test_values_and_derivatives_are_those_of_the_scalar_model(seed):
    ours, scalar = (mixed_graph(layer, seed).to_nlp() for layer in (DenseLayer, scalar_layer))
    for nlp in ours, scalar:
        nlp.set_duals(np.array([0.8, -1.3]))
    assert ours.evaluate_objective() == pytest.approx(scalar.evaluate_objective())
    assert ours.evaluate_constraints() == pytest.approx(scalar.evaluate_constraints())
    assert ours.evaluate_grad_objective() == pytest.approx(scalar.evaluate_grad_objective())
    for matrix in "evaluate_jacobian", "evaluate_hessian_lag":
        assert getattr(ours, matrix)().toarray() == pytest.approx(getattr(scalar, matrix)().toarray())


@pytest.fixture(scope="module")
def scalar_optimum():
    return steering(scalar_layer).solve().objective


@pytest.mark.parametrize(
    "solver",
    [SchurSolver(), SchurSolver(reduced_start=False), IpoptSolver(), IpoptSolver(reduced_start=True)],
)
def test_every_solver_reaches_the_scalar_model_s_optimum(solver, scalar_optimum):
    solution = steering().solve(solver)
    assert solution.status == "optimal" and solution.objective == pytest.approx(scalar_optimum, rel=1e-6)
    assert (solution.log[0].phase == "reduced") == solver.reduced_start


def test_scaling_factors_change_nothing(scalar_optimum):
    solution = steering(unit=4.0).solve()
    assert solution.objective == pytest.approx(scalar_optimum, rel=1e-6)
    last = [entry for entry in solution.log if entry.phase == "reduced"][-1]
    assert last.objective == pytest.approx(scalar_optimum, rel=1e-2)


def surrogate(layer, activation):
    """The inputs of a trained network are chosen, so that its outputs come near a target."""
    m = pyo.ConcreteModel()
    m.x = pyo.Var(range(2), bounds=(-2, 2), initialize=0.1)
    weights = np.random.default_rng(1).normal(size=60)
    outputs = chain_of(layer, weights, (2, 5, 4, 2), [activation, "tanh", None])(list(m.x.values()))
    m.limit = pyo.Constraint(expr=outputs[1] <= 5)
    m.cost = pyo.Objective(expr=(outputs[0] - 1) ** 2 + m.x[0] ** 2 + m.x[1] ** 2)
    return m, outputs


@pytest.mark.skipif(not shutil.which("ipopt"), reason="needs the ipopt program")
@pytest.mark.parametrize("activation", SCALAR_ACTIVATIONS)
def test_the_ipopt_program_gets_the_layers_written_out(activation):
    (ours, _), (scalar, _) = (surrogate(layer, activation) for layer in (DenseLayer, scalar_layer))
    for model in ours, scalar:
        pyo.assert_optimal_termination(pyo.SolverFactory("ipopt").solve(model))
    assert ours.x[0].value != 0.1 and ours.x.get_values() == pytest.approx(scalar.x.get_values(), abs=1e-6)


@pytest.mark.skipif(not shutil.which("ipopt"), reason="needs the ipopt program")
def test_a_flattened_graph_has_the_same_optimum(scalar_optimum):
    graph = steering()
    graph.solve()
    flat = graph.flatten(copy=True)
    assert pyo.value(flat.objective) == pytest.approx(scalar_optimum, rel=1e-6)
    pyo.assert_optimal_termination(pyo.SolverFactory("ipopt").solve(flat))
    assert pyo.value(flat.objective) == pytest.approx(scalar_optimum, rel=1e-6)


def test_a_solution_evaluates_outputs_and_a_model_can_be_pickled():
    (model, outputs), (scalar, expected) = (surrogate(layer, "tanh") for layer in (DenseLayer, scalar_layer))
    assert pyo.value(pickle.loads(pickle.dumps(model)).cost) == pytest.approx(pyo.value(scalar.cost))
    graph = ModelGraph.from_model(model)
    solution = graph.solve()
    scalar.x.set_values(model.x.get_values())
    model.x.set_values({0: 0.0, 1: 0.0})
    assert solution.value(list(outputs)) == pytest.approx(list(map(pyo.value, expected)))


def test_components_and_numbers_are_taken_as_they_are():
    m = pyo.ConcreteModel()
    matrix, x = np.arange(6.0).reshape(2, 3), np.array([0.1, -0.2, 0.3])
    m.w = pyo.Var(["a", "b"], range(3), initialize=lambda _, row, column: matrix["ab".index(row), column])
    m.x = pyo.Param(range(3), mutable=True, initialize=dict(enumerate(x)))
    assert list(map(pyo.value, DenseLayer(m.w)(m.x))) == pytest.approx(matrix @ x)
    assert DenseLayer(matrix, [1, 2], "tanh")(x) == pytest.approx(np.tanh(matrix @ x + [1, 2]))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: DenseLayer([1, 2]), "must be a matrix"),
        (lambda: DenseLayer([[1, 2], [3]]), "must be a matrix"),
        (lambda: DenseLayer([[1, "a"]]), "numbers or scalar expressions"),
        (lambda: DenseLayer([[1, 2]], [1, 2]), "as many biases"),
        (lambda: DenseLayer([[1, 2]], activation="sine"), "activation must be one of"),
        (lambda: DenseLayer([[1, 2]])([1, 2, 3]), "a vector of 2 inputs"),
    ],
)
def test_bad_layers_are_refused(make, words):
    with pytest.raises(ModelError, match=words):
        make()


@pytest.fixture
def no_room_for_hessians(monkeypatch):
    monkeypatch.setattr("graphopt.solvers.reduced.lifting._MOST_HESSIAN_BYTES", 1000)


def test_a_network_too_large_for_newton_steps_is_stalled_and_not_optimal(
    no_room_for_hessians, scalar_optimum
):
    graph = steering()
    solution = graph.solve()
    assert solution.status == "stalled" and {entry.phase for entry in solution.log} == {"reduced"}
    assert solution.objective == pytest.approx(scalar_optimum, rel=2e-3)
    assert 0.599 < np.abs(solution.value(graph.scenarios["run"]["speed"])).max() <= 0.6


def test_such_a_network_fails_if_it_cannot_keep_the_limits(no_room_for_hessians):
    graph = steering()
    weights = graph.nodes["master"].w
    graph.link(weights[0] ** 2 + weights[1] ** 2 <= -1)
    with pytest.raises(SolveError, match="no simulation was found that keeps the limits"):
        graph.solve()


def test_newton_steps_on_a_large_network_are_refused_at_once():
    with pytest.raises(ModelError, match="too many for Newton steps"):
        steering(hidden=(128, 128)).solve(IpoptSolver())
