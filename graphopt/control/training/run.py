"""One run of `train`: it sets up the state and the stages, runs them in turn, and gathers the result."""

import itertools
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from ...errors import EvaluationError, ModelError, NoControllerError
from ...graph import ModelGraph, Solution
from ...solvers import Solver, Status
from ...solvers.arrays import Floats
from ..model.fingerprint import check_unchanged, record_of
from ..model.integrators import integrator_named
from ..model.plant import plant_of
from ..policy.controller import Controller
from ..verification import Verdict
from ..verification.prover import Estimate
from ..verification.verdict import risk_of_test
from ..verification.verifier import PROOF_WORK, Verifier, refutation
from .adoption import adopted_weights
from .checkpoint import Checkpoint
from .counterexamples import CounterexampleSearch, longest_run
from .diagnosis import Diagnosis, diagnose
from .first_weights import first_weights
from .multistart import GUIDED, NEARLY_FEASIBLE, THOROUGH, USUAL, Multistart
from .observer_preparation import ObserverPreparation
from .preparation import Preparation
from .progress import CONVERGED, LOGGER, SolveRunner, TrainingProgress
from .result import TrainingResult
from .retraining import Retraining, margins_of
from .scoring import RolloutScore, RolloutScorer
from .state import MultistartState, RetrainingState, SolverState, TrainedController, TrainingState
from .training_graph import Training

# A violation of so many of a limit's scales suggests that an explicit integrator has become unstable.
_BLOWN_UP = 1e4
# When verifying, a slow convergence is not worth its iterations: the first phase's result can be proved too.
_MOST_SECOND_PHASE_ITERATIONS = 250
# Under "auto" the first phase ends very near the optimum, so the second gets only this much work, in the
# units of `Budget`.
_SECOND_PHASE_WORK = 12.0
_SECOND_PHASE_FACTOR = 4  # one of its iterations costs about so many of the first phase's
# A costly first phase is then cut short after this much.
_FIRST_PHASE_WORK = 8.0
# An estimate of a proof's size gets this share of any time that is left.
_ESTIMATE_TIME_SHARE = 0.25
# The work for a proof between samples, which is an extra. `verify` gives it far more, on request.
_BETWEEN_SAMPLES_WORK = 3.0


def _second_phase_iterations(training: Training, verify: bool) -> float:
    if training.problem.terminal == "auto":
        affordable = _SECOND_PHASE_WORK / (_SECOND_PHASE_FACTOR * training.iteration_work({}))
        return min(affordable, _MOST_SECOND_PHASE_ITERATIONS)
    return _MOST_SECOND_PHASE_ITERATIONS if verify else math.inf


class TrainingRun:
    """One run of `train`. It only reads the state, which its stages write. Every method is collective."""

    def __init__(
        self,
        training: Training,
        solver: Solver,
        *,
        preparation: Preparation | ObserverPreparation | None,
        initial_controller: Controller | None,
        seed: int | None,
        verify: bool,
        may_smooth: bool,
        callback: Callable[[TrainingProgress], bool | None] | None,
        checkpoint: Checkpoint | None,
        began: float,
        deadline: float,
    ) -> None:
        """`may_smooth` lets retraining raise the weight penalty. The times are by `time.perf_counter`."""
        self._training, self._problem, self._comm = training, training.problem, solver.communicator()
        self._verifies, self._checkpoint = verify, checkpoint
        self._began, self._deadline = began, deadline
        self._saved = saved = checkpoint.state if checkpoint else None
        self._problem_record = record_of(self._problem)
        # A checkpoint does not count its statistical tests, but at least one iteration lies between any two.
        self._test_numbers = itertools.count(saved.iteration + 2 if saved else 1)
        self._diagnose = lru_cache(maxsize=2)(self._diagnosis)
        # A proof goes on from what the estimate of its size has found.
        self._verifier_of = lru_cache(maxsize=1)(self._verifier)
        self._scorer = RolloutScorer(training, self._comm)

        # A resumed run must not repeat its earlier draws. All the ranks must draw alike, also without a seed.
        entropy = [seed, saved.iteration + 1] if saved and seed is not None else seed
        weights_generator = self._comm.gather(np.random.default_rng(entropy))[0]
        (self._search_generator,) = weights_generator.spawn(1)
        (imitation_generator,) = weights_generator.spawn(1)

        def draw_weights(controller: Controller | None = None) -> Floats:
            """Begin from this controller, or else from the demonstrations, or else at random."""
            solves_end, guess = began + solver.time_limit, None
            fit_ends = (time.perf_counter() + solves_end) / 2
            if controller is not None:
                (own,) = imitation_generator.spawn(1)
                guess = self._comm.on_first_rank(
                    partial(adopted_weights, training, controller, own, fit_ends)
                )
            elif preparation is not None:
                guess = preparation.imitation(training.network, imitation_generator, fit_ends)
            try:
                return first_weights(training, solver, weights_generator, solves_end, guess)
            except EvaluationError:
                if guess is not None:
                    self._check_savable(self._scorer.score(guess))
                raise

        self._state = self._initial_state(partial(draw_weights, initial_controller))
        self._runner = runner = SolveRunner(
            state=self._state,
            scorer=self._scorer,
            solver=solver,
            began=began,
            first_phase_only=training.is_costly({}),
            iteration_work=training.iteration_work({}),
            ample_iterations=_FIRST_PHASE_WORK / training.charged_work({}) if preparation else math.inf,
            max_second_phase_iterations=_second_phase_iterations(training, verify),
            is_guided=preparation is not None,
            on_iterate=self._update_checkpoint,
            callback=callback,
        )
        self._retraining = Retraining(
            state=self._state,
            training=training,
            runner=runner,
            search=CounterexampleSearch(self._problem, self._search_generator, self._comm, deadline),
            comm=self._comm,
            verify=self._verify,
            estimate=self._estimate,
            draw_weights=draw_weights,
            may_smooth=may_smooth and (self._problem.terminal == "auto" or not training.is_costly({})),
            deadline=deadline,
        )
        self._multistart = Multistart(
            state=self._state,
            runner=runner,
            plan=GUIDED if preparation or initial_controller else THOROUGH if verify else USUAL,
            cost_scale=self._problem.scales.cost,
            draw_weights=draw_weights,
            worth_finishing=self._retraining.is_worth_converging if verify else lambda _: True,
            is_hopeless=lambda score: len(self._diagnose(score).hopeless) > 0,
        )

    def _initial_state(self, draw_weights: Callable[[], Floats]) -> TrainingState:
        retraining = RetrainingState(
            weight_penalty=self._training.penalty, margins=margins_of(self._training)
        )
        if self._saved:
            return TrainingState.resumed(self._saved, self._scorer, retraining)
        first = self._scorer.score(draw_weights())
        return TrainingState(SolverState(latest=first, best=first), MultistartState(), retraining)

    def result(self) -> TrainingResult:
        """Run the stages. Ctrl-C ends them, and the best controller so far is returned."""
        state = self._state
        graph = self._training.graph(state.solver.latest.weights)
        trained: TrainedController | None = None
        diagnosis = None
        if self._saved and self._saved.round:
            trained = self._retraining.resume(self._saved, graph)
        resumes_round = trained is not None
        try:
            with self._comm.interruptible():
                trained = trained or self._first_controller(graph)
                if self._verifies and not state.ending:
                    trained, verdict = self._retraining.run(trained, resumes_round)
                    diagnosis = self._diagnose_counterexamples(trained, verdict)
                else:
                    verdict = self._verdict(trained.score, PROOF_WORK)
                verdict = self._between_samples(trained.score, verdict)
        except KeyboardInterrupt:
            best = TrainedController(state.solver.best, Status.INTERRUPTED, graph, None)
            trained = replace(state.retraining.safest or trained or best, status=Status.INTERRUPTED)
            verdict = self._verdict(trained.score, work=0.0)
        score = trained.score
        check_unchanged(self._problem_record, record_of(self._problem))
        return TrainingResult(
            controller=score.controller.adopt(verdict.record),
            cost=score.cost,
            violation=score.violation,
            feasible=score.feasible,
            status=trained.status,
            verdict=verdict,
            diagnosis=diagnosis,
            problem=self._problem,
            starts=self._training.initial_states,
            counterexamples=self._counterexamples(),
            rounds=state.retraining.round,
            graph=trained.graph,
            solution=trained.solution,
            iterations=max(0, state.solver.iteration),
            seconds=time.perf_counter() - self._began,
            resumed=self._saved is not None,
            smoothing=self._retraining.smoothing(score),
        )

    def _update_checkpoint(self, phase: str) -> None:
        score = self._state.solver.latest
        # After the first phase, an iterate's states need not follow from its weights, which alone are kept.
        weights_suffice = phase == "reduced" or score.relative_violation <= NEARLY_FEASIBLE
        if self._checkpoint and weights_suffice and score.cost < np.inf:
            self._checkpoint.update(self._state.saved())

    def _first_controller(self, graph: ModelGraph) -> TrainedController:
        """Run the multistart, and return its last iterate if that is usable, or else its best."""
        # A costly graph takes long to compile. Any other shows its first iterate, and saves a checkpoint.
        if self._runner.first_phase_only and self._runner.gives_up_for_time():
            return TrainedController(self._state.solver.best, Status.TIME_LIMIT, graph, None)
        last = self._multistart.run(graph)
        ending, best = self._state.ending, self._state.solver.best
        converged = last.status in CONVERGED
        left_for_retraining = (
            last.status is Status.STOPPED and last.score.relative_violation <= NEARLY_FEASIBLE
        )
        if (converged and last.score.feasible) or left_for_retraining or ending is Status.STOPPED:
            return last
        if not (ending or best.feasible or converged):
            assert last.solution is not None
            raise self._no_controller(best, last.solution)
        return replace(last, score=best)

    def _counterexamples(self) -> Floats:
        no_rows = np.empty((0, len(self._problem.start_box.names)))
        return np.vstack([no_rows, *self._state.retraining.guards.values()])

    def _diagnose_counterexamples(self, trained: TrainedController, verdict: Verdict) -> Diagnosis | None:
        """Diagnose a controller that retraining left violated, unless the user's callback chose it."""
        if verdict.status != "violated" or verdict.witness is None or trained.status is Status.STOPPED:
            return None
        initial_states = np.unique(np.vstack([verdict.witness.start, self._counterexamples()]), axis=0)
        return self._diagnose(trained.score, tuple(map(tuple, initial_states)))

    def _diagnosis(self, score: RolloutScore, rows: tuple[tuple[float, ...], ...] = ()) -> Diagnosis:
        """Diagnose the failures from these initial states, or else from those of training."""
        problem = self._problem
        initial_states = np.array(rows) if rows else self._training.initial_states
        steps = longest_run(problem) if rows else max(problem.horizon, self._training.lookahead.steps)
        run = plant_of(problem).run(score.controller, initial_states, steps)
        violations = run.violations(problem.limits.scales)
        steps = min(steps, max(problem.horizon, self._training.lookahead.steps))
        work = partial(diagnose, problem, initial_states, violations, steps, self._deadline)
        return self._comm.on_first_rank(work)

    def _check_savable(self, score: RolloutScore) -> None:
        """Name any training starts that cannot be saved. A plant that runs away from them overflows."""
        # If the model is undefined at a start itself, the caller's own error says so better.
        with suppress(ModelError):
            if len((diagnosis := self._diagnose(score)).hopeless):
                raise NoControllerError(diagnosis.describe(self._problem), None, *diagnosis) from None

    def _no_controller(self, best: RolloutScore, solution: Solution) -> NoControllerError:
        diagnosis = self._diagnose(best)
        advice = diagnosis.describe(self._problem)
        if best.relative_violation > _BLOWN_UP and integrator_named(self._problem.integrator).explicit:
            advice += " If the plant is stiff, use a smaller dt or the radau integrator."
        witness = self._training_verdict(best).witness
        failure = witness.describe(self._problem) if witness else "makes the cost undefined"
        return NoControllerError(
            "No controller was found that keeps the limits from every training start. "
            f"The best one {failure}. {advice}".strip(),
            solution,
            *diagnosis,
        )

    def _training_verdict(self, score: RolloutScore) -> Verdict:
        """Return what the training starts alone show."""
        if violated := refutation(self._problem, score.controller, self._training.initial_states):
            return violated
        if not score.feasible:
            verdict = Verdict("violated", "Violated: the controller makes the cost undefined.", math.inf)
        else:
            verdict = Verdict(
                "unknown",
                "The controller is unverified: it keeps the limits from the training starts, "
                "and nothing is proved of other starts.",
            )
        return verdict.about(self._problem_record, score.controller)

    def _verdict(self, score: RolloutScore, work: float) -> Verdict:
        """Verify the controller if the user wants that, and otherwise say what training has shown."""
        if self._verifies:
            verdict, _ = self._verify(score, work)
            return verdict
        return self._training_verdict(score)

    def _between_samples(self, score: RolloutScore, verdict: Verdict) -> Verdict:
        """Briefly try to extend a proof to the differential equations themselves."""
        problem = self._problem
        is_tried = integrator_named(problem.integrator).continuous and not problem.is_large
        if verdict.status != "proved" or self._state.ending or not is_tried:
            return verdict

        def extended() -> Verdict:
            seconds = (self._deadline - time.perf_counter()) / 2
            if seconds < _BETWEEN_SAMPLES_WORK:
                return verdict
            verifier = Verifier(problem, score.controller, self._search_generator)
            return verifier.joined(verdict, verifier.decide_between_samples(_BETWEEN_SAMPLES_WORK, seconds))

        return self._comm.on_first_rank(extended)

    def _verifier(self, controller: Controller) -> Verifier:
        suspects = np.vstack([self._training.initial_states, self._problem.test_starts()])
        risk = risk_of_test(next(self._test_numbers))
        return Verifier(self._problem, controller, self._search_generator, suspects, risk)

    def _with_work[T](self, score: RolloutScore, task: Callable[[Verifier], T]) -> tuple[T, float]:
        """Return the result of a task of the controller's verifier, and the work that it took."""
        verifier = self._verifier_of(score.controller)
        before = verifier.total.work_spent
        return self._comm.on_first_rank(lambda: (task(verifier), verifier.total.work_spent - before))

    def _estimate(self, score: RolloutScore) -> tuple[Estimate, float]:
        """Return an estimate of the work of a proof, and the work that it took."""
        LOGGER.info("estimating the size of a proof")
        seconds = max(0.0, self._deadline - time.perf_counter()) * _ESTIMATE_TIME_SHARE
        return self._with_work(score, lambda verifier: verifier.estimate(seconds=seconds))

    def _verify(self, score: RolloutScore, work: float) -> tuple[Verdict, float]:
        """Return the verdict, and the work that it took. After Ctrl-C there is only a search."""
        if self._state.ending is Status.INTERRUPTED:
            work = 0.0
        seconds = max(0.0, self._deadline - time.perf_counter())
        LOGGER.info("searching for violations, and trying to prove that there are none")
        found = self._with_work(score, lambda verifier: verifier.decide(work, seconds))
        # Each verdict has a statistical test, and a risk, of its own.
        self._verifier_of.cache_clear()
        return found
