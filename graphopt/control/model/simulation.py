"""`simulate`: the closed loop on a control problem's own discrete model."""

from collections.abc import Callable, Mapping
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from ...errors import ModelError
from ...io.labels import in_order
from ...solvers.arrays import Floats
from ..policy.controller import Controller
from .lqr import derived
from .plant import Law, Trajectories, plant_of
from .problem import ControlProblem


def simulate(
    problem: ControlProblem,
    controller: Callable[..., ArrayLike],
    starts: ArrayLike | None = None,
    steps: int | None = None,
    signals: Mapping[str, ArrayLike] | None = None,
) -> Trajectories:
    """Run a controller, or any function that is called like one, from the test starts or from given ones.

    Inputs saturate at their bounds and rate limits.

    Args:
        signals: For references, disturbances or parameters, a number, a value for each step, or a row
            of those for each start. Step k uses value k, and the last value is held.
    """
    if steps is not None and not (isinstance(steps, Integral) and steps >= 1):
        raise ModelError(f"steps must be a whole number, at least 1, not {steps!r}")
    problem = derived(problem)
    law, box, steps = law_of(problem, controller), problem.start_box, steps or problem.horizon
    chosen = problem.test_starts() if starts is None else box.check(starts)
    return plant_of(problem).run(law, chosen, steps, box.schedule(chosen, steps, signals))


def law_of(problem: ControlProblem, controller: Callable[..., ArrayLike]) -> Law:
    controller_signals = problem.ports
    if isinstance(controller, Controller):
        controller.ports.check_suits(controller_signals)
    elif not callable(controller):
        raise ModelError(f"controller must be a Controller or a function, not {type(controller).__name__}")

    def law(observed: Floats) -> Floats:
        x, extras = controller_signals.split(observed.copy())
        u = in_order(controller(x, **extras), "The controller's result", controller_signals.inputs.names)
        return controller_signals.saturated(np.reshape(u, (len(x), -1)), observed)

    return law
