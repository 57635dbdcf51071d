"""The stage before closed-loop training, for a problem that needs an observer."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ...errors import EvaluationError
from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ...solvers.native import one_blas_thread
from ..model.domain import extended
from ..model.lifetime import free_states, runs_for_ever
from ..model.lqr import derived
from ..model.plant import Trajectories, plant_of
from ..model.problem import LONGEST_HORIZON, ControlProblem
from ..model.simulation import law_of
from ..model.tracking import without_noise
from ..observers.first_controller import first_controller, integral_names
from ..observers.full_state import full_state_problem, varied_starts
from ..observers.incentives import Incentives, offset_incentives
from ..observers.integral_action import integral_action
from ..observers.linear_model import fit_model
from ..policy.controller import Controller
from .adoption import own_widths
from .fitting import Examples, fit
from .network import Network
from .observer_setup import ObserverSetup, choose_setup, features_of, innovation_of, most_steps
from .preparation import Preparation
from .recurrent_network import RecurrentNetwork

# The model is fitted to so many runs, and the filters are compared on them.
_RUNS = 64
# A narrower network may match the plans' cost, but it misplaces the slow modes that decide the offsets.
_WIDTH = 10
# A graph of more steps takes seconds to build, so the user hears of progress first.
_NOTICEABLE_STEPS = 50
# A controller that must be imitated gives at most so many examples.
_MOST_EXAMPLES = 3000
# A run has settled once what is left of its motion is this share of the whole.
_SETTLED = 0.05
# With an observer a loop settles more slowly by this factor.
_OBSERVER_FACTOR = 2
_TRACKING_FACTOR = 5  # the same with integrators, which are made slow on purpose
# Those factors lengthen a run to at most so many horizons, since an iteration's time grows with it.
_MOST_HORIZONS = 5
_MOST_STEPS = 100  # or to so many steps if that is more, since a horizon may be very short
# Whatever the horizon, a plant is watched for up to so many steps to see when it settles.
_MOST_SETTLING_STEPS = 800


@dataclass(frozen=True, eq=False)
class ObserverPreparation:
    """It takes the place of `Preparation`. The first rank does the work, and every method is collective."""

    problem: ControlProblem
    initial_states: Floats
    comm: Communicator
    seed: int | None
    #: By `time.perf_counter`: when planning must end.
    deadline: float
    announce: Callable[[], None]
    initial_controller: Controller | None
    _draws: Iterator[int] = field(default_factory=itertools.count)

    def setup(self, hidden: Sequence[int] | None, starts_are_given: bool, deadline: float) -> ObserverSetup:
        def chosen() -> ObserverSetup:
            with one_blas_thread:
                first, features, steps = self._first_controller(hidden, deadline)
                if steps > _NOTICEABLE_STEPS and self.initial_controller is None:
                    self.announce()
                return choose_setup(
                    self.problem,
                    first,
                    features,
                    steps,
                    self.initial_states,
                    starts_are_given,
                    self._incentives,
                )

        return self.comm.on_first_rank(chosen)

    def imitation(self, network: Network, generator: np.random.Generator, _deadline: float) -> Floats:
        """Return the weights of the first controller, and at later calls weights near them."""
        return network.initial_weights(generator) * bool(next(self._draws))

    @cached_property
    def _incentives(self) -> Incentives:
        return offset_incentives(self.problem)

    def _first_controller(
        self, hidden: Sequence[int] | None, deadline: float
    ) -> tuple[Controller, Floats, int]:
        """Return it, the features that training is to act on, and the length of a run of training."""
        problem, given, starts = self.problem, self.initial_controller, varied_starts(self.problem, _RUNS)
        factor = _TRACKING_FACTOR if problem.track else _OBSERVER_FACTOR
        if given is not None and _can_go_on(problem, given, hidden):
            runs, settling = _settling_runs(problem, given, starts, factor)
            first, innovation = given, innovation_of(problem, given, runs)
        else:
            in_sight = derived(full_state_problem(problem, self._incentives.weight))
            full_state = self._full_state_controller(in_sight, hidden, starts, deadline)
            runs, settling = _settling_runs(in_sight, full_state, starts, factor)
            first, innovation = first_controller(
                problem, full_state, fit_model(problem, runs), starts, len(runs.inputs)
            )
        steps = len(runs.inputs)
        features = features_of(problem, first, innovation, steps)
        if problem.track:
            # Training would leave whatever drift begins after its runs, so those are as long as can be.
            affordable = most_steps(problem, RecurrentNetwork(problem, first, features))
            steps = max(steps, min(factor * settling, affordable))
            action = integral_action(problem, first, starts, steps)
            features[:, :-1] = features[:, :-1] @ action.unshifting
            first = first if first is given else action.applied_to(first)
        return first, features, steps

    def _full_state_controller(
        self, in_sight: ControlProblem, hidden: Sequence[int] | None, starts: Floats, deadline: float
    ) -> Controller:
        """Imitate optimal plans, or the moves of the user's initial controller."""
        generator = np.random.default_rng(self.seed)
        widths = (_WIDTH,) if hidden is None else hidden
        planning = Communicator(), self.seed, self.deadline, self.announce
        preparation = Preparation(in_sight, in_sight.training_starts(), *planning)
        network = preparation.setup(widths, False, deadline).training(in_sight, 0.0).network
        weights = preparation.imitation(network, generator, deadline)
        if self.initial_controller is not None:
            runs, _ = _settling_runs(self.problem, self.initial_controller, starts, 1)
            # The first step is left out, since its previous inputs are not in the runs.
            previous = runs.inputs[:-1, :, : len(in_sight.ports.previous)]
            observed = np.concatenate([runs.states[1:-1], previous, runs.signals[1:]], axis=2)
            rows = np.concatenate([observed, runs.inputs[1:]], axis=2).reshape(
                -1, observed.shape[2] + len(in_sight.inputs)
            )
            examples = Examples(*np.hsplit(generator.permutation(rows)[:_MOST_EXAMPLES], [observed.shape[2]]))
            weights = fit(network, examples, weights, deadline=deadline)
        return network.controller(weights)


def _can_go_on(problem: ControlProblem, controller: Controller, hidden: Sequence[int] | None) -> bool:
    """Return whether training can go on with this very controller, as with one that it made itself."""
    observer, ours, theirs = controller.observer, problem.ports, controller.ports
    return (
        observer is not None
        and controller.bypass is not None
        and (len(observer.layers) == 1 or observer.bypass is not None)
        and own_widths(controller) == hidden is not None
        and observer.names[np.isinf(observer.limits).sum() :] == integral_names(problem)
        and np.array_equal(
            [ours.inputs.lower, ours.inputs.upper, ours.rate_limits],
            [theirs.inputs.lower, theirs.inputs.upper, theirs.rate_limits],
        )
    )


def _settling_runs(
    problem: ControlProblem, controller: Controller, starts: Floats, factor: int
) -> tuple[Trajectories, int]:
    """Return the runs that stay defined, over that multiple of the steps in which they settle, and those."""
    plant, law = plant_of(extended(problem)), law_of(problem, controller)
    usual = longest = problem.horizon
    if runs_for_ever(problem):
        usual = min(max(_MOST_HORIZONS * problem.horizon, _MOST_STEPS), LONGEST_HORIZON // 2)
        longest = max(2 * usual, _MOST_SETTLING_STEPS)
    # The horizon of an MPC may be a small part of the time that its plant takes.
    length = min(2 * usual, longest)
    while True:
        # Noise would keep the runs moving.
        runs = plant.run(
            law, starts, length, without_noise(problem, problem.start_box.schedule(starts, length))
        )
        settling = _settling_steps(problem, runs)
        if 2 * settling <= length or length == longest:
            break
        starts, length = starts[runs.defined], min(2 * length, longest)
    steps = max(problem.horizon, min(settling, 2 * usual), min(factor * settling, usual))
    return plant.run(law, starts[runs.defined], int(min(steps, longest))), settling * runs_for_ever(problem)


def _settling_steps(problem: ControlProblem, runs: Trajectories) -> int:
    if not runs.defined.any():
        raise EvaluationError(
            "The plant's model became NaN or infinite in every run of the controller that training begins "
            "with. Train without `measurements`, `track` and `initial_controller` to find the cause"
        )
    x = runs.states[:, runs.defined][:, :, ~free_states(problem)]
    distances = np.abs(x - x[-1]).mean(axis=1)
    is_moving = (distances > _SETTLED * distances.max(axis=0)).any(axis=1)
    return int(np.flatnonzero(is_moving).max(initial=0)) + 1
