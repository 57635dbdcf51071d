"""Forms the Schur matrix and factors it, on every rank."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ..arrays import Floats, Ints
from ..linear.dense import DenseLDL
from ..linear.mumps import Mumps
from . import costs
from .arrowhead import Arrowhead
from .batch_system import BatchSystem, Derivatives
from .border import BorderMatrix


class _Term:
    """The Schur term of batches that have the same pattern and the same place in the border."""

    def __init__(self, batches: list[BatchSystem]) -> None:
        self.batches = batches
        first = batches[0]
        rows, columns, lower, upper, start = [], [], [], [], 0
        for clique in first.solver.cliques:
            i, j = np.tril_indices(len(clique))
            rows.append(clique[i])
            columns.append(clique[j])
            lower.append(start + i * len(clique) + j)
            upper.append(start + j * len(clique) + i)
            start += len(clique) ** 2
        places = first.border[first.matrix.coupled]
        self.entries = places[np.concatenate(rows)], places[np.concatenate(columns)]
        self._lower, self._upper = np.concatenate(lower), np.concatenate(upper)

    def triangle(self, squares: Floats) -> Floats:
        total: Floats = squares[self._lower] + squares[self._upper]
        return total / 2


def _alike(batches: Iterable[BatchSystem]) -> list[list[BatchSystem]]:
    groups = defaultdict(list)
    for blocks in batches:
        if len(blocks.matrix.coupled):
            place = blocks.border.tobytes() if blocks.border.shape[1] == 1 else blocks
            groups[blocks.matrix, type(blocks.solver), place].append(blocks)
    return list(groups.values())


def explicit_seconds(arrowhead: Arrowhead) -> float:
    """An estimate of what forming and factoring Z adds to factoring the blocks."""
    forming, entries, largest = 0.0, 0, 0
    for group in _alike(arrowhead.batches):
        forming += sum(blocks.solver.seconds()[1] * blocks.batch.lanes for blocks in group)
        sizes = np.array([len(clique) for clique in group[0].solver.cliques])
        entries += int((sizes**2).sum()) * group[0].border.shape[1]
        largest = max(largest, sizes.max())
    comm = arrowhead.nlp.comm
    factoring = comm.max(largest) ** 3 / 3 * costs.BLAS_PRODUCT + arrowhead.size * costs.MUMPS_FACTOR_ROW
    return comm.max(forming + entries * costs.ASSEMBLED_ENTRY) + factoring


class ExplicitSchur:
    """Z is summed from the blocks' terms, and factored by LAPACK if it is dense and by MUMPS if not."""

    def __init__(self, arrowhead: Arrowhead) -> None:
        self._arrowhead = arrowhead
        self._terms = [_Term(group) for group in _alike(arrowhead.batches)]
        self._term_of = {blocks: index for index, term in enumerate(self._terms) for blocks in term.batches}
        parts: list[tuple[Ints, Ints]] = [term.entries for term in self._terms]
        parts += [blocks.corner_entries() for blocks in arrowhead.batches]
        self._matrix = BorderMatrix(arrowhead.nlp.comm, arrowhead.size, parts)
        pattern = self._matrix.pattern
        self._solver = (
            DenseLDL(arrowhead.size, expect_definite=not arrowhead.nlp.n_border_constraints)
            if pattern is None
            else Mumps(arrowhead.size, *pattern)
        )

    def factor(self) -> int | None:
        arrowhead, nlp = self._arrowhead, self._arrowhead.nlp
        with nlp.stopwatch("blocks"):
            negative = nlp.comm.sum(self._eliminate_blocks())
        if np.isnan(negative) or not arrowhead.size:
            return None if np.isnan(negative) else int(negative)
        with nlp.stopwatch("border"):
            count = self._solver.factor(
                self._matrix.total(nlp.comm, arrowhead.border_of(*arrowhead.diagonals))
            )
        return None if count is None else int(negative) + count

    def _eliminate_blocks(self) -> float:
        """The blocks' negative eigenvalues, or NaN."""
        arrowhead, negative = self._arrowhead, 0.0
        self._matrix.clear()
        sums: dict[int, Floats] = {}
        for part, (blocks, corner, count, term) in enumerate(
            arrowhead.each(self._eliminate), len(self._terms)
        ):
            self._matrix.add(part, corner)
            negative += np.nan if count is None else count
            if term is not None:
                index = self._term_of[blocks]
                sums[index] = np.add(term, sums.get(index, 0.0), out=term)
                if blocks is self._terms[index].batches[-1]:
                    self._matrix.add(index, self._terms[index].triangle(sums.pop(index)))
        return negative

    def _eliminate(
        self, blocks: BatchSystem, derivatives: Derivatives
    ) -> tuple[BatchSystem, Floats, int | None, Floats | None]:
        """The batch, its part of C, its negative eigenvalues unless it is singular, and any Schur term."""
        arrowhead, corner = self._arrowhead, blocks.matrix.corner_values(*derivatives)
        if not blocks.matrix.n_own:
            return blocks, corner, 0, None
        if blocks not in self._term_of:
            return blocks, corner, blocks.factor(arrowhead.diagonals, derivatives), None
        found = blocks.eliminate(arrowhead.diagonals, derivatives, blocks.batch in arrowhead.transient)
        count, term = found or (None, None)
        return blocks, corner, count, term

    def solve(self, rhs: Floats, tolerance: float) -> Floats:
        with self._arrowhead.nlp.stopwatch("border"):
            return self._solver.solve(rhs) if len(rhs) else rhs

    def pivot_more_carefully(self) -> bool:
        return isinstance(self._solver, Mumps) and self._solver.pivot_more_carefully()
