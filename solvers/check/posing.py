"""Runs a solver on an NLP as a `Conditioning` poses it: in other units, and without its idle bounds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from ..arrays import Floats
from ..interface import Result, Solver
from ..monitor import Monitor
from ..nlp import BlockNLP, Point
from .barrier_bias import BarrierBias
from .conditioning import Conditioning
from .rescaled import in_model_units, rescaled

# As for IPOPT, a bound of this size is infinite.
_INFINITE = 1e19


def solve_posed(
    solver: Solver,
    nlp: BlockNLP,
    monitor: Monitor,
    conditioning: Conditioning,
    start: Floats,
    y: Floats | None,
    analysis: object,
) -> Result:
    """The result of one run from these values, multipliers and analysis, in the model's units."""
    units = conditioning.units
    monitor.unscaled, monitor.bias = units and partial(in_model_units, units), BarrierBias()
    with _posed(nlp, conditioning, start, y) as posed:
        posed.analysis = analysis
        result = solver.tightened(conditioning.tightening).solve(posed, monitor)
    x, y = np.asarray(result.x, float), np.asarray(result.multipliers, float)
    if x.shape != nlp.lower.shape or y.shape != nlp.row_lower.shape:
        raise ValueError("A solver's result needs a value for each variable, and a multiplier for each row")
    if units is not None:
        x, y = x * units.variables, y * units.objective / units.rows
    return replace(result, x=x, multipliers=y)


def with_own_data(nlp: BlockNLP) -> BlockNLP:
    """A copy whose data no later solve overwrites."""
    return replace(nlp, batches=[replace(batch, data=batch.data.copy()) for batch in nlp.batches])


def posed_copies(nlp: BlockNLP, conditioning: Conditioning) -> tuple[BlockNLP, BlockNLP]:
    """The NLP as it is and as a solver is to see it, as copies with their own data."""
    own = with_own_data(nlp)
    with _posed(own, conditioning, own.start, None) as posed:
        return own, replace(posed)


@contextmanager
def within(nlp: BlockNLP, lower: Floats, upper: Floats) -> Iterator[None]:
    """Tighten the variables' bounds for a while."""
    given = nlp.lower, nlp.upper
    nlp.lower, nlp.upper = np.maximum(lower, nlp.lower), np.minimum(upper, nlp.upper)
    try:
        yield
    finally:
        nlp.lower, nlp.upper = given


def leaves_out_real_bounds(nlp: BlockNLP, conditioning: Conditioning) -> bool:
    """Whether any bound that is left out is too small to stand for infinity."""
    pairs = zip(_bounds(nlp, conditioning), _bounds(nlp, conditioning._replace(idle=np.inf)), strict=True)
    return nlp.comm.any(not all(np.array_equal(*pair) for pair in pairs))


def passes_a_bound_left_out(conditioning: Conditioning, x: Floats, clipped: Point) -> bool:
    """Whether the solver's x, or a row at the clipped x, is beyond a bound that the solver was not shown."""
    nlp, rows = clipped.nlp, clipped.constraints
    lower, upper, row_lower, row_upper = _bounds(nlp, conditioning)
    beyond = (
        (x < nlp.lower) & (lower < nlp.lower),
        (x > nlp.upper) & (upper > nlp.upper),
        (rows < nlp.row_lower) & (row_lower < nlp.row_lower),
        (rows > nlp.row_upper) & (row_upper > nlp.row_upper),
    )
    return nlp.comm.any(any(part.any() for part in beyond))


@contextmanager
def _posed(nlp: BlockNLP, conditioning: Conditioning, start: Floats, y: Floats | None) -> Iterator[BlockNLP]:
    """The NLP as the solver is to see it. It stays one object, to which the solver's analysis is tied."""
    names = "start", "multipliers", "lower", "upper", "row_lower", "row_upper"
    given = {name: getattr(nlp, name) for name in names}
    nlp.lower, nlp.upper, nlp.row_lower, nlp.row_upper = _bounds(nlp, conditioning)
    nlp.start, nlp.multipliers = start, y
    try:
        yield nlp if conditioning.units is None else rescaled(nlp, conditioning.units)
    finally:
        vars(nlp).update(given, analysis=None)


def _bounds(nlp: BlockNLP, conditioning: Conditioning) -> list[Floats]:
    """The bounds of the variables and the rows, without those that are huge and far from the other side."""
    units, bounds = conditioning.units, []
    of_variables = nlp.lower, nlp.upper, np.fmax(np.abs(nlp.start), conditioning.sizes)
    for lower, upper, size in of_variables, (nlp.row_lower, nlp.row_upper, units.rows if units else 1.0):
        far = np.minimum(conditioning.idle * size, _INFINITE * np.maximum(size, 1.0))
        bounds.append(np.where((lower <= -far) & (upper > lower / 2), -np.inf, lower))
        bounds.append(np.where((upper >= far) & (lower < upper / 2), np.inf, upper))
    return bounds
