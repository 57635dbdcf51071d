"""The first stage of training under `terminal="auto"`: demonstrations, and a network that imitates them."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ...solvers.native import one_blas_thread
from ..model.domain import extended
from ..model.kinks import rounded
from ..model.plant import plant_of
from ..model.problem import ControlProblem
from .demonstrations import Demonstrations, demonstrate
from .expert import examples_of
from .fitting import Examples, fit
from .network import Network
from .sensed_network import network_for
from .setup import Setup, choose_setup, frame_of

# A fit begins smooth, since saturated units are hard to train further. It goes on with the next
# penalty on its weights until its closed loop is close enough to the demonstrations.
_PENALTIES = (1e-5, 1e-6, 1e-7)
_CLOSE_ENOUGH = 0.05  # the share of their cost that training in the closed loop can make up
# It does so only while each penalty leaves at most this share of the last one's squared misses.
_WORTH_LOOSENING = 0.7
# A fit gets so many examples for each weight, so that it cannot merely learn them by heart.
_EXAMPLES_PER_WEIGHT = 15
_FEWEST_EXAMPLES = 800  # even a small network must see all parts of the runs
# The widths to try, each with the shortfall that it may have. Training makes up for more in a wider network.
_WIDTHS = {4: 0.005, 10: _CLOSE_ENOUGH, 20: _CLOSE_ENOUGH}
# A wider network is slower to train and to prove, so it must leave at most this share of the squared misses.
_WORTH_WIDENING = 0.6
_WORTH_MORE_THAN_USUAL = 0.4  # the same beyond the usual width, where proofs become dear
# That holds for a network of less than the usual width only up to this shortfall.
_MENDABLE = 0.1
_NEAR_A_LIMIT = 0.01  # in its scale. Demonstrations that come nearer ride it, which takes more units
# A network with more weights than this is not tried.
_MOST_WEIGHTS = 400
# The width where nothing has shown what the problem needs.
_USUAL_WIDTH = 10


class _Imitation(NamedTuple):
    network: Network
    weights: Floats
    #: As `Preparation._shortfall` gives it, and the mean squared miss of the scaled inputs.
    shortfall: float
    misses: float


def _is_worth_widening(narrow: _Imitation, wide: _Imitation, shown: Demonstrations) -> bool:
    if narrow.network.hidden[0] >= _USUAL_WIDTH:
        return wide.misses <= _WORTH_MORE_THAN_USUAL * narrow.misses
    # Keeping a limit from every start takes more units than imitating a few runs along it does.
    rides_a_limit = shown.runs.excesses.max() > -_NEAR_A_LIMIT
    if narrow.shortfall > _MENDABLE or rides_a_limit:
        return True
    return wide.misses <= _WORTH_WIDENING * narrow.misses or wide.shortfall <= narrow.shortfall / 2


class Preparation:
    """The first rank does the work, and every public method is collective."""

    def __init__(
        self,
        problem: ControlProblem,
        initial_states: Floats,
        comm: Communicator,
        seed: int | None,
        deadline: float,
        announce: Callable[[], None],
    ) -> None:
        """Planning ends at the deadline, by `time.perf_counter`. `announce` is as for `demonstrate`."""
        self._problem, self._initial_states, self._comm = rounded(problem), initial_states, comm
        self._seed, self._deadline = seed, deadline
        self._announce = announce
        #: The weights that choosing the width has left, until they are used.
        self._unused: Floats | None = None

    @cached_property
    def _shown(self) -> Demonstrations:
        with one_blas_thread:
            return demonstrate(self._problem, self._initial_states, self._deadline, self._announce)

    @cached_property
    def _examples(self) -> Examples:
        with one_blas_thread:
            return examples_of(self._problem, self._shown, np.random.default_rng(self._seed))

    def setup(self, hidden: Sequence[int] | None, starts_are_given: bool, deadline: float) -> Setup:
        """Choose what to train. Without `hidden`, fits until the deadline choose the width."""

        def chosen() -> Setup:
            widths = self._widths(deadline) if hidden is None else hidden
            return choose_setup(
                self._problem, self._shown, self._initial_states, widths, starts_are_given, deadline
            )

        return self._comm.on_first_rank(chosen)

    def imitation(self, network: Network, generator: np.random.Generator, deadline: float) -> Floats:
        """Return new weights that imitate the demonstrations, or random ones if there are none."""
        # The ranks' generators must stay alike, so only this child is used on the first rank alone.
        (own,) = generator.spawn(1)

        def weights() -> Floats:
            unused, self._unused = self._unused, None
            if unused is not None:
                return unused
            if time.perf_counter() >= deadline or not len(self._shown.starts):
                return network.initial_weights(own)
            return self._fitted(network, own, deadline).weights

        return self._comm.on_first_rank(weights)

    def _widths(self, deadline: float) -> tuple[int, ...]:
        """Widen the network until it imitates well, or until widening no longer helps."""
        problem, shown, generator = self._problem, self._shown, np.random.default_rng(self._seed)
        # The local law is easy to imitate, but says nothing of what it takes to keep a limit that it breaks.
        if not len(shown.starts) or (not shown.optimal and shown.runs.excesses.max() > 0):
            return (_USUAL_WIDTH,)
        frame, best = frame_of(problem, shown), None
        for width, allowed in _WIDTHS.items():
            network = network_for(problem, width).with_frame(frame)
            if time.perf_counter() >= deadline or (best and network.size > _MOST_WEIGHTS):
                break
            if best:
                self._announce()
            found = self._fitted(network, generator, deadline)
            if best and not _is_worth_widening(best, found, shown):
                break
            best = found
            if found.shortfall <= allowed:
                break
        if best is None:
            return (_USUAL_WIDTH,)
        self._unused = best.weights
        return best.network.hidden

    def _fitted(self, network: Network, generator: np.random.Generator, deadline: float) -> _Imitation:
        """Fit ever more closely, until the closed loop behaves as the demonstrations do."""
        count = max(_FEWEST_EXAMPLES, _EXAMPLES_PER_WEIGHT * network.size // len(network.ports.inputs))
        examples, weights, fits = self._examples, network.initial_weights(generator), []
        for penalty in _PENALTIES:
            weights = fit(
                network, Examples(*(rows[:count] for rows in examples)), weights, penalty, deadline=deadline
            )
            misses = (
                network.state_controller(weights).law(examples.observed) - examples.inputs
            ) / network.ports.inputs.unit
            fits.append(
                _Imitation(network, weights, self._shortfall(network, weights), float(np.mean(misses**2)))
            )
            has_stalled = len(fits) > 1 and fits[-1].misses > _WORTH_LOOSENING * fits[-2].misses
            if fits[-1].shortfall <= _CLOSE_ENOUGH or has_stalled or time.perf_counter() >= deadline:
                break
        return min(reversed(fits), key=lambda found: found.shortfall)

    def _shortfall(self, network: Network, weights: Floats) -> float:
        """Return the share by which these weights cost more than the demonstrations, plus any excess."""
        problem, shown = extended(self._problem), self._shown
        run = plant_of(problem).run(network.controller(weights), shown.starts, shown.steps)
        wanted, allowed = shown.runs.stage_costs.sum(axis=0).mean(), shown.runs.excesses.max(initial=0.0)
        with np.errstate(all="ignore"):
            # A run that costs less has left work for later, and is no better an imitation.
            dearer = abs(run.stage_costs.sum(axis=0).mean() / wanted - 1)
            excess = (run.excesses / problem.limits.scales).max(initial=0.0) - allowed
        return float(np.nan_to_num(dearer + np.maximum(excess, 0), nan=np.inf, posinf=np.inf))
