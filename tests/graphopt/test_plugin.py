"""graphopt as one of Pyomo's solvers, on plain models."""

import gc
import io
import logging
import pickle
import re
import weakref

import numpy as np
import pyomo.environ as pyo
import pytest
from checks import run_python
from pyomo.contrib.solver.common import results as new
from pyomo.contrib.solver.common.factory import SolverFactory
from pyomo.contrib.solver.common.util import NoDualsError, NoOptimalSolutionError, NoSolutionError
from pyomo.opt import SolverStatus, TerminationCondition

from graphopt import ModelError
from graphopt.compile.reading.nodes import NodeReader
from graphopt.plugin import GraphoptSolver, LegacyGraphoptSolver, replace_ipopt


def solve(model, **keywords):
    return pyo.SolverFactory("graphopt").solve(model, **keywords)


def with_suffixes(m):
    for name in "dual", "rc", "ipopt_zL_out", "ipopt_zU_out":
        m.add_component(name, pyo.Suffix(direction=pyo.Suffix.IMPORT_EXPORT))
    return m


def boxed(sense=pyo.minimize):
    """x = 1 at its lower bound, y = 2 at its upper one, and z = 3 by the constraint."""
    m = pyo.ConcreteModel()
    m.limit = pyo.Param(initialize=4, mutable=True)
    m.x, m.y, m.z = pyo.Var(bounds=(1, None)), pyo.Var(bounds=(-5, 2)), pyo.Var()
    m.cover = pyo.Constraint(expr=m.x + m.z <= m.limit)
    m.cost = pyo.Objective(expr=int(sense) * (m.x**2 + (m.y - 5) ** 2 + (m.z - 7) ** 2), sense=sense)
    return with_suffixes(m)


def hock_schittkowski_71():
    m = pyo.ConcreteModel()
    x = m.x = pyo.Var(range(4), bounds=(1, 5), initialize=[1, 5, 5, 1])
    m.product = pyo.Constraint(expr=x[0] * x[1] * x[2] * x[3] >= 25)
    m.sphere = pyo.Constraint(expr=sum(x[i] ** 2 for i in x) == 40)
    m.cost = pyo.Objective(expr=x[0] * x[3] * (x[0] + x[1] + x[2]) + x[2])
    return m


def test_installing_is_enough_to_register_it_and_loads_nothing_of_graphopt(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import sys
import pyomo.environ as pyo
from pyomo.contrib.solver.common.factory import SolverFactory
assert "graphopt" in pyo.SolverFactory and "graphopt" in SolverFactory
assert not {"graphopt", "numba", "casadi"} & set(sys.modules)
m = pyo.ConcreteModel()
m.x = pyo.Var()
m.cost = pyo.Objective(expr=(m.x - 3) ** 2)
pyo.assert_optimal_termination(pyo.SolverFactory("graphopt").solve(m))
pyo.assert_optimal_termination(SolverFactory("graphopt").solve(m))
print(round(m.x.value, 6))
""")
    run = run_python(script, cwd=tmp_path)
    assert (run.stdout.strip(), run.stderr) == ("3.0", "")


def solve_and_load_later(m):
    results = solve(m, load_solutions=False)
    assert m.x.value is None and not m.dual
    m.solutions.load_from(results)


def solve_newly_and_load_later(m):
    results = SolverFactory("graphopt").solve(m, load_solutions=False)
    assert m.x.value is None and not m.dual
    assert results.solution_loader.get_vars([m.z])[m.z] == pytest.approx(3)
    assert results.incumbent_objective == pytest.approx(26 * m.cost.sense)
    results.solution_loader.load_solution()


@pytest.mark.parametrize("sense", [pyo.minimize, pyo.maximize])
@pytest.mark.parametrize(
    "run",
    [solve, solve_and_load_later, lambda m: SolverFactory("graphopt").solve(m), solve_newly_and_load_later],
)
def test_values_and_multipliers_have_ipopts_signs(run, sense):
    run(m := boxed(sense))
    assert [m.x.value, m.y.value, m.z.value] == pytest.approx([1, 2, 3])
    found = m.dual[m.cover], m.ipopt_zL_out[m.x], m.ipopt_zU_out[m.y], m.ipopt_zL_out[m.y]
    assert found == pytest.approx(int(sense) * np.array([-8, 10, -6, 0]), abs=1e-6)
    assert [m.rc[m.x], m.rc[m.y], m.rc[m.z]] == pytest.approx(int(sense) * np.array([10, -6, 0]), abs=1e-6)
    assert m.z not in m.ipopt_zL_out and m.x not in m.ipopt_zU_out


def test_only_what_the_active_rows_read_is_solved_for_or_changed():
    m = pyo.ConcreteModel()
    m.outer, m.given = pyo.Var(), pyo.Var(initialize=2)
    m.given.fix()
    m.elsewhere = pyo.Constraint(expr=m.outer == 100)
    m.unit = unit = pyo.Block()
    unit.x, unit.idle, unit.whole = pyo.Var(), pyo.Var(bounds=(3, 1)), pyo.Var(domain=pyo.Binary)
    unit.blank = pyo.Var()
    unit.blank.fix()
    unit.first = pyo.Constraint(expr=pyo.exp(unit.x) == m.given)
    unit.second = pyo.Constraint(expr=m.outer == 3 * unit.x)
    unit.off = pyo.Constraint(expr=unit.idle == 5)
    unit.off.deactivate()
    before, members = m.clone(), set(vars(m)) | set(vars(unit))

    results = solve(unit)
    assert pyo.check_optimal_termination(results) and results.problem.number_of_variables == 2
    assert m.outer.value == pytest.approx(3 * np.log(2))
    assert [item.stale for item in (m.outer, unit.x, unit.idle)] == [False, False, True]
    m.outer.value = unit.x.value = None
    shown = [io.StringIO(), io.StringIO()]
    m.given.stale = before.given.stale = True
    for model, stream in zip((m, before), shown, strict=True):
        model.pprint(stream)
    assert shown[0].getvalue() == shown[1].getvalue() and set(vars(m)) | set(vars(unit)) == members


@pytest.mark.parametrize("fixed", [1, 2])
def test_a_model_with_nothing_to_solve_for(fixed):
    m = pyo.ConcreteModel()
    assert pyo.check_optimal_termination(solve(m))
    m.x = pyo.Var()
    m.x.fix(fixed)
    m.row = pyo.Constraint(expr=m.x == 1)
    assert pyo.check_optimal_termination(solve(m)) == (fixed == 1)


def infeasible():
    m = hock_schittkowski_71()
    m.never = pyo.Constraint(expr=m.x[0] ** 2 + m.x[1] ** 2 <= 1)
    return m


def unbounded():
    m = pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(0, None))
    m.cost = pyo.Objective(expr=-m.x)
    return m


@pytest.mark.parametrize(
    ("build", "options", "legacy", "condition"),
    [
        (infeasible, {}, "infeasible", "locallyInfeasible"),
        (unbounded, {}, "unbounded", "unbounded"),
        (hock_schittkowski_71, {"max_iter": "2"}, "maxIterations", "iterationLimit"),
        (hock_schittkowski_71, {"max_cpu_time": 1e-9}, "maxTimeLimit", "maxTimeLimit"),
    ],
)
def test_a_solve_that_falls_short_says_so(build, options, legacy, condition, caplog):
    m = with_suffixes(build())
    m.dual[m.cost] = 1
    with caplog.at_level(logging.WARNING):
        results = solve(m, options=options)
    assert (results.solver.termination_condition, results.solver.status) == (legacy, SolverStatus.warning)
    assert results.solver.message in caplog.text and not m.dual and results.problem.upper_bound == np.inf

    with pytest.raises(NoOptimalSolutionError):
        solve(build(), options=options, raise_exception_on_nonoptimal_result=True)

    solver = SolverFactory("graphopt", solver_options=options)
    with pytest.raises(NoOptimalSolutionError):
        solver.solve(build())
    results = solver.solve(build(), raise_exception_on_nonoptimal_result=False, solver_options={"tol": 1e-7})
    assert results.termination_condition.name == condition and results.incumbent_objective is None
    assert not pyo.check_optimal_termination(results)
    with pytest.raises(NoDualsError):
        results.solution_loader.get_duals()


def test_a_failure_loads_nothing_and_names_its_cause():
    m = pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(-2, -1), initialize=-1.5)
    m.root = pyo.Constraint(expr=pyo.log(m.x) == 1)
    with pytest.raises(ValueError, match="constraint root evaluates to NaN"):
        solve(m)
    results = solve(m, load_solutions=False)
    assert results.solver.status == SolverStatus.error and len(results.solution) == 0 and m.x.value == -1.5
    with pytest.raises(NoSolutionError):
        SolverFactory("graphopt").solve(m, raise_exception_on_nonoptimal_result=False)


def test_what_cannot_be_solved_is_refused():
    m = boxed()
    m.other = pyo.Objective(expr=m.x)
    with pytest.raises(ModelError, match="cost and other are both active"):
        solve(m)
    for wrong in pyo.AbstractModel(), "model.nl", m.x:
        with pytest.raises(ModelError, match="solves a ConcreteModel"):
            solve(wrong)


def test_integers_are_not_relaxed(capfd):
    m = with_suffixes(pyo.ConcreteModel())
    m.x = pyo.Var(domain=pyo.NonNegativeIntegers)
    m.row = pyo.Constraint(expr=2 * m.x <= 7)
    m.gain = pyo.Objective(expr=m.x, sense=pyo.maximize)
    results = solve(m)
    assert m.x.value == results.problem.lower_bound == results.problem.upper_bound == 3 and not m.dual
    assert SolverFactory("graphopt").solve(m).objective_bound == 3 and capfd.readouterr().out == ""
    m.gain.set_value(m.x**2)
    with pytest.raises(ModelError, match="linear"):
        solve(m)


def test_options(caplog):
    solver = pyo.SolverFactory("graphopt", options={"max_iter": 1})
    assert solver.solve(hock_schittkowski_71(), options_string="max_iter=2").solver.iterations == 2
    assert solver.solve(hock_schittkowski_71()).solver.iterations == 1
    solver.options.max_iter = 100
    counts = [
        solver.solve(hock_schittkowski_71(), options={"tol": tol}).solver.iterations for tol in (0.01, 1e-9)
    ]
    assert counts[0] < counts[1]
    assert (
        solver.solve(boxed(), timelimit=0).solver.termination_condition == TerminationCondition.maxTimeLimit
    )

    caplog.clear()
    for _ in range(2):
        solver.solve(boxed(), options={"ma97_order": "metis"}, keepfiles=False, symbolic_solver_labels=True)
    assert caplog.text.count("ma97_order") == 1
    for options, message in [
        ({"max_itr": 5}, "no option max_itr. Did you mean max_iter"),
        ({"obj_scaling_factor": -1}, "no option obj_scaling_factor"),
        ({"max_iter": 2.5}, "max_iter cannot be 2.5"),
        ({"tol": "small"}, "tol cannot be 'small'"),
        ({"warm_start_init_point": "maybe"}, "one of yes, no"),
    ]:
        with pytest.raises(ValueError, match=message):
            solver.solve(boxed(), options=options)
    with pytest.raises(ValueError, match="no keyword tol"):
        solver.solve(boxed(), tol=1e-6)


def test_constr_viol_tol_holds_in_the_models_own_units():
    m = hock_schittkowski_71()
    solve(m, options={"tol": 0.1, "constr_viol_tol": 1e-7})
    assert abs(pyo.value(m.sphere.body) - 40) <= 1e-7 and pyo.value(m.product.body) >= 25 - 1e-7


def test_the_log(tmp_path, capsys):
    solve(boxed(), logfile=tmp_path / "quiet.log")
    solve(boxed(), tee=True, options={"print_level": 0})
    assert capsys.readouterr().out == "" and "Optimal" in (tmp_path / "quiet.log").read_text()
    solve(boxed(), tee=True, options={"output_file": tmp_path / "loud.log"})
    shown = capsys.readouterr().out
    assert shown == (tmp_path / "loud.log").read_text() and "3 free variables and 1 constraints" in shown
    results = SolverFactory("graphopt").solve(boxed(), tee=(stream := io.StringIO()))
    assert "Optimal" in results.solver_log and stream.getvalue() == results.solver_log
    assert results.solution_status is new.SolutionStatus.optimal


def test_the_log_of_an_infeasible_model_says_what_to_change(capsys):
    m = boxed()
    m.least = pyo.Constraint(expr=m.z >= 3.5)
    solve(m, tee=True)
    assert re.search(
        r"It becomes feasible with .* (cover moved from 4 to 4.5|least moved from 3.5 to 3)",
        capsys.readouterr().out,
    )


def test_duals_in_a_suffix_warm_start_a_new_solver():
    cold = solve(m := with_suffixes(hock_schittkowski_71())).solver.iterations
    assert pyo.value(m.cost) == pytest.approx(17.0140173)
    assert solve(m, options={"warm_start_init_point": "yes"}).solver.iterations <= 2 < cold
    assert solve(m).solver.iterations > 2


def test_a_solver_traces_a_model_again_only_after_an_edit(monkeypatch):
    traces, trace = [], NodeReader.__init__
    monkeypatch.setattr(NodeReader, "__init__", lambda *a, **k: traces.append(trace(*a, **k)))
    solver, m, other = pyo.SolverFactory("graphopt"), boxed(), boxed()
    for limit in 4, 5, 6:
        m.limit = limit
        solver.solve(m), solver.solve(other)
        assert (m.z.value, other.z.value) == pytest.approx((limit - 1, 3))
    m.x.fix(2)
    solver.solve(m)
    assert m.z.value == pytest.approx(4) and len(traces) == 2
    m.cover.deactivate()
    solver.solve(m)
    assert m.z.value == pytest.approx(7) and m.cover not in m.dual

    m.range = pyo.Constraint(expr=pyo.inequality(0, m.z, 6))
    solver.solve(m)
    assert m.z.value == pytest.approx(6)


def test_a_solver_keeps_no_model_alive():
    solver, m = pyo.SolverFactory("graphopt"), boxed()
    results = solver.solve(m)
    solver.solve(m, options={"warm_start_init_point": "yes", "max_iter": 0})
    assert pyo.check_optimal_termination(pickle.loads(pickle.dumps(results)))
    assert pyo.check_optimal_termination(pickle.loads(pickle.dumps(solver)).solve(m.clone()))
    references = [weakref.ref(item) for item in (m, m.x, m.cover)]
    del m
    # The model goes first, and then what the solver had kept for it.
    gc.collect(), gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_loaded_solution_can_be_stored_in_the_results():
    results = solve(m := boxed())
    m.solutions.store_to(results)
    found = results.solution.variable["z"]["Value"], results.solution.constraint["cover"]["Dual"]
    assert found == pytest.approx((3, -8))


def test_it_can_stand_in_for_ipopt():
    before = [pyo.SolverFactory.get_class("ipopt"), SolverFactory.get_class("ipopt")]
    with replace_ipopt():
        assert isinstance(SolverFactory("ipopt"), GraphoptSolver)
        solver = pyo.SolverFactory("ipopt_v2", options={"tol": 1e-6}, writer_config={"scale_model": True})
        solver.config.writer_config["linear_presolve"] = True
        assert isinstance(solver, LegacyGraphoptSolver) and pyo.check_optimal_termination(
            solver.solve(boxed())
        )
    assert [pyo.SolverFactory.get_class("ipopt"), SolverFactory.get_class("ipopt")] == before


def test_parmest_runs_on_it():
    from pyomo.contrib.parmest.experiment import Experiment
    from pyomo.contrib.parmest.parmest import Estimator

    class Point(Experiment):
        def __init__(self, hour, level):
            self.hour, self.level = hour, level

        def get_labeled_model(self):
            m = pyo.ConcreteModel()
            m.slope, m.level = pyo.Var(initialize=1), pyo.Var(initialize=1)
            m.slope.fix()
            m.law = pyo.Constraint(expr=m.level == m.slope * self.hour)
            m.experiment_outputs, m.unknown_parameters, m.measurement_error = (pyo.Suffix() for _ in range(3))
            m.experiment_outputs[m.level], m.measurement_error[m.level] = self.level, 0.1
            m.unknown_parameters[m.slope] = pyo.ComponentUID(m.slope)
            return m

    hours, levels = np.array([1.0, 2, 3]), np.array([2.1, 3.9, 6.2])
    estimator = Estimator(list(map(Point, hours, levels, strict=True)), obj_function="SSE")
    with replace_ipopt():
        _, estimate = estimator.theta_est()
    assert estimate["slope"] == pytest.approx(hours @ levels / (hours @ hours))
