"""Turns the `initial_controller` of `train` into weights of the network that is trained."""

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Floats
from ..model.feedback import decide
from ..model.plant import plant_of
from ..model.problem import ControlProblem
from ..model.simulation import law_of
from ..policy.activations import TANH
from ..policy.controller import Controller
from .fitting import Examples, fit
from .network import Network
from .spread import spread_out
from .training_graph import Training

# A controller that must be imitated is run from so many starts, which one batch simulates quickly.
_MOST_RUNS = 128
_MOST_EXAMPLES = 3000  # from those runs: several for each weight, and still a quick fit
# Further examples lie beside those runs, by this share of their spread, to show how it corrects an error.
_OFFSET = 0.1
# Its runs are used until they break a limit by this share of its scale.
_LOST = 0.5
# A network of more weights than this is imitated by a smaller one, unless `hidden` asks for its shape.
_MOST_ADOPTED_WEIGHTS = 600


def check_initial(problem: ControlProblem, controller: object) -> None:
    if not isinstance(controller, Controller):
        raise ModelError(f"initial_controller must be a Controller, not {type(controller).__name__}")
    controller.ports.check_suits(problem.sensed_ports)


def own_widths(controller: Controller) -> tuple[int, ...] | None:
    """Return the controller's hidden widths if training can go on with a network of that very shape."""
    is_small = sum(weights.size for weights, _ in controller.network.layers) <= _MOST_ADOPTED_WEIGHTS
    return _tanh_widths(controller) if is_small else None


def _tanh_widths(controller: Controller) -> tuple[int, ...] | None:
    network = controller.network
    if network.activations and all(item is TANH for item in network.activations):
        return tuple(len(biases) for _, biases in network.layers[:-1])
    return None


def adopted_weights(
    training: Training, controller: Controller, generator: np.random.Generator, deadline: float
) -> Floats:
    """Return the weights that give this very controller if there are any, and else those that imitate it."""
    problem, network = training.problem, training.network
    if problem.measurements is None and _can_equal(network, controller):
        return network.weights_of(controller)
    given, starts = law_of(problem, controller), spread_out(training.lookahead.starts, _MOST_RUNS)
    seen = []

    def law(observed: Floats) -> Floats:
        """Return the controller's inputs for what the sensors would read of these states, without noise."""
        unseen = problem.start_box.nominal[observed.shape[1] : problem.start_box.signals.stop]
        now = np.hstack([observed, np.tile(unseen, (len(observed), 1))])
        return decide(problem, given, now, None)[0]

    def recorded(observed: Floats) -> Floats:
        seen.append(observed.copy())
        return law(observed)

    run = plant_of(problem).run(recorded, starts, training.lookahead.steps)
    is_near = (run.excesses / problem.limits.scales).max(axis=2, initial=0.0) <= _LOST
    is_near &= np.isfinite(run.states[1:]).all(axis=2)
    # What it sees after a step counts if that step, and every earlier one, stayed near the limits.
    observed = np.vstack([seen[0], np.array(seen)[1:][np.logical_and.accumulate(is_near)[:-1]]])
    beside = observed + _OFFSET * observed.std(axis=0) * generator.normal(size=observed.shape)
    observed = generator.permutation(np.vstack([observed, beside]))[:_MOST_EXAMPLES]
    examples = Examples(observed, law(observed))
    return fit(network, examples, network.initial_weights(generator), deadline=deadline)


def _can_equal(network: Network, controller: Controller) -> bool:
    """Return whether the two differ at most in their weights and in the scales of what they read."""
    ours, theirs = network.ports, controller.ports
    return (
        _tanh_widths(controller) == network.hidden
        and controller.observer is None
        and (controller.bypass is None or network.has_bypass)
        and np.array_equal(ours.rate_limits, theirs.rate_limits)
        and all(
            np.array_equal(getattr(ours.inputs, name), getattr(theirs.inputs, name))
            for name in ("center", "scale", "shaped_below", "shaped_above")
        )
    )
