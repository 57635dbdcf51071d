"""Reads a graph, runs a solver on it, and reports the outcome."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...compile.blocks.compiled import CompiledGraph
from ...compile.blocks.worst_row import worst_row
from ...compile.reading.contents import Contents
from ...errors import EvaluationError, InfeasibleError, LimitError, SolveError, UnboundedError
from ...solvers import BendersSolver, HighsSolver, SchurSolver, Status, clock
from ...solvers.comm import Communicator
from ...solvers.interface import SOLVED, BaseSolver
from ...solvers.process import paused_collection
from ..diagnosis.advice import advice
from ..diagnosis.findings import Diagnosis
from ..diagnosis.limits import GraphLimits
from ..results.outcome import ComponentIndex, SolveOutcome
from ..results.solution import Compilation, Progress, Solution
from ..store.active_model import ActiveModel
from ..store.components import load
from ..store.graph_data import GraphData
from .dispatch import SolverRun, prints
from .log import print_summary
from .pyomo_checked import solve_externally
from .session import Session

FAILURES: dict[Status, tuple[type[SolveError], str]] = {
    Status.INFEASIBLE: (InfeasibleError, "The model is infeasible, at least near this start"),
    Status.UNBOUNDED: (UnboundedError, "The variables grew without limit, so the model seems unbounded"),
    Status.ITERATION_LIMIT: (LimitError, "The iteration limit was reached"),
    Status.TIME_LIMIT: (LimitError, "The time limit was reached"),
    Status.EVALUATION_ERROR: (
        EvaluationError,
        "The model cannot be evaluated here, so check its bounds and starting values",
    ),
    Status.FAILED: (SolveError, "The solve failed"),
}


def compile_graph(graph_data: GraphData) -> CompiledGraph:
    """On one rank, and shared with no solve."""
    graph_arrays = Session().read(ActiveModel(graph_data), Communicator())
    return CompiledGraph(graph_arrays.nodes, graph_arrays.groups, graph_arrays.comm)


def ranks_of(solver: Any) -> Communicator:
    """Those that solve together. With one of Pyomo's solvers, each rank solves by itself."""
    own = SchurSolver() if solver is None else solver
    return own.communicator() if isinstance(own, BaseSolver) else Communicator()


def solve(
    graph_data: GraphData,
    session: Session,
    solver: Any,
    check: bool,
    callback: Callable[[Progress], bool | None] | None,
    verbose: bool,
    warm_start: bool,
) -> Solution:
    """Do the work of `ModelGraph.solve`, which describes the arguments."""
    began, restart = clock.now(), session.restart
    with paused_collection:
        active_model = ActiveModel(graph_data)
    compilation: Compilation = "full"
    interrupted, diagnosis = False, None
    if solver is None or isinstance(solver, BaseSolver):
        # Totals and trees join scenarios, and Benders needs those that are joined on one rank.
        is_whole = isinstance(solver, BendersSolver) and active_model.node_of_set
        graph_arrays = session.read(active_model, Communicator() if is_whole else ranks_of(solver))
        traced = graph_arrays.traced
        if solver is None:
            integers = graph_arrays.comm.any(any(len(source.integers) for source in graph_arrays.sources))
            solver = HighsSolver() if integers else SchurSolver()
            if integers and graph_arrays.comm.size > 1:
                graph_arrays = session.read(active_model, solver.communicator())
        components, verbose = graph_arrays.components, verbose and prints(graph_arrays.comm)
        outcome = (run := SolverRun(session, graph_arrays, callback, verbose, warm_start, began))(solver)
        outcome.timings = {"compiling": run.started - began} | outcome.timings
        compilation = "full" if traced else "layout" if run.is_relaid else "none"
        message, interrupted = reason(outcome), run.interrupted
        limits = GraphLimits(graph_arrays.nodes, graph_arrays.groups, graph_arrays.comm)
        diagnosis = Diagnosis(limits, active_model.sets, outcome.values, outcome.status)
        if run.conflict:
            message = f"{run.conflict}."
        elif message and np.isfinite(outcome.values[-1]).all():
            with np.errstate(all="ignore"):
                message = (
                    f"{message} {worst_row(graph_arrays.sources, outcome.values, graph_arrays.comm)}".strip()
                )
    else:
        if callback is not None:
            raise TypeError("A callback needs one of graphopt's own solvers")
        verbose = verbose and prints(Communicator())
        components, outcome = solve_externally(active_model, session, solver, verbose)
        outcome.timings = {"solving": clock.now() - began}
        message = reason(outcome)

    solution, status = Solution(components, outcome, message, compilation, diagnosis), outcome.status
    # A failed solve must not spoil the next one's initial values, but one that was cut short can be resumed.
    if status not in FAILURES or FAILURES[status][0] is LimitError:
        _load(active_model, components, outcome, solution)
        if session.restart is restart:
            session.restart = None
    if verbose:
        print_summary(solution)
    if interrupted or status is Status.INTERRUPTED:
        raise KeyboardInterrupt
    if check and status in FAILURES:
        # Only here, so that a caller who expects failures pays nothing for it.
        if diagnosis and status in (Status.INFEASIBLE, Status.FAILED):
            message = f"{message} {advice(diagnosis, outcome.iterations, began + solver.time_limit)}".strip()
        raise FAILURES[status][0](message, solution)
    return solution


def reason(outcome: SolveOutcome) -> str:
    """Return why the solve failed, as a sentence, or nothing if it did not."""
    if outcome.status not in FAILURES:
        return ""
    return ": ".join(filter(None, [FAILURES[outcome.status][1], outcome.detail])) + "."


def _load(
    active_model: ActiveModel, components: ComponentIndex, outcome: SolveOutcome, solution: Solution
) -> None:
    load(components.variables, outcome.values[-1][:, 0])
    for scenarios in active_model.sets.values():
        pairs = zip(components.scenario_columns, outcome.values, strict=False)
        held = [(columns.scenarios, matrix) for columns, matrix in pairs if columns.owner is scenarios]
        scenarios.remember(held, components.comm)
    for suffix in active_model.suffixes:
        if suffix.local_name == "dual" and suffix.import_enabled():
            suffix.clear_all_values()
            if solution.has_duals and outcome.status in SOLVED:
                rows = [
                    row
                    for row in Contents(suffix.parent_block()).constraints
                    if id(row) in components.row_index
                ]
                suffix.update(zip(rows, solution.dual(rows).tolist(), strict=True))
