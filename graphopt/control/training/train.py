"""`train`: from a control problem to a controller."""

import copy
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ...errors import ModelError, NoControllerError
from ...graph import ModelGraph, Solution
from ...solvers import SchurSolver, Solver, Status
from ...solvers.arrays import Floats
from ..model.declarations import check_seed, check_time_limit
from ..model.integrators import integrator_named
from ..model.lqr import derived
from ..model.plant import plant_of
from ..model.problem import ControlProblem
from ..policy.controller import Controller
from ..verification import Verdict, Witness
from ..verification.verifier import PROOF_WORK, Verifier
from .checkpoint import Checkpoint, SavedState
from .diagnosis import Diagnosis, diagnose
from .first_weights import first_weights
from .multistart import NEARLY_FEASIBLE, THOROUGH, USUAL, Multistart
from .network import Network
from .progress import CONVERGED, Solves, TrainingProgress
from .retraining import Retraining, TrainedController
from .scoring import RolloutScore, RolloutScorer
from .training_graph import Training

# Enough to give the weights a well-defined optimum, and too little to show in the cost. A proof needs a
# smoother network than that.
_RELATIVE_PENALTY, _FOR_PROOFS = 3e-7, 2.0
# Of a time limit, when a proof must follow.
_TRAINING_SHARE = 0.8
_BLOWN_UP = 1e4
# When verifying: the most iterations in all, and after the first phase of one solve.
_ITERATIONS_WITH_ROUNDS, _PATIENCE = 10_000, 250


@dataclass(frozen=True, eq=False)
class TrainingResult:
    controller: Controller
    #: The mean cost and the largest violation in a fresh simulation from the training starts.
    cost: float
    violation: float
    feasible: bool
    #: How training ended: "optimal", "stopped", "time_limit", "interrupted", ...
    status: Status
    verdict: Verdict
    #: For a controller that verification found violated: which of its failing starts could be saved.
    diagnosis: Diagnosis | None
    #: As it was trained: with its box widened to the starts, and with any terminal law derived.
    problem: ControlProblem
    starts: Floats
    #: The starts that verification added, which have the limits but no cost, and in how many rounds.
    counterexamples: Floats
    rounds: int
    graph: ModelGraph
    #: The solver's last iterate. It may be None after Ctrl-C.
    solution: Solution | None
    #: Those before a checkpoint included.
    iterations: int
    seconds: float
    #: Whether it went on from a checkpoint.
    resumed: bool = False


def train(
    problem: ControlProblem,
    hidden: Sequence[int] | int = (10,),
    *,
    seed: int | None = 0,
    starts: ArrayLike | None = None,
    terminal: Literal["lqr"] | None = None,
    solver: Solver | None = None,
    weight_penalty: float | None = None,
    time_limit: float | None = None,
    verify: bool = True,
    callback: Callable[[TrainingProgress], bool | None] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> TrainingResult:
    """Train a controller of least mean cost that keeps the limits, and prove that it does from every start.

    A limit or Ctrl-C keeps the best controller so far. Raises `NoControllerError` if the solve fails without
    having found one that keeps the limits from the training starts.

    Args:
        hidden: The width of each hidden layer.
        seed: Of the random starting weights.
        starts: A row for each training start; by default `problem.training_starts()`.
        terminal: "lqr" trains the problem with that setting.
        solver: `SchurSolver()` by default. Any solver starts with the feasible-path phase.
        weight_penalty: The factor on the sum of squared weights; by default tiny beside the cost.
        time_limit: The most seconds. Without one, no result depends on the clock.
        verify: Whether to verify the controller, and to retrain it with counterexamples.
        callback: Called with each iterate. If it returns True, training stops with that controller.
        checkpoint: A file that keeps the run's progress. If it exists, training goes on from it, or raises
            `CheckpointError` if it is damaged or of another problem or other settings.
    """
    began = time.perf_counter()
    check_seed(seed)
    if weight_penalty is not None and not 0 <= weight_penalty < np.inf:
        raise ModelError(f"weight_penalty must be zero or more, not {weight_penalty!r}")
    if time_limit is not None:
        check_time_limit(time_limit)
    chosen = problem.training_starts() if starts is None else problem.start_box.check(starts, spread=True)
    problem = problem.covering(chosen)
    problem = derived(problem if terminal is None else replace(problem, terminal=terminal))
    usual = _RELATIVE_PENALTY * problem.scales.cost * (_FOR_PROOFS if verify else 1)
    penalty = usual if weight_penalty is None else weight_penalty
    training = Training(problem, Network.for_problem(problem, hidden), chosen, penalty)
    if solver is None and verify:
        solver = SchurSolver(max_iter=_ITERATIONS_WITH_ROUNDS)
    if solver is not None and not isinstance(solver, Solver):
        raise TypeError(f"solver must be a SchurSolver() or an IpoptSolver(), not {solver!r}")
    solver = copy.copy(solver or SchurSolver())
    seconds = min(solver.time_limit, np.inf if time_limit is None else time_limit)
    solver.reduced_start, solver.time_limit = True, seconds * (_TRAINING_SHARE if verify else 1)
    settings = {"seed": seed, "verify": bool(verify), "weight_penalty": weight_penalty}
    file = (
        None
        if checkpoint is None
        else Checkpoint(Path(checkpoint), training, solver.communicator(), **settings)
    )
    try:
        return _Run(training, solver, seed, callback, began, began + seconds, file).result(
            verify, weight_penalty is None
        )
    except NoControllerError:
        if file:
            file.discard()
        raise
    finally:
        if file:
            file.flush()


class _Run:
    def __init__(
        self,
        training: Training,
        solver: Solver,
        seed: int | None,
        callback: Callable[[TrainingProgress], bool | None] | None,
        began: float,
        deadline: float,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._training, self._problem, self._comm = training, training.problem, solver.communicator()
        self._began, self._deadline = began, deadline
        self._checkpoint = checkpoint
        self._saved = saved = checkpoint.state if checkpoint else None
        # A resumed run must not repeat its earlier draws. All the ranks must draw alike, also without a seed.
        entropy = [seed, saved.iteration + 1] if saved and seed is not None else seed
        generator = self._comm.gather(np.random.default_rng(entropy))[0]
        (self._generator,) = generator.spawn(1)
        self._draw = partial(first_weights, training, solver, generator)
        self._judge = RolloutScorer(plant_of(self._problem), training.network, training.starts, self._comm)
        first = self._judge.score(saved.weights if saved else self._draw())
        self._solves = Solves(self._judge, first, solver, callback, began, training.costly)
        self._diagnose = lru_cache(maxsize=2)(self._diagnosis)

    def result(self, verify: bool, may_smooth: bool) -> TrainingResult:
        solves, diagnosis = self._solves, None
        retraining = Retraining(self._training, solves, self._generator, self._comm, self._decide, self._draw)
        solves.patience = _PATIENCE if verify else np.inf
        attempts = self._attempts(retraining if verify else None)
        graph = self._training.graph(solves.latest.weights)
        outcome = self._resume(self._saved, attempts, retraining, graph) if self._saved else None
        if self._checkpoint:
            solves.on_iterate = partial(self._note, self._checkpoint, attempts, retraining)
        try:
            with self._comm.interruptible():
                outcome = outcome or self._first_outcome(graph, attempts)
                if not verify:
                    verdict = self._unverified(outcome.score)
                elif solves.ending:
                    verdict = self._decide(outcome.score, PROOF_WORK)
                else:
                    outcome, verdict = retraining.run(
                        outcome, may_smooth and not solves.costly, self._deadline
                    )
                    if (
                        verdict.witness
                        and verdict.status == "violated"
                        and outcome.status is not Status.STOPPED
                    ):
                        starts = np.unique(
                            np.vstack([verdict.witness.start, retraining.counterexamples.starts]), axis=0
                        )
                        diagnosis = self._diagnose(outcome.score, tuple(map(tuple, starts)))
        except KeyboardInterrupt:
            kept = outcome or TrainedController(solves.best, Status.INTERRUPTED, graph, None)
            outcome = replace(retraining.safest[0] if retraining.safest else kept, status=Status.INTERRUPTED)
            verdict = self._decide(outcome.score, 0.0) if verify else self._unverified(outcome.score)
        score = outcome.score
        return TrainingResult(
            controller=score.controller,
            cost=score.cost,
            violation=score.violation,
            feasible=score.feasible,
            status=outcome.status,
            verdict=verdict,
            diagnosis=diagnosis,
            problem=self._problem,
            starts=self._training.starts,
            counterexamples=retraining.counterexamples.starts,
            rounds=solves.round,
            graph=outcome.graph,
            solution=outcome.solution,
            iterations=max(0, solves.iteration),
            seconds=time.perf_counter() - self._began,
            resumed=self._saved is not None,
        )

    def _resume(
        self, saved: SavedState, attempts: Multistart, retraining: Retraining, graph: ModelGraph
    ) -> TrainedController | None:
        """None if retraining had not begun."""
        solves = self._solves
        solves.best = min(solves.best, self._judge.score(saved.best), key=RolloutScore.rank)
        solves.iteration, solves.attempt, solves.round = saved.iteration, saved.attempt, saved.round
        attempts.finalists = list(map(self._judge.score, saved.finalists))
        attempts.comparing = saved.comparing
        return retraining.resume(saved.rounds, graph) if saved.round else None

    def _note(
        self,
        checkpoint: Checkpoint,
        attempts: Multistart,
        retraining: Retraining,
        score: RolloutScore,
        phase: str,
    ) -> None:
        # After the first phase, an iterate's states need not follow from its weights, which alone are kept.
        if score.cost < np.inf and (phase == "reduced" or score.relative_violation <= NEARLY_FEASIBLE):
            solves = self._solves
            state = SavedState.model_construct(
                weights=score.weights,
                best=solves.best.weights,
                finalists=[finalist.weights for finalist in attempts.finalists],
                comparing=attempts.comparing,
                iteration=solves.iteration,
                attempt=solves.attempt,
                round=solves.round,
                rounds=retraining.snapshot(),
            )
            checkpoint.update(state)

    def _attempts(self, retraining: Retraining | None) -> Multistart:
        return Multistart(
            self._solves,
            self._problem.scales.cost,
            THOROUGH if retraining else USUAL,
            retraining.looks_safe if retraining else lambda _: True,
            lambda score: len(self._diagnose(score).hopeless) > 0,
        )

    def _first_outcome(self, graph: ModelGraph, attempts: Multistart) -> TrainedController:
        solves = self._solves
        solution = attempts.run(graph, self._draw)
        status, latest = solves.status, solves.latest
        unfinished = status is Status.STOPPED and latest.relative_violation <= NEARLY_FEASIBLE
        if (status in CONVERGED and latest.feasible) or unfinished or solves.ending is Status.STOPPED:
            return TrainedController(latest, status, graph, solution)
        if not (solves.ending or solves.best.feasible or status in CONVERGED):
            raise self._no_controller(solves.best, solution)
        return TrainedController(solves.best, status, graph, solution)

    def _diagnosis(self, score: RolloutScore, rows: tuple[tuple[float, ...], ...] = ()) -> Diagnosis:
        problem, starts = self._problem, np.array(rows) if rows else self._training.starts
        run = plant_of(problem).run(score.controller.law, starts, problem.horizon)
        return self._comm.on_first_rank(
            partial(diagnose, problem, starts, run.violations(problem.limits.scales))
        )

    def _no_controller(self, best: RolloutScore, solution: Solution) -> NoControllerError:
        diagnosis = self._diagnose(best)
        advice = diagnosis.describe(self._problem)
        if best.relative_violation > _BLOWN_UP and integrator_named(self._problem.integrator).explicit:
            advice += " If the plant is stiff, use a smaller dt or the radau integrator."
        return NoControllerError(
            "No controller was found that keeps the limits from every training start. "
            f"The best one {self._failure(best)}. {advice}".strip(),
            solution,
            *diagnosis,
        )

    def _failure(self, score: RolloutScore) -> str:
        witness = Witness.worst_of(self._problem, self._training.starts, self._judge.run(score))
        broken = witness is not None and witness.excess > 0
        return witness.describe(self._problem) if witness and broken else "makes the model undefined"

    def _decide(self, score: RolloutScore, work: float) -> Verdict:
        if self._solves.ending is Status.INTERRUPTED:
            work = 0.0
        seconds = max(0.0, self._deadline - time.perf_counter()) / 2
        verifier = Verifier(self._problem, score.controller, self._generator, self._training.starts)
        verdict, spent = self._comm.on_first_rank(
            lambda: (verifier.decide(work, seconds), verifier.total.work_spent)
        )
        self._solves.work += spent
        return verdict

    def _unverified(self, score: RolloutScore) -> Verdict:
        if not score.feasible:
            return Verdict("violated", f"Violated: the controller {self._failure(score)}.", score.violation)
        return Verdict(
            "unknown",
            "The controller is unverified: it keeps the limits from the training starts, "
            "and nothing is proved of other starts.",
        )
