"""Models that users of other tools have reported trouble with."""

import math

import numpy as np
import pyomo.environ as pyo
import pytest
from known_problems import SOLVERS, hs71

from graphopt import EvaluationError, InfeasibleError, LimitError, ModelGraph, UnboundedError
from graphopt.solvers import IpoptSolver, SchurSolver

each_solver = pytest.mark.parametrize("solver", SOLVERS)


def one_node(statement, **variables):
    """`statement` maps the variables to an objective and some relations."""
    graph = ModelGraph()
    node = graph.add_node("a")
    for name, options in variables.items():
        node.add_component(name, pyo.Var(**options))
    cost, *relations = statement(*(node.component(name) for name in variables))
    node.cost, node.rows = pyo.Objective(expr=cost), pyo.ConstraintList()
    for relation in relations:
        node.rows.add(relation)
    return graph, node


FREE, POSITIVE = {}, {"bounds": (0, None)}


def at(value, bounds=None):
    return {"initialize": value, "bounds": bounds}


CASES = {
    "repeated constraint": (lambda x, y: (x**2 + y**2, x + y == 2, x + y == 2), FREE, FREE, 2),
    "more equalities than variables": (lambda x, y: (x + y, x == 1, y == 2, x + y == 3), FREE, FREE, 3),
    "flat constraint at zero": (lambda x, y: (x**2 + y**2, x * y == 5), FREE, FREE, 10),
    "flat constraint at a given zero": (lambda x, y: (x**2 + y**2, x * y == 5), at(0), at(0), 10),
    "no start for a logarithm": (lambda x, y: (x - pyo.log(x) + y**2,), FREE, FREE, 1),
    "no start for a shifted logarithm": (lambda x, y: (x - pyo.log(x - 3) + y**2,), FREE, FREE, 4),
    "no start for a quotient": (
        lambda x, y: (y**2, pyo.exp(-5 / x) == 0.5, y == x),
        FREE,
        FREE,
        (5 / math.log(2)) ** 2,
    ),
    "a full step leaves the domain": (lambda x, y: (x - 2 * pyo.sqrt(x) + y**2,), at(50), FREE, -1),
    "a root at its bound": (lambda x, y: (x**1.5 + x + y**2,), at(1, (0, None)), FREE, 0),
    "NaN in the untaken branch": (
        lambda x, y: (pyo.Expr_if(x >= 0, pyo.sqrt(x), (x + 2) ** 2) + y**2,),
        at(-1),
        FREE,
        0,
    ),
    "tanh far out": (lambda x, y: (pyo.tanh(x) + (x - 1200) ** 2 + y**2,), at(1199), FREE, 1),
    "equal bounds": (lambda x, y: ((x - y) ** 2 + y**2,), {"bounds": (2, 2)}, FREE, 2),
    "all fixed": (lambda x, y: (x * y, x <= y), {"bounds": (2, 2)}, {"bounds": (3, 3)}, 6),
    "saddle": (lambda x, y: (x**4 - x**2 + y**2,), at(0.01), FREE, -0.25),
    "Rosenbrock": (lambda x, y: (100 * (y - x**2) ** 2 + (1 - x) ** 2,), at(-1.2), at(1), 0),
    "Maratos": (lambda x, y: (2 * (x**2 + y**2 - 1) - x, x**2 + y**2 == 1), at(0.8), at(0.6), -1),
    "badly scaled": (
        lambda x, y: ((1e-4 * x - 1) ** 2 + (1e4 * y - 1) ** 2, 1e3 * x + 1e11 * y == 4e7),
        FREE,
        FREE,
        2,
    ),
    "a quotient at its bound": (
        lambda x, y: ((x - y) ** 2 + x, pyo.exp(-5 / x) == 0.5),
        POSITIVE,
        FREE,
        5 / math.log(2),
    ),
}


@each_solver
@pytest.mark.parametrize("case", CASES)
def test_case(case, solver):
    statement, x, y, optimum = CASES[case]
    solution = one_node(statement, x=x, y=y)[0].solve(solver())
    assert solution.status == "optimal"
    assert solution.objective == pytest.approx(optimum, rel=1e-6, abs=1e-6)


@each_solver
def test_variable_only_in_links_and_no_objective(solver):
    graph = ModelGraph()
    a, b = graph.add_node("a"), graph.add_node("b")
    a.x, b.y = pyo.Var(), pyo.Var()
    graph.link([a.x + b.y == 3, a.x - 2 * b.y == 0])
    solution = graph.solve(solver())
    assert (solution.objective, a.x.value, b.y.value) == pytest.approx((0, 2, 1))


@each_solver
def test_blocks_that_are_singular_alone(solver):
    graph = ModelGraph()
    master = graph.add_node("master")
    master.p = pyo.Var(range(2))
    master.cost = pyo.Objective(expr=(master.p[0] - 1) ** 2 + (master.p[1] - 3) ** 2)
    template = pyo.ConcreteModel()
    template.p, template.y = pyo.Var(range(2)), pyo.Var()
    template.both = pyo.Constraint(range(2), rule=lambda m, i: m.y == m.p[i])
    graph.add_scenarios("s", template, links={"p": master.p}, count=4)
    assert graph.solve(solver()).value(master.p) == pytest.approx([2, 2])


@each_solver
@pytest.mark.parametrize(
    "relations", [lambda x, y: (x + y == 1, x + y == 2), lambda x, y: (x**2 + y**2 <= 1, x + y >= 3)]
)
def test_infeasible_names_a_constraint_and_its_node(solver, relations):
    graph, node = one_node(lambda x, y: (x**2 + y**2, *relations(x, y)), x=at(0.25), y=FREE)
    with pytest.raises(InfeasibleError, match=r"constraint a.rows\[\d\] of node a") as caught:
        graph.solve(solver())
    assert caught.value.solution.violation > 0.1
    assert node.x.value == 0.25
    assert graph.solve(solver(), check=False).status == "infeasible"


@each_solver
@pytest.mark.parametrize(
    ("relation", "named"), [(lambda a, b: a.x == b.x, "a.x"), (lambda a, b: a.x >= 2 * b.x, "link")]
)
def test_infeasible_link(solver, relation, named):
    graph = ModelGraph()
    a, b = graph.add_node("a"), graph.add_node("b")
    a.x, b.x = pyo.Var(bounds=(0, 1)), pyo.Var(bounds=(2, 3))
    graph.link(relation(a, b))
    with pytest.raises(InfeasibleError, match=named):
        graph.solve(solver())


@each_solver
def test_fixed_variables_that_conflict(solver):
    graph, node = one_node(lambda x, y: (x + y**2, x <= 0.5), x={"bounds": (0, 1)}, y=FREE)
    node.x.fix(2, skip_validation=True)
    with pytest.raises(InfeasibleError, match=r"a\.x of node a is fixed outside its bounds"):
        graph.solve(solver())
    node.x.fix(1)
    with pytest.raises(InfeasibleError, match=r"a\.rows\[1\] of node a has no free variable"):
        graph.solve(solver())


@each_solver
@pytest.mark.parametrize("relation", [lambda x, y: x == 2 * y, lambda x, y: x - y <= 1])
def test_unbounded(solver, relation):
    with pytest.raises(UnboundedError):
        one_node(lambda x, y: (-x - y, relation(x, y)), x=POSITIVE, y=POSITIVE)[0].solve(solver())


@each_solver
def test_undefined_start_names_the_constraint(solver):
    graph, _ = one_node(lambda x, y: (y**2, x <= 9, pyo.sqrt(x) == y), x=at(-4), y=FREE)
    with pytest.raises(EvaluationError, match=r"a\.rows\[2\] of node a evaluates to NaN"):
        graph.solve(solver())


@each_solver
@pytest.mark.parametrize(
    ("limit", "status"), [({"max_iter": 2}, "iteration_limit"), ({"time_limit": 0}, "time_limit")]
)
def test_limits(solver, limit, status):
    with pytest.raises(LimitError) as caught:
        hs71().graph.solve(solver(**limit))
    assert caught.value.solution.status == status


@each_solver
def test_callback_sees_iterates_and_stops(solver):
    graph, seen = hs71().graph, []
    x = [node.x for node in graph.nodes.values()]

    def watch(progress):
        seen.append(progress.value(x))
        assert progress.objective == pytest.approx(
            seen[-1][0] * seen[-1][3] * seen[-1][:3].sum() + seen[-1][2]
        )
        return progress.iteration == 3

    solution = graph.solve(solver(), callback=watch)
    assert (solution.status, len(seen)) == ("stopped", 4)
    np.testing.assert_allclose(solution.value(x), seen[-1], atol=1e-7)


@each_solver
def test_exception_in_callback_reaches_the_caller(solver):
    with pytest.raises(ZeroDivisionError):
        hs71().graph.solve(solver(), callback=lambda progress: 1 / (2 - progress.iteration) < 0)


def test_a_saddle_of_the_violation_is_not_called_infeasible():
    graph, _ = one_node(lambda x, y: (x, 3 * x - 2 * y**2 == 7, x >= 3), x=at(0), y=at(0))
    assert graph.solve().objective == pytest.approx(3)


def test_ipopt_options_reach_ipopt(tmp_path):
    log = tmp_path / "ipopt.log"
    options = {"output_file": str(log), "file_print_level": 5, "hessian_approximation": "limited-memory"}
    assert hs71().graph.solve(IpoptSolver(options, mu_init=1, max_iter=1e3)).objective == pytest.approx(
        17.0140173
    )
    assert "This is Ipopt version 3.14" in log.read_text()
    assert "Lagrangian Hessian evaluations             = 0" in log.read_text()
    with pytest.raises(ValueError, match="tolerence"):
        hs71().graph.solve(IpoptSolver(tolerence=1e-6))


@pytest.mark.parametrize(
    "options", [{"method": "magic"}, {"tol": 0}, {"max_iter": -1}, {"time_limit": math.nan}]
)
def test_bad_solver_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SchurSolver(**options)
