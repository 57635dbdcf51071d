"""The statement of a control problem."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np
import pyomo.environ as pyo
from numpy.typing import ArrayLike

from ...compile.reading.contents import Contents
from ...compile.reading.nodes import NodeReader
from ...errors import ModelError
from ...solvers.arrays import Floats
from ..policy.frozen import FrozenDict, FrozenFields, frozen
from ..policy.signals import Bounds, ControllerSignals, Signals, previous_name, read_box
from . import user_functions
from .algebraic import AlgebraicSystem, NamedStates, residuals_of
from .declarations import (
    check_algebraic,
    check_names,
    check_positive,
    check_setpoint,
    check_track,
    check_units,
    is_positive_number,
    read_initial,
    read_profiles,
    read_values,
    usual_inputs,
)
from .from_casadi import read_casadi
from .from_pyomo import read_pyomo_dae
from .integrators import integrator_named
from .labels import Labels
from .limits import HardLimits
from .local_law import LocalLaw
from .named_formulas import SIGNAL_KINDS
from .noise import NoisyStartBox
from .roots import Roots
from .scaling import Probe, SignalScales
from .sensors import Sensors
from .starts import StartBox
from .user_functions import Named, objects

#: Each step becomes Pyomo expressions, so a longer horizon is refused before it fills the memory.
LONGEST_HORIZON = 10_000
# Steps × unknowns a step × states, which measures the cost of one scenario's derivatives.
_LARGE_PLANT = 30_000


class Published(NamedTuple):
    """Results from the literature, which the commands show beside a run's own.

    The `source` is the authors, as a table should name them. Each cost is a mean and each violation the
    largest, from the training starts or from the test starts.
    """

    source: str
    training_cost: float
    training_violation: float
    test_cost: float
    test_violation: float


class StageTerms(NamedTuple):
    """A cost, and the hard constraints as names with functions that must not be positive."""

    cost: Any
    excesses: list[tuple[str, Any]]


@dataclass(frozen=True, eq=False)
class ControlProblem(FrozenFields):
    """A plant with its costs and its limits, for which a controller is wanted.

    The aim is to minimise the mean over the starts of Σ stage_cost(x(k+1), u(k)) + terminal_cost(x(N)). Here
    x(k) holds the states after k steps, u(k) the inputs that are then applied, and N is the horizon. The hard
    bounds of the states, the hard constraints and the terminal set are the *limits*.

    If there are references, disturbances, parameters or noise, every function takes them as a last
    argument, p. Each of x, u and p gives its entries by name, as `x.level` or `x["level"]`.

    A problem keeps read-only copies of its dictionaries. `dataclasses.replace` makes a changed one.

    Args:
        states, inputs: Each name with its (lower, upper) bounds. None stands for no bound.
        dynamics: From (x, u) to each state's derivative, or its next value if the model is discrete.
            Write it, and the rest, with Pyomo's functions: `pyo.sqrt`, `pyo.exp`, `pyo.Expr_if`.
        stage_cost: From (x(k+1), u(k)) to the cost of one step.
        horizon: The number of steps, from 1 to 10,000.
        dt: The sampling time. Only a discrete model may leave it out.
        initial: The box of starts. A state that it leaves out starts anywhere within its bounds.
        integrator: "euler", "rk4", "radau" (implicit, order 3, for stiff plants) or "discrete".
        constraints: From (x(k+1), u(k)) to inequalities, by name or in a list.
        terminal_cost: From x(N) to a cost, which is added to the last stage cost.
        terminal_set: From x(N) to inequalities.
        terminal: "auto" is for a controller that runs for ever. "lqr" derives the terminal cost and set.
            With "none", the horizon is the whole episode.
        setpoint: Where some states should settle. By default, at the steady state of least cost.
        soft: States or constraints that may be broken, each with the weight on its squared excess.
            A name that is of both means the constraint, and the state's bounds stay hard.
        move_penalty, rate_limits: For some inputs, the weight on a squared move, and the largest move.
        initial_inputs: The range of the inputs before the first move. By default, their bounds.
        references, disturbances: Signals that the controller sees, each with its range.
        parameters: Uncertain constants that it does not see, each with its range.
        profiles: For references or disturbances that vary, a value for each step, or several such rows.
        noise: Signals that it does not see, each of which may take any value in its range at every step.
        measurements: From x to what the sensors read, by name. It is all that the controller sees of x.
        track: For some measurements, the reference or the number that each must reach with no lasting
            offset. Without `measurements`, it names states.
        algebraic: Variables that `equations` determine, each with its bounds. Functions read them from x.
        equations: From (x, u) to a list of equalities, one for each algebraic variable.
        units: For any state, input, measurement or other signal, the name of its unit, such as "m/s".
            Plots, reports and messages show it. It converts nothing, and is no part of a verdict's problem.
        time_unit: The name of the unit of `dt` and of the derivatives' time, likewise.
        published: Results from the literature, for comparison.

    Raises:
        ModelError: If a declaration is malformed or names something unknown, or if a function fails on
            Pyomo's expressions or returns the wrong thing.

    Example:
        >>> tank = ControlProblem(
        ...     states={"level": (0, 2)},
        ...     inputs={"inflow": (0, 1)},
        ...     dynamics=lambda x, u, p: {"level": u.inflow - p.leak * x.level},
        ...     stage_cost=lambda x, u, p: (x.level - 1) ** 2,
        ...     parameters={"leak": (0.3, 0.5)},
        ...     initial={"level": (0.5, 1.5)},
        ...     dt=0.5,
        ...     horizon=10,
        ...     units={"level": "m", "leak": "1/min"},
        ...     time_unit="min",
        ... )
        >>> tank.start_box.names
        ('level', 'leak')
        >>> tank.grid(2).tolist()
        [[0.5, 0.3], [0.5, 0.5], [1.5, 0.3], [1.5, 0.5]]
    """

    states: Mapping[str, Bounds]
    inputs: Mapping[str, Bounds]
    dynamics: Callable[..., Mapping[str, Any]]
    stage_cost: Callable[..., Any]
    _: KW_ONLY
    horizon: int
    dt: float | None = None
    integrator: str = "rk4"
    initial: Mapping[str, Bounds] | None = None
    constraints: Callable[..., Any] | None = None
    terminal_cost: Callable[..., Any] | None = None
    terminal_set: Callable[..., Any] | None = None
    terminal: Literal["auto", "lqr", "none"] | LocalLaw | None = "auto"
    setpoint: Mapping[str, float] = field(default_factory=dict)
    soft: Mapping[str, float] = field(default_factory=dict)
    move_penalty: Mapping[str, float] = field(default_factory=dict)
    rate_limits: Mapping[str, float] = field(default_factory=dict)
    initial_inputs: Mapping[str, Bounds] = field(default_factory=dict)
    references: Mapping[str, Any] = field(default_factory=dict)
    disturbances: Mapping[str, Any] = field(default_factory=dict)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    profiles: Mapping[str, ArrayLike] = field(default_factory=dict)
    noise: Mapping[str, Any] = field(default_factory=dict)
    measurements: Callable[..., Mapping[str, Any]] | None = None
    track: Mapping[str, str | float] = field(default_factory=dict)
    algebraic: Mapping[str, Bounds] = field(default_factory=dict)
    equations: Callable[..., Any] | None = None
    units: Mapping[str, str] = field(default_factory=dict)
    time_unit: str | None = None
    published: Published | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        integrator = integrator_named(self.integrator)
        if not isinstance(self.horizon, Integral) or not 1 <= self.horizon <= LONGEST_HORIZON:
            raise ModelError(
                f"horizon must be a whole number of steps from 1 to {LONGEST_HORIZON:,}, not {self.horizon!r}"
            )
        if (self.dt is not None or integrator.continuous) and not is_positive_number(self.dt):
            raise ModelError(f"dt must be a positive number, not {self.dt!r}")
        if self.terminal not in (None, "auto", "lqr", "none") and not isinstance(self.terminal, LocalLaw):
            raise ModelError(f'terminal must be "auto", "lqr" or "none", not {self.terminal!r}')
        read_box(self.states, "states")
        read_box(self.inputs, "inputs")
        check_names(self.initial or {}, "initial", self.states, "a state")
        check_setpoint(self.setpoint, self.states)
        check_names(self.initial_inputs, "initial_inputs", self.inputs, "an input")
        check_positive(self.move_penalty, "move_penalty", self.inputs, "an input")
        check_positive(self.rate_limits, "rate_limits", self.inputs, "an input")
        check_algebraic(self.algebraic, self.equations, self.states)
        check_positive(self.soft, "soft", [*self.states, *self._constraint_names], "a state or a constraint")
        named = [*self.states, *self.inputs, *self.algebraic, *self.ranges, *self.measured_names]
        check_units(self.units, self.time_unit, dict.fromkeys(named))
        # Reading these checks the starts and the profiles, and then the user's functions.
        _ = self.start_box, self.ports
        check_track(self.track, self.measured_names, self.references)

    @classmethod
    def from_pyomo(cls, model: Any, *, inputs: Any, time: Any = None, **declarations: Any) -> ControlProblem:
        """Take the states, bounds, equations and path constraints from a `pyomo.dae` model.

        Each is named as in the model, without the index of time. The model is not changed.

        Args:
            model: A Pyomo model with a `ContinuousSet` of times, which may be discretised already.
            inputs: The variables that the controller sets, or their names. A dictionary gives other bounds.
            time: The model's `ContinuousSet` of times, if it has several.
            declarations: The constructor's other arguments, such as `stage_cost`, `dt` and `horizon`.

        Returns:
            A problem whose algebraic variables are the model's other free variables and its derivatives.

        Raises:
            ModelError: If the equations do not determine those variables, change with time, or have delays or
                derivatives of a higher order.
        """
        return cls(**read_pyomo_dae(model, inputs, time, declarations))

    @classmethod
    def from_casadi(
        cls, function: Any, *, signals: Sequence[str] | None = None, **declarations: Any
    ) -> ControlProblem:
        """Take the dynamics from a CasADi function of the vectors x, u, any algebraic z and any signals p.

        Args:
            function: An `SX` or `MX` function. It returns the states' rates and, if there is a z, residuals
                that must be zero.
            signals: The names of the entries of p. By default, all that the problem declares.
            declarations: The constructor's other arguments. They name the vectors' entries, in order.

        Returns:
            A problem that holds the function's formulas, and needs CasADi's objects no longer.

        Raises:
            ModelError: If the function's sizes do not fit the declarations, or if it is not a plain formula
                of operations that graphopt can differentiate.
        """
        return cls(**read_casadi(function, signals, declarations))

    @cached_property
    def ranges(self) -> dict[str, tuple[float, float, float]]:
        """The least, nominal and greatest value of each signal, in the order of p."""
        found: dict[str, tuple[float, float, float]] = {}
        for kind in SIGNAL_KINDS:
            for name, (low, median, high) in read_values(getattr(self, kind), kind).items():
                if name in found:
                    raise ModelError(f"{name!r} is declared in {kind}, and as another kind of signal too")
                found[name] = low, (low + high) / 2 if kind == "noise" else median, high
        return FrozenDict(found)

    @property
    def _signal_sides(self) -> Floats:
        """A row of (lower, upper) for each signal."""
        return np.reshape([(low, high) for low, _, high in self.ranges.values()], (-1, 2))

    @cached_property
    def _constraint_names(self) -> list[str]:
        _model, x, u, p = self.symbols()
        return list(dict(self._constraints(x, u, p)))

    @cached_property
    def _soft_states(self) -> frozenset[str]:
        """The states whose bounds may be broken. A constraint of the same name takes precedence."""
        return frozenset(self.states).intersection(self.soft).difference(self._constraint_names)

    @property
    def sampling_time(self) -> float | None:
        """`dt` as a float. A discrete model need not state one."""
        return None if self.dt is None else float(self.dt)

    @cached_property
    def labels(self) -> Labels:
        """The writer of names and values with their `units`.

        :meta private:
        """
        previous = {previous_name(name): self.units[name] for name in self.inputs if name in self.units}
        return Labels(FrozenDict({**previous, **self.units}), self.time_unit)

    def declared_limits(self) -> list[Any]:
        """Return the states' hard bounds, and the inputs' bounds and rate limits, as plain data.

        :meta private:
        """
        hard = {**self.states, **dict.fromkeys(self._soft_states)}
        rates = [float(self.rate_limits.get(name, np.inf)) for name in self.inputs]
        return [list(self.inputs), read_box(hard, "states"), read_box(self.inputs, "inputs"), rates]

    @cached_property
    def initial_box(self) -> tuple[Floats, Floats]:
        """The least and the greatest start of each state, as two arrays."""
        lower, upper = read_initial(self.states, self.initial or {}, "initial", self._soft_states)
        return frozen(lower), frozen(upper)

    def symbols(self) -> tuple[Any, Any, Any, Any]:
        """Return a new Pyomo model, and its variables x, u and p for the states, inputs and signals.

        The unknowns of `algebraic_system` follow the states in x.

        :meta private:
        """
        return self._symbols(self.algebraic_system.unknowns)

    def _symbols(self, algebraic: Iterable[str]) -> tuple[Any, Any, Any, Any]:
        model = pyo.ConcreteModel()
        model.x, model.u = pyo.Var([*self.states, *algebraic]), pyo.Var(list(self.inputs))
        model.p = pyo.Var(list(self.ranges))
        return model, objects(model.x.values()), objects(model.u.values()), objects(model.p.values())

    def stated_equations(self) -> tuple[Any, list[Any]]:
        """Return a model as from `symbols`, with every algebraic variable, and the equations' residuals.

        :meta private:
        """
        model, x, u, p = self._symbols(self.algebraic)
        if self.equations is None:
            return model, []
        by_name = dict(zip(self.algebraic, x[len(self.states) :], strict=True))
        named = NamedStates(self.states, x[: len(self.states)], list(by_name), by_name.__getitem__)
        return model, residuals_of(self._call_on("equations", named, u, p))

    @cached_property
    def algebraic_system(self) -> AlgebraicSystem:
        """The algebraic equations, sorted, and solved by a formula where there is one.

        :meta private:
        """
        model, residuals = self.stated_equations()
        x, u, p = (objects(variable.values()) for variable in (model.x, model.u, model.p))
        return AlgebraicSystem(self.algebraic, residuals, x[: len(self.states)], x[len(self.states) :], u, p)

    @cached_property
    def roots(self) -> Roots:
        """The usual values and the scales of the unknowns of `algebraic_system`, if it has any.

        :meta private:
        """
        inputs = read_box(usual_inputs(Signals.of_inputs(self.inputs)), "inputs")
        lower, upper = np.hstack([self.initial_box, inputs, self._signal_sides.T])
        return Roots(self.algebraic_system, lower, upper, len(self.states), len(self.inputs))

    @cached_property
    def scales(self) -> SignalScales:
        """The sizes of the states, the inputs and the cost. Finding them also checks the user's functions."""
        lower, upper = self.initial_box
        states, inputs = Signals.of_states(self.states, self.initial or {}), Signals.of_inputs(self.inputs)
        return Probe(self._compiled_for_probing(), self.horizon).scales(states, inputs, upper - lower)

    def _compiled_for_probing(self) -> Callable[[Floats, Floats], Floats]:
        """Return the dynamics, costs and constraints at the nominal signals, as `Probe` takes them."""
        model, x, u, p = self.symbols()
        rates = self.rates(x, u, p)
        steps = rates * self.dt if integrator_named(self.integrator).continuous else rates - x[: len(rates)]
        # An error message calls each row by its key.
        rows = {
            f"dynamics of {name}": self.horizon * step for name, step in zip(self.states, steps, strict=True)
        }
        stage, end = self.stage(x, u, u, p), self.end(x, u, p)
        rows |= {"stage_cost": self._stage_cost(x, u, p), "terminal_cost": end.cost}
        for number, (name, excess) in enumerate(stage.excesses + end.excesses, 1):
            rows[f"constraint {name} (row {number})"] = excess
        model.functions = pyo.Objective(list(rows), rule=lambda _, name: rows[name])
        source = NodeReader([Contents(model)], describe=lambda row: str(row.index())).read().source
        source.check_numbers()
        compiled = source.arrays.settled().model
        nominal = np.array([value for _, value, _ in self.ranges.values()])

        def evaluate(x: Floats, u: Floats) -> Floats:
            columns = np.vstack([x, u, np.repeat(nominal[:, None], x.shape[1], 1)])
            if self.algebraic_system.unknowns:
                columns = np.insert(columns, [len(x)], self.roots.solve(columns), axis=0)
            return compiled.values(np.ascontiguousarray(columns))[:-1]

        return evaluate

    @cached_property
    def ports(self) -> ControllerSignals:
        """The signals that a law reads and sets if it sees the states. A controller has `sensed_ports`."""
        references, disturbances = (
            Signals.of_ranges({name: self.ranges[name][::2] for name in names})
            for names in (self.references, self.disturbances)
        )
        rates = np.array([self.rate_limits.get(name, np.inf) for name in self.inputs], float)
        usual = np.mean(self._initial_input_box, axis=0) if self.remembers else None
        return ControllerSignals(
            self.scales.states, self.scales.inputs, references, disturbances, self.remembers, rates, usual
        )

    @cached_property
    def sensed_ports(self) -> ControllerSignals:
        """What a controller reads and sets: `ports`, with any measurements in place of the states."""
        if self.measurements is None:
            return self.ports
        return replace(self.ports, states=self.sensors.signals(self.scales.states, self._signal_sides))

    @cached_property
    def sensors(self) -> Sensors:
        """The measurements, or else the states, as a function of numbers.

        :meta private:
        """
        model, x, _, p = self.symbols()
        return Sensors(model, self.measured(x[: len(self.states)], p))

    @property
    def n_seen_signals(self) -> int:
        """The number of references and disturbances, which come first among the signals."""
        return len(self.references) + len(self.disturbances)

    @cached_property
    def measured_names(self) -> tuple[str, ...]:
        """The names of the measurements, or else of the states."""
        _model, x, _, p = self.symbols()
        return tuple(self.measured(x, p))

    @property
    def needs_observer(self) -> bool:
        """Whether a controller must work out the states, or the cause of an offset, from what it has seen."""
        return self.measurements is not None or bool(self.track)

    @property
    def varies(self) -> bool:
        """Whether some signal changes from step to step."""
        return bool(self.profiles or self.noise)

    @property
    def remembers(self) -> bool:
        """Whether the last inputs matter to the next."""
        return bool(self.move_penalty or self.rate_limits)

    @cached_property
    def limits(self) -> HardLimits:
        """The hard limits. Their `names` and `scales` are in the order of `Trajectories.excesses`."""
        _, x, u, p = self.symbols()
        path = [name for name, _ in self.stage(x, u, u, p).excesses]
        terminal = [name for name, _ in self.end(x, u, p).excesses]
        soft = [name in self._soft_states for name in self.states]
        return HardLimits.of(self.scales.states, soft, path, terminal, self.scales.constraints)

    @property
    def _initial_input_box(self) -> tuple[Floats, Floats]:
        initial = usual_inputs(self.scales.inputs) | dict(self.initial_inputs)
        return read_initial(self.inputs, initial, "initial_inputs")

    @cached_property
    def start_box(self) -> StartBox:
        """The range of the starts. Its `names`, `lower`, `upper` and `nominal` describe their columns."""
        check_names(
            self.profiles, "profiles", [*self.references, *self.disturbances], "a reference or a disturbance"
        )
        profiles = read_profiles(self.profiles, self.ranges, self.horizon)
        names, sides = list(self.states), [self.initial_box]
        if self.remembers:
            names += map(previous_name, self.inputs)
            sides.append(self._initial_input_box)
        # Each column is (least, nominal, greatest).
        columns = [(low, (low + high) / 2, high) for low, high in np.hstack(sides).T]
        signals = slice(len(columns), len(columns) + len(self.ranges))
        for name, (low, usual, high) in self.ranges.items():
            varies_in_time = name in self.profiles or name in self.noise
            names.append(name)
            columns.append((usual, usual, usual) if varies_in_time else (low, usual, high))
        if len(profiles) > 1:
            names.append("profile")
            columns.append((0, 0, len(profiles) - 1))
        lower, nominal, upper = np.array(columns).T
        profiled = np.array([list(self.ranges).index(name) for name in self.profiles], int)
        parts = tuple(names), lower, upper, nominal, len(self.states), signals, profiles, profiled
        if not self.noise:
            return StartBox(*parts, labels=self.labels)
        return NoisyStartBox(*parts, noise=self._signal_sides[-len(self.noise) :], labels=self.labels)

    def grid(self, points: int) -> Floats:
        """Return starts at evenly spaced values of each state, and of all else in `start_box.names`.

        Args:
            points: The number of values in each column that has a range.

        Returns:
            A row for each start.

        Raises:
            ModelError: For fewer than 2 points, or more than 1,000,000 starts.
        """
        return self.start_box.grid(points)

    def sample(self, count: int, seed: int = 0) -> Floats:
        """Return a low-discrepancy (Sobol) sample of the starts.

        Args:
            count: The number of starts.
            seed: Chooses the scrambling of the sequence.

        Returns:
            A row for each start, with the columns `start_box.names`.

        Raises:
            ModelError: Unless the count is from 1 to 1,000,000.
        """
        return self.start_box.sample(count, seed)

    @property
    def n_unknowns(self) -> int:
        """The number of variables that one step determines."""
        integrator = integrator_named(self.integrator)
        n_roots = len(self.algebraic_system.unknowns) * integrator.n_points
        return len(self.states) * (1 + integrator.n_inner_stages) + n_roots

    @property
    def is_large(self) -> bool:
        """Whether a scenario is so costly that fewer of them are used by default."""
        return self.horizon * self.n_unknowns * len(self.states) > _LARGE_PLANT

    def training_starts(self) -> Floats:
        """Return a grid of 81 to 243 starts, or in more than five dimensions a Sobol sample."""
        return self.start_box.default(self.is_large, finer=False)

    def test_starts(self) -> Floats:
        """Return the training grid with one more point in each dimension, or another, larger sample."""
        return self.start_box.default(self.is_large, finer=True)

    def covering(self, starts: Floats) -> ControlProblem:
        """Return this problem, with its initial box widened to hold the states in these rows of starts."""
        (low, high), x = self.initial_box, starts[:, : len(self.states)]
        lower, upper = np.minimum(low, x.min(axis=0)), np.maximum(high, x.max(axis=0))
        if (lower == low).all() and (upper == high).all():
            return self
        return replace(self, initial=dict(zip(self.states, zip(lower, upper, strict=True), strict=True)))

    def rates(self, x: Any, u: Any, p: Any) -> Any:
        """Return what `dynamics` gives for arrays of expressions, as an array in the states' order."""
        return user_functions.rates(self._call("dynamics", x, u, p), self.states)

    def measured(self, x: Any, p: Any) -> dict[str, Any]:
        """Return what the controller sees of the states x under the signals p, as expressions by name."""
        if self.measurements is None:
            return dict(zip(self.states, x, strict=False))
        return user_functions.measured(self._call("measurements", x[: len(self.states)], None, p))

    def stage(self, x: Any, u: Any, previous: Any, p: Any) -> StageTerms:
        """Return one step's cost and hard constraints, as Pyomo expressions.

        Args:
            x: The states that the step leads to. Like the others, it is an array in the order of declaration.
            u: The step's inputs.
            previous: The inputs of the step before, for the move penalties.
            p: The signals, in the order of `ranges`.

        Returns:
            The `cost`, with all penalties, and the `excesses`, which are names with expressions that must
            not be positive.
        """
        terms = [self._stage_cost(x, u, p)]
        for index, name in enumerate(self.inputs):
            if name in self.move_penalty:
                terms.append(self.move_penalty[name] * (u[index] - previous[index]) ** 2)
        rows = self._constraints(x, u, p)
        hard = [(name, excess) for name, excess in rows if name not in self.soft]
        soft = [(name, excess) for name, excess in rows if name in self.soft] + self._soft_bounds(x)
        terms += [self.soft[name] * pyo.Expr_if(excess >= 0, excess, 0) ** 2 for name, excess in soft]
        return StageTerms(sum(terms[1:], terms[0]), hard)

    def _soft_bounds(self, x: Any) -> list[tuple[str, Any]]:
        """Return each soft state's name with its excess over each finite bound."""
        rows = []
        for name, value, lower, upper in zip(self.states, x, *read_box(self.states, "states"), strict=False):
            if name in self._soft_states:
                sides = (float(lower), -1), (float(upper), 1)
                rows += [(name, sign * (value - bound)) for bound, sign in sides if math.isfinite(bound)]
        return rows

    def end(self, x: Any, u: Any, p: Any) -> StageTerms:
        """Return the terminal cost and set as `stage` does, for the last states, inputs and signals."""
        named, cost, excesses = self.algebraic_system.named(self.states, x, u, p), 0.0, []
        if self.terminal_cost is not None:
            cost = user_functions.scalar(self._call_on("terminal_cost", named, None, p), "terminal_cost")
        if self.terminal_set is not None:
            excesses = user_functions.excesses(self._call_on("terminal_set", named, None, p), "terminal_set")
        if isinstance(law := self.terminal, LocalLaw):
            state = np.concatenate([x[: len(self.states)], u if self.remembers else []])
            cost = law.cost(state, p)
            if law.imposed:
                excesses.append(("of the local law", law.distance(state, p) - law.level))
        return StageTerms(cost, excesses)

    def _stage_cost(self, x: Any, u: Any, p: Any) -> Any:
        return user_functions.scalar(self._call("stage_cost", x, u, p), "stage_cost")

    def _constraints(self, x: Any, u: Any, p: Any) -> list[tuple[str, Any]]:
        stated = [] if self.constraints is None else self._call("constraints", x, u, p)
        bounds = self.algebraic_system.excesses(self.states, x, u, p)
        return user_functions.excesses(stated, "constraints") + bounds

    def _call(self, function: str, x: Any, u: Any, p: Any) -> Any:
        """Call the user's function of this name on arrays. It takes no inputs if u is None."""
        return self._call_on(function, self.algebraic_system.named(self.states, x, u, p), u, p)

    def _call_on(self, function: str, x: Named, u: Any, p: Any) -> Any:
        arguments = {"x": x}
        if u is not None:
            arguments["u"] = Named(self.inputs, u)
        if self.ranges:
            arguments["p"] = Named(self.ranges, p)
        return user_functions.call(function, getattr(self, function), arguments)


def has_uncertain_parameters(problem: ControlProblem) -> bool:
    """Return whether some constant that the controller does not see has a range."""
    return any(problem.ranges[name][0] < problem.ranges[name][2] for name in problem.parameters)
