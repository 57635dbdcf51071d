"""A preconditioner for the matrix-free step: a diagonal, plus RᵀR for a few hundred rows R.

The step's matrix is a sum of JᵀCJ over the scenarios, where J is the response of a scenario's states to the
border, and C is their curvature. Each row of R is a sum of ξᵀC^½J over a *cluster* of scenarios, with random
signs ξ, so that RᵀR is that matrix on average. Its leading directions are then nearly right, and conjugate
gradients mend the rest. One transposed sweep gives a row for each scenario, where a product gives only
their sum.

Active limits are few and stiff, so each gets an exact row of its own for as long as there is room.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from ..arrays import Floats, Ints
from ..comm import Communicator
from .curvature import HessianProduct
from .linearisation import LinearBatch

# The cost of the rows grows with the square of their number. The objective gets so many,
_OBJECTIVE_ROWS = 160
# and the limits at most so many.
_LIMIT_ROWS = 120
# Each row of one scenario costs as much as a product with it, so few scenarios get fewer rows.
_MOST_ROWS_PER_LANE = 4
# One sweep gathers about this many slopes at most.
_SLOPES_AT_ONCE = 2**22
# This share of the matrix's diagonal is added to the preconditioner's, which evens out the variables' units.
_DIAGONAL_SHARE = 1e-3
# The Woodbury formula cancels, so the shift is at least this many roundings of the largest row's square.
_ROUNDINGS = 100
# If rounding still leaves the rows' products indefinite, the shift grows tenfold, at most so often.
_MOST_SHIFTS = 8


class BatchCurvature(NamedTuple):
    """A batch's Hessian of the objective, and the root of each state's penalty if its limit is active."""

    part: LinearBatch
    product: HessianProduct
    hessian: Floats
    limit_roots: Floats


class _Rows:
    """Rows that batches add to in turn. Once all are taken, they are used again, which merges clusters."""

    def __init__(self, count: int, size: int, dtype: type) -> None:
        self.count, self._next, self._used = count, 0, 0
        self._matrix: Floats = np.zeros((count, size), dtype)

    @property
    def matrix(self) -> Floats:
        return self._matrix[: self._used]

    def add(self, part: LinearBatch, states: Floats, lanes: Ints, count: int) -> None:
        """Add the gradients for some columns of states, each on its lane, to so many rows at most."""
        cluster = -(-len(lanes) // min(count, self.count))
        count = -(-len(lanes) // cluster)
        if missing := count * cluster - len(lanes):
            states, lanes = np.pad(states, ((0, 0), (0, missing))), np.pad(lanes, (0, missing))
        first = self._next if self._next + count <= self.count else 0
        self._next, self._used = first + count, max(self._used, first + count)
        step = max(1, max(part.batch.lanes, _SLOPES_AT_ONCE // max(1, len(part.slopes))) // cluster)
        rows = self._matrix[first : first + count]
        for start in range(0, count, step):
            chosen = slice(start * cluster, (start + step) * cluster)
            part.pull(np.ascontiguousarray(states[:, chosen]), rows[start : start + step], lanes[chosen])


class Sketch:
    """Every rank has all the rows. Only making it and its first `set_damping` are collective."""

    def __init__(
        self, comm: Communicator, batches: Sequence[BatchCurvature], diagonal: Floats, dtype: type
    ) -> None:
        """`diagonal` is that of any terms that are not in the batches, such as a penalty on the border."""
        self._comm, self._plain, generator = comm, diagonal, np.random.default_rng(comm.rank)
        of_objective, of_limits = (
            _Rows(-(-count // comm.size), len(diagonal), dtype) for count in (_OBJECTIVE_ROWS, _LIMIT_ROWS)
        )
        costed = [batch for batch in batches if batch.hessian.any()]
        work = sum(batch.limit_roots.size for batch in costed)
        for batch in costed:
            count = max(1, of_objective.count * batch.limit_roots.size // work)
            of_objective.add(batch.part, *_objective_seeds(batch, count, generator), count)
        n_active = [int(np.count_nonzero(batch.limit_roots)) for batch in batches]
        for batch, active in zip(batches, n_active, strict=True):
            if active:
                count = max(1, of_limits.count * active // sum(n_active))
                of_limits.add(batch.part, *_limit_seeds(batch, count, generator), count)
        sampled, exact = zip(*comm.gather((of_objective.matrix, of_limits.matrix)), strict=True)
        self._rows, self._n_sampled = np.concatenate([*exact, *sampled]), sum(map(len, sampled))
        squares = [
            np.einsum("ij,ij->j", part, part)
            for part in np.split(self._rows, [len(self._rows) - self._n_sampled])
        ]
        #: An estimate of the diagonal of the objective's part.
        self.diagonal: Floats = diagonal + squares[1]
        self.is_finite = bool(np.isfinite(squares).all())
        self._gram: Floats | None = None

    def _scale_rows(self, damping: Floats) -> Floats:
        """Fix the shape of the diagonal, make it the identity, and return the rows' inner products."""
        self._shape = damping + self._plain + _DIAGONAL_SHARE * (self.diagonal - self._plain)
        self._scales, self._first_damping = self._shape**-0.5, damping
        self._rows *= self._scales.astype(self._rows.dtype)
        share = self._comm.share(len(damping))
        own = self._rows[:, share.start : share.stop]
        gram = self._comm.add_up((own @ own.T).astype(float))
        self._least_shift = _ROUNDINGS * np.finfo(own.dtype).eps * gram.diagonal().max(initial=0.0)
        if self._n_sampled > 1:
            # A pivot is how far a row lies from the earlier ones, so the last show what is left unresolved.
            factor, failed = scipy.linalg.lapack.dpotrf(
                gram + self._least_shift * np.eye(len(gram)), lower=True
            )
            pivots = factor.diagonal()[-self._n_sampled // 2 :] ** 2
            self._least_shift = max(self._least_shift, 0.0 if failed else float(np.mean(pivots)))
        return gram

    def set_damping(self, damping: Floats) -> None:
        """Later calls may only give a multiple of the first."""
        gram = self._gram = self._scale_rows(damping) if self._gram is None else self._gram
        shift = max(1 + float(np.mean((damping - self._first_damping) / self._shape)), self._least_shift)
        for _ in range(_MOST_SHIFTS):
            self._factor, failed = scipy.linalg.lapack.dpotrf(gram + shift * np.eye(len(gram)), lower=True)
            if not failed:
                break
            shift *= 10
        self._shift = shift

    def solve(self, vector: Floats) -> Floats:
        """Multiply by the inverse of the preconditioner, up to a constant factor."""
        scaled = vector * self._scales
        if len(self._rows):
            size, dtype = np.abs(scaled).max() or 1.0, self._rows.dtype
            inner = scipy.linalg.lapack.dpotrs(
                self._factor, self._rows @ (scaled / size).astype(dtype), lower=True
            )[0]
            scaled -= size * (inner.astype(dtype) @ self._rows)
        solution: Floats = scaled * self._scales / self._shift
        return solution


def _signs(generator: np.random.Generator, shape: tuple[int, ...]) -> Floats:
    signs: Floats = 2.0 * generator.integers(2, size=shape, dtype=bool) - 1
    return signs


def _objective_seeds(
    batch: BatchCurvature, count: int, generator: np.random.Generator
) -> tuple[Floats, Ints]:
    """Return columns of states whose outer products add up to the Hessian on average, and their lanes."""
    part, product, hessian, _ = batch
    n_lanes, n = part.batch.lanes, part.batch.model.n_variables
    repeats = min(max(1, round(count / n_lanes)), _MOST_ROWS_PER_LANE)
    scales = product.root_scales(hessian) / np.sqrt(repeats)
    columns = np.hstack([product(hessian, scales * _signs(generator, scales.shape)) for _ in range(repeats)])
    states = np.zeros((part.tangent.n_states, repeats * n_lanes))
    states[:n], states[part.tangent.n_inner :] = columns[:n], columns[n:]
    return states, np.tile(np.arange(n_lanes), repeats)


def _limit_seeds(batch: BatchCurvature, count: int, generator: np.random.Generator) -> tuple[Floats, Ints]:
    """The same for the active limits. If there are more than rows, those of one lane share columns."""
    lanes, places = np.nonzero(batch.limit_roots.T)
    ranks = np.arange(len(lanes)) - lanes.searchsorted(lanes)
    # The number of columns that it takes to give each lane up to one, up to two, and so on.
    per_lane = max(1, int(np.count_nonzero(np.cumsum(np.bincount(ranks)) <= count)))
    keys, columns = np.unique(lanes * per_lane + ranks % per_lane, return_inverse=True)
    states = np.zeros((len(batch.limit_roots), len(keys)))
    states[places, columns] = batch.limit_roots[places, lanes] * _signs(generator, lanes.shape)
    return states, keys // per_lane
