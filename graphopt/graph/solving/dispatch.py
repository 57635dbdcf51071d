"""Runs each kind of graphopt's solvers on a graph that has been read."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TextIO

import numpy as np

from ...compile.blocks.compiled import CompiledGraph
from ...compile.blocks.link_duals import Multipliers, with_links
from ...compile.callbacks.solve_memory import SolveMemory, remembering
from ...compile.decompose.benders_stages import stages_of
from ...compile.decompose.exact_rows import solve_exactly
from ...compile.decompose.linear_program import LinearGraph
from ...compile.decompose.schwarz_subdomains import Subdomains
from ...compile.reading.lifting import lifting_of
from ...compile.reading.nodes import Nodes
from ...errors import ModelError
from ...solvers import BendersSolver, HighsSolver, Iteration, Result, SchwarzSolver, Solver, Status, clock
from ...solvers.arrays import Floats, Ints
from ...solvers.comm import Communicator
from ...solvers.interface import SETBACKS, SOLVED, BaseSolver
from ...solvers.monitor import Monitor
from ..regroup.partitioning import balanced_labels
from ..results.outcome import SolveOutcome
from ..results.solution import Progress
from .log import print_iteration
from .session import GraphArrays, SavedMultipliers, Session

# Schwarz's method gets at least so many by default. More would need more sweeps.
_SUBDOMAINS = 4


class SolverRun:
    """One solve."""

    def __init__(
        self,
        session: Session,
        graph_arrays: GraphArrays,
        callback: Callable[[Progress], bool | None] | None,
        verbose: bool,
        warm_start: bool,
        began: float | None = None,
        stream: TextIO | None = None,
    ) -> None:
        """The solver's `time_limit` counts from when the solve `began`, which is now unless it is given.

        The iterations are printed to `stream`, or else to the standard output.
        """
        self._stream = stream
        self._session, self._graph_arrays, self._comm = session, graph_arrays, graph_arrays.comm
        self._callback, self._verbose, self._warm_start = callback, verbose, warm_start
        self._log: list[Iteration] = []
        #: Why the model is infeasible, if that was plain without a solve.
        self.conflict: str | None = None
        self.is_relaid = False
        #: The last error that a black box has raised on this rank.
        self._failure = ""
        #: Whether Ctrl-C was pressed, even if too late to stop the solver.
        self.interrupted = False
        #: The end of the compilation.
        self.started = clock.now()
        self._began = self.started if began is None else began

    def __call__(self, solver: BaseSolver) -> SolveOutcome:
        if isinstance(solver, Solver):
            outcome = self._lifted(solver) or self.nonlinear(solver)
        elif isinstance(solver, SchwarzSolver):
            outcome = self._schwarz(solver)
        else:
            assert isinstance(solver, HighsSolver | BendersSolver)
            outcome = self._linear(solver)
        nodes, groups, comm = self._graph_arrays.nodes, self._graph_arrays.groups, self._comm
        outcome.compiled = outcome.compiled or (lambda: (CompiledGraph(nodes, groups, comm), None))
        if outcome.status is Status.EVALUATION_ERROR:
            outcome.detail = next(filter(None, comm.gather(self._failure)), outcome.detail)
        outcome.log = self._log
        outcome.timings = outcome.timings or {"solving": clock.now() - self.started}
        return outcome

    def _monitor(self, solver: BaseSolver, node_values: Callable[[Floats], Floats]) -> Monitor:
        components, callback = self._graph_arrays.components, self._callback
        # A script may give a callback to one rank alone.
        has_callback = self._comm.any(callback is not None)

        def relay(iteration: Iteration, x: Floats) -> bool | None:
            bound = None if iteration.bound is None else components.sign * iteration.bound
            self._log.append(iteration._replace(objective=components.sign * iteration.objective, bound=bound))
            progress = Progress(components, self._log[-1], partial(node_values, x)) if has_callback else None
            if self._verbose:
                print_iteration(self._log[-1], len(self._log) - 1, self._stream)
            return callback(progress) if callback and progress else None

        self.started = clock.now()
        return Monitor(self._comm, solver.max_iter, self._time_left(solver), relay, may_fail=has_callback)

    def _time_left(self, solver: BaseSolver) -> float:
        return max(0.0, solver.time_limit - (self.started - self._began))

    @contextmanager
    def _running(self, monitor: Monitor) -> Iterator[None]:
        with self._comm.ending_all(), monitor.running(), remembering(memory := SolveMemory()):
            yield
        self._failure = memory.failure
        self.interrupted = self._comm.any(monitor.interrupted)

    def _lifted(self, solver: Solver) -> SolveOutcome | None:
        """A solve with variables for the widest sums. None if there are none, or if it failed.

        The lifted model is not convex even where the model is, so its failure is no verdict on the model.
        """
        nodes = self._graph_arrays.nodes
        if (lifting := lifting_of(nodes)) is None:
            return None
        outcome = self.nonlinear(solver, nodes=lifting.nodes(nodes))
        if outcome.status in (*SETBACKS, Status.UNBOUNDED) and not self.conflict:
            return None
        arrays, lifted_values, duals = nodes.source.arrays, outcome.values[-1], outcome.multipliers
        assert duals is not None
        values = lifted_values[: arrays.structure.n_variables]
        objective_change, violation = lifting.in_the_model(nodes, lifted_values)

        def multipliers() -> Multipliers:
            *of_groups, of_nodes = (found := duals()).rows
            return Multipliers([*of_groups, lifting.of_own_rows(of_nodes)], found.links)

        return replace(
            outcome,
            objective=outcome.objective + objective_change,
            violation=max(outcome.violation, violation),
            values=[*outcome.values[:-1], values],
            multipliers=multipliers,
            compiled=None,
        )

    def nonlinear(
        self, solver: Solver, claim: Result | None = None, nodes: Nodes | None = None
    ) -> SolveOutcome:
        """With another solver's `claim`, this one runs only if that needs repair."""
        session, graph_arrays, comm = self._session, self._graph_arrays, self._comm
        compiled = session.compiled = CompiledGraph(
            nodes or graph_arrays.nodes, graph_arrays.groups, comm, session.compiled
        )
        self.conflict, self.is_relaid, nlp = compiled.conflict, compiled.is_relaid, compiled.nlp
        if not comm.any(not self._warm_start or session.restart is None):
            assert session.restart is not None
            nlp.multipliers = session.restart.multipliers(compiled, graph_arrays.components.sign)
        nlp.analysis, session.analysis = session.analysis, None
        monitor = self._monitor(solver, compiled.node_values)
        with self._running(monitor):
            result = compiled.solve(solver, monitor, claim)
            values, multipliers = compiled.values(result.x), compiled.multipliers(result.multipliers)
            objective, violation = compiled.measures(result.x)
            values = values if result.status in SOLVED else compiled.with_true_totals(values)
        nlp.analysis, session.analysis = None, result.analysis
        # Solutions that are kept should not each keep a factorisation.
        analysis = weakref.ref(result.analysis) if result.analysis else lambda: None
        if result.status in SOLVED:
            own = [*values[:-1], values[-1][: graph_arrays.nodes.source.arrays.structure.n_variables]]
            session.restart = SavedMultipliers(compiled, own, multipliers, graph_arrays.components.sign)
        duals = partial(with_links, compiled, values, multipliers)
        return SolveOutcome(
            result.status,
            objective,
            violation,
            values,
            duals,
            result.iterations,
            result.detail,
            compiled=lambda: (compiled, analysis()),
            timings=nlp.stopwatch.seconds(),
        )

    def _linear(self, solver: HighsSolver | BendersSolver) -> SolveOutcome:
        session, graph_arrays, comm = self._session, self._graph_arrays, self._comm
        linear = LinearGraph(graph_arrays.nodes, graph_arrays.groups, comm)
        self.conflict, basis, session.analysis = linear.conflict, session.analysis, None
        stages = []
        if isinstance(solver, BendersSolver):
            names, labels = _top_level(graph_arrays)
            if solver.root is not None and solver.root not in names:
                raise ModelError(
                    f"The root {solver.root} is not a node or a subgraph at the top of this graph"
                )
            stages = stages_of(linear, labels, None if solver.root is None else names.index(solver.root))
        monitor = self._monitor(solver, linear.node_values)
        # These solvers pass their own limit on to HiGHS.
        solver = copy(solver)
        solver.time_limit = self._time_left(solver)
        with self._running(monitor):
            if linear.conflict:
                result = linear.program.unsolved(Status.INFEASIBLE)
            elif isinstance(solver, BendersSolver):
                result = solve_exactly(linear, partial(solver.solve, stages=stages, monitor=monitor))
            else:
                basis = basis if self._warm_start else None
                result = solve_exactly(linear, partial(solver.solve, basis=basis, verbose=self._verbose))
            session.analysis = result.analysis
            return linear_outcome(linear, result)

    def _schwarz(self, solver: SchwarzSolver) -> SolveOutcome:
        graph_arrays, comm = self._graph_arrays, self._comm
        if graph_arrays.active_model.sets:
            name = next(iter(graph_arrays.active_model.sets))
            raise ModelError(
                f"SchwarzSolver cannot cut the star of scenarios {name}. Use SchurSolver or BendersSolver."
            )
        subdomains = Subdomains(graph_arrays.nodes, solver.inner, comm)
        self.conflict = subdomains.conflict
        if solver.parts is None and graph_arrays.active_model.graph_data.subgraphs:
            labels = _top_level(graph_arrays, loose_together=True)[1]
        else:
            count = min(solver.parts or max(_SUBDOMAINS, comm.size), len(graph_arrays.active_model.nodes))
            labels = balanced_labels(subdomains.incidence, graph_arrays.nodes.sizes, count)
        subdomains.assign(labels)
        monitor = self._monitor(solver, lambda x: x)
        with self._running(monitor):
            result = solver.solve(subdomains, monitor)
            point = subdomains.measure(result.x, result.multipliers, solver.tol)
        duals = partial(Multipliers, [result.multipliers[:, None]], [])
        return SolveOutcome(
            result.status,
            point.objective,
            point.violation,
            [result.x[:, None]],
            duals,
            result.iterations,
            result.detail,
        )


def linear_outcome(linear: LinearGraph, result: Result) -> SolveOutcome:
    """Collective."""
    duals = partial(linear.multipliers, result.multipliers) if len(result.multipliers) else None
    values, (objective, violation) = linear.values(result.x), linear.measures(result.x)
    return SolveOutcome(
        result.status, objective, violation, values, duals, result.iterations, result.detail, result.bound
    )


def _top_level(graph_arrays: GraphArrays, loose_together: bool = False) -> tuple[list[str], Ints]:
    """The names of the graph's own nodes and subgraphs, and for each node the one that it is or is in."""
    graph_data = graph_arrays.active_model.graph_data
    own = np.zeros(len(graph_data.nodes), int) if loose_together else np.arange(len(graph_data.nodes))
    sizes = [len(child.all_nodes()) for child in graph_data.subgraphs.values()]
    labels = np.append(own, len(own) + np.repeat(np.arange(len(sizes)), sizes))
    return [*graph_data.nodes, *graph_data.subgraphs], labels


def prints(comm: Communicator) -> bool:
    """Every rank may run a serial solver by itself, and only one should print."""
    return (comm if comm.is_mpi else Communicator.world()).rank == 0
