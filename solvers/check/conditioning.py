"""Chooses how an NLP is put to a solver: in which units, how tightly, and without which idle bounds."""

from typing import NamedTuple

import numpy as np

from ..arrays import Bools, Floats, scatter
from ..blocks import Batch
from ..nlp import BlockNLP, Point, Units
from .evaluation import JacobianEntries
from .optimality import nearby
from .passes import median
from .units import find_units

#: Solvers cope by themselves with sizes up to this factor from 1, and a modeller's units are then kept.
COMFORTABLE = 1e3
_MANY = 0.05  # the share of the variables or the rows that may lie beyond it
_FEW_VALUES = 10  # so many may be ordinary by chance
_LARGEST_ROW = 1e4  # a further factor for rows
# A rescaled NLP keeps the sizes that are within this factor of 1, since the fit is no more exact than that.
_CLOSE_TO_ONE = 16.0
# Solvers scale a large objective down themselves and still test it unscaled, so it is left up to this size.
_LARGEST_COST = 1e6
# An objective that is smaller than this in all is scaled up.
_SMALLEST_OBJECTIVE = 1e-2
# The default tolerance suits an objective whose typical term is at least this large.
_SMALLEST_COST = 0.05
# A bound that is this many times a size away from the start most likely stands for "no limit".
_IDLE = 1e9


class Conditioning(NamedTuple):
    """The settings of one run of a solver."""

    #: None for the model's own.
    units: Units | None
    #: A factor on the solver's tolerance.
    tightening: float
    #: A typical term of the objective at the start, or zero if it is constant.
    cost: float
    #: Bounds that are larger than this, in multiples of the units and of the start, are left out.
    idle: float = _IDLE
    #: The further factor on the tolerance with which the answer was polished.
    polish: float = 1.0

    @property
    def sizes(self) -> Floats | float:
        """The variables' typical sizes."""
        return 1.0 if self.units is None else self.units.variables


def first_point(nlp: BlockNLP) -> Point:
    """The model at the user's values. A push off the bounds would already depend on the units."""
    return Point(nlp, np.clip(np.nan_to_num(nlp.start), nlp.lower, nlp.upper))


def conditioning_at(point: Point, comfortable: float = COMFORTABLE) -> Conditioning:
    """The user's scaling factors if there are any, or else natural units if the model's are far from them."""
    units = point.nlp.given_units
    if units is None and _looks_ill_scaled(point, comfortable):
        units = natural_units(point, comfortable)
    return with_objective_for(point, units)


def with_objective_for(point: Point, units: Units | None) -> Conditioning:
    """Add the objective's unit and the tolerance that suit these units of the variables."""
    nlp = point.nlp
    sizes = np.maximum(np.abs(point.x), 1.0 if units is None else units.variables)
    moved = nearby(point, sizes)
    # At a stationary start, only the curvature shows the objective's size.
    curvatures = np.abs((moved.gradient - point.gradient) / (moved.x - point.x))
    terms = np.nan_to_num((np.abs(point.gradient) + curvatures * sizes) * sizes, posinf=0.0)
    typical = float(median(nlp.comm, np.where(terms > 0, terms, np.inf))[0])
    if typical == np.inf:
        return Conditioning(units, 1.0, 0.0)
    if units is None and nlp.comm.sum(float(terms.sum())) < _SMALLEST_OBJECTIVE:
        units = Units(np.ones(len(point.x)), np.ones(len(nlp.row_lower)), 1.0)
    if units is not None and nlp.given_units is None:
        unit = np.exp2(np.round(np.log2(np.clip(1.0, typical / _LARGEST_COST, typical))))
        units = units._replace(objective=float(unit))
    # With weights of 1/N, each term is small though the whole is not.
    return Conditioning(
        units, min(1.0, typical / (units.objective if units else 1.0) / _SMALLEST_COST), typical
    )


def natural_units(point: Point, comfortable: float) -> Units | None:
    """None if the model's own are within the comfortable factor of them."""
    nlp = point.nlp
    flat = _flat_rows(point)
    entries, reaches = _entries_off_zero(point, flat)
    n_shared = nlp.n_border_variables, nlp.n_border_constraints
    # A start may be tiny by chance, as an earlier solution's zeros are. So whatever speaks for the model's
    # own units is believed: a modest box, or a Newton step.
    widest, distances = np.maximum(np.abs(nlp.lower), np.abs(nlp.upper)), _newton_distances(point)
    expected = np.minimum(1.0, np.maximum(distances, np.where(widest < COMFORTABLE, widest / 10, 0.0)))
    from_zero = np.where(distances > 0, distances, reaches) * (point.x == 0)
    units = find_units(point, entries, n_shared, np.maximum(expected, from_zero))
    # Solvers scale a large row down themselves, if its slopes show them that it is large.
    large_rows = units.rows / np.where(flat, 1.0, _LARGEST_ROW)
    factors = np.maximum(units.variables, 1 / units.variables), np.maximum(1 / units.rows, large_rows)
    if not any(_are_far_off(nlp, each, comfortable) for each in factors):
        return None
    variables, rows = (
        np.where(np.maximum(sizes, 1 / sizes) <= _CLOSE_TO_ONE, 1.0, sizes) for sizes in units[:2]
    )
    return Units(variables, rows, 1.0)


def _looks_ill_scaled(point: Point, comfortable: float) -> bool:
    """A quick test that spares most models the fit of their units."""
    nlp, x, violations = point.nlp, np.abs(point.x), np.abs(point.row_violations())
    rows = point.term_sizes(np.ones(len(x)))
    reaches: Floats = np.empty(0)
    if nlp.comm.any(bool((flat := _flat_rows(point)).any())):
        entries, reaches = _entries_off_zero(point, flat)
        rows = nlp.sum_constraints(scatter(entries.rows, np.abs(entries.values), len(rows)))
    slopes = np.abs(point.gradient)
    columns = point.jacobian_transpose(np.ones(len(rows)), absolute=True) + slopes
    widest = np.maximum(np.abs(nlp.lower), np.abs(nlp.upper))
    # A nonlinear function may just be flat at a value that the user gave.
    telling = columns[(x == 0) | ~nlp.curved]
    largest_value = nlp.comm.norm(np.append(x, violations))
    # Only its curvature can show that a variable with no value is huge.
    unknown = nlp.comm.any(bool(slopes[nlp.curved & (x == 0)].any()))
    distances = _newton_distances(point)[x == 0] if unknown else np.empty(0)
    # An idle inequality may be flat too, but then its room shows its size.
    room = np.minimum(point.constraints - nlp.row_lower, nlp.row_upper - point.constraints)
    if largest_value == 0:
        # From a feasible start at zero, the way to go is the Newton step, or as far as the rows allow.
        ways = nlp.comm.norm(distances), float(median(nlp.comm, np.where(room > 0, room, np.inf))[0])
        largest_value = min(way or np.inf for way in ways)
    # Among ordinary starting values, steep slopes are a network's stiffness, and rescaling would do harm.
    n_ordinary = nlp.comm.sum(float(np.count_nonzero((x > 1 / _CLOSE_TO_ONE) & (x < _CLOSE_TO_ONE))))
    stiffness = comfortable if n_ordinary > max(_FEW_VALUES, _MANY * nlp.comm.sum(len(x))) else 1.0
    large = rows / stiffness, slopes / stiffness, distances, reaches, x, violations
    small = np.maximum(rows, room), telling, widest, np.array([largest_value])
    signs = [*large, *(1 / sizes[sizes > 0] for sizes in small)]
    return any(_are_far_off(nlp, factors, comfortable) for factors in signs)


def _are_far_off(nlp: BlockNLP, factors: Floats, comfortable: float) -> bool:
    """Whether many factors pass the comfortable one, or any passes its square. Real models have outliers."""
    counts = [
        len(factors),
        np.count_nonzero(factors > comfortable),
        np.count_nonzero(factors > comfortable**2),
    ]
    total, far, extreme = nlp.comm.add_up(np.array(counts, float))
    return bool(extreme or far > _MANY * total)


def _flat_rows(point: Point) -> Bools:
    """The bounded rows that have no slope here, as x² has none at zero."""
    bounded = np.isfinite(point.nlp.row_lower) | np.isfinite(point.nlp.row_upper)
    flat: Bools = point.term_sizes(np.ones(len(point.x))) == 0
    return bounded & flat


def _entries_off_zero(point: Point, flat: Bools) -> tuple[JacobianEntries, Floats]:
    """The Jacobian, with each flat row's slopes taken where a parabola would reach the row's limit.

    Also returns how far that is for the variables that no other row says anything of, and zero for the rest.
    """
    nlp, entries, n = point.nlp, jacobian_entries(point), len(point.x)
    if not nlp.comm.any(bool(flat.any())):
        return entries, np.zeros(n)
    moved, in_flat = nearby(point, np.maximum(np.abs(point.x), 1.0)), flat[entries.rows]
    curvatures = np.abs(jacobian_entries(moved).values / (moved.x - point.x)[entries.columns])
    gaps = np.minimum(np.abs(point.constraints - nlp.row_lower), np.abs(nlp.row_upper - point.constraints))
    slopes = np.nan_to_num(np.sqrt(curvatures * gaps[entries.rows]), posinf=0.0)
    # The nearest limit counts most in this sum of inverse distances.
    inverses = np.where(in_flat & (slopes > 0), curvatures / slopes, 0.0)
    nearness = nlp.sum_variables(scatter(entries.columns, inverses, n))
    is_alone = (nearness > 0) & (point.jacobian_transpose(np.ones(len(flat)), absolute=True) == 0)
    return entries._replace(values=np.where(in_flat, slopes, entries.values)), np.where(
        is_alone, 1 / nearness, 0.0
    )


def _newton_distances(point: Point) -> Floats:
    """How far each variable would move by itself to minimise the objective."""
    nlp = point.nlp
    if not nlp.comm.any(bool(point.gradient[nlp.curved].any())):
        return np.zeros(len(point.x))

    def diagonal(batch: Batch) -> Floats:
        model = batch.model
        rows, columns = model.hessian_sparsity()
        hessian = model.hessian(batch.inputs(point.x), np.zeros((model.n_rows, batch.lanes)))
        local = np.zeros((model.n_columns, batch.lanes))
        local[rows[rows == columns]] = hessian[rows == columns]
        return local

    distances = np.nan_to_num(np.abs(point.gradient / nlp.summed_columns(diagonal)), posinf=0.0)
    return np.minimum(distances, nlp.upper - nlp.lower)


def jacobian_entries(point: Point) -> JacobianEntries:
    """Return this rank's entries of the whole Jacobian, with their rows and columns."""
    row_numbers, numbers = (np.arange(float(size)) for size in (len(point.constraints), len(point.x)))
    parts: list[tuple[Floats, Floats, Floats, Bools]] = [
        (np.empty(0), np.empty(0), np.empty(0), np.empty(0, bool))
    ]
    for batch, values in point.jacobians():
        rows, columns = batch.model.jacobian_sparsity
        constant = np.repeat(batch.model.constant_entries, batch.lanes)
        parts.append((batch.rows(row_numbers)[rows], batch.columns(numbers)[columns], values, constant))
    rows, columns, values, constant = (np.concatenate(side, axis=None) for side in zip(*parts, strict=True))
    return JacobianEntries(rows.astype(int), columns.astype(int), values, constant)
