"""`simulate`: the closed loop on a control problem's own discrete model."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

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
    """Run a controller in closed loop with the problem's own discrete model.

    Inputs saturate at their bounds and rate limits. Noise is uniform within its range, and each start has its
    own sequence, which is the same at every call.

    Args:
        controller: A `Controller`, or any function that is called like one on a batch of states. If the
            problem has `measurements`, a function gets those in place of the states, unless it has a true
            attribute `reads_states`, as an `NMPC` does.
        starts: A row for each run, with the columns `problem.start_box.names` or with the states alone. The
            other columns then take their nominal values. By default, `problem.test_starts()`.
        steps: The length of each run. By default, the horizon.
        signals: For references, disturbances, parameters or noise, a number, a value for each step, or a row
            of those for each start. Step k uses value k, and the last value is held.

    Returns:
        The states, inputs, costs and excesses over the limits of all the runs. A run in which the model
        becomes undefined raises no error, but has an infinite cost and violation.

    Raises:
        ModelError: If the starts, the signals or the controller do not fit the problem.

    Example:
        >>> problem = ControlProblem(
        ...     states={"x": (-2, 2)},
        ...     inputs={"u": (-0.5, 0.5)},
        ...     dynamics=lambda x, u: {"x": x.x + u.u},
        ...     stage_cost=lambda x, u: x.x**2,
        ...     integrator="discrete",
        ...     horizon=3,
        ... )
        >>> run = simulate(problem, lambda x: -x, starts=[[1.25]])
        >>> run.states.ravel().tolist(), run.cost, run.violation
        ([1.25, 0.75, 0.25, 0.0], 0.625, 0.0)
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
            u, memory = _rows_of_inputs(result, len(x), ports.inputs.names), observed[:, :0]
        return ports.saturated(u, observed), memory

    law = SensedLaw(step)
    return law.__call__ if reads_states else law


def _rows_of_inputs(result: Any, count: int, names: tuple[str, ...]) -> Floats:
    """Return what a user's function gave as (starts, inputs). An axis of length 1 may be left out."""
    wanted = count, len(names)
    try:
        u = np.asarray(result, float)
    except (TypeError, ValueError) as error:
        raise ModelError(f"The controller's result is not an array of numbers: {error}") from None
    if result is None or u.squeeze().shape != tuple(size for size in wanted if size != 1):
        found = "None" if result is None else f"the shape {u.shape}"
        raise ModelError(
            f"The controller must return the inputs {', '.join(names)} for each row of states that it is "
            f"given, which is the shape {wanted}, and it returned {found}"
        )
    return u.reshape(wanted)
