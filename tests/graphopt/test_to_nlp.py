import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.contrib.pynumero.algorithms.solvers.scipy_solvers import FsolveNlpSolver
from pyomo.contrib.pynumero.interfaces.nlp import ExtendedNLP

from graphopt import ModelGraph


def test_names_values_and_slopes_are_those_of_the_model():
    graph = ModelGraph()
    top, other = graph.add_node("top"), graph.add_node("other")
    top.x, top.k, other.x = pyo.Var(["a", "b"], initialize={"a": 2, "b": 3}), pyo.Var(), pyo.Var()
    top.k.fix(4)
    top.product = pyo.Constraint(expr=top.x["a"] * top.x["b"] == 5)
    top.cap = pyo.Constraint(expr=(-1, top.k * top.x["b"], 20))
    graph.link(top.x["a"] == other.x)
    day = pyo.ConcreteModel()
    day.x, day.y, day.d = pyo.Var(), pyo.Var(), pyo.Param(mutable=True, initialize=0)
    day.meet = pyo.Constraint(expr=day.x + day.y**2 == day.d)
    graph.add_scenarios("day", day, {"d": [10, 20], "y": [7, 8]}, {"x": top.x["a"]})

    nlp = graph.to_nlp()
    assert isinstance(nlp, ExtendedNLP)
    variables, equalities = nlp.primals_names(), nlp.equality_constraint_names()
    starts = {"top.x[a]": 2, "top.x[b]": 3, "day[0].y": 7, "day[1].y": 8}
    assert dict(zip(variables, nlp.init_primals(), strict=True)) == starts
    residuals = {"top.product": 1, "day[0].meet": 41, "day[1].meet": 46}
    assert dict(zip(equalities, nlp.evaluate_eq_constraints(), strict=True)) == residuals
    assert nlp.inequality_constraint_names() == ["top.cap"]
    assert [*nlp.ineq_lb(), *nlp.evaluate_ineq_constraints(), *nlp.ineq_ub()] == [-1, 12, 20]
    jacobian = nlp.evaluate_jacobian_eq()
    assert jacobian.toarray()[equalities.index("day[1].meet"), variables.index("day[1].y")] == 16
    assert (jacobian.nnz, nlp.nnz_jacobian_eq(), nlp.nnz_jacobian_ineq()) == (6, 6, 1)
    assert nlp.evaluate_jacobian_ineq().toarray()[0, variables.index("top.x[b]")] == 4

    nlp.set_primals(np.ones(4))
    assert nlp.evaluate_jacobian_eq(out=jacobian).sum() == 8
    nlp.set_duals_eq(np.array([name == "day[0].meet" for name in equalities], float))
    nlp.set_duals_ineq(np.array([9.0]))
    assert nlp.get_duals()[nlp.constraint_names().index("top.cap")] == 9
    assert nlp.evaluate_hessian_lag().diagonal().tolist() == [2 * (name == "day[0].y") for name in variables]
    assert not nlp.init_duals().any()


def test_a_solver_of_pynumero_runs_on_it():
    model = pyo.ConcreteModel()
    model.x, model.y = pyo.Var(initialize=3), pyo.Var(initialize=1)
    model.circle = pyo.Constraint(expr=model.x**2 + model.y**2 == 25)
    model.line = pyo.Constraint(expr=model.x - model.y == 1)
    nlp = ModelGraph.from_model(model).to_nlp()
    root, *_ = FsolveNlpSolver(nlp).solve()
    assert dict(zip(nlp.primals_names(), root, strict=True)) == pytest.approx({"x": 4, "y": 3})


def test_nodes_of_one_name_in_two_subgraphs_stay_apart():
    graph = ModelGraph()
    for name in "east", "west":
        node = graph.add_subgraph(name).add_node("plant")
        node.x = pyo.Var()
        node.cost = pyo.Objective(expr=node.x**2)
    assert sorted(graph.to_nlp().primals_names()) == ["east.plant.x", "west.plant.x"]
