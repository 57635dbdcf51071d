"""Solves plain models for both of Pyomo's interfaces, and keeps what their next solves can reuse."""

import io
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from os import PathLike
from typing import Any, TextIO, cast
from weakref import WeakKeyDictionary

import numpy as np
from packaging.version import Version
from pyomo.core.base.block import BlockData

from .. import __version__
from ..compile.blocks.compiled import CompiledGraph
from ..compile.blocks.worst_row import worst_row
from ..compile.reading.nodes import Nodes
from ..errors import ModelError
from ..graph.diagnosis.advice import advice
from ..graph.diagnosis.findings import Diagnosis
from ..graph.diagnosis.limits import GraphLimits
from ..graph.results.outcome import ComponentIndex, SolveOutcome
from ..graph.results.solution import Solution
from ..graph.solving.dispatch import SolverRun
from ..graph.solving.log import print_summary
from ..graph.solving.session import GraphArrays, SavedMultipliers, Session
from ..graph.solving.solve import reason
from ..graph.store.active_model import ActiveModel
from ..graph.store.graph_data import GraphData
from ..solvers import Solver, Status, clock
from ..solvers.arrays import Floats
from ..solvers.comm import Communicator
from ..solvers.interface import SOLVED, BaseSolver
from ..solvers.process import paused_collection
from .answer import Answer, suffixes_of
from .options import Options
from .reading import ModelReader, maximises

VERSION = Version(__version__).release

# A control loop goes back and forth between a few models. A sweep over many must not keep them all compiled.
_MODELS_KEPT = 4
# A second solve aims at this share of `constr_viol_tol`, since a violation only roughly follows `tol`.
_MARGIN = 0.1


class _SuffixMultipliers(SavedMultipliers):
    """Those of a `dual` suffix. The bounds' multipliers follow from them and the values."""

    def __init__(self, suffix: Any) -> None:
        self._suffix = suffix

    def multipliers(self, compiled: CompiledGraph, sign: float) -> Floats:
        duals = np.array([self._suffix.get(row) or 0.0 for row in compiled.nodes.source.rows], float)
        return compiled.solver_multipliers([-sign * np.nan_to_num(duals, posinf=0.0, neginf=0.0)[:, None]])


class Engine:
    """One belongs to each solver object. It remembers the last few models, for as long as they live."""

    def __init__(self) -> None:
        self._kept: WeakKeyDictionary[Any, tuple[ModelReader, Session]] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[type[Engine], tuple[()]]:
        """A copy of a solver starts afresh."""
        return Engine, ()

    def solve(
        self,
        model: Any,
        options: Options,
        time_limit: float | None,
        streams: Sequence[TextIO],
        logfile: str | PathLike[str] | None = None,
        explains: bool = True,
    ) -> Answer:
        """It changes nothing in the model. The time limit, in seconds, includes reading it.

        A log that `explains` ends by saying which limits would make an infeasible model feasible.
        """
        if not isinstance(model, BlockData) or not model.is_constructed():
            raise ModelError(
                "graphopt solves a ConcreteModel, an instance of an AbstractModel or one block of either, "
                f"not this {type(model).__name__}"
            )
        seconds = min(options.seconds, math.inf if time_limit is None else time_limit)
        began, (reader, session) = clock.now(), self._remembered(model)
        streams = streams if options.print_level else ()
        with _opened_log(streams, logfile, options.output_file) as log:
            with paused_collection:
                nodes = reader.read(model, options)
            source, comm = nodes.source, Communicator()
            components = ComponentIndex(
                _no_graph(), comm, maximises(nodes), [], source.variables, source.rows, nodes.index
            )
            graph_arrays = GraphArrays(_no_graph(), nodes, [], components, traced=True)
            if log:
                print(_heading(nodes), file=log)
            solver = options.solver(len(source.integers) > 0, seconds)
            # HiGHS can print only to the standard output.
            verbose = log is not None if isinstance(solver, Solver) else sys.stdout in streams
            is_warm = options.warm_start_init_point != "no"
            run = SolverRun(session, graph_arrays, None, verbose, is_warm, began, log)
            with _warm_start(session, model, options):
                outcome = _within_tolerance(run, solver, options.constr_viol_tol)
            outcome.timings = {"compiling": run.started - began} | outcome.timings
            message = f"{run.conflict}." if run.conflict else _message(outcome, graph_arrays)
            if log:
                print_summary(Solution(components, outcome, message, "full"), log)
                print(message, file=log)
            # Only for a log that someone asked for, since the search may cost more than the solve did.
            if log and explains and outcome.status is Status.INFEASIBLE and not run.conflict:
                diagnosis = Diagnosis(GraphLimits(nodes, [], comm), {}, outcome.values, outcome.status)
                print(advice(diagnosis, outcome.iterations, began + seconds), file=log)
        if run.interrupted or outcome.status is Status.INTERRUPTED:
            raise KeyboardInterrupt
        return Answer(source, outcome, components.sign, message, run.conflict is not None)

    def _remembered(self, model: Any) -> tuple[ModelReader, Session]:
        kept = self._kept.pop(model, None) or (ModelReader(), Session())
        self._kept[model] = kept
        for oldest in list(self._kept)[:-_MODELS_KEPT]:
            del self._kept[oldest]
        return kept


def _within_tolerance(run: SolverRun, solver: BaseSolver, limit: float) -> SolveOutcome:
    """The solver's tolerance is relative, and `constr_viol_tol` is not. So that may take a second solve."""
    outcome = run(solver)
    if outcome.status not in SOLVED or outcome.violation <= limit:
        return outcome
    if isinstance(solver, Solver) and not run.interrupted:
        second = run(solver.tightened(_MARGIN * limit / outcome.violation))
        outcome = second if second.status in SOLVED else outcome
    if outcome.violation > limit:
        outcome.status = Status.ACCEPTABLE
        outcome.detail = f"a violation of {outcome.violation:.3g} is left, which is above constr_viol_tol"
    return outcome


@cache
def _no_graph() -> ActiveModel:
    """A plain model has no named nodes and no sets of scenarios."""
    return ActiveModel(GraphData())


@contextmanager
def _warm_start(session: Session, model: Any, options: Options) -> Iterator[None]:
    """If asked to, start from the `dual` suffix. The session must not keep that part of the model."""
    suffix = suffixes_of(model).get("dual") if options.warm_start_init_point == "yes" else None
    if suffix is not None and suffix.export_enabled() and len(suffix):
        session.restart = _SuffixMultipliers(suffix)
    try:
        yield
    finally:
        if isinstance(session.restart, _SuffixMultipliers):
            session.restart = None


def _heading(nodes: Nodes) -> str:
    source, n_blocks = nodes.source, int(nodes.node_of.max(initial=0))
    n_free = int((source.arrays.lower < source.arrays.upper).sum())
    n_rows, pieces = int((~source.is_objective).sum()), f"{n_blocks} blocks" if n_blocks else "one piece"
    return f"graphopt {__version__}: {n_free} free variables and {n_rows} constraints in {pieces}\n"


def _message(outcome: SolveOutcome, graph_arrays: GraphArrays) -> str:
    if outcome.status is Status.OPTIMAL:
        return "Optimal solution found."
    if outcome.status is Status.ACCEPTABLE:
        return f"Solved to an acceptable level: {outcome.detail or 'no more progress was possible'}."
    if outcome.status is Status.STALLED:
        return "A feasible point was found, but the model is too large to confirm it as a minimum."
    if not np.isfinite(outcome.values[-1]).all():
        return reason(outcome)
    with np.errstate(all="ignore"):
        return (
            f"{reason(outcome)} {worst_row(graph_arrays.sources, outcome.values, graph_arrays.comm)}".strip()
        )


class _Tee(io.TextIOBase):
    """It writes to several streams. Pyomo's `TeeStream` would start a thread for each solve."""

    def __init__(self, streams: Sequence[TextIO]) -> None:
        self._streams = streams

    def write(self, text: str) -> int:
        for stream in self._streams:
            stream.write(text)
            stream.flush()
        return len(text)


@contextmanager
def _opened_log(streams: Sequence[TextIO], *paths: str | PathLike[str] | None) -> Iterator[TextIO | None]:
    """One stream for some streams and files, or None if there are none."""
    with ExitStack() as stack:
        files = [stack.enter_context(open(path, "w", encoding="utf-8")) for path in set(paths) if path]
        yield cast(TextIO, _Tee([*streams, *files])) if streams or files else None
