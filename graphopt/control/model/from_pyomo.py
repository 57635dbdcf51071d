"""Reads a plant from a `pyomo.dae` model, as the equations that it has at one point in time.

Each derivative becomes an algebraic variable, so an equation need not be solved for it.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pyomo.environ as pyo
from pyomo.common.collections import ComponentMap
from pyomo.common.log import LoggingIntercept
from pyomo.dae import ContinuousSet, DerivativeVar

from ...compile.expressions.formulas import Formulas
from ...compile.expressions.trace import Unsupported, trace
from ...errors import ModelError
from .named_formulas import NamedFormulas, signal_names
from .user_functions import by_name

# The ends of the names of the constraints that a discretisation adds.
_DISCRETISATION = "_disc_eq", "_cont_eq"
# Equations are often skipped at the first time, and two more are needed to see whether they change.
_LEAST_POINTS = 3
_GIVE_MORE_POINTS = f"Give the set of times at least {_LEAST_POINTS} points, with initialize="


class _Rows(NamedTuple):
    """The constraints at one time, by name, as expressions that must be zero or must not be positive."""

    equations: dict[str, Any]
    inequalities: dict[str, Any]


def read_pyomo_dae(model: Any, inputs: Any, time: Any, declarations: Mapping[str, Any]) -> dict[str, Any]:
    """Return the declarations, with the states, inputs, dynamics and path constraints of the model."""
    if not isinstance(model, pyo.Block) or not model.is_constructed():
        raise ModelError("The model must be a Pyomo ConcreteModel, or an instance of an abstract one")
    if declarations.get("integrator") == "discrete":
        raise ModelError('A pyomo.dae model gives derivatives, so its integrator cannot be "discrete"')
    plant = _Plant(model, _time_set(model, time))
    input_bounds = plant.inputs(inputs)
    signals = plant.signals(signal_names(declarations))
    last = plant.times[-1]
    rows = plant.rows(last)
    used = plant.variables_in(rows, last, [*input_bounds, *signals])
    derivatives = {
        state: derivative
        for state, derivative in plant.derivatives().items()
        if derivative in used or derivative in input_bounds
    }
    if not derivatives:
        raise ModelError("The model has no equation with a derivative by time")
    if both := [name for name in derivatives if name in input_bounds or name in signals]:
        raise ModelError(f"{', '.join(both)} has a differential equation, so it is a state and cannot be set")
    algebraic = [name for name in used if name not in derivatives]
    if len(algebraic) != len(rows.equations):
        others = [name for name in algebraic if name not in derivatives.values()]
        raise ModelError(
            f"At each time the model has {len(rows.equations)} equations for {len(algebraic)} derivatives "
            f"and algebraic variables. The algebraic ones are {', '.join(others) or 'none'}. Name each "
            "variable that no equation determines in inputs, disturbances or parameters, or fix it"
        )
    names = [*derivatives, *algebraic], list(input_bounds), signals
    equations, inequalities = plant.formulas(names)
    bounds = {name: plant.bounds(name) for name in names[0]}
    # The user's bounds replace the model's.
    stated = {what: declarations.get(what, {}) for what in ("states", "algebraic")}
    found = {"states": derivatives, "algebraic": algebraic}
    for what, given in stated.items():
        if unknown := [name for name in given if name not in found[what]]:
            raise ModelError(
                f"{what} names {', '.join(unknown)}, but the model's are {', '.join(found[what])}"
            )
    plant_parts = {what: {name: bounds[name] for name in found[what]} | dict(stated[what]) for what in found}
    constraints = declarations.get("constraints")
    if rows.inequalities:
        own = NamedFormulas(inequalities, names, list(rows.inequalities), ("<=", (False,)))
        constraints = own if constraints is None else _BothConstraints(own, constraints)
    return {
        **declarations,
        **plant_parts,
        "inputs": input_bounds,
        "dynamics": _Derivatives(derivatives, frozenset(input_bounds)),
        "equations": NamedFormulas(equations, names, list(rows.equations), "==") if algebraic else None,
        "constraints": constraints,
    }


class _Derivatives(NamedTuple):
    """The `dynamics`, in which each state's rate is an algebraic variable or an input."""

    by_state: dict[str, str]
    inputs: frozenset[str]

    def __call__(self, x: Any, u: Any, p: Any = None) -> dict[str, Any]:
        return {state: (u if name in self.inputs else x)[name] for state, name in self.by_state.items()}


class _BothConstraints(NamedTuple):
    """The model's inequalities, and the user's."""

    of_model: NamedFormulas
    stated: Any

    def __call__(self, *arguments: Any) -> dict[str, Any]:
        own, stated = self.of_model(*arguments), by_name(self.stated(*arguments))
        if both := [name for name in stated if name in own]:
            raise ModelError(f"The model has a constraint named {', '.join(both)} too")
        return own | stated


def _time_set(model: Any, time: Any) -> Any:
    """Return the model's set of times. Any other `ContinuousSet` must be discretised."""
    sets = list(model.component_objects(ContinuousSet))
    chosen = [item for item in sets if time is None or item is time]
    if len(chosen) != 1:
        raise ModelError(
            "time must be the model's ContinuousSet of times. The model has "
            f"{', '.join(item.name for item in sets) or 'none'}"
        )
    if others := [item.name for item in sets if item is not chosen[0] and not item.get_discretization_info()]:
        raise ModelError(
            f"Discretise the model in {', '.join(others)} first, so that only time is continuous"
        )
    return chosen[0]


def _with_more_points(model: Any, time: Any) -> tuple[Any, Any]:
    """Return a copy of the model whose rules were run at further times, and its set of them."""
    copy = model.clone()
    copied_time = copy.find_component(pyo.ComponentUID(time, context=model))
    try:
        with LoggingIntercept(module="pyomo"):
            pyo.TransformationFactory("dae.finite_difference").apply_to(
                copy, wrt=copied_time, nfe=_LEAST_POINTS
            )
    except Exception as error:
        raise ModelError(
            f"The model's rules could not be run at further times ({type(error).__name__}: {error}). "
            f"{_GIVE_MORE_POINTS}"
        ) from error
    return copy, copied_time


class _Plant:
    """A model's components, each under its name without the index of time."""

    def __init__(self, model: Any, time: Any) -> None:
        self._is_copy = len(time) < _LEAST_POINTS
        self._model, self._time = _with_more_points(model, time) if self._is_copy else (model, time)
        #: The first time is left out, since initial conditions are stated there.
        self.times = list(self._time)[1:]
        leaves = [*self._model.component_data_objects((pyo.Var, DerivativeVar))]
        leaves += [
            item
            for param in self._model.component_objects(pyo.Param)
            if param.mutable
            for item in param.values()
        ]
        #: For each name, its variable or parameter at each time. One without time is the same at all.
        self._leaves = {
            name: dict.fromkeys(self._time, series[None]) if None in series else series
            for name, series in self._by_name(leaves).items()
        }
        self._constraints = self._by_name(self._model.component_data_objects(pyo.Constraint, active=True))

    def _by_name(self, items: Iterable[Any]) -> dict[str, dict[Any, Any]]:
        """Group components by name, and within that by time, which is None for one that has none."""
        found: dict[str, dict[Any, Any]] = {}
        for item in items:
            name, time = self._name_and_time(item)
            found.setdefault(name, {})[time] = item
        return found

    def _name_and_time(self, item: Any) -> tuple[str, float | None]:
        """Return the name without the index of time, and that time. A block about the item may hold it."""
        parts, time = [], None
        while item is not self._model:
            component, index = item.parent_component(), []
            if component.is_indexed():
                index, place = list(item.index() if isinstance(item.index(), tuple) else [item.index()]), 0
                for axis in component.index_set().subsets():
                    if axis is self._time:
                        time = index.pop(place)
                        break
                    place += axis.dimen or 1
            subscript = f"[{','.join(map(str, index))}]" if index else ""
            parts.append(component.local_name + subscript)
            item = item.parent_block()
        return ".".join(reversed(parts)), time

    def inputs(self, given: Any) -> dict[str, Any]:
        """Return each input's bounds. A name without an index stands for all of a variable's entries."""
        listed = [given] if isinstance(given, str | pyo.Component) else given
        bounds = {}
        for item in listed:
            name = item if isinstance(item, str) else item.name
            members = [known for known in self._leaves if name in (known, known.rpartition("[")[0])]
            if not members:
                raise ModelError(f"inputs names {name}, which is not a variable of the model")
            for member in self.signals(members):
                bounds[member] = given[item] if isinstance(given, Mapping) else self.bounds(member)
        return bounds

    def signals(self, names: Iterable[str]) -> list[str]:
        """Return those of these names that are the model's. A parameter among them must be mutable."""
        for name in names:
            component = self._model.find_component(name.rpartition("[")[0] or name)
            if isinstance(component, pyo.Param) and not component.mutable:
                raise ModelError(
                    f"The Param {name} is not mutable, so the equations hold only its value. "
                    "Declare it with mutable=True"
                )
        return [name for name in names if name in self._leaves]

    def bounds(self, name: str) -> Any:
        """Return a variable's bounds just after the start, since the last time may have terminal ones too."""
        return getattr(self._leaves[name][self.times[0]], "bounds", None)

    def derivatives(self) -> dict[str, str]:
        """Return the name of each variable's derivative by time."""
        last = self.times[-1]
        names = ComponentMap((series[last], name) for name, series in self._leaves.items() if last in series)
        found = {}
        for item, name in names.items():
            component = item.parent_component()
            if not isinstance(component, DerivativeVar):
                continue
            by = component.get_continuousset_list()
            if any(axis is self._time for axis in by):
                if len(by) > 1:
                    raise ModelError(f"{name} is a derivative of higher order. Give each order a variable")
                found[names[component.get_state_var()[item.index()]]] = name
        return found

    def rows(self, time: float) -> _Rows:
        """Return the constraints at one time, without those of a discretisation in time."""
        rows = _Rows({}, {})
        for name, series in self._constraints.items():
            if time not in series or self._is_discretisation(series[time]):
                continue
            row = series[time]
            if row.equality:
                rows.equations[name] = row.body - row.upper
                continue
            sides = {"lower": (row.lower, row.body), "upper": (row.body, row.upper)}
            sides = {side: pair for side, pair in sides.items() if all(part is not None for part in pair)}
            for side, (low, high) in sides.items():
                rows.inequalities[f"{name} ({side})" if len(sides) > 1 else name] = low - high
        return rows

    def _is_discretisation(self, row: Any) -> bool:
        """Return whether a row ties times together. Those of a discretisation in space are equations."""
        name, block = row.parent_component().local_name, row.parent_block()
        if not name.endswith(_DISCRETISATION):
            return False
        derivative = block.component(name.removesuffix("_disc_eq"))
        if isinstance(derivative, DerivativeVar):
            return any(axis is self._time for axis in derivative.get_continuousset_list())
        return bool(name.endswith(f"_{self._time.local_name}_cont_eq"))

    def variables_in(self, rows: _Rows, time: float, given: list[str]) -> list[str]:
        """Return in the model's order the free variables that the rows read, except those given."""
        named = [*rows.equations.items(), *rows.inequalities.items()]
        try:
            leaves = trace(expression for _, expression in named)[1]
        except Unsupported as error:
            raise ModelError(f"The constraint {named[error.index][0]} {error}") from None
        # Each that is found at this time is taken out, so any that remain belong to another.
        free = {id(leaf): leaf for leaf in leaves if getattr(leaf, "fixed", True) is False}
        found = [
            name for name, series in self._leaves.items() if free.pop(id(series.get(time)), None) is not None
        ]
        if free:
            raise ModelError(
                f"The constraints at the time {time:g} read {next(iter(free.values())).name}, which "
                "belongs to another time. A plant has no delays, so deactivate those that do"
            )
        return [name for name in found if name not in given]

    def formulas(self, names: tuple[list[str], ...]) -> tuple[Formulas, Formulas]:
        """Return the equations and the inequalities in these variables. Time must not change them."""

        def each_at(time: float) -> dict[str, Formulas]:
            variables = [self._leaves[name].get(time) for group in names for name in group]
            return {
                name: Formulas([row], variables) for part in self.rows(time) for name, row in part.items()
            }

        first, *between, reference = map(each_at, self._time)
        for name in dict.fromkeys(name for rows in (reference, *between) for name in rows):
            others = [rows.get(name) for rows in between]
            # A rule that names the model itself, in place of its argument, cannot be run on a copy.
            if self._is_copy and not any(others):
                if name not in first:
                    raise ModelError(f"The constraint {name} is known at one time only. {_GIVE_MORE_POINTS}")
                others = [first[name]]
            if any(other != reference.get(name) for other in others):
                raise ModelError(
                    f"The constraint {name} changes with time. Declare what varies in disturbances, or "
                    "add a clock: a variable whose derivative is 1"
                )
        last = self.times[-1]
        variables = [self._leaves[name][last] for group in names for name in group]
        equations, inequalities = (Formulas(part.values(), variables) for part in self.rows(last))
        return equations, inequalities
