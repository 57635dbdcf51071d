"""`simulate`: the closed loop on a control problem's own discrete model."""

from collections.abc import Callable, Mapping
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from ...errors import ModelError
from ...io.labels import in_order
from ...solvers.arrays import Floats
from ..policy.controller import Controller
from .feedback import Law, SensedLaw
from .lqr import derived
from .plant import Trajectories, plant_of
from .problem import ControlProblem


def simulate(
    problem: ControlProblem,
    controller: Callable[..., ArrayLike],
    starts: ArrayLike | None = None,
    steps: int | None = None,
    signals: Mapping[str, ArrayLike] | None = None,
) -> Trajectories:
    """Run a controller, or any function that is called like one, from the test starts or from given ones.

    Inputs saturate at their bounds and rate limits. If the problem has `measurements`, a function gets those
    in place of the states, unless it has a true attribute `reads_states`, as an `NMPC` does.
    Noise is uniform within its range, and each start has its own sequence, the same at every call.

    Args:
        signals: For references, disturbances, parameters or noise, a number, a value for each step, or a row
            of those for each start. Step k uses value k, and the last value is held.
    """
    if steps is not None and not (isinstance(steps, Integral) and steps >= 1):
        raise ModelError(f"steps must be a whole number, at least 1, not {steps!r}")
    problem = derived(problem)
    law, box, steps = law_of(problem, controller), problem.start_box, steps or problem.horizon
    chosen = problem.test_starts() if starts is None else box.check(starts)
    return plant_of(problem).run(law, chosen, steps, box.schedule(chosen, steps, signals))


def law_of(problem: ControlProblem, controller: Callable[..., ArrayLike]) -> SensedLaw | Law:
    """Return a controller or a user's function as `CompiledPlant.run` takes it, with its inputs saturated."""
    if not callable(controller):
        raise ModelError(f"controller must be a Controller or a function, not {type(controller).__name__}")
    reads_states = getattr(controller, "reads_states", False)
    ports = problem.ports if reads_states else problem.sensed_ports
    if isinstance(controller, Controller):
        controller.ports.check_suits(ports)

    def step(observed: Floats, memory: Floats | None) -> tuple[Floats, Floats]:
        if isinstance(controller, Controller):
            u, memory = controller.packed_policy.step(observed, memory)
        else:
            x, extras = ports.split(observed.copy())
            result = in_order(controller(x, **extras), "The controller's result", ports.inputs.names)
            u, memory = np.reshape(result, (len(x), -1)), observed[:, :0]
        return ports.saturated(u, observed), memory

    law = SensedLaw(step)
    return law.__call__ if reads_states else law
