"""Varied problems by name, on which to compare solvers: `solve("cops_rocket", SchurSolver())`."""

import math
from functools import partial
from typing import NamedTuple

import cops
import hock_schittkowski
import known_problems
import pyomo.environ as pyo
from checks import kkt_error, relative_kkt_error
from estimation import estimation_graph
from random_graphs import SHAPES, TRAITS, shaped_graph, two_stage_graph

MIXTURES = {trait: (trait,) for trait in TRAITS} | {
    "nonconvex_degenerate": ("nonconvex", "nonlinear_links", "repeated_rows", "dependent_links"),
    "nonconvex_badly_scaled": ("nonconvex", "badly_scaled"),
}

#: Each builder returns a fresh graph.
PROBLEMS = {
    **{f"hs{n}": lambda n=n: hock_schittkowski.build(n, split=True)[0] for n in hock_schittkowski.PROBLEMS},
    **{build.__name__: lambda build=build: build().graph for build in known_problems.PROBLEMS},
    **{f"cops_{build.__name__}": build for build in cops.PROBLEMS},
    **{
        f"{shape}_{name}": partial(shaped_graph, shape, *traits, seed=len(SHAPES) * row + column)
        for row, (name, traits) in enumerate(MIXTURES.items())
        for column, shape in enumerate(SHAPES)
    },
    "two_stage_convex": two_stage_graph,
    "two_stage_nonconvex": partial(two_stage_graph, convex=False),
    "estimation": partial(estimation_graph, 6, implicit=True),
}


#: Problems that get the relative KKT check. HS13 has no multipliers at its optimum, so they are huge near it.
BADLY_SCALED = {name for name in PROBLEMS if "badly_scaled" in name} | {"hs13"}

# Both solvers relax bounds by 1e-8 and then move back inside, which is 1e-4 of the smallest unit.
RELATIVE_TOLERANCE = 1e-3


class Outcome(NamedTuple):
    status: str
    objective: float
    iterations: int
    #: NaN unless the status is "optimal" or "acceptable".
    kkt_error: float
    kkt_tolerance: float

    @property
    def solved(self):
        return self.status == "optimal" and self.kkt_error <= self.kkt_tolerance


def flat_with_duals(graph, solution):
    """The graph as one Pyomo model, and a function from any of its rows, scenarios' too, to the dual."""
    flat, duals = graph.flatten(), pyo.ComponentMap()
    for name, scenarios in graph.scenarios.items():
        for index in range(len(scenarios)):
            model = flat.component(name).component(f"scenario{index}")
            for rows in model.component_objects(pyo.Constraint, active=True):
                items = scenarios.links.values() if rows is model.links else [scenarios[rows.local_name]]
                values = [value for item in items for value in solution.dual(item)[index].flat]
                duals.update(zip(rows.values(), values, strict=True))
    return flat, lambda row: duals[row] if row in duals else solution.dual(row)


def solve(name, solver):
    """Solve a fresh copy of a problem, and check the answer without the solver's help."""
    graph = PROBLEMS[name]()
    solution, error = graph.solve(solver, check=False), math.nan
    if name in BADLY_SCALED:
        check, tolerance = relative_kkt_error, RELATIVE_TOLERANCE
    else:
        check, tolerance = kkt_error, 1e-6 * max(10, abs(solution.objective))
    if solution.status in ("optimal", "acceptable"):
        error = check(*flat_with_duals(graph, solution))
    return Outcome(str(solution.status), solution.objective, solution.iterations, error, tolerance)
