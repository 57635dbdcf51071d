"""The end of a solve in Pyomo's terms: values, and multipliers with the signs that IPOPT gives them."""

from collections.abc import Iterator
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.enums import TraversalStrategy
from pyomo.core.staleflag import StaleFlagManager

from ..compile.blocks.link_duals import lagrangian_gradient
from ..compile.callbacks.grey_boxes import by_block
from ..compile.reading.read import Source
from ..graph.results.outcome import SolveOutcome
from ..graph.store.components import load
from ..solvers import Status
from ..solvers.arrays import Bools, Floats
from ..solvers.interface import SOLVED

SUFFIXES = "dual", "rc", "ipopt_zL_out", "ipopt_zU_out"

# The last iterate of these says nothing about the model.
_WITHOUT_POINT = Status.EVALUATION_ERROR, Status.FAILED


class Answer:
    """It holds the numbers of one solve, which later edits and solves do not change."""

    def __init__(
        self, source: Source, outcome: SolveOutcome, sign: float, message: str, is_plainly_infeasible: bool
    ) -> None:
        self._source, self._sign = source, sign
        self._values, self._read_multipliers = outcome.values[-1], outcome.multipliers
        self.status, self.message, self.iterations = outcome.status, message, outcome.iterations
        #: Whether bounds or constants contradict each other, so that no solver had to run.
        self.is_plainly_infeasible = is_plainly_infeasible
        self.violation, self.timings, self.maximises = outcome.violation, outcome.timings, sign < 0
        self.objective: float | None = sign * outcome.objective if source.is_objective.any() else None
        #: No feasible point has a better objective.
        self.bound: float = sign * (-np.inf if outcome.bound is None else outcome.bound)
        self.has_point = self.status not in _WITHOUT_POINT and bool(np.isfinite(self._values).all())
        self.has_duals = self.status in SOLVED and outcome.multipliers is not None
        self._is_free: Bools = np.array([not variable.fixed for variable in source.variables], bool)
        self.n_variables, self.n_constraints = int(self._is_free.sum()), int((~source.is_objective).sum())

    def values(self) -> Iterator[tuple[Any, float]]:
        """Each variable that was solved for, with its value."""
        return self._by_variable(self._values[:, 0], self._is_free)

    def suffix(self, name: str) -> Iterator[tuple[Any, float]]:
        """The entries of one of `SUFFIXES`. Each is the objective's slope by a bound."""
        source, arrays = self._source, self._source.arrays
        if not self.has_duals:
            return iter(())
        if name == "dual":
            duals = 0.0 - self._sign * self._multipliers[:, 0]
            return compress(zip(source.rows, duals.tolist(), strict=True), ~source.is_objective)
        slopes, chosen = self._reduced_gradient, self._is_free
        if name == "ipopt_zL_out":
            slopes, chosen = np.maximum(slopes, 0.0), chosen & np.isfinite(arrays.lower[:, 0])
        elif name == "ipopt_zU_out":
            slopes, chosen = np.minimum(slopes, 0.0), chosen & np.isfinite(arrays.upper[:, 0])
        return self._by_variable(self._sign * slopes + 0.0, chosen)

    def load_values(self) -> None:
        """Only the variables that were solved for are left as not `stale`."""
        StaleFlagManager.mark_all_as_stale()
        load(compress(self._source.variables, self._is_free), self._values[self._is_free, 0])
        StaleFlagManager.mark_all_as_stale(delayed=True)

    def load_suffixes(self, model: Any) -> None:
        for name, suffix in suffixes_of(model).items():
            if suffix.import_enabled():
                suffix.clear_all_values()
                suffix.update(by_block(self.suffix(name)) if name == "dual" else self.suffix(name))

    def _by_variable(self, numbers: Floats, chosen: Bools) -> Iterator[tuple[Any, float]]:
        return compress(zip(self._source.variables, numbers.tolist(), strict=True), chosen)

    @cached_property
    def _multipliers(self) -> Floats:
        assert self._read_multipliers is not None
        with np.errstate(all="ignore"):
            return self._read_multipliers().rows[-1]

    @cached_property
    def _reduced_gradient(self) -> Floats:
        """The gradient of the Lagrangian, which at a solution is what the bounds take up."""
        weights = np.where(self._source.is_objective[:, None], 1.0, self._multipliers)
        with np.errstate(all="ignore"):
            return lagrangian_gradient(self._source.arrays, self._values, weights)[:, 0]


def suffixes_of(model: Any) -> dict[str, Any]:
    """The active suffixes that graphopt fills. Of several with one name, the outermost counts."""
    found: dict[str, Any] = {}
    order = TraversalStrategy.BreadthFirstSearch
    for suffix in model.component_objects(pyo.Suffix, active=True, descent_order=order):
        if suffix.local_name in SUFFIXES:
            found.setdefault(suffix.local_name, suffix)
    return found
