"""The results of a solve."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyomo.environ as pyo
from pyomo.core.expr import identify_variables, replace_expressions

from ..compile.compiled import CompiledGraph
from ..compile.link_duals import link_multipliers
from ..compile.template import Group
from ..errors import ModelError
from ..solvers import Iteration, Result, Status
from ..solvers.arrays import Floats, Ints, positions
from ..solvers.comm import Communicator
from ..solvers.nlp import Point
from .components import members, reusable, shape_of
from .scenarios import ScenarioComponent, Scenarios

Chosen = int | Sequence[int] | Ints | slice | Literal["local"] | None


class Progress:
    """One iterate, as the callback of `ModelGraph.solve` sees it."""

    def __init__(self, compiled: CompiledGraph, iteration: Iteration, x: Floats, sign: float) -> None:
        self._compiled, self._x = compiled, x
        if compiled.comm.size > 1:
            # This takes all the ranks, and a callback may ask for a value on one of them.
            _ = self._values
        self.iteration = iteration.number
        #: "reduced", "interior", "restoration" or "ipopt".
        self.phase = iteration.phase
        self.objective = sign * iteration.objective
        #: The largest excess over a constraint or a bound.
        self.violation = iteration.violation
        self.seconds = iteration.seconds

    def value(self, item: Any) -> Any:
        """As `Solution.value`, for the variables of nodes."""
        return _node_values(self._compiled, item, self._values)

    @cached_property
    def _values(self) -> Floats:
        return self._compiled.node_values(self._x)


class Solution:
    """The last iterate of a solve. Later edits and solves do not change it."""

    def __init__(
        self,
        compiled: CompiledGraph,
        result: Result,
        values: list[Floats],
        sign: float,
        log: list[Iteration],
        sets: list[Scenarios],
    ) -> None:
        self._compiled, self._values, self._sign = compiled, values, sign
        self._sets = sets
        self._multipliers = compiled.multipliers(result.multipliers)
        point = Point(compiled.nlp, result.x)
        #: A string such as "optimal" or "infeasible".
        self.status: Status = result.status
        self.objective: float = sign * point.objective + 0.0
        #: The largest excess over a constraint.
        self.violation: float = point.violation
        self.iterations: int = result.iterations
        #: Why the solve failed, if it did.
        self.message: str = result.detail
        self.log: list[Iteration] = [entry._replace(objective=sign * entry.objective) for entry in log]
        #: This rank's seconds, by task.
        self.timings: dict[str, float] = {}
        #: This rank's collective calls, and the bytes that it gave to them.
        self.messages, self.message_bytes = compiled.comm.n_calls, compiled.comm.n_bytes
        #: How `SchurSolver` solved its last Newton system.
        self.method: str | None = next((entry.method for entry in reversed(log) if entry.method), None)
        self.krylov_iterations: int = sum(entry.krylov_iterations for entry in log)
        shares = [entry.compression for entry in log if entry.compression is not None]
        #: The mean share of the blocks that the clustering preconditioner left out, if it was used.
        self.compression: float | None = float(np.mean(shares)) if shares else None
        if compiled.comm.size > 1:
            # This takes all the ranks, and a script may ask for a link's dual on one of them.
            _ = self._link_multipliers

    def __repr__(self) -> str:
        return (
            f"Solution(status='{self.status}', objective={self.objective:.10g}, iterations={self.iterations})"
        )

    def value(self, item: Any, scenarios: Chosen = None) -> Any:
        """A float for a variable or an expression, and an array for an indexed one or a sequence.

        For a component of a set of scenarios the array has a leading scenario axis, and under MPI the call is
        collective. `scenarios` keeps it to one number (with no such axis) or to several, and only those are
        sent. With "local" it gives the `local_scenarios`, and is not collective.
        """
        if not _of_scenarios(item, scenarios):
            return _node_values(self._compiled, item, self._values[-1][:, 0])
        return self._over_scenarios(
            item,
            scenarios,
            lambda index, group, parts: self._values[index][_find(group.source.variables, parts, "variable")],
        )

    def dual(self, item: Any, scenarios: Chosen = None) -> Any:
        """d(objective)/dε when the bound of a constraint or link is raised by ε. Shaped as `value` is."""
        if not _of_scenarios(item, scenarios):
            parts = members(item := reusable(item))
            rows = _lookup(self._node_rows, parts, "constraint or link")
            multipliers = self._multipliers[-1][:, 0]
            if np.isin(rows, self._compiled.presolve.classes.aliases.rows).any():
                multipliers[self._compiled.presolve.classes.aliases.rows] = self._link_multipliers[-1]
            return _shaped(0.0 - self._sign * multipliers[rows], item)

        def duals(index: int, group: Group, parts: list[Any]) -> Floats:
            if not item.is_link:
                return (
                    0.0 - self._sign * self._multipliers[index][_find(group.source.rows, parts, "constraint")]
                )
            links = positions(group.linked, len(group.source.variables))[
                _find(group.source.variables, parts, "variable")
            ]
            return 0.0 - self._sign * self._link_multipliers[index][links]

        return self._over_scenarios(item, scenarios, duals)

    def local_scenarios(self, scenarios: Scenarios) -> Ints:
        """The numbers of the scenarios that this rank holds, in order."""
        if scenarios not in self._sets:
            raise ModelError(f"The scenarios {scenarios.name} were not part of this solve")
        held = [group.scenarios for group in self._compiled.groups if group.owner is scenarios]
        return np.sort(np.concatenate([np.empty(0, int), *held]))

    @cached_property
    def _node_rows(self) -> dict[int, int]:
        return {
            id(row): index
            for index, row in enumerate(self._compiled.nodes.source.rows)
            if row.ctype is pyo.Constraint
        }

    @cached_property
    def _link_multipliers(self) -> list[Floats]:
        with np.errstate(all="ignore"):
            return link_multipliers(self._compiled, self._values, self._multipliers)

    def _over_scenarios(
        self, item: ScenarioComponent, chosen: Chosen, read: Callable[[int, Group, list[Any]], Floats]
    ) -> Any:
        """One array, or a list of arrays where the scenarios' shapes differ."""
        scenarios, local = item.scenarios, isinstance(chosen, str) and chosen == "local"
        comm = Communicator() if local else self._compiled.comm
        with comm.together():
            held = self.local_scenarios(scenarios)
            wanted = held if local else scenarios.numbers(chosen)
        # Ranks may ask for different scenarios.
        needed = held if comm.any(chosen is None) else np.concatenate(comm.gather(wanted), axis=None)
        found = []
        with comm.together():
            for index, group in enumerate(self._compiled.groups):
                if group.owner is scenarios and (lanes := np.isin(group.scenarios, needed)).any():
                    component = scenarios.component(group.model, item.name)
                    matrix, numbers = read(index, group, members(component)).T[lanes], group.scenarios[lanes]
                    found.append((numbers, matrix.reshape(len(numbers), *shape_of(component))))
        found = [part for parts in comm.gather(found) for part in parts]
        if not wanted.size:
            return np.empty((0, *scenarios.shape_of(item.name)))
        places = positions(np.concatenate([numbers for numbers, _ in found]), len(scenarios))[wanted]
        if len({matrix.shape[1:] for _, matrix in found}) == 1:
            return np.concatenate([matrix for _, matrix in found])[places]
        rows = [row for _, matrix in found for row in matrix]
        return [rows[place] for place in places] if places.ndim else rows[int(places)]


def _of_scenarios(item: Any, chosen: Chosen) -> bool:
    if chosen is not None and not isinstance(item, ScenarioComponent):
        raise ModelError(
            f'`scenarios` goes with a component of a set, such as scenarios["x"], not with {item}'
        )
    return isinstance(item, ScenarioComponent)


def _lookup(index: dict[int, int], items: list[Any], kind: str) -> Ints:
    try:
        return np.array([index[id(item)] for item in items], int)
    except KeyError:
        missing = next(item for item in items if id(item) not in index)
        raise ModelError(f"{missing} is not an active {kind} of this solve") from None


def _find(among: Any, items: list[Any], kind: str) -> Ints:
    return _lookup({id(item): index for index, item in enumerate(among)}, items, kind)


def _shaped(values: Floats, item: Any) -> Any:
    shape = shape_of(item)
    return values.reshape(shape) if shape else float(values[0])


def _node_values(compiled: CompiledGraph, item: Any, values: Floats) -> Any:
    parts, index = members(item := reusable(item)), compiled.nodes.index
    if all(id(part) in index for part in parts):
        return _shaped(values[_lookup(index, parts, "variable")], item)
    expressions = [
        getattr(part, "expr", part) if getattr(part, "ctype", None) is not pyo.Constraint else part.body
        for part in parts
    ]
    variables = [variable for expression in expressions for variable in identify_variables(expression)]
    numbers = dict(
        zip(map(id, variables), values[_lookup(index, variables, "variable")].tolist(), strict=True)
    )
    return _shaped(
        np.array([pyo.value(replace_expressions(expression, numbers)) for expression in expressions]), item
    )
