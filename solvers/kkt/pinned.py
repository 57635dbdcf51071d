"""A preconditioner for scenarios that pin the border, as hard limits and piecewise-linear costs make them do.

No scenario can then stand for another. But most variables of the border are held by their own bounds, or by
pins that involve no other variables. So P keeps, from every block's sketch Z_s = R Rᵀ + E[u uᵀ]:

- for all variables, the entries within each small group;
- for the *tied* variables, on which R matters, all of R Rᵀ;
- for the few *free* variables that the scenarios hold most, against their own bounds, all of Z exactly.

Each part is a sum of squares, so P is definite.
"""

import numpy as np
import scipy

from ..arrays import Bools, Floats, Ints, positions
from ..linear.panels import Panels
from . import costs
from .arrowhead import Arrowhead
from .batch_system import BatchSystem
from .block_solvers import FixedPivots
from .border import BorderMatrix
from .definite import DefiniteFactors
from .sketch import N_SAMPLES, Sketcher

# R begins with so many columns, each of which costs a product with Z.
_FIRST_RANK = 4
# They double up to this number while the iterations cost more.
_LARGEST_RANK = 32
# A variable is tied if the pins give it this share of its diagonal entry,
_TIED_SHARE = 0.02
# and free if the scenarios as a whole give it this share.
_FREE_SHARE = 0.05
_TIED_PRODUCTS = 8  # as many products with Z as the tied variables may cost
# The free variables may cost this share of the last step's iterations,
_FREE_COST = 0.5
# not counting so many, which any step takes.
_FEWEST_ITERATIONS = 8
# They also keep this share of what they were allowed before, so that one easy step does not undo them.
_MEMORY = 0.9
_FIRST_FREE_PRODUCTS = 4  # as many as they may cost at first
# The diagonal is raised by this share, so that rounding in the stiff terms leaves P definite.
_ROUNDING = 1e-13


class Pinned:
    """A `Preconditioner`."""

    def __init__(self, arrowhead: Arrowhead, product_seconds: float) -> None:
        self._arrowhead, self._product_seconds, nlp = arrowhead, product_seconds, arrowhead.nlp
        reading = [blocks for blocks in arrowhead.batches if len(blocks.batch.border_variables)]
        self._sketched = [blocks for blocks in reading if len(blocks.matrix.coupled)]
        self._sketchers = {matrix: Sketcher(matrix) for matrix in {b.matrix for b in self._sketched}}
        pairs = [(blocks.border, self._sketchers[blocks.matrix].pairs) for blocks in self._sketched]
        parts = [(border[first], border[second]) for border, (first, second) in pairs]
        self._groups = BorderMatrix(nlp.comm, arrowhead.size, parts, sparse=True)
        #: These batches' terms are their corners alone, which are kept whole.
        self._plain = [blocks for blocks in reading if not len(blocks.matrix.coupled)]
        parts = [blocks.corner_entries() for blocks in self._plain]
        self._corners = BorderMatrix(nlp.comm, arrowhead.size, parts, sparse=True)
        self._factors = DefiniteFactors(nlp.n_border_variables)
        self._most_lanes = nlp.comm.max(sum(blocks.batch.lanes for blocks in self._sketched))
        self._rank, self._free_seconds = _FIRST_RANK, _FIRST_FREE_PRODUCTS * product_seconds
        self.factor_seconds = self.solve_seconds = 0.0
        self.compression: float | None = 1.0

    def factor(self, rows: scipy.sparse.coo_array) -> int | None:
        arrowhead, nlp, n = self._arrowhead, self._arrowhead.nlp, self._arrowhead.nlp.n_border_variables
        sketches = list(nlp.each(self._sketch, self._sketched))
        pins, samples = ([sketch[side] for sketch in sketches] for side in range(2))
        of_pins, of_samples, corners = self._in_groups(pins), self._in_groups(samples), self._plain_corners()
        assert self._groups.pattern is not None
        first, second = self._groups.pattern
        pinning, held = (values[first == second][:n] for values in (of_pins, of_pins + of_samples))
        whole = held + arrowhead.diagonals[0][:n] + np.abs(corners.diagonal()[:n]) + 1e-300

        free_count, free_seconds = self._affordable_free()
        is_free = self._largest(held / whole, _FREE_SHARE, free_count)
        is_tied = is_free | self._largest(pinning / whole, _TIED_SHARE, self._affordable_tied())
        tied = np.flatnonzero(is_tied)
        dense, free = self._outer_products(pins, tied), np.flatnonzero(is_free[tied])
        dense[np.ix_(free, free)] = self._exact(tied[free])
        in_groups = of_pins * ~(is_tied[first] | is_tied[second])
        in_groups += of_samples * ~(is_free[first] | is_free[second])
        in_groups[np.flatnonzero(first == second)[:n]] += _ROUNDING * held
        i, j = np.tril_indices(len(tied))
        pattern = np.hstack([rows.coords, corners.coords, (first, second), (tied[i], tied[j])])
        values = np.concatenate([rows.data, corners.data, in_groups, dense[i, j]])
        typical = float(np.median(whole)) if np.median(whole) > 1e-300 else 1.0
        negative = self._factors.factor(arrowhead.size, pattern, values, nlp.n_border_constraints, typical)
        self.factor_seconds = (
            (self._rank + N_SAMPLES) * self._product_seconds
            + free_seconds * len(free) / max(1, free_count)
            + len(tied) ** 2 * self._tied_entry_seconds
            + self._factors.factor_seconds
        )
        self.solve_seconds = self._factors.solve_seconds
        return negative

    def _sketch(self, blocks: BatchSystem) -> tuple[Floats, Floats]:
        diagonal, derivatives = blocks.own(*self._arrowhead.diagonals), self._arrowhead.derivatives(blocks)
        return self._sketchers[blocks.matrix].sketch(blocks, diagonal, derivatives, self._rank)

    def _in_groups(self, vectors: list[Floats]) -> Floats:
        """The sum of the vectors' outer products, in the groups' pattern."""
        self._groups.clear()
        for part, (blocks, by_lane) in enumerate(zip(self._sketched, vectors, strict=True)):
            first, second = self._sketchers[blocks.matrix].pairs
            self._groups.add(part, np.einsum("lik,lik->il", by_lane[:, first], by_lane[:, second]))
        return self._groups.total(self._arrowhead.nlp.comm).copy()

    def _plain_corners(self) -> scipy.sparse.coo_array:
        """Without the border's constraints, which are given to `factor`."""
        arrowhead = self._arrowhead
        self._corners.clear()
        for part, blocks in enumerate(self._plain):
            self._corners.add(part, blocks.matrix.corner_values(*arrowhead.derivatives(blocks)))
        assert self._corners.pattern is not None
        (rows, columns), values = self._corners.pattern, self._corners.total(arrowhead.nlp.comm)
        kept = rows < arrowhead.nlp.n_border_variables
        return scipy.sparse.coo_array(
            (values[kept], (rows[kept], columns[kept])), (arrowhead.size, arrowhead.size)
        )

    def _largest(self, shares: Floats, least: float, count: int) -> Bools:
        """Marks fewer than `count` indices of the border, in whole groups, whose shares are the largest."""
        assert self._groups.pattern is not None
        first, second = self._groups.pattern
        own = np.pad(shares, (0, self._arrowhead.size - len(shares)))
        of_group = own.copy()
        np.maximum.at(of_group, np.append(first, second), own[np.append(second, first)])
        return of_group > float(np.sort(of_group)[::-1][count:].max(initial=least))

    @property
    def _tied_entry_seconds(self) -> float:
        return self._most_lanes * self._rank * costs.BLAS_PRODUCT / 2 + costs.ASSEMBLED_ENTRY

    def _affordable_tied(self) -> int:
        seconds = _TIED_PRODUCTS * self._product_seconds + self._free_seconds
        by_entries, by_factoring = seconds / self._tied_entry_seconds, 3 * seconds / costs.BLAS_PRODUCT
        return int(min(by_entries ** (1 / 2), by_factoring ** (1 / 3)))

    def _affordable_free(self) -> tuple[int, float]:
        """How many free variables there may be, and what they would cost."""
        comm, n = self._arrowhead.nlp.comm, self._arrowhead.nlp.n_border_variables
        if comm.any(not all(map(_has_exact_parts, self._sketched))):
            return 0, 0.0
        # The cost of a share of the variables is about that share of a sweep and its square of BLAS's.
        work = [
            blocks.solver.term_seconds() * blocks.batch.lanes
            for blocks in self._sketched
            if isinstance(blocks.solver, FixedPivots)
        ]
        in_sweeps, in_blas = (comm.max(seconds) for seconds in sum(work, np.zeros(2)))
        shares = np.arange(n + 1) / n
        seconds = shares * in_sweeps + shares**2 * (in_blas + n**2 * costs.ASSEMBLED_ENTRY)
        count = int(np.count_nonzero(seconds <= self._free_seconds)) - 1
        return count, float(seconds[count])

    def _outer_products(self, pins: list[Floats], tied: Ints) -> Floats:
        """Σ R Rᵀ on these variables."""
        places, total = positions(tied, self._arrowhead.size), np.zeros((len(tied), len(tied)))
        for blocks, by_lane in zip(self._sketched, pins, strict=True):
            # The last place takes the variables that are not tied.
            spread = np.zeros((len(tied) + 1, len(by_lane), self._rank))
            spread[places[blocks.batch.border_variables.T], np.arange(len(by_lane))[:, None]] = by_lane
            columns = spread.reshape(len(spread), -1)[:-1]
            total += columns @ columns.T
        return self._arrowhead.nlp.comm.add_up(total)

    def _exact(self, free: Ints) -> Floats:
        """Σ Z_s on these variables."""
        arrowhead, total = self._arrowhead, np.zeros((len(free), len(free)))
        places = positions(free, arrowhead.size)
        panels: dict[object, Panels] = {}
        for blocks in self._sketched if len(free) else ():
            matrix, derivatives, local = (
                blocks.matrix,
                arrowhead.derivatives(blocks),
                places[blocks.border[:, 0]],
            )
            # Like the squares below, it counts through its symmetric part.
            first, second = local[matrix.corner.rows], local[matrix.corner.columns]
            values, kept = matrix.corner_values(*derivatives).sum(axis=1), np.minimum(first, second) >= 0
            np.add.at(total, (first[kept], second[kept]), (values * (1 + (first != second)))[kept])
            columns = local[matrix.coupled[matrix.coupling.columns]]
            if not (kept := columns >= 0).any():
                continue
            solver = blocks.solver
            assert isinstance(solver, FixedPivots)
            if (key := (matrix, local.tobytes())) not in panels:
                panels[key] = solver.panels_for(matrix.coupling.rows[kept], columns[kept], len(free))
            squares = solver.term(panels[key], matrix.coupling_values(*derivatives)[kept], summed=True)
            for clique in panels[key].cliques:
                square, squares = np.split(squares, [len(clique) ** 2])
                total[np.ix_(clique, clique)] += square.reshape(len(clique), -1)
        arrowhead.nlp.comm.add_up(total)
        return (total + total.T) / 2

    def solve(self, rhs: Floats) -> Floats:
        return self._factors.solve(rhs)

    def learn(self, directions: Floats, products: Floats) -> None:
        spent = (len(directions) - _FEWEST_ITERATIONS) * self._product_seconds
        self._free_seconds = max(_MEMORY * self._free_seconds, _FREE_COST * spent)

    def improve(self, seconds: float) -> bool:
        """Makes room for more free variables, and if they had it already, finds more pins."""
        if seconds < self.factor_seconds:
            return False
        if 2 * self._free_seconds > _FREE_COST * seconds:
            self._rank = min(_LARGEST_RANK, 2 * self._rank)
        self._free_seconds = max(2 * self._free_seconds, _FREE_COST * seconds)
        return True


def _has_exact_parts(blocks: BatchSystem) -> bool:
    return isinstance(blocks.solver, FixedPivots) and blocks.border.shape[1] == 1
