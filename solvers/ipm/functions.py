"""The NLP's functions for the barrier loop. A small block runs its tapes, and other NLPs ask a `Point`."""

import numpy as np

from ..arrays import Floats, largest
from ..jit.structs import Struct, Vector, in_python
from ..jit.vectors import add_products, assign, each, fill, raise_at
from ..nlp import BlockNLP, Point, excess
from ..tapes import Tapes
from .ranks import Owned, Ranks


class ModelPoint(Struct):
    """An x, and the values of the functions there."""

    x: Vector
    #: The constraints, and then the objective.
    values: Vector
    constraints: Vector
    #: The gradient, and then the Jacobian, which only tapes keep here.
    derivatives: Vector
    gradient: Vector
    jacobian: Vector
    is_differentiated: bool
    #: Whether they are all finite.
    has_derivatives: bool

    def __init__(self, functions: Functions) -> None:
        n, m = len(functions.lower), len(functions.row_lower)
        self.x, self.values = np.empty(n), np.empty(m + 1)
        self.constraints = self.values[:m]
        self.derivatives = np.empty(n + len(functions.tapes.rows) if functions.has_tapes else n)
        self.gradient, self.jacobian = self.derivatives[:n], self.derivatives[n:]
        #: Without tapes, it is this that evaluates.
        self.point: Point | None = None

    @property
    def objective(self) -> float:
        return self.values[len(self.constraints)]  # type: ignore[no-any-return]


class Functions(Struct):
    """Every method is collective."""

    ranks: Ranks
    variables: Owned
    rows: Owned
    lower: Vector
    upper: Vector
    row_lower: Vector
    row_upper: Vector
    has_tapes: bool
    tapes: Tapes
    #: That of an NLP that is one block, as its batch holds it.
    _data: Vector
    #: These carry vectors to Python and back.
    _of_columns: Vector
    _of_rows: Vector

    def __init__(self, nlp: BlockNLP) -> None:
        self.nlp, self.ranks = nlp, Ranks(nlp.comm)
        self.variables, self.rows = (
            Owned(self.ranks, nlp.owned_variables),
            Owned(self.ranks, nlp.owned_constraints),
        )
        self.lower, self.upper, self.row_lower, self.row_upper = (
            np.ascontiguousarray(side, float) for side in (nlp.lower, nlp.upper, nlp.row_lower, nlp.row_upper)
        )
        if [batch.lanes for batch in nlp.batches] == [1]:
            self._data = nlp.batches[0].data[:, 0]
        if (tapes := nlp.tapes()) is not None:
            self.has_tapes, self.tapes = True, tapes
        self._of_columns, self._of_rows = np.empty(len(nlp.lower)), np.empty(len(nlp.row_lower))

    def set_data(self, data: Floats) -> None:
        """Overwrite the first rows of data of an NLP that is one block."""
        assign(self._data, data)
        if self.has_tapes:
            assign(self.tapes.data, data)

    def point_for(self, at: ModelPoint) -> Point:
        """Python's view of a point. It stays valid when that one moves."""
        return at.point or Point(self.nlp, at.x.copy(), [at.values[:, None]])

    def evaluate(self, at: ModelPoint) -> None:
        """To be called whenever the point's x has changed."""
        at.is_differentiated = False
        if self.has_tapes:
            self.tapes.values(at.x, at.values)
        else:
            self._evaluate(at)

    @in_python
    def _evaluate(self, at: ModelPoint) -> None:
        at.point = Point(self.nlp, at.x.copy())
        at.constraints[:], at.values[-1] = at.point.constraints, at.point.objective

    def differentiate(self, at: ModelPoint) -> bool:
        """Find the first derivatives, unless that has been done. False if one is not finite."""
        if not at.is_differentiated:
            at.is_differentiated = True
            if self.has_tapes:
                self.tapes.derivatives(at.x, at.derivatives)
                at.has_derivatives = largest(at.derivatives) < np.inf
            else:
                at.has_derivatives = self._differentiate(at)
        return at.has_derivatives

    @in_python
    def _differentiate(self, at: ModelPoint) -> bool:
        point = self.point_for(at)
        at.gradient[:] = point.gradient
        return point.has_derivatives()

    def forget(self, at: ModelPoint) -> None:
        """Free the derivatives of a point that has been left, which may be large."""
        if not self.has_tapes:
            self._forget(at)

    @in_python
    def _forget(self, at: ModelPoint) -> None:
        at.point = None

    def jacobian_transpose(self, at: ModelPoint, y: Floats, absolute: bool, out: Floats) -> None:
        """As in `Point`."""
        if self.has_tapes:
            fill(out, 0.0)
            add_products(out, self.tapes.columns, at.jacobian, y, self.tapes.rows, absolute)
        else:
            assign(self._of_rows, y)
            self._jacobian_transpose(at, absolute)
            assign(out, self._of_columns)

    @in_python
    def _jacobian_transpose(self, at: ModelPoint, absolute: bool) -> None:
        self._of_columns[:] = self.point_for(at).jacobian_transpose(self._of_rows, absolute)

    def term_sizes(self, at: ModelPoint, sizes: Floats, out: Floats) -> None:
        """As in `Point`."""
        if self.has_tapes:
            fill(out, 0.0)
            add_products(out, self.tapes.rows, at.jacobian, sizes, self.tapes.columns, True)
        else:
            assign(self._of_columns, sizes)
            self._term_sizes(at)
            assign(out, self._of_rows)

    @in_python
    def _term_sizes(self, at: ModelPoint) -> None:
        self._of_rows[:] = self.point_for(at).term_sizes(self._of_columns)

    def row_gradient_norms(self, at: ModelPoint, out: Floats) -> None:
        """As in `Point`."""
        if self.has_tapes:
            fill(out, 0.0)
            raise_at(out, self.tapes.rows, at.jacobian)
        else:
            self._row_gradient_norms(at)
            assign(out, self._of_rows)

    @in_python
    def _row_gradient_norms(self, at: ModelPoint) -> None:
        self._of_rows[:] = self.point_for(at).row_gradient_norms()

    @in_python
    def typical_slope(self, at: ModelPoint) -> float:
        return self.point_for(at).typical_slope()

    def violation(self, at: ModelPoint) -> float:
        """The largest excess over a bound of a constraint or a variable."""
        for i in each(at.x):
            self._of_columns[i] = excess(at.x[i], self.lower[i], self.upper[i])
        for j in each(at.constraints):
            self._of_rows[j] = excess(at.constraints[j], self.row_lower[j], self.row_upper[j])
        return self.ranks.max(np.maximum(largest(self._of_columns), largest(self._of_rows)))
