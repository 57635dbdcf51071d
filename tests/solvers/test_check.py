"""The independent check: a status is earned by the point that is returned, whatever the solver says."""

import numpy as np
import pyomo.environ as pyo
import pytest
from estimation import estimation_graph

from graphopt import ModelGraph, SolveError
from graphopt.solvers import IpoptSolver, Result, SchurSolver, Solver, Status

each_solver = pytest.mark.parametrize("solver", [SchurSolver, IpoptSolver])


def one_node(*bounds, start=None):
    graph = ModelGraph()
    node = graph.add_node("node")
    node.x = pyo.Var(range(len(bounds)), bounds=dict(enumerate(bounds)), initialize=start)
    return graph, node, *node.x.values()


class Claiming(Solver):
    """It calls the given point optimal."""

    def __init__(self, x, y):
        super().__init__()
        self.result = Result(Status.OPTIMAL, np.array(x, float), np.array(y, float))

    def solve(self, nlp, monitor):
        return self.result


@pytest.mark.parametrize(
    ("x", "y", "fault"),
    [
        ([1, 1], [2], None),
        ([1.001, 1.001], [1.998], "violates a constraint"),
        ([0.999, 1.001], [2], "could still be improved"),
        ([0.999, 0.999], [2.002], "could still be improved"),
        ([1, 1], [-2], "could still be improved"),
        ([1, np.nan], [2], "violates a constraint"),
    ],
)
def test_a_solver_is_not_taken_at_its_word(x, y, fault):
    graph, node, a, b = one_node((None, None), (None, None))
    node.row, node.cost = pyo.Constraint(expr=a + b <= 2), pyo.Objective(expr=(a - 2) ** 2 + (b - 2) ** 2)
    if fault is None:
        assert graph.solve(Claiming(x, y)).status == "optimal"
    else:
        with pytest.raises(SolveError, match=fault):
            graph.solve(Claiming(x, y))
        assert a.value is None


@each_solver
def test_the_point_is_feasible_after_it_is_clipped(solver):
    graph, node, rate, base, paid = one_node((0.02, 1), (None, None), (None, None), start=0.5)
    node.size, node.due = pyo.Constraint(expr=base == 5e6), pyo.Constraint(expr=paid == rate * base)
    node.cost = pyo.Objective(expr=paid)
    assert graph.solve(solver()).objective == pytest.approx(1e5, rel=1e-7)
    assert abs(pyo.value(node.due.body)) < 1e-5 and rate.value >= 0.02


@each_solver
def test_a_stiff_row_does_not_hide_a_shortage(solver):
    graph, node, supply, *angles = one_node((0, 1), (0.9, 1.1), (0.9, 1.1), start=1)
    flow = 1e9 * (angles[0] - angles[1])
    node.rows = pyo.Constraint([0, 1], rule={0: supply == flow, 1: flow == 3})
    node.cost = pyo.Objective(expr=supply)
    assert graph.solve(solver(max_iter=500), check=False).status not in ("optimal", "acceptable")


@each_solver
@pytest.mark.parametrize("currency", [1e-6, 1, 150])
def test_a_regression_is_optimal_at_its_exact_answer(solver, currency):
    rng = np.random.default_rng(1)
    features = np.column_stack([np.ones(50), rng.uniform(800, 4000, 50), rng.uniform(2e3, 4e4, 50)])
    prices = currency * (features @ [5e4, 250, 8] + rng.normal(0, 4e4, 50))
    graph, node, *slopes = one_node(*[(None, None)] * 3)
    node.loss = pyo.Objective(expr=sum((features @ np.array(slopes) - prices) ** 2))
    solution = graph.solve(solver())
    assert solution.status == "optimal"
    assert solution.value(slopes) == pytest.approx(np.linalg.lstsq(features, prices)[0], rel=1e-7)


@each_solver
def test_a_huge_penalty_leaves_the_rest_accurate(solver):
    graph, node, a, b = one_node((None, None), (None, None), start=1)
    node.cost = pyo.Objective(expr=(a - 7) ** 2 + (b - 2) ** 2 + 1e12 * (2 * a + b - 31) ** 2)
    solution = graph.solve(solver())
    assert solution.status == "optimal" and solution.value([a, b]) == pytest.approx([13, 5], rel=1e-3)


@each_solver
@pytest.mark.parametrize(
    ("cost", "least"),
    [
        (lambda a, b: -((a - b) ** 2), -4),
        (lambda a, b: a * b, -1),
        (lambda a, b: (a - 0.5) ** 2 + (1 - 4 * a) * b**2, -2.75),
        (lambda a, b: a**3 + b**2, -1),
        (lambda a, b: a**2 - b**4, -1),
    ],
)
@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_a_saddle_or_a_maximum_is_left(solver, cost, least, unit):
    graph, node, a, b = one_node((-1, 1), (-1, 1))
    node.cost = pyo.Objective(expr=unit * cost(a, b))
    assert graph.solve(solver()).objective == pytest.approx(unit * least, rel=1e-5)


@each_solver
def test_curvature_counts_along_the_constraints_alone(solver):
    graph, node, a, b = one_node((None, None), (None, None), start={0: 1, 1: 0})
    node.circle, node.cost = pyo.Constraint(expr=a**2 + b**2 == 1), pyo.Objective(expr=a)
    assert graph.solve(solver()).objective == pytest.approx(-1)

    graph, node, a, b = one_node((None, None), (None, None), start=0)
    node.line, node.cost = pyo.Constraint(expr=b == 0), pyo.Objective(expr=a**2 - b**2)
    assert graph.solve(solver()).iterations == 0


@each_solver
def test_an_unbounded_saddle_is_unbounded(solver):
    graph, node, a, b = one_node((None, None), (None, None))
    node.cost = pyo.Objective(expr=a**2 - b**2)
    assert graph.solve(solver(), check=False).status == "unbounded"
    b.bounds = -1e12, 1e12
    assert graph.solve(solver()).objective == pytest.approx(-1e24)


@pytest.mark.parametrize("solver", [SchurSolver(), SchurSolver("clustering"), IpoptSolver()])
def test_a_warm_start_on_what_has_become_a_maximum(solver):
    graph, strut = ModelGraph(), pyo.ConcreteModel()
    frame = graph.add_node("frame")
    frame.angle = pyo.Var(bounds=(-1, 2), initialize=0.3)
    strut.force, strut.angle, strut.tip = pyo.Param(mutable=True, initialize=0), pyo.Var(), pyo.Var()
    strut.rigid = pyo.Constraint(expr=strut.tip == strut.angle)
    strut.energy = pyo.Objective(expr=strut.tip**2 / 2 + strut.force * pyo.cos(strut.tip))
    struts = graph.add_scenarios("strut", strut, {"force": np.full(4, 0.5)}, {"angle": frame.angle})
    assert graph.solve(solver).value(frame.angle) == pytest.approx(0, abs=1e-6)
    struts.set_data({"force": np.full(4, 2.0)})
    # The strut buckles to the root of θ = 2 sin θ.
    assert graph.solve(solver).value(frame.angle) == pytest.approx(1.8954943)


@pytest.mark.parametrize("implicit", [False, True])
def test_the_feasible_path_start_runs_on_a_rescaled_model(implicit):
    plain, graph = (estimation_graph(4, implicit=implicit) for _ in range(2))
    for node in graph.all_nodes:
        node.scaling_factor = pyo.Suffix()
        for place, item in enumerate(node.component_data_objects((pyo.Var, pyo.Constraint))):
            node.scaling_factor[item] = 1.0 + place % 3
    expected, solution = plain.solve(), graph.solve()
    assert solution.objective == pytest.approx(expected.objective, rel=1e-7)
    simulated = [entry for entry in solution.log if entry.phase == "reduced"]
    assert simulated[0].objective == pytest.approx(expected.log[0].objective, rel=1e-3)
    assert simulated[-1].objective == pytest.approx(expected.objective, rel=1e-2)


def test_ipopt_takes_numbers_of_either_type_in_silence_and_no_stray_file(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ipopt.opt").write_text("max_iter 0\n")
    graph, node, x = one_node((0, 5), start=1)
    node.cost = pyo.Objective(expr=(x - 2) ** 2)
    assert graph.solve(IpoptSolver(max_iter=1e12, max_cpu_time=1000)).value(x) == pytest.approx(2)
    assert capfd.readouterr().out == ""
    with pytest.raises(ValueError, match="max_iter"):
        graph.solve(IpoptSolver(max_iter=2.5))


@each_solver
@pytest.mark.parametrize("demand", [1e-12, 1e-6, 1e-4])
@pytest.mark.parametrize("earlier", [None, 1.0, 1e6])
def test_a_tiny_answer_is_not_taken_for_zero(solver, demand, earlier):
    graph, node, a, b = one_node((0, None), (0, None), start=1)
    node.demand = pyo.Param(mutable=True, initialize=earlier or demand)
    node.row, node.cost = pyo.Constraint(expr=a + b >= 3 * node.demand), pyo.Objective(expr=2 * a**2 + b**2)
    graph.solve(solver())
    node.demand = demand
    solution = graph.solve(solver())
    assert solution.value([a, b]) / demand == pytest.approx([1, 2], rel=1e-5)
    assert solution.dual(node.row) / demand == pytest.approx(4, rel=1e-5)


@each_solver
def test_water_is_neutral(solver):
    graph, node, acid, base = one_node((0, None), (0, None), start=1e-3)
    node.product, node.charge = pyo.Constraint(expr=acid * base == 1e-14), pyo.Constraint(expr=acid == base)
    assert -np.log10(graph.solve(solver()).value(acid)) == pytest.approx(7)


@each_solver
@pytest.mark.parametrize("size", [1e-6, 1e4, 6.371e6])
def test_variables_with_no_slope_at_the_start_may_have_any_size(solver, size):
    graph, node, a, b = one_node((None, None), (None, None))
    node.ball, node.cost = pyo.Constraint(expr=a**2 + b**2 <= 5 * size**2), pyo.Objective(expr=-a - 2 * b)
    assert graph.solve(solver()).value([a, b]) / size == pytest.approx([1, 2], rel=1e-5)

    graph, node, a, b = one_node((None, None), (None, None), start={0: 0, 1: size})
    node.circle, node.cost = pyo.Constraint(expr=a**2 + b**2 == size**2), pyo.Objective(expr=a**2 + 2 * b**2)
    assert graph.solve(solver()).objective / size**2 == pytest.approx(1, rel=1e-5)


def test_ipopt_takes_rows_that_have_no_free_variable():
    graph, node, a, b = one_node((None, None), (None, None))
    a.fix(1)
    node.row, node.cost = pyo.Constraint(expr=a <= 2), pyo.Objective(expr=(b - 1) ** 2)
    assert graph.solve(IpoptSolver()).value(b) == pytest.approx(1)
