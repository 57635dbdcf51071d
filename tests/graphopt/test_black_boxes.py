"""NLP nodes, grey-box blocks and external functions, against the same models written in Pyomo."""

import math
import pickle
import shutil
from functools import cache

import hock_schittkowski
import numpy as np
import pyomo.environ as pyo
import pytest
from black_boxes import KINDS, Chain, Process, chains, compiled_library, plant, plants, ratio
from derivative_checks import check_derivatives
from pyomo.contrib.pynumero.examples.external_grey_box import external_with_objective
from pyomo.contrib.pynumero.examples.external_grey_box.react_example.reactor_model_outputs import (
    ReactorConcentrationsOutputModel,
)
from pyomo.contrib.pynumero.interfaces.external_grey_box import ExternalGreyBoxBlock, ExternalGreyBoxModel
from scipy.sparse import coo_matrix

from graphopt import EvaluationError, InfeasibleError, ModelError, ModelGraph
from graphopt.compile.callbacks.calls import Calls
from graphopt.compile.callbacks.external_functions import external_call
from graphopt.control import ControlProblem, train
from graphopt.solvers import BendersSolver, HighsSolver, IpoptSolver, SchurSolver, SchwarzSolver


def close(expected, tolerance=1e-5):
    return pytest.approx(expected, rel=tolerance, abs=tolerance)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compiled_library(tmp_path_factory.mktemp("library"))


def alone(model):
    graph = ModelGraph()
    graph.add_node("plant", model)
    return graph


def solved(model):
    model.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    pyo.assert_optimal_termination(pyo.SolverFactory("graphopt").solve(model))
    return model


@cache
def written_out():
    return plants().solve(IpoptSolver(tol=1e-10)).objective


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_in_a_plain_model_and_in_scenarios(kind, library):
    model, plain = solved(plant(kind, library)), solved(plant())
    assert [model.a.value, model.b.value, model.dual[model.limit]] == close(
        [plain.a.value, plain.b.value, plain.dual[plain.limit]]
    )
    assert plain.dual[plain.limit] < -0.1
    solution = plants(kind, library).solve()
    assert solution.status == "optimal" and solution.objective == close(written_out(), 1e-7)


@pytest.mark.parametrize("kind", ["grey", "compiled hessian"])
@pytest.mark.parametrize(
    "solver",
    [IpoptSolver(), SchurSolver("clustering"), SchurSolver("lbfgs"), SchwarzSolver(parts=2), "graphopt"],
)
def test_every_nonlinear_solver(solver, kind, library):
    solution = plants(kind, library, as_set=False).solve(solver)
    assert solution.status == "optimal" and solution.objective == close(written_out())


@pytest.mark.skipif(not shutil.which("ipopt"), reason="needs the ipopt program")
def test_the_ipopt_program_loads_the_same_library(library):
    theirs, ours = plant("compiled hessian", library), solved(plant("compiled hessian", library))
    pyo.assert_optimal_termination(pyo.SolverFactory("ipopt").solve(theirs))
    assert ours.a.value == close(theirs.a.value)


@pytest.mark.parametrize("kind", ["exact", "secant"])
@pytest.mark.parametrize("solver", [SchurSolver(), IpoptSolver(), SchwarzSolver(parts=2)])
def test_nlp_nodes_beside_a_compiled_one(solver, kind):
    graph, plain = chains(kind), chains("plain")
    solution, expected = graph.solve(solver), plain.solve(IpoptSolver(tol=1e-10))
    unit, twin = graph["unit2"], plain["unit2"]
    assert solution.status == "optimal" and solution.objective == close(expected.objective)
    assert solution.value(unit.variables) == close(expected.value(twin.primals), 1e-4)
    assert solution.value(unit.constraints) == close(expected.value(twin.constraints), 1e-4)
    assert solution.dual(unit.constraints["pair1"]) == close(expected.dual(twin.constraints[1]), 1e-4)
    assert solution.dual(graph["tie0"]) == close(expected.dual(plain["tie0"]), 1e-4)


def test_a_large_sparse_nlp_without_a_hessian_stays_sparse():
    graph = chains("secant", 150, [1.2])
    assert graph.to_nlp().nnz_hessian_lag() < 3 * 150
    assert graph.solve().objective == close(chains("plain", 150, [1.2]).solve().objective)


@pytest.mark.parametrize("number", [6, 39, 100, 113])
def test_known_optima_without_hessians(number):
    original, optimum = hock_schittkowski.build(number, split=False)
    (nlp := original.to_nlp()).has_hessian_support = lambda: False
    unit = (graph := ModelGraph()).add_nlp("unit", nlp)
    assert graph.solve().objective == close(optimum) and unit.variables["n0.x1"] is unit.primals[1]


@pytest.mark.parametrize("seed", range(4))
def test_derivatives_of_nested_calls_equal_those_of_the_expressions(seed, library):
    """With arguments that are sums, repeats, constants and other calls, and a term too wide for one tape."""

    def nlp_of(kind):
        rng, model = np.random.default_rng(seed), plant(kind, library)
        model.x = pyo.Var(range(30), initialize=dict(enumerate(rng.uniform(0.5, 2, 30))))
        model.x[3].fix()
        model.a.value, model.b.value, model.c.value, model.ratio.value, model.wave.value = rng.uniform(
            1, 2, 5
        )
        mode, x = kind.partition(" ")[2], list(model.x.values())
        pool = [*x[:5], 1.5, 2 * model.price, sum(x), x[0] * x[1]]
        model.rows = pyo.ConstraintList()
        for _ in range(10):
            a, b = (pool[place] for place in rng.integers(len(pool), size=2))
            pool.append(1 + pyo.tanh((model.f(a, mode, b) if mode else a**2 / b) / 10))
            model.rows.add(pool[-1] * x[rng.integers(30)] <= 10)
        model.cost.expr += pool[-1] * sum(x) ** 2 + (model.f(x[0], mode, x[0]) if mode else x[0])
        nlp = alone(model).to_nlp()
        nlp.set_duals(rng.normal(size=nlp.n_constraints()))
        return nlp

    ours, plain = (
        nlp_of(["compiled hessian", "python fgh", "python gradient", "python values"][seed]),
        nlp_of("plain"),
    )
    for method in "constraints", "grad_objective", "jacobian", "hessian_lag":
        found, wanted = (getattr(nlp, f"evaluate_{method}")() for nlp in (ours, plain))
        if hasattr(found, "toarray"):
            found, wanted = found.toarray(), wanted.toarray()
        assert found == close(wanted, [1e-12, 1e-12, 1e-7, 1e-4][seed]), method


def test_a_grey_box_with_many_outputs_is_called_once_for_each_point():
    class Powers(ExternalGreyBoxModel):
        n_calls = 0

        def input_names(self):
            return ["x"]

        def output_names(self):
            return list(range(20))

        def set_input_values(self, values):
            (self.x,) = values

        def evaluate_outputs(self):
            self.n_calls += 1
            return self.x ** np.arange(1, 21)

        def evaluate_jacobian_outputs(self):
            return (np.arange(1, 21) * self.x ** np.arange(20))[:, None]

    model = pyo.ConcreteModel()
    model.box = ExternalGreyBoxBlock(external_model=(powers := Powers()))
    model.cost = pyo.Objective(expr=sum(model.box.outputs.values()))
    nlp, before = alone(model).to_nlp(), powers.n_calls
    nlp.evaluate_constraints()
    assert powers.n_calls == before + 1
    check_derivatives(nlp, np.full(21, 0.9))


@pytest.mark.parametrize("unit", [1e-9, 1e6])
def test_differences_do_not_depend_on_units(unit):
    model = pyo.ConcreteModel()
    model.x = pyo.Var(bounds=(0, None), initialize=3 * unit)
    model.f = pyo.ExternalFunction(lambda x: x / unit - 2 * math.log(x / unit))
    model.cost = pyo.Objective(expr=model.f(model.x))
    assert solved(model).x.value / unit == close(2)


def test_differences_find_the_scale_of_a_function():
    rng = np.random.default_rng(0)
    for _ in range(200):
        scale = 10.0 ** rng.uniform(-10, 6) if rng.random() < 0.7 else 1.0
        centre = scale * rng.choice([0, 1, 1000])
        x = centre + scale * rng.choice([0, 1e-12, 1e-5, rng.normal(), -3])
        model = pyo.ConcreteModel()
        model.x = pyo.Var(initialize=x)
        model.f = pyo.ExternalFunction(lambda x, c=centre, s=scale: math.sin((x - c) / s + 1) + (x - c) / s)
        (box, _), fixed = external_call(model.f(model.x)), np.zeros(1, bool)
        slope = Calls(box, fixed).jacobians(np.array([[x]]), ~fixed)[0, 0]
        assert slope * scale == close(math.cos((x - centre) / scale + 1) + 1, 1e-6)


@pytest.mark.parametrize("kind", ["grey", "python gradient"])
def test_derivatives_of_a_solution_do_not_use_the_learnt_hessian(kind):
    def rates(kind):
        solution = alone(model := plant(kind)).solve(SchurSolver(tol=1e-10))
        return solution.derivative(model.price).value([model.a, model.b, model.c])

    assert rates(kind) == pytest.approx(rates("plain"), rel=1e-6)


def test_a_change_inside_the_box_reaches_the_next_solve():
    model, plain, solver = plant("grey"), plant(), pyo.SolverFactory("graphopt")
    solver.solve(model)
    model.box.get_external_model().gain = 2.0
    plain.balance.set_value(2 * plain.a * plain.b == pyo.exp(plain.c))
    solver.solve(model)
    assert model.c.value == close(solved(plain).c.value)
    model.box.deactivate()
    model.ratio.fix(0)
    solver.solve(model)
    assert model.a.value == close(2)


def test_duals_of_a_grey_box_are_where_cyipopt_puts_them():
    model, plain = solved(plant("grey hessian")), solved(plant())
    names = "box.balance", "box.output_constraints[ratio]", "box.output_constraints[wave]"
    wanted = [plain.dual[row] for row in (plain.balance, plain.first, plain.second)]
    assert model.dual[model.box] == close(dict(zip(names, wanted, strict=True))) and len(model.dual) == 2
    assert not list(model.box.component_objects(pyo.Constraint))
    assert alone(other := plant("grey")).solve().dual(other.box) == close(wanted)


def test_pyomos_own_examples():
    model = pyo.ConcreteModel()
    model.box = ExternalGreyBoxBlock(external_model=external_with_objective.Constrained())
    assert solved(model).box.inputs["x"].value == close(-0.426302751, 1e-7)

    # Its Jacobian is a noisy difference of a nonlinear solve.
    model = pyo.ConcreteModel()
    model.box = ExternalGreyBoxBlock(external_model=ReactorConcentrationsOutputModel())
    for name in "caf", "k1", "k2", "k3":
        model.box.inputs[name].fix()
    model.cost = pyo.Objective(expr=model.box.outputs["cb"], sense=pyo.maximize)
    assert [solved(model).box.inputs["sv"].value, model.cost()] == close([1.34381, 1072.4372])


def test_copies_and_regroupings_keep_their_black_boxes(tmp_path):
    for graph in (
        plants("grey", as_set=False, prices=[1]),
        plants("grey", prices=[1, 2]),
        chains("exact", 3, [2]),
    ):
        expected = graph.solve().objective
        for other in graph.copy(), pickle.loads(pickle.dumps(graph)), graph.aggregate():
            assert other.solve().objective == close(expected)
        assert solved(graph.flatten(copy=True)).objective() == close(expected)
    split = ModelGraph.from_model(plant("grey"), parts=2)
    assert split.solve().objective == close(solved(plant()).cost()) == split.copy().solve().objective
    with pytest.raises(ModelError, match="NLP unit0"):
        graph.write(tmp_path / "graph.nl")


def test_a_call_beside_a_very_wide_sum():
    def graph_of(function):
        model = pyo.ConcreteModel()
        model.x, model.f = pyo.Var(range(200), initialize=1), pyo.ExternalFunction(ratio)
        x = model.x
        model.row = pyo.Constraint(expr=function(model)(x[0] + 1, "", x[1]) == 3)
        model.cost = pyo.Objective(expr=(sum(x.values()) - 50) ** 2 + sum((x[i] - 1) ** 2 for i in x))
        return alone(model)

    solution = graph_of(lambda model: model.f).solve()
    assert solution.objective == close(graph_of(lambda _: lambda a, _, b: a**2 / b).solve().objective)
    assert solution.violation < 1e-6


def test_a_branch_passes_over_a_function_that_is_undefined():
    model = pyo.ConcreteModel()
    model.x, model.f = pyo.Var(initialize=3), pyo.ExternalFunction(lambda x: x**2.5)
    model.cost = pyo.Objective(expr=(model.x + 1) ** 2 + pyo.Expr_if(model.x >= 0, model.f(model.x), 0))
    assert solved(model).x.value == close(-1)


@pytest.mark.parametrize("solver", [HighsSolver(), BendersSolver()])
def test_a_call_on_parameters_is_a_coefficient_of_a_linear_program(solver):
    model = pyo.ConcreteModel()
    model.p, model.x, model.f = pyo.Param(mutable=True, initialize=3), pyo.Var(), pyo.ExternalFunction(ratio)
    model.row = pyo.Constraint(expr=model.f(2 * model.p, "", 4) * model.x >= model.f(model.p, "", 1))
    model.cost = pyo.Objective(expr=model.x * model.f(model.p, "", 3))
    graph = alone(model)
    assert graph.solve(solver).objective == close(3)
    model.cost.expr = model.f(model.x, "", 1)
    with pytest.raises(ModelError, match=r"plant\.cost of node plant is not linear"):
        graph.solve(solver)


@pytest.mark.parametrize(
    ("kind", "cause"), [("compiled hessian", "b must be positive"), ("python fgh", "ValueError")]
)
def test_the_reason_why_a_function_is_undefined_is_given(kind, cause, library):
    model = plant(kind, library)
    model.b.bounds = -2, -1
    with pytest.raises(EvaluationError, match=f"external function f raised.*{cause}.*first"):
        alone(model).solve()


@pytest.mark.parametrize("solver", [SchurSolver(), IpoptSolver()])
def test_a_fault_in_the_users_code_is_raised_as_it_is(solver):
    model = plant("grey")
    (graph := alone(model)).solve(solver)
    model.box.get_external_model().evaluate_outputs = lambda: {}["missing"]
    with pytest.raises(KeyError, match="missing"):
        graph.solve(solver)


def test_an_infeasible_nlp_names_its_row():
    unit = (graph := ModelGraph()).add_nlp("unit", Chain(3, 1.0))
    unit.primals[1].fix(2), unit.primals[2].setlb(1)
    with pytest.raises(InfeasibleError, match="pair1"):
        graph.solve()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"evaluate_outputs": lambda _: np.zeros(3)}, "where 2 number"),
        ({"evaluate_jacobian_outputs": lambda _: coo_matrix((3, 2))}, r"shape \(3, 2\), and not \(2, 3\)"),
        ({"set_input_values": lambda *_: math.log(-1)}, "cannot be evaluated at its starting values"),
        (
            {
                "evaluate_jacobian_outputs": lambda self: coo_matrix(
                    [[1, 0, 0], [0, float(self.x[0] > 0.5), 1]]
                )
            },
            "gained an entry in row 2 and column 1",
        ),
    ],
)
def test_a_faulty_grey_box_is_named(changes, message):
    model = plant("grey")
    model.box.get_external_model().__class__ = type("Faulty", (Process,), changes)
    with pytest.raises(ModelError, match=f"grey-box block box.*{message}"):
        solved(model)


def test_bad_nlps_and_libraries_are_refused(library):
    with pytest.raises(ModelError, match="needs a PyNumero NLP, not ConcreteModel"):
        ModelGraph().add_nlp("unit", plant())
    (nlp := Chain(3, 1.0)).primals_lb = lambda: np.zeros(2)
    with pytest.raises(ModelError, match=r"3 numbers from primals_lb\(\)"):
        (graph := ModelGraph()).add_nlp("unit", nlp)
    assert "unit" not in graph
    for path, name, message in [
        (library + ".missing", "ratio", "cannot be loaded"),
        (library, "rate", "no function rate. It has: ratio"),
        (library, "ratio", "takes 3 argument"),
    ]:
        model = plant()
        model.f = pyo.ExternalFunction(library=path, function=name)
        model.cost.expr = model.f(model.a)
        with pytest.raises(ModelError, match=message):
            solved(model)
    model.empty = ExternalGreyBoxBlock()
    with pytest.raises(ModelError, match="empty has no model"):
        solved(model)


def test_a_control_problem_with_an_external_function_is_refused():
    cube = pyo.ExternalFunction(lambda x: x**3)
    with pytest.raises(ModelError, match="cannot be simulated or proved with the external function"):
        train(
            ControlProblem(
                states={"x": (-1, 1)},
                inputs={"u": (-1, 1)},
                dynamics=lambda x, u: {"x": u.u - cube(x.x)},
                stage_cost=lambda x, u: x.x**2 + u.u**2,
                dt=0.1,
                horizon=5,
            )
        )
