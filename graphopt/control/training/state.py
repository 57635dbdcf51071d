"""Everything that changes during one run of `train`.

The state has three parts. Any stage of training may read all of them, but each has one writer:

    TrainingState.solver       `SolveRunner`   the iterates, and how the last solve ended
    TrainingState.multistart   `Multistart`    the trials from random weights
    TrainingState.retraining   `Retraining`    the rounds with counterexamples

A stage hands on its result as a `TrainedController`, and never by changing another stage's part. A new stage
gets a part of its own, and adds to `TrainingState.saved` whatever a resumed run needs of it.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from ...graph import ModelGraph, Solution
from ...solvers import Status
from ...solvers.arrays import Floats
from .buffers import Buffers
from .checkpoint import Rounds, SavedState
from .scoring import RolloutScore, RolloutScorer


@dataclass(frozen=True, eq=False)
class TrainedController:
    """A controller, and the solve that led to it."""

    score: RolloutScore
    status: Status
    graph: ModelGraph
    solution: Solution | None


@dataclass(eq=False)
class SolverState:
    """The progress of all the solves so far."""

    latest: RolloutScore
    #: The cheapest feasible iterate, or else the least violating.
    best: RolloutScore
    #: The number of the latest iterate, counted over all solves from 0.
    iteration: int = -1
    #: How the last solve ended.
    status: Status = Status.FAILED
    #: The largest excess over a row or a bound of the graph, when the first phase last ended.
    first_phase_violation: float = 0.0
    #: Set once a limit, the callback or Ctrl-C has ended a solve, after which no other may begin.
    ending: Status | None = None


@dataclass(eq=False)
class MultistartState:
    """The trials, each of which runs the solver's first phase from new random weights."""

    #: The number of the trial from which the present weights come, from 1.
    trial: int = 1
    #: Where each trial stood when the first phase ended.
    finalists: list[RolloutScore] = field(default_factory=list)
    #: Whether more trials are wanted before a winner is chosen.
    comparing: bool = True


@dataclass(eq=False)
class RetrainingState:
    """What the rounds of verifying and training again have learnt."""

    #: The factor on the sum of squared weights. Smoothing raises it.
    weight_penalty: float
    #: By how much of its scale each limit is drawn in: the margin in use first, and then its fallbacks.
    margins: list[float]
    round: int = 0
    #: Initial states that have the limits but no cost, by the number of steps for which they must hold.
    guards: dict[int, Floats] = field(default_factory=dict)
    #: The controller with the least excess over a limit so far, and that excess.
    safest: TrainedController | None = None
    safest_excess: float = math.inf
    #: How often the penalty was raised, the controller that last led to that, and the most that it may cost.
    smoothings: int = 0
    unproved: TrainedController | None = None
    cost_ceiling: float = math.inf
    #: Whether the limits are likely to be proved for that controller, if not that its runs settle.
    has_fallback: bool = False
    #: How often steered smoothing was tried, and the value of `work_spent` at which it ends.
    steered_tries: int = 0
    steered_until: float = math.inf
    #: The cost before any smoothing, or 0 if there has been none.
    unsmoothed_cost: float = 0.0
    #: What a proof would cost, and at which weight penalty, if that is more than the ceiling allows.
    dear_proof: tuple[float, float] | None = None
    #: By how much more of its scale each limit is drawn in, for the integrator's error, and how often that
    #: grew.
    allowances: Floats | None = None
    widenings: int = 0
    #: The charge for coming near the limits that searches have found broken.
    buffers: Buffers | None = None
    #: The number of rounds in a row whose first phase did not keep the margin.
    missed_margins: int = 0
    #: The number of rounds whose first phase looked safe, but that did not converge to a safe controller.
    failed_convergences: int = 0
    #: The number of rounds that began from new random weights.
    restarts: int = 0
    #: The number of rounds since a start was found that no inputs can save, or None if none was.
    rounds_in_vain: int | None = None
    #: The work of the proofs and the rounds, in the units of `Budget`.
    work_spent: float = 0.0
    #: Set once the rounds, the work or the time have run out.
    ending: Status | None = None

    def add_guards(self, steps: int, initial_states: Floats) -> None:
        if len(initial_states):
            known = self.guards.get(steps, initial_states[:0])
            self.guards[steps] = np.unique(np.vstack([known, initial_states]), axis=0)


@dataclass(frozen=True, eq=False)
class TrainingState:
    solver: SolverState
    multistart: MultistartState
    retraining: RetrainingState

    @classmethod
    def resumed(cls, saved: SavedState, scorer: RolloutScorer, retraining: RetrainingState) -> TrainingState:
        """Return the state that a checkpoint holds. `Retraining.resume` then fills in the last part."""
        latest = scorer.score(saved.weights)
        best = min(latest, scorer.score(saved.best), key=RolloutScore.rank)
        finalists = [scorer.score(weights) for weights in saved.finalists]
        return cls(
            SolverState(latest, best, saved.iteration),
            MultistartState(saved.attempt, finalists, saved.comparing),
            retraining,
        )

    @property
    def ending(self) -> Status | None:
        """Why the whole run must end, once it must."""
        return self.solver.ending or self.retraining.ending

    def saved(self) -> SavedState:
        """Return what a checkpoint keeps. Later changes to the state do not reach it."""
        retraining = self.retraining
        rounds = Rounds.model_construct(
            guards=dict(retraining.guards),
            margins=list(retraining.margins),
            smoothed=retraining.smoothings,
            safest=retraining.safest.score.weights if retraining.safest else None,
            unproved=retraining.unproved.score.weights if retraining.unproved else None,
        )
        return SavedState.model_construct(
            weights=self.solver.latest.weights,
            best=self.solver.best.weights,
            finalists=[finalist.weights for finalist in self.multistart.finalists],
            comparing=self.multistart.comparing,
            iteration=self.solver.iteration,
            attempt=self.multistart.trial,
            round=retraining.round,
            rounds=rounds,
        )
