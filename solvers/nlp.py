"""A nonlinear program in bordered-block form:

    min Σ f_s(x_0, x_s)   s.t.   c_s(x_0, x_s) and Σ g_s(x_0, x_s) within bounds, x within bounds

Each rank's vectors start with the border (x_0, or the rows Σ g_s), which all ranks hold alike, and go
on with the blocks of that rank.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .arrays import Bools, Floats
from .blocks import Batch, BlockModel, add_lanes
from .comm import Communicator
from .jit.functions import jitable
from .stopwatch import Stopwatch
from .tapes import Tapes
from .threads import in_threads

# A Jacobian is heavy if its rows read more shared variables than this, on average.
_HEAVY_JACOBIAN = 12
# So many values of heavy Jacobians are kept in memory, and the rest are computed at each use.
_KEPT_JACOBIAN_VALUES = 2_000_000
# With more variables and rows than this, Python's share of an iteration no longer matters.
_LARGEST_DIRECT = 20_000
# With more degrees of freedom, flat directions are the rule, and a search along one of them shows little.
_FEW_PARAMETERS = 50
# Batches with fewer variables and rows than this, on average, spend their time in Python and not in kernels.
_SMALLEST_THREADED_BATCH = 10_000


class Units(NamedTuple):
    """The typical sizes of an NLP's variables, of its rows' terms and of its objective's terms."""

    variables: Floats
    rows: Floats
    objective: float


@dataclass(eq=False)
class BlockNLP:
    """A compiled graph: min f(x) with row_lower ≤ c(x) ≤ row_upper and lower ≤ x ≤ upper."""

    comm: Communicator
    batches: Sequence[Batch]
    n_border_variables: int
    n_border_constraints: int
    #: NaN where the model gives no starting value.
    start: Floats
    lower: Floats
    upper: Floats
    row_lower: Floats
    row_upper: Floats
    #: The multipliers of an earlier solve that ended at `start`.
    multipliers: Floats | None = None
    #: That solve's `Result.analysis`.
    analysis: object = None
    #: For each variable and each row, how strong the barrier on its bounds should be. None if all are alike.
    barrier_weights: tuple[Floats, Floats] | None = None

    def __post_init__(self) -> None:
        self.stopwatch = Stopwatch(self.comm)
        #: The inverses of the user's scaling factors, if there are any.
        self.given_units: Units | None = None
        #: How the last solve was put to its solver, and the rescaled NLP that any solve has needed.
        self.conditioning: object = None
        self.view: BlockNLP | None = None

    def renew(
        self,
        comm: Communicator,
        start: Floats,
        lower: Floats,
        upper: Floats,
        row_lower: Floats,
        row_upper: Floats,
    ) -> None:
        """Prepare for another solve on the same ranks. The batches' data may have been overwritten too."""
        self.comm, self.stopwatch, self.multipliers, self.analysis = comm, Stopwatch(comm), None, None
        self.start, self.lower, self.upper = start, lower, upper
        self.row_lower, self.row_upper = row_lower, row_upper

    def tapes(self) -> Tapes | None:
        """Its functions for a kernel, if it is one small block on one rank. They have a copy of the data."""
        size, n_border = (
            len(self.lower) + len(self.row_lower),
            self.n_border_variables + self.n_border_constraints,
        )
        if (
            self.comm.size > 1
            or n_border
            or size > _LARGEST_DIRECT
            or [each.lanes for each in self.batches] != [1]
        ):
            return None
        return self.batches[0].model.tapes(self.batches[0].data[:, 0])

    def each[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """As `map`, for an item for each batch. It may use threads, so nothing in it may be collective."""
        return in_threads(function, items) if self._suits_threads else map(function, items)

    @cached_property
    def _suits_threads(self) -> bool:
        is_large = len(self.lower) + len(self.row_lower) >= _SMALLEST_THREADED_BATCH * len(self.batches)
        return is_large and all(batch.model.is_thread_safe for batch in self.batches)

    def summed_columns(self, function: Callable[[Batch], Floats]) -> Floats:
        """The vector over the variables to which each batch adds this matrix over its columns."""
        total = np.zeros(len(self.lower))

        def add_own(batch: Batch) -> Floats:
            local = function(batch)
            batch.own_variables(total)[:] = local[: batch.model.n_variables]
            return local[batch.model.n_variables :]

        for batch, shared in zip(self.batches, self.each(add_own, self.batches), strict=True):
            add_lanes(total, batch.border_variables, shared)
        return self.sum_variables(total)

    def summed_rows(self, function: Callable[[Batch], Floats]) -> Floats:
        """Likewise, over the rows."""
        total = np.zeros(len(self.row_lower))

        def add_own(batch: Batch) -> Floats:
            local = function(batch)
            batch.own_constraints(total)[:] = local[: batch.model.n_constraints]
            return local[batch.model.n_constraints :]

        for batch, shared in zip(self.batches, self.each(add_own, self.batches), strict=True):
            add_lanes(total, batch.border_constraints, shared)
        return self.sum_constraints(total)

    def sum_variables(self, x: Floats) -> Floats:
        """Complete a vector to whose border each rank has added its part."""
        self.comm.add_up(x[: self.n_border_variables])
        return x

    def sum_constraints(self, y: Floats) -> Floats:
        """Complete a vector over the rows, to whose border each rank has added its part."""
        self.comm.add_up(y[: self.n_border_constraints])
        return y

    @cached_property
    def owned_variables(self) -> Bools:
        """The entries that this rank counts in a sum over all ranks."""
        return self._owned(len(self.lower), self.n_border_variables)

    @cached_property
    def owned_constraints(self) -> Bools:
        """The rows that this rank counts in a sum over all ranks."""
        return self._owned(len(self.row_lower), self.n_border_constraints)

    def _owned(self, size: int, border: int) -> Bools:
        owned = np.ones(size, bool)
        owned[:border] = self.comm.rank == 0
        return owned

    @cached_property
    def transient(self) -> set[Batch]:
        """The batches whose derivatives and factors are computed anew at each use.

        Where many rows read many shared variables, the derivatives are large but cheap beside the Schur term.
        """
        wide = [
            batch
            for batch in self.batches
            if (batch.model.jacobian_sparsity.columns >= batch.model.n_variables).sum()
            > _HEAVY_JACOBIAN * batch.model.n_rows
        ]
        sizes = np.cumsum([len(batch.model.jacobian_sparsity.rows) * batch.lanes for batch in wide])
        return {batch for batch, size in zip(wide, sizes, strict=True) if size > _KEPT_JACOBIAN_VALUES}

    @cached_property
    def fragile(self) -> Bools:
        """The variables that must not be evaluated outside their bounds."""
        return self._marked(lambda model: model.fragile_columns)

    @cached_property
    def curved_anywhere(self) -> bool:
        """False for a linear program."""
        return self.comm.any(bool(self.curved.any()))

    @cached_property
    def curved(self) -> Bools:
        """The variables that have second derivatives."""
        return self._marked(lambda model: np.isin(np.arange(model.n_columns), model.hessian_sparsity()))

    def _marked(self, columns: Callable[[BlockModel], Bools]) -> Bools:
        marks = {model: columns(model)[:, None] for model in {batch.model for batch in self.batches}}
        return self.summed_columns(lambda batch: batch.stack(marks[batch.model].astype(float))) > 0

    @property
    def degrees_of_freedom(self) -> int:
        """The variables less the equalities. A simulation has none, and is called square."""
        equalities = np.count_nonzero((self.row_lower == self.row_upper) & self.owned_constraints)
        return int(self.comm.sum(float(np.count_nonzero(self.owned_variables) - equalities)))

    @property
    def may_have_plateaus(self) -> bool:
        """Whether a flat minimum should be doubted, as that of a fit with a few parameters must be."""
        return 0 < self.degrees_of_freedom <= _FEW_PARAMETERS and self.curved_anywhere

    @property
    def n_blocks(self) -> int:
        """On all the ranks, without those that have no variables of their own."""
        return int(self.comm.sum(sum(batch.lanes for batch in self.batches if batch.model.n_variables)))

    @property
    def has_linear_constraints(self) -> bool:
        """Whether the whole Jacobian is the same at every point."""
        return not self.comm.any(not all(batch.model.constant_entries.all() for batch in self.batches))


class Point:
    """The NLP's functions at one x, each evaluated on first use. Every member is collective."""

    def __init__(self, nlp: BlockNLP, x: Floats, values: Iterable[Floats] | None = None) -> None:
        """`values` gives each batch's rows and objective, where the caller knows them already."""
        self.nlp = nlp
        self.x = x
        self._jacobians: dict[Batch, Floats] = {}
        if values is not None:
            self._values = self._sum(dict(zip(nlp.batches, values, strict=True)).__getitem__)

    @cached_property
    def _values(self) -> tuple[float, Floats]:
        with self.nlp.stopwatch("functions"):
            return self._sum(lambda batch: batch.model.values(batch.inputs(self.x)))

    def _sum(self, values_of: Callable[[Batch], Floats]) -> tuple[float, Floats]:
        costs = dict.fromkeys(self.nlp.batches, 0.0)

        def rows(batch: Batch) -> Floats:
            values = values_of(batch)
            costs[batch] = values[-1].sum()
            return values[:-1]

        constraints = self.nlp.summed_rows(rows)
        return self.nlp.comm.sum(sum(costs.values())), constraints

    @property
    def objective(self) -> float:
        """The value of f(x)."""
        return self._values[0]

    @property
    def constraints(self) -> Floats:
        """This rank's entries of c(x)."""
        return self._values[1]

    @cached_property
    def gradient(self) -> Floats:
        """This rank's entries of the gradient of f."""
        with self.nlp.stopwatch("derivatives"):
            return self.nlp.summed_columns(lambda batch: batch.model.gradient(batch.inputs(self.x)))

    def jacobian(self, batch: Batch) -> Floats:
        """Not collective."""
        if (jacobian := self._jacobians.get(batch)) is None:
            with self.nlp.stopwatch("derivatives"):
                jacobian = batch.model.jacobian(batch.inputs(self.x))
            if batch not in self.nlp.transient:
                self._jacobians[batch] = jacobian
        return jacobian

    def jacobians(self) -> Iterator[tuple[Batch, Floats]]:
        """Yield each batch with the entries of its Jacobian. It is not collective."""
        return ((batch, self.jacobian(batch)) for batch in self.nlp.batches)

    def moved_to(self, x: Floats) -> Point:
        """The same NLP at another x."""
        return Point(self.nlp, x)

    def jacobian_transpose(self, y: Floats, absolute: bool = False) -> Floats:
        """The product Jᵀy, with the absolute values of J if so asked."""

        def product(batch: Batch) -> Floats:
            sweep, values = batch.model.jacobian_product.transposed, self.jacobian(batch)
            return sweep.times(np.abs(values) if absolute else values, batch.rows(y), batch.model.n_columns)

        with self.nlp.stopwatch("derivatives"):
            return self.nlp.summed_columns(product)

    def term_sizes(self, sizes: Floats) -> Floats:
        """How large each row's terms are, for variables of these sizes: `abs(J) @ sizes`."""

        def product(batch: Batch) -> Floats:
            sweep, values = batch.model.jacobian_product, np.abs(self.jacobian(batch))
            return sweep.times(values, batch.columns(sizes), batch.model.n_rows)

        return self.nlp.summed_rows(product)

    def row_gradient_norms(self) -> Floats:
        """Each constraint's largest derivative; for a border constraint, the sum of its blocks' largest."""

        def norms(batch: Batch) -> Floats:
            rows, starts = np.unique(batch.model.jacobian_sparsity.rows, return_index=True)
            local = np.zeros((batch.model.n_rows, batch.lanes))
            local[rows] = np.maximum.reduceat(np.abs(self.jacobian(batch)), starts)
            return local

        return self.nlp.summed_rows(norms)

    def bound_relaxations(self) -> Floats:
        """The share of the usual amount by which each variable's bounds may be widened during a solve.

        It is put back inside them at the end, which must not upset an equality that is steep in it.
        """
        equal = (self.nlp.row_lower == self.nlp.row_upper).astype(float)
        return relaxation_share(self.jacobian_transpose(equal, absolute=True))

    def is_near_feasible_for_its_size(self) -> bool:
        """False if some constraint would stay violated however the variables moved, on their own scale."""
        reach = self.row_gradient_norms() * self.nlp.comm.norm(self.x) + 1e-4
        return not self.nlp.comm.any(bool((np.abs(self.row_violations()) > reach).any()))

    def typical_slope(self) -> float:
        """The mean size of the objective's nonzero derivatives, which multipliers tend to share; else 1."""
        slopes = np.abs(self.gradient[self.nlp.owned_variables])
        total, count = self.nlp.comm.add_up(np.array([slopes.sum(), np.count_nonzero(slopes)]))
        return float(total / count) if count else 1.0

    def has_values(self) -> bool:
        """Return whether the objective and all the rows are finite."""
        return bool(np.isfinite(self.objective) and np.isfinite(self.nlp.comm.norm(self.constraints)))

    def has_derivatives(self) -> bool:
        """Return whether the gradient and the Jacobian are finite."""
        with self.nlp.stopwatch("derivatives"):
            sums = list(self.nlp.each(lambda batch: self.jacobian(batch).sum(), self.nlp.batches))
        total = self.gradient.sum() + sum(sums)
        return bool(np.isfinite(self.nlp.comm.sum(float(total))))

    def row_violations(self) -> Floats:
        """Return the signed distance of each row from its bounds."""
        return excess(self.constraints, self.nlp.row_lower, self.nlp.row_upper)

    @cached_property
    def violation(self) -> float:
        """The largest excess over a bound of a constraint or a variable."""
        nlp, rows = self.nlp, self.constraints
        pairs = (nlp.row_lower, rows), (rows, nlp.row_upper), (nlp.lower, self.x), (self.x, nlp.upper)
        return nlp.comm.max(float(np.max([(low - high).max(initial=0.0) for low, high in pairs])))


@jitable
def relaxation_share(steepness: Floats) -> Floats:
    """As `Point.bound_relaxations`, from the sum of a variable's slopes in the equalities."""
    return 1 / np.fmin(np.fmax(steepness / 100, 1.0), 1e3)


@jitable
def excess(values: Floats, lower: Floats, upper: Floats) -> Floats:
    """The signed distance of each value from its interval."""
    return values - np.minimum(np.maximum(values, lower), upper)
