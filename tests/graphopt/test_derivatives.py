"""The compiled NLP against Pyomo's own evaluation and finite differences."""

from dataclasses import replace

import numpy as np
import pyomo.environ as pyo
import pytest
from derivative_checks import check_derivatives
from estimation import estimation_graph
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from known_problems import hanging_chain, hs71
from pyomo.contrib.pynumero.interfaces.nlp import NLP

from graphopt import ModelError, ModelGraph
from graphopt.compile.expressions import tape
from graphopt.control import Network
from graphopt.control.training.lookahead import Lookahead
from graphopt.control.training.training_graph import Training
from graphopt.models import cartpole, reactor


def check_expression(build, values):
    """`build` makes an expression of three variables and a parameter: the objective, and a constraint."""
    graph = ModelGraph()
    node = graph.add_node("a")
    node.x = pyo.Var(range(3), initialize=dict(enumerate(values)))
    node.p = pyo.Param(mutable=True, initialize=1.5)
    expression = build(*node.x.values(), node.p) + sum(node.x.values())
    node.cost, node.row = pyo.Objective(expr=expression), pyo.Constraint(expr=expression <= 1e9)
    nlp = graph.to_nlp()
    assert isinstance(nlp, NLP)
    assert nlp.evaluate_objective() == pytest.approx(pyo.value(expression), rel=1e-12)
    assert nlp.evaluate_constraints() == pytest.approx([pyo.value(expression)], rel=1e-12)
    check_derivatives(nlp, nlp.init_primals())


FUNCTIONS = "sqrt exp log log10 sin cos tan asin acos atan sinh cosh tanh asinh atanh"
EXPRESSIONS = {
    **{name: lambda x, y, z, p, name=name: getattr(pyo, name)(x * y) * z for name in FUNCTIONS.split()},
    "acosh": lambda x, y, z, p: pyo.acosh(1 + x * y),
    "abs": lambda x, y, z, p: abs(z) * abs(x * y),
    "powers": lambda x, y, z, p: x**y + 2**z + z**3 + x**-0.5 + y**p + z**-2 + x**1.0 + y**150,
    "quotients": lambda x, y, z, p: x / y + 1 / z - p / (x + y) + z / p,
    "repeated variable": lambda x, y, z, p: x * x * y - (x - x) * z,
    "if": lambda x, y, z, p: pyo.Expr_if(x <= y, x * z, pyo.log(y)) + pyo.Expr_if(x > y, 1 / z, y**3),
    "if on ranges": lambda x, y, z, p: (
        pyo.Expr_if(pyo.inequality(0, x, 1), y**2, z) * pyo.Expr_if(p == 1.5, x, y)
    ),
    "rounded parameters": lambda x, y, z, p: pyo.floor(p) * x**2 + pyo.ceil(p) * y * z,
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_function(name):
    check_expression(EXPRESSIONS[name], (0.4, 0.7, -1.3))


@pytest.mark.parametrize("undefined", [pyo.log, pyo.sqrt, lambda x: x**0.3 * x, lambda x: 1 / (x + 2)])
def test_the_untaken_branch_leaves_no_nan(undefined):
    graph = ModelGraph()
    node = graph.add_node("a")
    node.x = pyo.Var(initialize=-2)
    node.cost = pyo.Objective(expr=pyo.Expr_if(node.x >= 0, undefined(node.x), node.x**2) * node.x)
    nlp = graph.to_nlp()
    found = nlp.evaluate_objective(), nlp.evaluate_grad_objective()[0], nlp.evaluate_hessian_lag().sum()
    assert found == pytest.approx((-8, 12, -12))


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - 2.5 * b,
    lambda a, b: a * b,
    lambda a, b: -(a + b) / 3,
    lambda a, b: a / (2 + b**2),
    lambda a, b: pyo.sin(a) + b,
    lambda a, b: pyo.tanh(a * b),
]


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from(OPERATIONS), st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=12
    )
)
def test_random_expressions_with_shared_parts(recipe):
    def build(*leaves):
        nodes = list(leaves)
        for operation, first, second in recipe:
            nodes.append(operation(nodes[-min(first, len(nodes))], nodes[-min(second, len(nodes))]))
        assume(abs(pyo.value(nodes[-1])) < 1e3)
        return nodes[-1] + nodes[-2]

    check_expression(build, (0.4, 0.7, -1.3))


def network_graph(problem):
    network = Network.for_problem(problem, (3, 2))
    starts = problem.training_starts()[:5]
    training = Training(problem, network, starts, 1e-3, Lookahead.of_episode(problem, starts))
    return training.graph(network.initial_weights())


@pytest.mark.parametrize(
    "build",
    [
        lambda: hs71().graph,
        lambda: hanging_chain().graph,
        lambda: estimation_graph(300, implicit=True),
        lambda: estimation_graph(4, as_nodes=True),
        lambda: network_graph(cartpole.problem()),
        lambda: network_graph(replace(reactor.problem(), integrator="radau")),
    ],
)
def test_whole_graphs(build):
    nlp = build().to_nlp()
    check_derivatives(nlp, nlp.init_primals() + 0.1 * np.random.default_rng(1).random(nlp.n_primals()))


def test_squares_get_gauss_newton_curvature_and_other_terms_their_own():
    graph = ModelGraph()
    node = graph.add_node("a")
    node.x = pyo.Var(range(2), initialize={0: 0.4, 1: 0.7})
    x, y = node.x.values()
    residual = pyo.sin(x * y)
    node.cost = pyo.Objective(expr=(3 * residual**2 + residual * residual) / 2 - pyo.exp(x))
    (batch,) = graph.to_nlp()._nlp.batches
    slopes = np.cos(0.28) * np.array([0.7, 0.4])
    expected = 4 * np.outer(slopes, slopes) - np.diag([np.exp(0.4), 0])
    found = batch.model.hessian(np.array([[0.4], [0.7]]), None)[:, 0]
    assert found == pytest.approx(expected[batch.model.hessian_sparsity(gauss_newton=True)])


def test_tanh_matches_numpy_over_its_whole_range():
    points = np.concatenate([np.linspace(-25, 25, 2001), np.logspace(-300, 3, 304)])
    template = pyo.ConcreteModel()
    template.x = pyo.Var()
    template.row = pyo.Constraint(expr=pyo.tanh(template.x) <= 1)
    graph = ModelGraph()
    graph.add_scenarios("s", template, {"x": points})
    np.testing.assert_allclose(graph.to_nlp().evaluate_constraints(), np.tanh(points), rtol=2e-15)


def test_a_shape_is_compiled_once_however_often_it_repeats():
    def shapes_compiled(build):
        tape.kernel_for.cache_clear()
        build().graph.solve()
        return tape.kernel_for.cache_info().currsize

    assert (
        shapes_compiled(lambda: hanging_chain(12, 600)) == shapes_compiled(lambda: hanging_chain(3, 30)) < 30
    )


def test_nan_is_blamed_on_the_right_one_of_two_rows_that_share_a_part():
    graph = ModelGraph()
    node = graph.add_node("a")
    node.x = pyo.Var()
    shared = pyo.sin(node.x)
    node.rows = pyo.Constraint([0, 1], rule=lambda n, i: shared * (n.x + (1, np.nan)[i]) <= 1)
    with pytest.raises(ModelError, match=r"a\.rows\[1\]"):
        graph.solve()


def test_deep_and_heavily_shared_expressions():
    graph = ModelGraph()
    node = graph.add_node("a")
    node.x = pyo.Var(initialize=0.3)
    state, value = node.x, 0.3
    for _ in range(3000):
        state, value = 0.5 * state + 0.5 * pyo.cos(state), 0.5 * value + 0.5 * np.cos(value)
    node.cost = pyo.Objective(expr=state)
    assert graph.to_nlp().evaluate_objective() == pytest.approx(value)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda n: pyo.floor(n.x), "floor"),
        (lambda n: n.outside(pyo.ceil(n.x)), "ceil"),
        (lambda n: n.x * float("nan"), "NaN"),
        (lambda n: n.x + n.nan, "NaN"),
        (lambda n: n.x * n.unset, "no value"),
        (lambda n: n.x + n.empty, "no value"),
    ],
)
def test_what_cannot_be_compiled_is_named(build, cause):
    graph = ModelGraph()
    node = graph.add_node("plant")
    node.x, node.outside, node.empty = pyo.Var(), pyo.ExternalFunction(abs), pyo.Expression()
    node.nan, node.unset = pyo.Param(mutable=True, initialize=float("nan")), pyo.Param(mutable=True)
    node.fine = pyo.Constraint(expr=node.x >= 0)
    node.odd = pyo.Constraint(expr=build(node) <= 1)
    with pytest.raises(ModelError, match=r"constraint plant\.odd of node plant") as caught:
        graph.solve()
    assert cause in str(caught.value)
