"""The closed loop: sensors, controller and plant, joined once for simulation, training and proofs.

The loop's *state* holds the plant's states, any previous inputs, and the controller's memory, in that order.
The signals p are as in `problem.ranges`: references, disturbances, parameters, and then this step's noise.

    y = measure(x, p)
    u, memory⁺ = policy(y, previous, references, disturbances, memory)
    x⁺ = advance(x, u, p)
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...solvers.arrays import Floats
from ..policy.controller import Controller
from ..policy.forward import Algebra
from ..policy.observer import Policy
from .problem import ControlProblem

#: From a batch of states, each with any previous inputs, references and disturbances, to inputs.
Law = Callable[[Floats], Floats]


class LoopStep(NamedTuple):
    """The next state of the loop, and the inputs that led to it."""

    state: Any
    inputs: Any
    #: Whatever else the plant's step gave, such as the values of the limits.
    outcome: Any


@dataclass(frozen=True, eq=False)
class Feedback:
    """The loop on the vectors of an `Algebra`: Pyomo expressions for training, and enclosures for proofs."""

    problem: ControlProblem
    policy: Policy
    algebra: Algebra
    #: From the states and the signals to the values of `problem.measured`.
    measure: Callable[[Any, Any], Any]

    @property
    def size(self) -> int:
        """The length of the loop's state."""
        return int(self.problem.start_box.signals.start) + self.policy.memory_size

    def first_state(self, start: Any, p: Any) -> Any:
        """Complete a start's states and previous inputs. The signals are those of the first step."""
        memory = self.policy.first_memory(self._observed(start, p), self.algebra)
        return self.algebra.concatenate([start, memory])

    def decide(self, state: Any, p: Any) -> tuple[Any, Any]:
        """Return the inputs, and the controller's next memory."""
        memory = state[self.problem.start_box.signals.start :]
        return self.policy.step(self._observed(state, p), memory, self.algebra)

    def step(self, state: Any, p: Any, advance: Callable[[Any, Any, Any, Any], tuple[Any, Any]]) -> LoopStep:
        """Take one step of the loop.

        Args:
            advance: The plant, from (x, u, previous, p) to the next states and to an outcome.
        """
        box = self.problem.start_box
        u, memory = self.decide(state, p)
        previous = state[box.n_states : box.signals.start]
        x, outcome = advance(state[: box.n_states], u, previous, p)
        return LoopStep(self.algebra.concatenate([x, u[: len(previous)], memory]), u, outcome)

    def _observed(self, state: Any, p: Any) -> Any:
        problem, box = self.problem, self.problem.start_box
        x, previous = state[: box.n_states], state[box.n_states : box.signals.start]
        measured = x if problem.measurements is None else self.measure(x, p)
        return self.algebra.concatenate([measured, previous, p[: problem.n_seen_signals]])


@dataclass(frozen=True)
class SensedLaw:
    """A law that reads the measurements in place of the states, and may have memory."""

    #: From rows of observations and of memory, which is None at first, to the inputs and the next memory.
    step: Callable[[Floats, Floats | None], tuple[Floats, Floats]]

    def __call__(self, observed: Floats) -> Floats:
        """Return the inputs of a run's first step."""
        return self.step(observed, None)[0]


def decide(
    problem: ControlProblem, law: Controller | SensedLaw | Law, now: Floats, memory: Floats | None
) -> tuple[Floats, Floats]:
    """Do as `Feedback.decide` on numbers, for rows of the states, any previous inputs and the signals.

    A plain function is taken to read the true states, as an ideal NMPC does.
    """
    box = problem.start_box
    observed = now[:, : box.signals.start + problem.n_seen_signals]
    if not isinstance(law, Controller | SensedLaw):
        return law(observed), now[:, :0]
    if problem.measurements is not None:
        measured = problem.sensors(now[:, : box.n_states], now[:, box.signals])
        observed = np.hstack([measured, observed[:, box.n_states :]])
    return (law.packed_policy if isinstance(law, Controller) else law).step(observed, memory)
