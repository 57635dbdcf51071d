"""Models that have no solution. As a script, it prints each rank's diagnosis of them as JSON."""

import json

import numpy as np
import pyomo.environ as pyo

from graphopt import InfeasibleError, ModelGraph


def reactors(flows, volume_unit=1.0, row_unit=1.0):
    """A reactor must convert 80% of each flow. At its hottest and largest it can do so for 6.15."""
    case = pyo.ConcreteModel()
    case.flow = pyo.Param(mutable=True, initialize=1)
    case.volume, case.rate = pyo.Var(), pyo.Var(initialize=1)
    case.converted = pyo.Var(bounds=(0, 1), initialize=0.5)
    case.temperature = pyo.Var(bounds=(300, 350), initialize=320)
    case.law = pyo.Constraint(expr=case.rate == pyo.exp(0.03 * (case.temperature - 320)))
    reaction = case.rate * case.volume / volume_unit * (1 - case.converted)
    case.balance = pyo.Constraint(expr=row_unit * (case.flow * case.converted - reaction) == 0)
    case.purity = pyo.Constraint(expr=row_unit * case.converted >= row_unit * 0.8)
    case.cost = pyo.Objective(expr=0.01 * case.temperature)
    graph = ModelGraph()
    design = graph.add_node("design")
    design.volume = pyo.Var(bounds=(0.1 * volume_unit, 10 * volume_unit), initialize=volume_unit)
    design.cost = pyo.Objective(expr=design.volume / volume_unit)
    return graph, graph.add_scenarios("case", case, {"flow": flows}, {"volume": design.volume})


def pinned(count):
    """Each scenario has one equation too many, and they all want the one shared variable."""
    case = pyo.ConcreteModel()
    case.x, case.y, case.k, case.u, case.v = (pyo.Var(initialize=1) for _ in range(5))
    case.level = pyo.Param(mutable=True, initialize=0)
    case.k.fix(2)
    case.first = pyo.Constraint(expr=case.y == case.level)
    case.second = pyo.Constraint(expr=case.y == case.k * case.x)
    case.loose = pyo.Constraint(expr=case.u + case.v == case.y)
    graph = ModelGraph()
    top = graph.add_node("top")
    top.x = pyo.Var()
    return graph, graph.add_scenarios("case", case, {"level": 1.0 + np.arange(count)}, {"x": top.x})


def diagnosis_of(graph, scenarios):
    try:
        graph.solve()
    except InfeasibleError as error:
        solution = error.solution
        tables = solution.violations_table(), solution.relaxations_table(), solution.incidence_table()
        return {
            "advice": str(error).removeprefix(solution.message),
            "scenarios": solution.infeasible_scenarios(scenarios).tolist(),
            "tables": [sorted(table.iloc[:, :4].to_csv(index=False).splitlines()) for table in tables],
        }


def diagnoses():
    graph, scenarios = pinned(2)
    graph["top"].x.fix(0.5)
    return [diagnosis_of(*reactors([1, 30, 2, 1, 20])), diagnosis_of(graph, scenarios)]


if __name__ == "__main__":
    from mpi4py import MPI

    if everyone := MPI.COMM_WORLD.gather(diagnoses()):
        print(json.dumps(everyone))
