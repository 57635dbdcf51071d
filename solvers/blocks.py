"""Blocks of an NLP. Alike blocks share one `BlockModel` and are evaluated together as a `Batch`.

Arrays that belong to a batch have one column, a *lane*, for each of its blocks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .arrays import Bools, Floats, Ints, scatter
from .linear.sweep import Sweep
from .tapes import Tapes

Function = Callable[[Floats], Floats]


class Sparsity(NamedTuple):
    """The row and the column of each entry of a sparse matrix."""

    rows: Ints
    columns: Ints


class SimulationStage(NamedTuple):
    """Equality rows, and the variable that each of them determines."""

    rows: Ints
    variables: Ints


class BlockModel(ABC):
    """The functions of one kind of block.

    Its *columns* are its own variables, then the border variables that it reads. Its *rows* are its
    own constraints, then the border constraints that it adds to. Each function takes `inputs`: the
    columns' values above the blocks' data.
    """

    n_variables: int
    n_constraints: int
    n_columns: int
    n_rows: int
    #: Whether it calls code of the user's. It then has no `substitution` and no `subsystems`.
    has_calls = False
    #: Whether several threads may evaluate it at once.
    is_thread_safe = False

    @property
    @abstractmethod
    def jacobian_sparsity(self) -> Sparsity:
        """Sorted by row."""

    @cached_property
    def jacobian_product(self) -> Sweep:
        rows, columns = self.jacobian_sparsity
        return Sweep(rows, np.arange(len(rows)), columns)

    @property
    @abstractmethod
    def constant_entries(self) -> Bools:
        """Which entries of the Jacobian depend on no variable."""

    @property
    @abstractmethod
    def fragile_columns(self) -> Bools:
        """Which columns feed a function that is not defined everywhere, such as a root."""

    @abstractmethod
    def hessian_sparsity(self, gauss_newton: bool = False) -> Sparsity:
        """The lower triangle."""

    @abstractmethod
    def values(self, inputs: Floats) -> Floats:
        """The rows, with the objective below them."""

    @abstractmethod
    def gradient(self, inputs: Floats) -> Floats:
        """The objective's derivative by each column."""

    @abstractmethod
    def jacobian(self, inputs: Floats) -> Floats: ...

    @abstractmethod
    def hessian(self, inputs: Floats, multipliers: Floats | None, objective_factor: float = 1.0) -> Floats:
        """The Hessian of the Lagrangian.

        Without multipliers it is the objective's, in its own pattern, with Gauss-Newton's 2 ∇r ∇rᵀ for
        each square r².
        """

    def tapes(self, data: Floats) -> Tapes | None:
        """The functions for one lane's data in a form that needs no Python, if there is one."""
        return None

    @abstractmethod
    def substitution(self, stages: Sequence[SimulationStage]) -> Callable[[Floats, Floats, Floats], None]:
        """A function of (inputs, targets, pivots) that solves the stages in turn, in place.

        Each row is linear in its variable, with the slope `pivots[row]`, and is to equal `targets[row]`.
        """

    @abstractmethod
    def subsystems(self, rows: Sequence[Ints], entries: Sequence[Ints]) -> list[tuple[Function, Function]]:
        """For each of some disjoint sets of rows, functions for just those rows and Jacobian entries.

        The objective counts as the row after the last.
        """


@dataclass(frozen=True, eq=False)
class Batch:
    """Some blocks of one model, and where they sit in this rank's vectors.

    The border indices have one lane when all the blocks share them.
    """

    model: BlockModel
    data: Floats
    variables: slice
    constraints: slice
    border_variables: Ints
    border_constraints: Ints

    @property
    def lanes(self) -> int:
        return int(self.data.shape[1])

    def own_variables(self, x: NDArray[Any]) -> NDArray[Any]:
        return x[self.variables].reshape(-1, self.lanes)

    def own_constraints(self, y: NDArray[Any]) -> NDArray[Any]:
        return y[self.constraints].reshape(-1, self.lanes)

    def stack(self, *parts: Floats) -> Floats:
        """The parts above one another, with those of one lane repeated."""
        stacked = np.empty((sum(map(len, parts)), self.lanes))
        start = 0
        for part in parts:
            stacked[start : start + len(part)] = part
            start += len(part)
        return stacked

    def columns(self, x: Floats) -> Floats:
        return self.stack(self.own_variables(x), x[self.border_variables])

    def inputs(self, x: Floats) -> Floats:
        return self.stack(self.own_variables(x), x[self.border_variables], self.data)

    def rows(self, y: Floats) -> Floats:
        return self.stack(self.own_constraints(y), y[self.border_constraints])

    def add_columns(self, x: Floats, local: Floats) -> None:
        """The transpose of `columns`."""
        self.own_variables(x)[:] += local[: self.model.n_variables]
        add_lanes(x, self.border_variables, local[self.model.n_variables :])

    def add_rows(self, y: Floats, local: Floats) -> None:
        """The transpose of `rows`."""
        self.own_constraints(y)[:] += local[: self.model.n_constraints]
        add_lanes(y, self.border_constraints, local[self.model.n_constraints :])


def add_lanes(target: Floats, indices: Ints, values: Floats) -> None:
    """Add each lane's values at its indices, which are distinct within a lane."""
    if indices.shape[1] == 1:
        target[indices[:, 0]] += values.sum(axis=1)
    elif indices.size:
        first, last = int(indices.min()), int(indices.max())
        target[first : last + 1] += scatter(indices - first, values, last + 1 - first)
