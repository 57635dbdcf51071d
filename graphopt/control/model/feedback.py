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
        return self.problem.start_box.signals.start + self.policy.memory_size

    def first_state(self, start: Any, p: Any) -> Any:
        """Complete a start's states and previous inputs. The signals are those of the first step."""
        memory = self.policy.first_memory(self._observed(start, p), self.algebra)
        return self.algebra.concatenate([start, memory])

    def decide(self, state: Any, p: Any) -> tuple[Any, Any]:
        """Return the inputs, and the controller's next memory."""
        memory = state[self.problem.start_box.signals.start :]
        return self.policy.step(self._observed(state, p), memory, self.algebra)

    def step(self, state: Any, p: Any, advance: Callable[[Any, Any, Any, Any], tuple[Any, Any]]) -> LoopStep:
        """`advance` is the plant: from (x, u, previous, p) to the next states and to an outcome."""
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
    """A law that reads the measurements in place of the states. `begin` returns it afresh for each run."""

    begin: Callable[[], Law]

    def __call__(self, observed: Floats) -> Floats:
        """Return the inputs of a run's first step."""
        return self.begin()(observed)

    @classmethod
    def of(cls, controller: Controller) -> SensedLaw:
        def begin() -> Law:
            memory = None

            def law(observed: Floats) -> Floats:
                nonlocal memory
                u, memory = controller.packed_policy.step(observed, memory)
                return u

            return law

        return cls(begin)


def begin_run(problem: ControlProblem, law: Controller | SensedLaw | Law) -> Law:
    """Return one run's map from rows of states, previous inputs and all signals to inputs.

    A plain function is taken to read the true states, as an ideal NMPC does.
    """
    if isinstance(law, Controller):
        law = SensedLaw.of(law)
    box = problem.start_box
    n_observed = box.signals.start + problem.n_seen_signals
    is_measured = isinstance(law, SensedLaw) and problem.measurements is not None
    decide = law.begin() if isinstance(law, SensedLaw) else law

    def inputs(now: Floats) -> Floats:
        if not is_measured:
            return decide(now[:, :n_observed])
        measured = problem.sensors(now[:, : box.n_states], now[:, box.signals])
        return decide(np.hstack([measured, now[:, box.n_states : n_observed]]))

    return inputs
