"""The first stage of training under `terminal="auto"`: demonstrations, and what follows from them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ...solvers.native import one_blas_thread
from ..model.plant import plant_of
from ..model.problem import ControlProblem
from .demonstrations import Demonstrations, demonstrate
from .expert import examples_of
from .fitting import fit
from .setup import Setup, choose_setup
from .training_graph import Training

# A fit begins smooth, since saturated units are hard to train further. While its closed loop falls short of
# the demonstrations by more than this share, it goes on with the next penalty on its weights.
_PENALTIES = (1e-5, 1e-6, 1e-7)
_CLOSE_ENOUGH = 0.05


@dataclass(frozen=True, eq=False)
class Preparation:
    """The first rank does the work, and every method is collective."""

    problem: ControlProblem
    initial_states: Floats
    comm: Communicator
    #: By `time.perf_counter`: when planning must end.
    deadline: float

    @cached_property
    def _shown(self) -> Demonstrations:
        with one_blas_thread:
            return demonstrate(self.problem, self.initial_states, self.deadline)

    def setup(self, hidden: Sequence[int] | int | None, starts_are_given: bool) -> Setup:
        return self.comm.on_first_rank(
            lambda: choose_setup(
                self.problem, self._shown, self.initial_states, hidden, starts_are_given, self.deadline
            )
        )

    def imitation(self, training: Training, generator: np.random.Generator, deadline: float) -> Floats:
        """Return weights that imitate the demonstrations, or random ones if there are none."""
        # The ranks' generators must stay alike, so only this child is used on the first rank alone.
        (own,) = generator.spawn(1)
        return self.comm.on_first_rank(lambda: self._fitted(training, own, deadline))

    def _fitted(self, training: Training, generator: np.random.Generator, deadline: float) -> Floats:
        """Fit ever more closely, until the closed loop behaves as the demonstrations do."""
        network, shown = training.network, self._shown
        weights = network.initial_weights(generator)
        if time.perf_counter() >= deadline or not len(shown.starts):
            return weights
        with one_blas_thread:
            examples = examples_of(self.problem, shown, generator)
        fits = []
        for penalty in _PENALTIES:
            weights = fit(network, examples, weights, penalty, deadline=deadline)
            fits.append((_shortfall(training, shown, weights), weights))
            if fits[-1][0] <= _CLOSE_ENOUGH or time.perf_counter() >= deadline:
                break
        return min(reversed(fits), key=lambda found: found[0])[1]


def _shortfall(training: Training, shown: Demonstrations, weights: Floats) -> float:
    """Return the share by which these weights cost more than the demonstrations, plus any excess."""
    problem, controller = training.model, training.network.controller(weights)
    run = plant_of(problem).run(controller, shown.starts, shown.steps)
    wanted, allowed = shown.runs.stage_costs.sum(axis=0).mean(), shown.runs.excesses.max(initial=0.0)
    with np.errstate(all="ignore"):
        dearer = (run.stage_costs.sum(axis=0).mean() - wanted) / abs(wanted)
        excess = (run.excesses / problem.limits.scales).max(initial=0.0) - allowed
    return float(np.nan_to_num(np.maximum(dearer, 0) + np.maximum(excess, 0), nan=np.inf))
