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
    """Builds a Pyomo `model` of one run. `unroll` adds its steps, and `data` gives its parameters' values.

    The parameters are the scaled first states `x0[i]`, the `previous[i]` inputs and the signals `p[k, i]`.
    The variables `x[k, i]` are the scaled states after k steps.
    """

    def __init__(self, problem: ControlProblem, steps: int, varying: bool) -> None:
        """`varying` says whether the signals have a value for each step, or one for all."""
        self._problem, self._steps = problem, steps
        self._n_signal_rows = steps if varying else 1
        m = self.model = pyo.ConcreteModel()
        m.x0 = pyo.Param(range(len(problem.states)), mutable=True, initialize=0.0)
        m.previous = pyo.Param(range(len(problem.ports.previous)), mutable=True, initialize=0.0)
        m.p = pyo.Param(range(self._n_signal_rows), range(len(problem.ranges)), mutable=True, initialize=0.0)
        #: The cost, and the constraints' functions in their scales. `unroll` fills them in.
        self.cost: Any = 0.0
        self.excesses: list[Any] = []
        #: The cost without any terminal cost, and the last step's physical states, inputs and signals.
        self.stage_cost: Any = 0.0
        self.last: tuple[Any, ...] = ()
        #: The scaled states inside the steps at which the dynamics are evaluated.
        self.inner_points: list[Any] = []

    def signals(self, step: int) -> Any:
        """Return the parameters that hold a step's signals."""
        row = step % self._n_signal_rows
        return objects(self.model.p[row, column] for column in range(len(self._problem.ranges)))

    def unroll(self, choose: Callable[[int, Any, Any], Any]) -> None:
        """Add the steps to the model, and collect their costs and constraints.

        Args:
            choose: Gives a step's inputs from its number, its scaled observation and the previous inputs.
        """
        problem, m = self._problem, self.model
        n_states, observed = len(problem.states), problem.ports.observed
        m.x = pyo.Var(range(1, self._steps + 1), range(n_states))
        stepper, x, previous = Stepper(problem, m), objects(m.x0.values()), objects(m.previous.values())
        center, scale = observed.center[n_states:], observed.scale[n_states:]
        scales = problem.scales.constraints.tolist()
        costs, stage_costs = [], []
        for step, following in enumerate(objects(m.x.values()).reshape(self._steps, -1)):
            p = self.signals(step)
            others = (np.concatenate([previous, p[: problem.n_seen_signals]]) - center) / scale
            u = choose(step, np.concatenate([x, others]), previous)
            reached = stepper.add(x, u, p, following)
            x = following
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
        """Return the values of the model's parameters, with a row for each start, for `add_scenarios`."""
        box = self._problem.start_box
        if self._n_signal_rows > 1:
            signals = box.schedule(starts, self._steps).swapaxes(0, 1)
        else:
            signals = starts[:, box.signals]
        every = {
            "x0": self._problem.scales.states.scaled(starts[:, : box.n_states]),
            "previous": starts[:, box.n_states : box.signals.start],
            "p": signals.reshape(len(starts), -1),
        }
        return {name: rows for name, rows in every.items() if rows.size}
