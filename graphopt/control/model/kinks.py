"""Rounds the kinks of a stage cost, for training.

`abs`, `minimum` and `maximum` have no curvature, so they tell a Newton step nothing about where their optimum
lies, and leave the plant with no local law. Each is replaced by a hyperbola that differs only near the kink.
"""

from contextlib import suppress
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.expr import AbsExpression, ExpressionReplacementVisitor, replace_expressions
from pyomo.core.expr.numeric_expr import MaxExpression, MinExpression

from .planning import variant
from .problem import ControlProblem
from .user_functions import Named

# An argument's usual size is its median over so many starts, each with random inputs.
_SAMPLES = 32
# A kink is rounded over this share of its argument's usual size.
_ROUNDED_SHARE = 0.01


@lru_cache(maxsize=8)
def rounded(problem: ControlProblem) -> ControlProblem:
    """Return the problem with a smooth stage cost, or the problem itself if that has no kink."""
    if problem.algebraic:
        return problem
    model, x, u, p = problem.symbols()
    arguments = [Named(problem.states, x), Named(problem.inputs, u)]
    if problem.ranges:
        arguments.append(Named(problem.ranges, p))
    variables, inputs, box = [*x, *u, *p], problem.scales.inputs, problem.start_box
    starts, scaled = problem.sample(_SAMPLES), np.random.default_rng(0).uniform(-1, 1, (_SAMPLES, len(u)))
    moves = np.clip(inputs.physical(scaled), inputs.lower, inputs.upper)
    rounding = _Rounding(variables, np.hstack([starts[:, : len(x)], moves, starts[:, box.signals]]))
    cost = rounding.walk_expression(problem.stage_cost(*arguments))
    if not rounding.count:
        return problem

    def stage_cost(*arguments: Named, _owner: Any = model) -> Any:
        """Return the rounded cost. `_owner` keeps the model alive for as long as its variables are used."""
        values = (value for argument in arguments for value in argument)
        return replace_expressions(cost, dict(zip(map(id, variables), values, strict=True)))

    return variant(problem, stage_cost=stage_cost)


class _Rounding(ExpressionReplacementVisitor):  # type: ignore[misc]
    """Rebuilds an expression with √(a² + r²) in place of each |a|, for a small radius r."""

    def __init__(self, variables: list[Any], samples: Any) -> None:
        """Each row of `samples` has a usual value for each variable."""
        super().__init__()
        self._variables, self._samples = variables, samples.tolist()
        #: The number of kinks that were found.
        self.count = 0

    def exitNode(self, node: Any, data: Any) -> Any:
        node = super().exitNode(node, data)
        if isinstance(node, AbsExpression):
            return self._size(node.arg(0))
        if isinstance(node, MinExpression | MaxExpression):
            # max(a, b) is (a + b + |a − b|) / 2, and min(a, b) has the other sign.
            side = 1 if isinstance(node, MaxExpression) else -1
            return reduce(lambda a, b: (a + b + side * self._size(a - b)) / 2, node.args)
        return node

    def _size(self, argument: Any) -> Any:
        """Return what stands for `abs(argument)`."""
        sizes = [0.0]
        for row in self._samples:
            for variable, value in zip(self._variables, row, strict=True):
                variable.set_value(value)
            with suppress(ArithmeticError, ValueError):
                sizes.append(abs(argument()))
        if not (radius := _ROUNDED_SHARE * float(np.median(sizes))) > 0:
            return abs(argument)
        self.count += 1
        return pyo.sqrt(argument**2 + radius**2)
