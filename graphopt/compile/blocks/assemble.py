"""Lays out this rank's share of the families as the solvers' `BlockNLP`."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, batched, pairwise
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats, Ints
from ...solvers.blocks import Batch, BlockModel
from ...solvers.comm import Communicator
from ...solvers.nlp import BlockNLP
from ..reading.model_arrays import ModelArrays
from ..reading.template import Group
from .blocking import Family
from .presolve import Presolve

#: A batch has about this many numbers, which bounds the memory of its derivatives.
_BATCH_SIZE = 2**21
#: Vector loops are fastest on a multiple of this many lanes.
_FEWEST_LANES = 32
#: Even the smallest blocks are cut into batches of at most this many lanes.
_MOST_LANES = 4096
# A wider border adds no more to a batch's size, since its Schur term is then summed over the lanes.
_WIDE_BORDER = 80

#: The origin of a batch that came from plain nodes, not from a group of scenarios.
NODES = -1


@dataclass(frozen=True, eq=False)
class Share:
    """This rank's lanes of a family."""

    origin: int
    family: Family
    #: The family's lanes in its group.
    lanes: Ints


class _Run(NamedTuple):
    """Consecutive lanes of the family of a share, which is given by its number."""

    share: int
    lanes: slice


@dataclass(frozen=True, eq=False)
class Placed:
    """Some lanes of a batch, and where their variables and rows came from."""

    batch: Batch
    lanes: slice
    origin: int
    variables: Ints
    rows: Ints

    def own_variables(self, x: Floats) -> Floats:
        return self.batch.own_variables(x)[:, self.lanes]

    def own_constraints(self, y: Floats) -> Floats:
        return self.batch.own_constraints(y)[:, self.lanes]


class Layout:
    """It outlasts changes of data, which `fill` writes into the same NLP."""

    def __init__(self, presolve: Presolve, groups: Sequence[Group], comm: Communicator) -> None:
        self.presolve = presolve
        #: Another object after each `fill`, and whether a solver is at work on that one.
        self.filling, self.in_use = object(), False
        self.shares: list[Share] = []
        self.placed: list[Placed] = []
        self._batches: list[tuple[Batch, list[_Run]]] = []
        # Each batch costs Python's time at every step, so small sets of alike scenarios share theirs.
        alike: dict[Hashable, list[_Run]] = defaultdict(list)
        for origin, in_group, family, mine in _shares(presolve, groups, comm):
            if mine:
                is_small = origin != NODES and len(mine) < _FEWEST_LANES
                key = (
                    (len(family.variables), len(family.rows), family.structure.key)
                    if is_small
                    else len(self.shares)
                )
                alike[key].append(_Run(len(self.shares), slice(mine.start, mine.stop)))
                self.shares.append(Share(origin, family, in_group))
        n_border = n_variables, n_rows = len(presolve.border_variables), len(presolve.border_rows)
        for runs in alike.values():
            family = self.shares[runs[0].share].family
            model = None
            for part in _in_batches(runs, family):
                # A quasi-Newton Hessian is learnt lane by lane, so batches with calls cannot share a model.
                if model is None or model.has_calls:
                    model = family.structure.bordered(len(family.variables), len(family.rows))
                batch = self._add_batch(model, part, n_variables, n_rows)
                n_variables, n_rows = batch.variables.stop, batch.constraints.stop
        batches = [batch for batch, _ in self._batches]
        self.nlp = BlockNLP(comm, batches, *n_border, *np.empty((3, n_variables)), *np.empty((2, n_rows)))

    def _add_batch(self, model: BlockModel, runs: list[_Run], first_variable: int, first_row: int) -> Batch:
        families = [(self.shares[share].family, lanes) for share, lanes in runs]
        ends = list(accumulate((lanes.stop - lanes.start for _, lanes in runs), initial=0))
        batch = Batch(
            model,
            np.empty((families[0][0].structure.n_data, ends[-1])),
            slice(first_variable, first_variable + model.n_variables * ends[-1]),
            slice(first_row, first_row + model.n_constraints * ends[-1]),
            _in_border([(family.border_variables, lanes) for family, lanes in families]),
            _in_border([(family.border_rows, lanes) for family, lanes in families]),
        )
        self._batches.append((batch, runs))
        for (number, lanes), span in zip(runs, pairwise(ends), strict=True):
            share = self.shares[number]
            origins = share.family.variables[:, lanes], share.family.rows[:, lanes]
            self.placed.append(Placed(batch, slice(*span), share.origin, *origins))
        return batch

    def vectors(self, merged: ModelArrays, all_arrays: Sequence[ModelArrays]) -> list[Floats]:
        """Initial values and bounds in the NLP's order, from the merged arrays and each share's."""
        variables, rows = self.presolve.border_variables, self.presolve.border_rows
        parts = [_numbers(merged, variables, rows, slice(None))]
        for batch, runs in self._batches:
            own = slice(batch.model.n_variables), slice(batch.model.n_constraints)
            found = [_numbers(all_arrays[share], *own, lanes) for share, lanes in runs]
            parts.append(list(map(np.hstack, zip(*found, strict=True))) if len(found) > 1 else found[0])
        return [np.concatenate(side, axis=None) for side in zip(*parts, strict=True)]

    def fill(self, merged: ModelArrays, all_arrays: Sequence[ModelArrays], comm: Communicator) -> BlockNLP:
        for batch, runs in self._batches:
            np.concatenate(
                [all_arrays[share].data[:, lanes] for share, lanes in runs], axis=1, out=batch.data
            )
        initial_values, lower, upper, row_lower, row_upper = self.vectors(merged, all_arrays)
        self.nlp.renew(comm, initial_values, lower, upper, row_lower, np.maximum(row_lower, row_upper))
        self.filling = object()
        return self.nlp


def _in_batches(runs: list[_Run], family: Family) -> list[list[_Run]]:
    """One long run is cut into batches, and many short ones are collected in them."""
    border = min(len(family.border_variables) + len(family.border_rows), _WIDE_BORDER)
    size = (len(family.variables) + len(family.rows) + 1) * (border + 16)
    most = min(_MOST_LANES, max(_FEWEST_LANES, _BATCH_SIZE // size // _FEWEST_LANES * _FEWEST_LANES))
    if len(runs) > 1:
        longest = max(lanes.stop - lanes.start for _, lanes in runs)
        return list(map(list, batched(runs, most // longest, strict=False)))
    share, lanes = runs[0]
    ends = [*range(lanes.start, max(lanes.start + 1, lanes.stop - most // 2), most), lanes.stop]
    return [[_Run(share, slice(*span))] for span in pairwise(ends)]


def _in_border(parts: list[tuple[Ints, slice]]) -> Ints:
    """Some lanes of families' places in the border, side by side, or in one lane if all have the same one."""
    first = parts[0][0]
    if all(places.shape[1] == 1 and np.array_equal(places, first) for places, _ in parts):
        return first
    return np.hstack(
        [
            places.repeat(lanes.stop - lanes.start, axis=1) if places.shape[1] == 1 else places[:, lanes]
            for places, lanes in parts
        ]
    )


def _numbers(arrays: ModelArrays, variables: Ints | slice, rows: Ints | slice, lanes: slice) -> list[Floats]:
    of_variables = [
        matrix[variables, lanes] for matrix in (arrays.initial_values, arrays.lower, arrays.upper)
    ]
    return [*of_variables, arrays.row_lower[rows, lanes], arrays.row_upper[rows, lanes]]


def _shares(
    presolve: Presolve, groups: Sequence[Group], comm: Communicator
) -> Iterator[tuple[int, Ints, Family, range]]:
    """Each family is spread evenly. Odd blocks go to the ranks that have least, the dearest first."""
    loads = np.zeros(comm.size)
    for family in sorted(presolve.node_families, key=lambda family: -family.structure.work):
        each, extra = divmod(family.lanes, comm.size)
        counts = np.full(comm.size, each)
        counts[np.argsort(loads, kind="stable")[:extra]] += 1
        loads += counts * family.structure.work
        yield NODES, np.empty(0, int), family, range(counts[: comm.rank].sum(), counts[: comm.rank + 1].sum())
    for index, lanes, family in presolve.scenario_families(groups):
        yield index, lanes, family, range(family.lanes)
