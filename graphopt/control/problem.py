"""The statement of a control problem."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np
import pyomo.environ as pyo
from numpy.typing import ArrayLike
from pyomo.core.expr.numeric_expr import NumericValue
from scipy.stats import qmc

from ..compile.nodes import read_nodes
from ..compile.read import Contents
from ..errors import ModelError
from ..solvers.arrays import Floats
from .scaling import Probe, Scales
from .signals import Bounds, Signals, read_box

INTEGRATORS = ("euler", "rk4", "radau", "discrete")
MOST_STARTS, LONGEST_HORIZON = 1_000_000, 10_000
_USUAL_STARTS, _LARGEST_DEFAULT_GRID, _SAMPLED_STARTS = 81, 243, 128


class Published(NamedTuple):
    """Results from the literature, which reports show beside a run's own."""

    source: str
    training_cost: float
    training_violation: float
    test_cost: float
    test_violation: float


class Named:
    """States or inputs as a user's function sees them: `x.level`, `x["level"]`, or unpacked in order."""

    def __init__(self, names: tuple[str, ...], values: Any) -> None:
        vars(self).update(zip(names, values, strict=True))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name!r} is not one of {', '.join(vars(self))}")

    def __getitem__(self, key: str | int) -> Any:
        return getattr(self, key) if isinstance(key, str) else list(self)[key]

    def __len__(self) -> int:
        return len(vars(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self).values())


@dataclass(frozen=True, eq=False)
class ControlProblem:
    """Minimise the mean over starts of Σ stage_cost(x(k+1), u(k)) + terminal_cost(x(N)), within the bounds.

    Args:
        states, inputs: Each name with its (lower, upper) bounds.
        dynamics: From (x, u) to each state's derivative, or its next value if the model is discrete.
            Write it, and the costs, with Pyomo's functions: `pyo.sqrt`, `pyo.exp`, `pyo.Expr_if`.
        initial: The box of starts. A state that it leaves out starts anywhere within its bounds.
        integrator: "euler", "rk4", "radau" (implicit, order 3, for stiff plants) or "discrete".
    """

    states: Mapping[str, Bounds]
    inputs: Mapping[str, Bounds]
    dynamics: Callable[[Any, Any], Mapping[str, Any]]
    stage_cost: Callable[[Any, Any], Any]
    _: KW_ONLY
    horizon: int
    dt: float | None = None
    integrator: Literal["euler", "rk4", "radau", "discrete"] = "rk4"
    initial: Mapping[str, Bounds] | None = None
    terminal_cost: Callable[[Any], Any] | None = None
    published: Published | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.integrator not in INTEGRATORS:
            raise ModelError(f"integrator must be one of {INTEGRATORS}, not {self.integrator!r}")
        if not isinstance(self.horizon, Integral) or not 1 <= self.horizon <= LONGEST_HORIZON:
            raise ModelError(
                f"horizon must be a whole number of steps from 1 to {LONGEST_HORIZON:,}, not {self.horizon!r}"
            )
        if (self.dt is not None or self.integrator != "discrete") and not (
            isinstance(self.dt, Real) and 0 < float(self.dt) < math.inf
        ):
            raise ModelError(f"dt must be a positive number, not {self.dt!r}")
        _ = self.scales

    @cached_property
    def scales(self) -> Scales:
        """The sizes of the states, the inputs and the cost. Finding them also checks the user's functions."""
        lower, upper = self.initial_box
        states, inputs = Signals.of_states(self.states, self.initial or {}), Signals.of_inputs(self.inputs)
        model = pyo.ConcreteModel()
        model.x, model.u = pyo.Var(states.names), pyo.Var(inputs.names)
        x, u = objects(model.x.values()), objects(model.u.values())
        steps = self.rates(x, u) - x if self.integrator == "discrete" else self.rates(x, u) * self.dt
        functions = {
            f"dynamics of {name}": self.horizon * step for name, step in zip(self.states, steps, strict=True)
        }
        functions |= {"stage_cost": self.cost(x, u), "terminal_cost": self.final_cost(x)}
        model.functions = pyo.Objective(list(functions), rule=lambda _, name: functions[name])
        source = read_nodes([Contents.of(model)], [], None, lambda row: str(row.index())).source
        source.check_numbers()
        compiled = source.table.model()
        probe = Probe(
            lambda *signals: compiled.values(np.ascontiguousarray(np.vstack(signals)))[:-1], self.horizon
        )
        return probe.scales(states, inputs, upper - lower)

    @cached_property
    def initial_box(self) -> tuple[Floats, Floats]:
        lower, upper = read_box(self.states, "states")
        for name in set(self.initial or {}) - set(self.states):
            raise ModelError(
                f"initial names {name!r}, which is not a state. The states are {', '.join(self.states)}"
            )
        low, high = read_box({**self.states, **(self.initial or {})}, "initial")
        for name, *sides in zip(self.states, lower, low, high, upper, strict=True):
            if not math.isfinite(sides[2] - sides[1]):
                raise ModelError(f"The state {name} needs a finite range of starts: give it one in `initial`")
            if sides != sorted(sides):
                raise ModelError(
                    f"The starts of {name}, {sides[1]:g} to {sides[2]:g}, reach outside its bounds"
                )
        return low, high

    def grid(self, points: int) -> Floats:
        """Starts at evenly spaced values of each state, as (starts, states)."""
        lower, upper = self.initial_box
        if points < 2 or points ** int((lower < upper).sum()) > MOST_STARTS:
            raise ModelError(
                f"A grid needs at least 2 points a state and at most {MOST_STARTS:,} in all, "
                f"so it cannot have {points} a state"
            )
        return np.array(list(itertools.product(*map(np.unique, np.linspace(lower, upper, points).T))))

    def training_starts(self) -> Floats:
        """A grid of about 100 starts, or with more than five states a Sobol sample."""
        return self._default_starts(finer=False)

    def test_starts(self) -> Floats:
        """The grid with one more point for each state, or another, larger sample."""
        return self._default_starts(finer=True)

    def _default_starts(self, finer: bool) -> Floats:
        lower, upper = self.initial_box
        dimension = max(1, int((lower < upper).sum()))
        points = max(3, math.ceil(_USUAL_STARTS ** (1 / dimension) - 1e-9))
        if points**dimension <= _LARGEST_DEFAULT_GRID:
            return self.grid(points + finer)
        return lower + (upper - lower) * qmc.Sobol(len(lower), seed=int(finer)).random(
            _SAMPLED_STARTS << finer
        )

    def check_starts(self, starts: ArrayLike) -> Floats:
        try:
            array = np.atleast_2d(np.array(starts, float))
        except (TypeError, ValueError) as error:
            raise ModelError(f"starts is not an array of numbers: {error}") from None
        if array.ndim != 2 or array.shape[1] != len(self.states) or not 0 < len(array) <= MOST_STARTS:
            raise ModelError(
                f"starts needs 1 to {MOST_STARTS:,} rows and a column for each of {', '.join(self.states)}, "
                f"and has the shape {array.shape}"
            )
        for row, _ in np.argwhere(~np.isfinite(array))[:1]:
            raise ModelError(f"Start {row} is not finite: {array[row].tolist()}")
        return array

    def covering(self, starts: Floats) -> "ControlProblem":
        """This problem, with its initial box widened to hold these starts."""
        low, high = self.initial_box
        lower, upper = np.minimum(low, starts.min(axis=0)), np.maximum(high, starts.max(axis=0))
        if (lower == low).all() and (upper == high).all():
            return self
        return replace(self, initial=dict(zip(self.states, zip(lower, upper, strict=True), strict=True)))

    def rates(self, x: Any, u: Any) -> Any:
        """What `dynamics` gives, as an array of expressions in the states' order."""
        result = self._call("dynamics", x, u)
        if not isinstance(result, Mapping):
            raise ModelError(
                f"dynamics must return a dictionary with the keys {', '.join(self.states)}, "
                f"not {type(result).__name__}"
            )
        if missing := [name for name in self.states if name not in result]:
            raise ModelError(
                f"dynamics omits the state {', '.join(missing)}: it returns {', '.join(map(str, result))}"
            )
        if extra := [str(name) for name in result if name not in self.states]:
            raise ModelError(
                f"dynamics returns {', '.join(extra)}, which is not among the states {', '.join(self.states)}"
            )
        return objects([_scalar(result[name], f"dynamics, for {name},") for name in self.states])

    def cost(self, x: Any, u: Any) -> Any:
        return _scalar(self._call("stage_cost", x, u), "stage_cost")

    def final_cost(self, x: Any) -> Any:
        return 0.0 if self.terminal_cost is None else _scalar(self._call("terminal_cost", x), "terminal_cost")

    def _call(self, function: str, *signals: Any) -> Any:
        arguments = map(Named, (tuple(self.states), tuple(self.inputs)), signals)
        try:
            return getattr(self, function)(*arguments)
        except Exception as error:
            symbolic = any(word in str(error) for word in ("Pyomo", "ufunc"))
            advice = (
                " Use pyo.sqrt, pyo.exp and pyo.Expr_if in place of math, NumPy, if, min and max." * symbolic
            )
            first_line = str(error).strip().partition("\n")[0]
            raise ModelError(f"{function} raised {type(error).__name__}: {first_line}{advice}") from error


def objects(items: Any) -> Any:
    """Expressions as a NumPy array, so that one formula serves them and numbers alike."""
    return np.fromiter(items, object)


def _scalar(value: Any, what: str) -> Any:
    if not isinstance(value, Real | NumericValue):
        raise ModelError(f"{what} must give a number or a Pyomo expression, not {type(value).__name__}")
    return value
