"""The results of a solve."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..compile.link_duals import Multipliers
from ..errors import ModelError
from ..solvers import Iteration, Status
from ..solvers.arrays import Floats, Ints, positions
from ..solvers.comm import Communicator
from .components import members, reusable, shape_of
from .outcome import Catalogue, Outcome, Sheet, lookup, shaped
from .scenarios import ScenarioComponent, Scenarios

if TYPE_CHECKING:
    import pandas as pd

Chosen = int | Sequence[int] | Ints | slice | Literal["local"] | None
Compilation = Literal["full", "layout", "none"]


class Progress:
    """One iterate, as the callback of `ModelGraph.solve` sees it."""

    def __init__(self, catalogue: Catalogue, iteration: Iteration, values: Callable[[], Floats]) -> None:
        self._catalogue, self._read = catalogue, values
        if catalogue.comm.size > 1:
            # This takes all the ranks, and a callback may ask for a value on one of them.
            _ = self._values
        self.iteration = iteration.number
        #: "reduced", "interior", "restoration", "ipopt", "benders" or "schwarz".
        self.phase = iteration.phase
        self.objective = iteration.objective
        #: The largest excess over a constraint or a bound.
        self.violation = iteration.violation
        self.bound = iteration.bound
        self.seconds = iteration.seconds

    def value(self, item: Any) -> Any:
        """As `Solution.value`, for the variables of nodes."""
        return self._catalogue.evaluate(item, self._values)

    @cached_property
    def _values(self) -> Floats:
        return self._read()


class Solution:
    """The last iterate of a solve. Later edits and solves do not change it."""

    def __init__(
        self, catalogue: Catalogue, outcome: Outcome, message: str, compilation: Compilation
    ) -> None:
        self._catalogue, self._values, self._read_multipliers = catalogue, outcome.values, outcome.multipliers
        log, comm = outcome.log, catalogue.comm
        #: A string such as "optimal" or "infeasible".
        self.status: Status = outcome.status
        self.objective: float = catalogue.sign * outcome.objective + 0.0
        #: No feasible point has a better objective. None unless the solver proves such a bound.
        self.bound: float | None = None if outcome.bound is None else catalogue.sign * outcome.bound
        #: The largest excess over a constraint.
        self.violation: float = outcome.violation
        self.iterations: int = outcome.iterations
        #: Why the solve failed, if it did.
        self.message: str = message
        self.log: list[Iteration] = log
        #: "full" if expressions were read, "layout" if only the blocks were laid out anew, or "none".
        self.compilation = compilation
        #: This rank's seconds, by task.
        self.timings: dict[str, float] = outcome.timings
        #: This rank's collective calls, and the bytes that it gave to them.
        self.messages, self.message_bytes = comm.n_calls, comm.n_bytes
        #: How `SchurSolver` solved its last Newton system.
        self.method: str | None = next((entry.method for entry in reversed(log) if entry.method), None)
        self.krylov_iterations: int = sum(entry.krylov_iterations for entry in log)
        shares = [entry.compression for entry in log if entry.compression is not None]
        #: The mean share of the blocks that the clustering preconditioner left out, if it was used.
        self.compression: float | None = float(np.mean(shares)) if shares else None
        if comm.size > 1 and self.has_duals:
            # This takes all the ranks, and a script may ask for a link's dual on one of them.
            _ = self._multipliers

    def __repr__(self) -> str:
        return (
            f"Solution(status='{self.status}', objective={self.objective:.10g}, iterations={self.iterations})"
        )

    @property
    def has_duals(self) -> bool:
        return self._read_multipliers is not None

    def value(self, item: Any, scenarios: Chosen = None) -> Any:
        """A float for a variable or an expression, and an array for an indexed one or a sequence.

        For a component of a set of scenarios the array has a leading scenario axis, and under MPI the call is
        collective. `scenarios` keeps it to one number (with no such axis) or to several, and only those are
        sent. With "local" it gives the `local_scenarios`, and is not collective.
        """
        if not _of_scenarios(item, scenarios):
            return self._catalogue.evaluate(item, self._values[-1][:, 0])
        return self._over_scenarios(
            item,
            scenarios,
            lambda index, sheet, parts: self._values[index][_find(sheet.variables, parts, "variable")],
        )

    def dual(self, item: Any, scenarios: Chosen = None) -> Any:
        """d(objective)/dε when the bound of a constraint or link is raised by ε. Shaped as `value` is."""
        multipliers, sign = self._multipliers, self._catalogue.sign
        if not _of_scenarios(item, scenarios):
            rows = lookup(self._catalogue.row_index, members(item := reusable(item)), "constraint or link")
            return shaped(0.0 - sign * multipliers.rows[-1][rows, 0], item)

        def duals(index: int, sheet: Sheet, parts: list[Any]) -> Floats:
            if not item.is_link:
                return 0.0 - sign * multipliers.rows[index][_find(sheet.rows, parts, "constraint")]
            links = positions(sheet.linked, len(sheet.variables))[_find(sheet.variables, parts, "variable")]
            return 0.0 - sign * multipliers.links[index][links]

        return self._over_scenarios(item, scenarios, duals)

    def values_table(self, *items: Any) -> "pd.DataFrame":
        """A row for each member of some variables, nodes or scenario sets, or of all. Collective."""
        from .frames import values_frame

        return values_frame(self._catalogue, self._values, items)

    def duals_table(self, *items: Any) -> "pd.DataFrame":
        """As `values_table`, for constraints and links."""
        from .frames import duals_frame

        return duals_frame(self._catalogue, self._multipliers, items)

    def local_scenarios(self, scenarios: Scenarios) -> Ints:
        """The numbers of the scenarios that this rank holds, in order."""
        if scenarios not in self._catalogue.sets.values():
            raise ModelError(f"The scenarios {scenarios.name} were not part of this solve")
        held = [sheet.scenarios for sheet in self._catalogue.sheets if sheet.owner is scenarios]
        return np.sort(np.concatenate([np.empty(0, int), *held]))

    @cached_property
    def _multipliers(self) -> Multipliers:
        if self._read_multipliers is None:
            raise ModelError(
                "This solve gave no duals. If the graph has integer variables, fix them and solve again."
            )
        with np.errstate(all="ignore"):
            return self._read_multipliers()

    def _over_scenarios(
        self, item: ScenarioComponent, chosen: Chosen, read: Callable[[int, Sheet, list[Any]], Floats]
    ) -> Any:
        """One array, or a list of arrays where the scenarios' shapes differ."""
        scenarios, local = item.scenarios, isinstance(chosen, str) and chosen == "local"
        comm = Communicator() if local else self._catalogue.comm
        with comm.together():
            held = self.local_scenarios(scenarios)
            wanted = held if local else scenarios.numbers(chosen)
        # Ranks may ask for different scenarios.
        needed = held if comm.any(chosen is None) else np.concatenate(comm.gather(wanted), axis=None)
        found = []
        with comm.together():
            for index, sheet in enumerate(self._catalogue.sheets):
                if sheet.owner is scenarios and (lanes := np.isin(sheet.scenarios, needed)).any():
                    component = scenarios.component(sheet.model, item.name)
                    matrix, numbers = read(index, sheet, members(component)).T[lanes], sheet.scenarios[lanes]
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


def _find(among: Any, items: list[Any], kind: str) -> Ints:
    return lookup({id(item): index for index, item in enumerate(among)}, items, kind)
