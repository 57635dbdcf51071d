"""Alternates verifying and training, until the controller is proved or the budget is spent."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...graph import ModelGraph
from ...solvers import Status
from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ..model.limits import FEASIBILITY
from ..policy.controller import Controller
from ..verification import Verdict
from ..verification.prover import Estimate
from ..verification.verifier import PROOF_WORK, ROUNDING
from .allowances import integration_allowances
from .buffers import widened
from .checkpoint import SavedState
from .counterexamples import CounterexampleSearch, longest_run
from .diagnosis import least_excesses
from .multistart import NEARLY_FEASIBLE
from .progress import CONVERGED, SolveRunner
from .scoring import RolloutScore
from .smoothing import STEERED_FACTOR, Smoothing, could_help, is_out_of_reach, long_run_cost, raises_needed
from .state import TrainedController, TrainingState
from .training_graph import Training

# If the rounds drag on, a margin so many times as wide lets each guard protect more of its neighbours.
_WIDENING = 4
_ROUNDS_BEFORE_WIDENING = 6  # a wider margin costs more, so it is not the first resort
# The first phase often ends a little outside its margin, but not so many times in a row.
_MOST_MISSED_MARGINS = 3
# A round that ends far from feasible may be in a poor local minimum, and is repeated from random weights.
_MOST_RESTARTS = 3
# Converging fits the guards closely, and can lose the room between them. After so many failures it is
# left out.
_MOST_FAILED_CONVERGENCES = 2

# A trained controller that breaks a limit by this share of its scale suggests a start that cannot be saved.
_SUSPECT_EXCESS = 0.03
_MOST_SUSPECTS = 4  # the worst so many are examined, since each takes a solve
# If there is one, a few more rounds protect the other starts.
_MOST_ROUNDS_IN_VAIN = 3
_ROOM_TO_BE_SAVED = 0.02  # in the limits' scales. Where plans leave less, a network is unlikely to leave any

# The allowances for the integrator's error are raised at most so often.
_MOST_WIDENINGS = 3

# No round begins after so many others, since each has more guards than the last.
_MOST_ROUNDS = 40
_RETRAINING_WORK = 300.0  # nor after this much on proofs and rounds, unless there is a time limit
# Under "auto" few rounds are needed, so they get this much, which ends a run in about two minutes.
_GUIDED_WORK = 70.0
_GUIDED_ITERATIONS = 100  # a large plant gets the work of so many instead, which make a few rounds
# A round's searches and checks count for at least this much.
_LEAST_SEARCH_WORK = 1.0
# Building its graph takes as long as about so many iterations.
_GRAPH_ITERATIONS = 10

# A smoother network is far easier to prove. So if a quick proof fails, the weight penalty is raised.
_QUICK_PROOF_WORK = 3.0
_QUICK_ONE_STEP_PROOF_WORK = 10.0  # such a proof is more likely to finish
_SMOOTHING_FACTOR = 10.0  # on the penalty. The default is so small that a smaller step would change little
_MOST_SMOOTHINGS = 3  # each costs a round and a quick proof
_SMOOTHING_COST_SHARE = 3e-3  # the most that all the smoothing may add to the cost
# Under "auto" an estimate of the proof decides instead. Smoothing may then add this share to the cost, which
# with the margins' price stays under 2%.
_STEERED_COST_SHARE = 0.015
_MOST_STEERED_SMOOTHINGS = 4  # each costs a round and an estimate
_STEERED_WORK = 40.0  # for all of those, so that smoothing takes about as long as a proof
# A proof that is estimated to fit gets this multiple of the usual work. The estimate is more often low than
# high, and a part of the budget is kept for weaker claims.
_ESTIMATE_ALLOWANCE = 1.5
# One step less of smoothing makes a proof several times as large. So it is tried where the price is too high
# and the proof needs at most this share of the budget.
_OVERSHOT_SHARE = 0.3
# Where one step decides safety, all of that is only to prove that runs settle. It is given up after this
# much.
_LATE_WORK = 12.0


def margins_of(training: Training) -> list[float]:
    """Return the margins to try in turn, until one can be kept."""
    return [training.margin, training.margin / 10, 0.0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Retraining:
    """The second stage of training, and the one writer of `state.retraining`."""

    state: TrainingState
    training: Training
    runner: SolveRunner
    search: CounterexampleSearch
    comm: Communicator
    #: Verifies a controller within so much work, and returns the verdict with the work that it took.
    verify: Callable[[RolloutScore, float], tuple[Verdict, float]]
    #: Returns an estimate of the work of its proof, with the work that the estimate took.
    estimate: Callable[[RolloutScore], tuple[Estimate, float]]
    draw_weights: Callable[[], Floats]
    #: Whether the weight penalty may be raised.
    may_smooth: bool
    #: By `time.perf_counter`. It is infinite unless the user gave a time limit.
    deadline: float

    def resume(self, saved: SavedState, graph: ModelGraph) -> TrainedController:
        """Restore the saved rounds, and return the controller of the round that was cut short."""
        own, rounds = self.state.retraining, saved.rounds

        def restored(weights: Floats) -> TrainedController:
            return TrainedController(self.runner.scorer.score(weights), Status.STALLED, graph, None)

        own.guards, own.margins = dict(rounds.guards), list(rounds.margins)
        if rounds.safest is not None:
            safest = restored(rounds.safest)
            self._keep_if_safest(safest, self.search.excess(safest.score.controller))
        if rounds.unproved is not None:
            self._smooth(restored(rounds.unproved), rounds.smoothed)
        # That round is run again, under the same number.
        own.round = saved.round - 1
        return TrainedController(self.state.solver.latest, Status.STOPPED, graph, None)

    def looks_safe(self, score: RolloutScore) -> bool:
        """Return whether a search leaves enough room for a proof."""
        limits = self.training.problem.limits
        has_equality = (limits.lower == limits.upper).any()
        room = 0.0 if has_equality else min(self.training.margin, self.state.retraining.margins[0]) / 4
        return self.search.excess(score.controller) <= ROUNDING - room

    def is_worth_converging(self, score: RolloutScore) -> bool:
        """Return whether the first solve, which has no margin, should go on to its second phase."""
        if self.training.problem.terminal != "auto" or self.runner.first_phase_only:
            return self.looks_safe(score)
        # Converging would bring a limit that is near onto its bound, and a round would have to undo that.
        return self.search.excess(score.controller) <= -2 * self.training.margin

    def run(self, trained: TrainedController, resumed: bool) -> tuple[TrainedController, Verdict]:
        """Verify and retrain in turn. If `resumed`, the first round's guards are already in place."""
        own = self.state.retraining
        while resumed or self._may_go_on(trained):
            score = trained.score
            excess = self.search.excess(score.controller)
            has_room = self._leaves_room_for_integration(trained)
            if has_room and self.looks_safe(score) and trained.status is not Status.STOPPED:
                # Smoothing helps no proof of a limit that is touched, or of a problem without limits.
                smoothable = self.may_smooth and -math.inf < excess < -ROUNDING
                attempt = self._steered_proof if self._is_steered else self._quick_proof
                verdict, is_final = attempt(trained, smoothable)
                if is_final and verdict:
                    return trained, verdict
                if is_final:
                    trained, verdict = self._best_left()
                    if verdict.status != "violated" or self.state.ending:
                        return trained, verdict
                    score = trained.score
                    self._give_up_smoothing()
                if verdict and verdict.status == "violated" and verdict.witness:
                    if verdict.witness.step > longest_run(self.training.problem):
                        # No guard is that long. A free state has reached its bound, which no round can mend.
                        return replace(trained, status=self.state.ending or Status.STALLED), verdict
                    own.add_guards(self.search.guard_steps(verdict.witness.step), verdict.witness.start[None])
                    # The proof found a violation that the search had missed.
                    excess = 2 * ROUNDING
            # Where some start is lost anyway, the worst excess is its own and tells nothing of the others.
            self._keep_if_safest(trained, excess if own.rounds_in_vain is None else -own.round)
            if not resumed:
                guards = self._new_guards(score.controller, excess)
                if own.rounds_in_vain is not None:
                    if own.rounds_in_vain >= _MOST_ROUNDS_IN_VAIN or not any(map(len, guards.values())):
                        break
                    own.rounds_in_vain += 1
                elif self.search.one_step and not own.round and self.training.problem.terminal == "auto":
                    lookahead = self.training.lookahead
                    affordable = lookahead.steps * len(lookahead.starts) // 8
                    own.add_guards(1, self.search.sampled_guards(score.controller, affordable))
                for steps, initial_states in guards.items():
                    own.add_guards(steps, initial_states)
            self._widen_buffers(score)
            retrained = self._retrained(score)
            if retrained is None:
                break
            trained, resumed = retrained, False
        return self._best_left()

    @property
    def _allowances(self) -> Floats:
        allowances = self.state.retraining.allowances
        return np.zeros(len(self.training.problem.limits.names)) if allowances is None else allowances

    @property
    def _is_steered(self) -> bool:
        return self.training.problem.terminal == "auto"

    @property
    def _is_late(self) -> bool:
        """Whether the rounds have been so long that a proof of safety alone must do."""
        is_cheaply_proved = self._is_steered and self.search.one_step and self.deadline == math.inf
        return is_cheaply_proved and self.state.retraining.work_spent > _LATE_WORK

    @property
    def _proof_work(self) -> float:
        return _QUICK_ONE_STEP_PROOF_WORK if self._is_late else PROOF_WORK

    def smoothing(self, score: RolloutScore) -> Smoothing:
        """Return what this controller has paid for a proof, and what one would cost if that was too much."""
        return Smoothing(self._price(score), *self.state.retraining.dear_proof or ())

    def _price(self, score: RolloutScore) -> float:
        """Return the share by which this costs more than the first controller that looked safe."""
        first = self.state.retraining.unsmoothed_cost
        return max(0.0, (self._cost(score) - first) / abs(first)) if first else 0.0

    def _cost(self, score: RolloutScore) -> float:
        return long_run_cost(self.training.problem, score.controller) if self._is_steered else score.objective

    def _may_go_on(self, trained: TrainedController) -> bool:
        own = self.state.retraining
        if self._is_steered:
            # Smoothing goes on past the ceiling, to learn what a proof would cost.
            return own.work_spent < own.steered_until or self.looks_safe(trained.score)
        return trained.score.objective <= own.cost_ceiling

    def _quick_proof(self, trained: TrainedController, smoothable: bool) -> tuple[Verdict | None, bool]:
        """Return the verdict and whether it is final. If a quick proof fails, raise the weight penalty."""
        quick = smoothable and self.state.retraining.smoothings < _MOST_SMOOTHINGS
        quick_work = _QUICK_ONE_STEP_PROOF_WORK if self.search.one_step else _QUICK_PROOF_WORK
        verdict = self._verify(trained.score, quick_work if quick else PROOF_WORK)
        if verdict.status == "unknown" and quick:
            self._smooth(trained)
            return verdict, False
        return verdict, verdict.status != "violated"

    def _steered_proof(self, trained: TrainedController, smoothable: bool) -> tuple[Verdict | None, bool]:
        """As `_quick_proof`, by an estimate. A final verdict of None gives up on the smoother controllers."""
        own, score, problem = self.state.retraining, trained.score, self.training.problem
        is_too_dear = bool(own.smoothings) and self._cost(score) > own.cost_ceiling
        if is_too_dear and problem.is_large:
            # Its rounds take too long to go on only to learn the price of a proof.
            return None, True
        estimate = None
        if smoothable and could_help(problem):
            estimate, spent = self.estimate(score)
            own.work_spent += spent
        if estimate is not None and estimate.whole > PROOF_WORK:
            if estimate.safety <= PROOF_WORK and not (own.has_fallback or is_too_dear):
                own.unproved, own.has_fallback = trained, True
            return None, not self._smooths_further(trained, estimate)
        if is_too_dear:
            own.dear_proof = self._price(score), own.weight_penalty
            return None, not self._smooths_less(estimate)
        verdict = self._verify(score, self._proof_work * (1 if estimate is None else _ESTIMATE_ALLOWANCE))
        if verdict.status == "unknown" and own.smoothings:
            return None, True
        if verdict.scope == "all time":
            own.dear_proof = None
        return verdict, verdict.status != "violated"

    def _smooths_further(self, trained: TrainedController, estimate: Estimate) -> bool:
        """Raise the weight penalty, unless that was tried enough or cannot help. Return whether it was."""
        own = self.state.retraining
        is_over = own.steered_tries >= _MOST_STEERED_SMOOTHINGS or own.work_spent >= own.steered_until
        if is_over or self._is_late or is_out_of_reach(self.training.problem, estimate):
            own.unproved = own.unproved or trained
            return False
        # A large network's rounds are dear, so one of them does all the smoothing.
        own.steered_tries += _MOST_STEERED_SMOOTHINGS if self.training.network.is_large else 1
        self._smooth(trained, raises_needed(self.training, trained.score, own.weight_penalty, estimate))
        return True

    def _smooths_less(self, estimate: Estimate | None) -> bool:
        """Lower the weight penalty if it left a proof far below the budget. Return whether it was."""
        own = self.state.retraining
        if estimate is None or estimate.whole > _OVERSHOT_SHARE * PROOF_WORK or own.smoothings == 1:
            return False
        own.smoothings, own.weight_penalty = own.smoothings - 1, own.weight_penalty / STEERED_FACTOR
        # Raising it again would lead back here.
        own.steered_tries = _MOST_STEERED_SMOOTHINGS
        return True

    def _leaves_room_for_integration(self, trained: TrainedController) -> bool:
        """Under "auto", return False if a finer integrator breaks a limit, and widen the margins for that."""
        own, training = self.state.retraining, self.training
        if training.problem.terminal != "auto" or own.widenings >= _MOST_WIDENINGS or self.state.ending:
            return True
        starts = np.vstack([training.lookahead.starts, *self.search.closest(trained.score.controller)])
        steps = 1 if self.search.one_step else training.lookahead.steps
        needed, excess = self.comm.on_first_rank(
            partial(integration_allowances, training.problem, trained.score.controller, starts, steps)
        )
        if excess <= 0 or not needed.any():
            return True
        own.allowances = needed if own.allowances is None else np.maximum(own.allowances, needed)
        own.widenings += 1
        return False

    def _widen_buffers(self, score: RolloutScore) -> None:
        """Under "auto", charge for coming near each limit that is broken, or may be on a finer integrator."""
        own, training = self.state.retraining, self.training
        if training.problem.terminal == "auto" and training.problem.limits.names:
            excesses = self.search.excesses(score.controller, own.guards)
            if own.rounds_in_vain is not None:
                # The largest excesses are those of the starts that are lost.
                excesses = np.minimum(excesses, _ROOM_TO_BE_SAVED)
            excesses[excesses < -self._allowances] = -np.inf
            own.buffers = widened(own.buffers, training.lookahead, score.controller, excesses)

    def _new_guards(self, controller: Controller, excess: float) -> dict[int, Floats]:
        """Under "auto", leave out any guards that no inputs can save, which would only spoil the others."""
        own, problem = self.state.retraining, self.training.problem
        room = own.margins[0] / 2 + float(self._allowances.max(initial=0.0))
        guards = self.search.guards(controller, room)

        def least(initial_states: Floats, steps: int, margin: float) -> Floats:
            work = partial(least_excesses, problem, initial_states, steps, self.deadline, margin)
            return self.comm.on_first_rank(work)

        if problem.terminal != "auto":
            return guards
        if own.rounds_in_vain is None and (excess > _SUSPECT_EXCESS or own.missed_margins or own.restarts):
            worst = np.concatenate(
                [[], *(least(rows[:_MOST_SUSPECTS], steps, 0.0) for steps, rows in guards.items())]
            )
            if ((worst > FEASIBILITY) & (worst < np.inf)).any():
                own.rounds_in_vain = 0
        if own.rounds_in_vain is None:
            return guards
        return {
            steps: rows[least(rows, steps, _ROOM_TO_BE_SAVED) <= FEASIBILITY]
            for steps, rows in self.search.guards(controller, room, mild=True).items()
        }

    def _verify(self, score: RolloutScore, work: float) -> Verdict:
        verdict, spent = self.verify(score, work)
        self.state.retraining.work_spent += spent
        return verdict

    def _smooth(self, unproved: TrainedController, times: int = 1) -> None:
        """Raise the weight penalty, and keep this controller in case the smoother ones cost too much."""
        own, cost = self.state.retraining, self._cost(unproved.score)
        own.unproved = (own.unproved or unproved) if self._is_steered else unproved
        own.smoothings += times
        own.unsmoothed_cost = own.unsmoothed_cost or cost
        share = self._share_left(own.unproved.score) if self._is_steered else _SMOOTHING_COST_SHARE
        if own.cost_ceiling == math.inf or not self._is_steered:
            # The price is over the first controller, which would be returned, even if a later one is cheaper.
            own.cost_ceiling = min(own.cost_ceiling, cost + share * abs(cost))
        own.steered_until = min(own.steered_until, own.work_spent + _STEERED_WORK)
        own.weight_penalty *= (STEERED_FACTOR if self._is_steered else _SMOOTHING_FACTOR) ** times

    def _give_up_smoothing(self) -> None:
        """Go back to making the first controller safe, which has proved to be violated after all."""
        own = self.state.retraining
        own.unproved, own.safest, own.has_fallback = None, None, False
        own.weight_penalty, own.smoothings, own.unsmoothed_cost = self.training.penalty, 0, 0.0
        own.steered_tries, own.steered_until = _MOST_STEERED_SMOOTHINGS, math.inf

    def _share_left(self, score: RolloutScore) -> float:
        """Return the share of the cost that smoothing may add, less what safety has added already."""
        first = min((finalist.objective for finalist in self.state.multistart.finalists), default=math.inf)
        paid = (score.objective - first) / abs(first) if 0 < abs(first) < math.inf else 0.0
        return _STEERED_COST_SHARE - float(np.clip(paid, 0.0, _STEERED_COST_SHARE / 2))

    def _keep_if_safest(self, trained: TrainedController, excess: float) -> None:
        own = self.state.retraining
        if own.safest is None or excess < own.safest_excess:
            own.safest, own.safest_excess = trained, excess

    def _best_left(self) -> tuple[TrainedController, Verdict]:
        """Verify in full the controller that a quick proof left undecided, or else the safest."""
        own, ending = self.state.retraining, self.state.ending
        stopped_by_user = ending in (Status.STOPPED, Status.INTERRUPTED)
        unproved = None if stopped_by_user else own.unproved
        trained = unproved or own.safest
        assert trained is not None
        verdict = self._verify(trained.score, self._proof_work)
        if unproved is not None and verdict.status != "violated":
            return trained, verdict
        without_limit = Status.INFEASIBLE if verdict.status == "violated" else Status.STALLED
        return replace(trained, status=ending or without_limit), verdict

    def _retrained(self, score: RolloutScore) -> TrainedController | None:
        """Run rounds until one keeps its margin. Return None if the budget or the margins run out first."""
        own = self.state.retraining
        if own.round == _ROUNDS_BEFORE_WIDENING and own.margins[0] == self.training.margin:
            own.margins.insert(0, _WIDENING * self.training.margin)
        while own.margins:
            own.ending = self._limit_reached()
            if self.state.ending:
                break
            if trained := self._round(score):
                return trained
            own.missed_margins = 0
            if self.state.solver.first_phase_violation > NEARLY_FEASIBLE and own.restarts < _MOST_RESTARTS:
                # So far from feasible, the fault is less likely the margin's than a poor local minimum's.
                score = self.runner.scorer.score(self.draw_weights())
                own.restarts += 1
            else:
                del own.margins[0]
        return None

    def _limit_reached(self) -> Status | None:
        own = self.state.retraining
        spent, allowed = own.work_spent, _RETRAINING_WORK
        if self.training.problem.terminal == "auto":
            spent += max(own.round * _LEAST_SEARCH_WORK, self.search.work_spent)
            spent += own.round * _GRAPH_ITERATIONS * self.training.iteration_work(own.guards)
            allowed = max(_GUIDED_WORK, _GUIDED_ITERATIONS * self.training.iteration_work({}))
        # Smoothing has work of its own, however much it took to make the controller safe.
        is_smoothing = self._is_steered and own.work_spent < own.steered_until < math.inf
        out_of_work = self.deadline == math.inf and spent >= allowed and not is_smoothing
        if own.round >= _MOST_ROUNDS or out_of_work:
            return Status.ITERATION_LIMIT
        if self.runner.gives_up_for_time():
            return Status.TIME_LIMIT
        return None

    def _round(self, score: RolloutScore) -> TrainedController | None:
        """Train from these weights with the present guards. Return None if the margin cannot be kept."""
        own, solver = self.state.retraining, self.state.solver
        margin = own.margins[0]
        own.round += 1
        # If the first margin cannot be kept, the allowances give way with it.
        share = min(1.0, margin / self.training.margin)
        allowances = None if own.allowances is None else share * own.allowances
        training = replace(
            self.training, penalty=own.weight_penalty, allowances=allowances, buffers=own.buffers
        )
        graph = training.graph(score.weights, margin, own.guards)
        first_phase_result = score

        def should_stop(now: RolloutScore) -> bool:
            nonlocal first_phase_result
            first_phase_result = now
            return (
                own.failed_convergences >= _MOST_FAILED_CONVERGENCES
                or solver.first_phase_violation > self.training.margin
                or not self.looks_safe(now)
            )

        earlier_iteration = solver.iteration
        solution = self.runner.solve(graph, should_stop, training.is_costly(own.guards), margin)
        own.work_spent += (solver.iteration - earlier_iteration) * self.training.charged_work(own.guards)
        last = TrainedController(solver.latest, solver.status, graph, solution)
        converged = solver.status in CONVERGED
        if solver.ending is Status.STOPPED:
            # The callback has chosen this controller, so no other may replace it.
            own.safest, own.safest_excess = last, -math.inf
            return last
        if first_phase_result is not score and self.looks_safe(first_phase_result):
            if converged and self.looks_safe(last.score):
                return last
            own.failed_convergences += 1
            status = solver.ending or Status.STALLED
            unconverged = TrainedController(first_phase_result, status, graph, solution)
            if not converged or own.failed_convergences >= _MOST_FAILED_CONVERGENCES:
                return unconverged
            self._keep_if_safest(unconverged, self.search.excess(first_phase_result.controller))
        if solver.ending or converged:
            return last
        missed = solver.first_phase_violation > margin / 2 + FEASIBILITY
        own.missed_margins = own.missed_margins + 1 if missed else 0
        if solver.first_phase_violation > NEARLY_FEASIBLE or own.missed_margins >= _MOST_MISSED_MARGINS:
            return None
        return replace(last, score=first_phase_result)
