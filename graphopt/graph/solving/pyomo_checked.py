"""Solves with a Pyomo solver, and checks its answer as far as graphopt can read the model.

| The graph                   | The solver gets      | The check covers        | Repairs are made by |
|-----------------------------|----------------------|-------------------------|---------------------|
| Linear                      | Its rescaled arrays  | Feasibility, optimality | `solve_linear`      |
| Smooth and continuous       | The flattened graph  | The same, and curvature | `SchurSolver`       |
| Any other                   | The flattened graph  | Feasibility             | No one              |
"""

from contextlib import suppress
from typing import Any

import numpy as np

from ...compile.blocks.compiled import CompiledGraph
from ...compile.decompose.linear_program import LinearGraph
from ...errors import ModelError
from ...solvers import Result, SchurSolver, Status
from ...solvers.arrays import Floats
from ...solvers.check.conditioning import conditioning_at, first_point
from ...solvers.check.optimality import TOLERANCE
from ...solvers.comm import Communicator
from ...solvers.interface import SOLVED
from ...solvers.monitor import numerical_setting
from ..results.outcome import ComponentIndex, SolveOutcome
from ..store.active_model import ActiveModel
from .dispatch import SolverRun, linear_outcome
from .pyomo_linear import LinearRun
from .pyomo_solvers import PyomoSolver, solve_flattened
from .session import GraphArrays, Session


def solve_externally(
    active_model: ActiveModel, session: Session, solver: Any, verbose: bool
) -> tuple[ComponentIndex, SolveOutcome]:
    """Solve with one of Pyomo's solvers, and put its answer through the independent check."""
    external = PyomoSolver(solver)
    graph_arrays = linear = compiled = None
    with suppress(ModelError):
        graph_arrays = session.read(active_model, Communicator())
        # Suffixes, such as branching priorities, reach a solver only on the user's own components.
        if not any(suffix.export_enabled() for suffix in active_model.suffixes):
            linear = LinearGraph(graph_arrays.nodes, graph_arrays.groups, graph_arrays.comm)
    if graph_arrays and linear:
        if linear.conflict:
            result = linear.program.unsolved(Status.INFEASIBLE, linear.conflict)
        else:
            result = LinearRun(external, linear, verbose)()
        return graph_arrays.components, linear_outcome(linear, result)
    if graph_arrays:
        with suppress(ModelError):
            compiled = session.compiled = CompiledGraph(
                graph_arrays.nodes, graph_arrays.groups, graph_arrays.comm, session.compiled
            )
    if graph_arrays is None or compiled is None:
        return solve_flattened(active_model, external, verbose, compiles=False)
    with numerical_setting():
        units = conditioning_at(first_point(compiled.nlp)).units
    # The user's own scaling factors reach the solver as a suffix.
    unit = units.objective if units and not compiled.nlp.given_units else 1.0
    components, outcome = solve_flattened(active_model, external, verbose, compiles=True, objective_unit=unit)

    run = SolverRun(session, graph_arrays, None, verbose, warm_start=False)
    if outcome.status in SOLVED:
        checked = run.nonlinear(SchurSolver(), _as_result(compiled, graph_arrays, components, outcome))
        if run.interrupted:
            checked.status = Status.INTERRUPTED
        elif not outcome.multipliers and not _is_as_good(checked, outcome):
            # Without its duals, the solver's answer can be neither confirmed nor refuted.
            outcome.status = Status.ACCEPTABLE
            return components, outcome
        return graph_arrays.components, checked
    if outcome.status in (Status.INFEASIBLE, Status.UNBOUNDED, Status.FAILED) and units is not None:
        # The failure may be owed to the model's units.
        second = run.nonlinear(SchurSolver())
        if second.status in (*SOLVED, Status.INTERRUPTED):
            return graph_arrays.components, second
    return components, outcome


def _is_as_good(repaired: SolveOutcome, claim: SolveOutcome) -> bool:
    return repaired.status in SOLVED and repaired.objective <= claim.objective + TOLERANCE * abs(
        claim.objective
    )


def _as_result(
    compiled: CompiledGraph, graph_arrays: GraphArrays, flat: ComponentIndex, outcome: SolveOutcome
) -> Result:
    """The flattened graph's answer in the compiled graph's vectors. Missing duals count as zero."""
    places = {(id(each.owner), int(each.scenarios[0])): at for at, each in enumerate(flat.scenario_columns)}

    def by_source(columns: list[Floats]) -> list[Floats]:
        of_groups = [
            np.hstack([columns[places[id(group.owner), number]] for number in group.scenarios.tolist()])
            for group in graph_arrays.groups
        ]
        return [*of_groups, columns[-1]]

    multipliers: list[Floats] = [np.zeros(source.arrays.row_lower.shape) for source in graph_arrays.sources]
    if outcome.multipliers:
        # The flattened graph lacks only the last rows, which are objectives or shares of totals.
        for matrix, known in zip(multipliers, by_source(outcome.multipliers().rows), strict=True):
            matrix[: len(known)] = known
    *of_groups, known = by_source(outcome.values)
    of_nodes = np.zeros(graph_arrays.nodes.source.arrays.lower.shape)
    of_nodes[: len(known)] = known
    for group, matrix in zip(graph_arrays.groups, of_groups, strict=True):
        group.pass_to_stand_ins(matrix, of_nodes)
    x = compiled.solver_values([*of_groups, of_nodes])
    return Result(outcome.status, x, compiled.solver_multipliers(multipliers))
