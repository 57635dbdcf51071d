"""Compiles a graph, runs a solver on it, and reports the outcome."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from pyomo.common.gc_manager import PauseGC

from ..compile.agreement import agreed
from ..compile.compiled import CompiledGraph
from ..compile.faults import worst_row
from ..compile.nodes import read_nodes
from ..compile.read import Contents
from ..compile.template import Group
from ..errors import EvaluationError, InfeasibleError, LimitError, ModelError, SolveError, UnboundedError
from ..solvers import Iteration, Result, SchurSolver, Solver, Status
from ..solvers.arrays import Floats
from ..solvers.comm import Communicator
from ..solvers.monitor import Monitor
from ..solvers.nlp import Point
from .components import load
from .log import print_iteration, print_summary
from .parts import Parts
from .restart import Restart
from .solution import Progress, Solution

_FAILURES: dict[Status, tuple[type[SolveError], str]] = {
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


def solver_or_default(solver: Solver | None) -> Solver:
    if solver is not None and not isinstance(solver, Solver):
        raise TypeError(f"solver must be a SchurSolver() or an IpoptSolver(), not {solver!r}")
    return solver or SchurSolver()


def compile_graph(parts: Parts, comm: Communicator) -> tuple[CompiledGraph, bool]:
    """The graph's NLP, and whether that minimises the negative of an objective to be maximised."""
    if not parts.nodes and not parts.scenarios:
        raise ModelError("The graph has no nodes")
    contents = {name: Contents.of(node) for name, node in parts.nodes.items()}
    solved = [scenarios.solved_values(comm) for scenarios in parts.scenarios.values()]
    groups: list[Group] = []
    with comm.together():
        first_rank = 0
        for scenarios, values in zip(parts.scenarios.values(), solved, strict=True):
            groups += scenarios.groups(comm, first_rank, values)
            first_rank += len(scenarios)
    of_scenarios = comm.gather([(group.owner.name, sense) for group in groups for sense in group.senses])
    maximise = parts.maximises(
        [(name, item.sense) for name, node in contents.items() for item in node.objectives],
        [item for part in of_scenarios for item in part],
    )
    links = [link for link in parts.links.values() if link.active]
    with comm.together():
        nodes = read_nodes(list(contents.values()), links, parts.objective, parts.describe)
    if comm.size > 1:
        nodes = agreed(nodes, {name: item.outline() for name, item in parts.scenarios.items()}, groups, comm)
    return CompiledGraph(nodes, groups, comm), maximise


def solve(
    parts: Parts,
    solver: Solver,
    check: bool,
    callback: Callable[[Progress], bool | None] | None,
    verbose: bool,
    warm_start: bool,
) -> Solution:
    comm, began = solver.communicator(), time.perf_counter()
    # Reading makes many small objects, each batch of which would set off a scan of the whole model.
    with PauseGC():
        compiled, maximise = compile_graph(parts, comm)
    nlp, sign = compiled.nlp, -1.0 if maximise else 1.0

    if not comm.any(not warm_start or parts.restart is None):
        assert parts.restart is not None
        nlp.multipliers = parts.restart.multipliers(compiled, maximise)
    compiling = time.perf_counter() - began
    # Every rank runs IPOPT by itself, and only one should print.
    verbose = verbose and (comm if comm.is_mpi else Communicator.world()).rank == 0

    # A script may give a callback to one rank alone.
    watched = comm.any(callback is not None)

    def relay(iteration: Iteration, x: Floats) -> bool | None:
        progress = Progress(compiled, iteration, x, sign) if watched else None
        if verbose:
            print_iteration(iteration._replace(objective=sign * iteration.objective), len(monitor.log) - 1)
        return callback(progress) if callback and progress else None

    monitor = Monitor(
        comm, solver.max_iter, solver.time_limit, relay if comm.any(watched or verbose) else None
    )
    if compiled.conflict is None and comm.any(len(nlp.start) > 0):
        with comm.ending_all(), monitor.running():
            result = solver.solve(nlp, monitor)
    else:
        start = np.clip(np.nan_to_num(nlp.start), nlp.lower, nlp.upper)
        status = Status.OPTIMAL if Point(nlp, start).has_values() else Status.EVALUATION_ERROR
        result = Result(
            Status.INFEASIBLE if compiled.conflict else status, start, np.zeros(len(nlp.row_lower))
        )

    with np.errstate(all="ignore"):
        values = compiled.values(result.x)
        message = ""
        if result.status in _FAILURES:
            reason = ": ".join(filter(None, [_FAILURES[result.status][1], result.detail]))
            message = (
                f"{compiled.conflict}."
                if compiled.conflict
                else f"{reason}. {worst_row(compiled, values)}".strip()
            )
        solution = Solution(
            compiled,
            replace(result, detail=message),
            values,
            sign,
            monitor.log,
            list(parts.scenarios.values()),
        )

    # A failed solve must not spoil the start of the next, but one that was cut short can be resumed.
    if result.status not in _FAILURES or _FAILURES[result.status][0] is LimitError:
        load(compiled.nodes.source.variables, values[-1][:, 0])
        converged = result.status in (Status.OPTIMAL, Status.ACCEPTABLE)
        parts.restart = Restart(compiled, values, result.multipliers, maximise) if converged else None
        for scenarios in parts.scenarios.values():
            pairs = zip(compiled.groups, values, strict=False)
            scenarios.remember(
                [(group.scenarios, matrix) for group, matrix in pairs if group.owner is scenarios], comm
            )
    solution.timings = {"compiling": compiling} | nlp.stopwatch.seconds()
    if verbose:
        print_summary(solution)
    if result.status is Status.INTERRUPTED:
        raise KeyboardInterrupt
    if check and result.status in _FAILURES:
        raise _FAILURES[result.status][0](message, solution)
    return solution
