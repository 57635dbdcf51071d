"""The steps of one scenario as a Pyomo template, whatever chooses its inputs."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.expr import clone_expression

from ...solvers.arrays import Floats
from .problem import ControlProblem
from .stepper import Stepper
from .user_functions import objects


class Horizon:
    """The model's `x[k, i]` are the scaled states after k steps."""

    def __init__(self, problem: ControlProblem, steps: int, varying: bool) -> None:
        """`varying` says whether the signals have a value for each step."""
        self._problem, self._steps, self._rows = problem, steps, steps if varying else 1
        m = self.model = pyo.ConcreteModel()
        m.x0 = pyo.Param(range(len(problem.states)), mutable=True, initialize=0.0)
        m.previous = pyo.Param(range(len(problem.ports.previous)), mutable=True, initialize=0.0)
        m.p = pyo.Param(range(self._rows), range(len(problem.ranges)), mutable=True, initialize=0.0)
        #: The cost, and the constraints' functions in their scales. `unroll` fills them in.
        self.cost: Any = 0.0
        self.excesses: list[Any] = []
        #: The cost without any terminal cost, and the last step's physical states, inputs and signals.
        self.stage_cost: Any = 0.0
        self.last: tuple[Any, ...] = ()
        #: As `Stepper` has them.
        self.inner_points: list[Any] = []

    def signals(self, step: int) -> Any:
        """Return the parameters that hold a step's signals."""
        return objects(self.model.p[step % self._rows, column] for column in range(len(self._problem.ranges)))

    def unroll(self, choose: Callable[[int, Any, Any], Any]) -> None:
        """`choose` gives a step's inputs from its number, its scaled observation and the previous inputs."""
        problem, m, controller_signals = self._problem, self.model, self._problem.ports
        states, measured = (
            controller_signals.states,
            len(controller_signals.references) + len(controller_signals.disturbances),
        )
        m.x = pyo.Var(range(1, self._steps + 1), range(len(states)))
        stepper, x, previous = Stepper(problem, m), objects(m.x0.values()), objects(m.previous.values())
        signals, costs, stage_costs = objects(m.p.values()).reshape(self._rows, -1), [], []
        center, scale = (
            controller_signals.observed.center[len(states) :],
            controller_signals.observed.scale[len(states) :],
        )
        scales = problem.scales.constraints.tolist()
        for step, following in enumerate(objects(m.x.values()).reshape(self._steps, -1)):
            p = signals[step % self._rows]
            others = (np.concatenate([previous, p[:measured]]) - center) / scale
            u = choose(step, np.concatenate([x, others]), previous)
            x, reached = following, stepper.add(x, u, p, following)
            parts = [problem.stage(reached, u, previous, p)]
            if step + 1 == problem.horizon:
                parts.append(problem.end(reached, u, p))
            costs += [part.cost for part in parts]
            stage_costs.append(parts[0].cost)
            rows = [excess for part in parts for _, excess in part.excesses]
            self.excesses += [excess / size for excess, size in zip(rows, scales, strict=False)]
            # Steps that shared an expression would be compiled as one huge formula, so the next gets a copy.
            previous = objects(map(clone_expression, u)) if problem.remembers else previous
        self.cost, self.stage_cost, self.last = sum(costs), sum(stage_costs), (reached, u, p)
        self.inner_points = stepper.inner_points

    def limit_rows(self) -> Iterator[tuple[int, Any]]:
        """After `unroll`, yield every step's scaled excesses, each with its place in `problem.limits`."""
        problem, limits, others = self._problem, self._problem.limits, iter(self.excesses)
        lower, upper = problem.ports.states.scaled(np.array([limits.lower, limits.upper])).tolist()
        for step, x in enumerate(objects(self.model.x.values()).reshape(self._steps, -1), 1):
            rows = [bound - state for bound, state in zip(lower, x, strict=True) if bound > -np.inf]
            rows += [state - bound for bound, state in zip(upper, x, strict=True) if bound < np.inf]
            count = len(limits.names) if step == problem.horizon else limits.n_path
            yield from enumerate([*rows, *islice(others, count - limits.n_bounds)])

    def data(self, starts: Floats) -> dict[str, Floats]:
        box = self._problem.start_box
        signals = (
            box.schedule(starts, self._steps).swapaxes(0, 1) if self._rows > 1 else starts[:, box.signals]
        )
        every = {
            "x0": self._problem.scales.states.scaled(starts[:, : box.n_states]),
            "previous": starts[:, box.n_states : box.signals.start],
            "p": signals.reshape(len(starts), -1),
        }
        return {name: rows for name, rows in every.items() if rows.size}
