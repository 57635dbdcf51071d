"""A validated step of the differential equations themselves, under held inputs.

Over a substep, with a time τ from 0 to 1, a solution is its Taylor polynomial plus τᴷ·R. The remainder R is
a weighted mean of the K-th coefficient along the solution. Suppose that |R| ≤ δ. That confines the solution
to a *tube*, and if the coefficient is smaller than δ all over the tube, there can be no first time at which
the supposition fails (Corliss and Rihm, 1996).

τ and R / δ are recorded as noise. An enclosure is convex in its symbols, so it holds a mean over them too.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...compile.expressions.code import Objects
from ...compile.expressions.formulas import Formulas
from ...solvers.arrays import Floats
from ..model.problem import ControlProblem
from ..model.user_functions import objects
from .enclosure import Builder, Value
from .enclosure.program import Program
from .taylor import Expansion, Term

# The orders K that are chosen from. A kink allows 2, and a jump or an infinite slope only 1.
_SMOOTH_ORDERS = 3, 4
# The spread of the remainders over all the steps is kept to about this share of a state's scale.
_TOLERANCE = 0.01
# That scale is how far the state moves, but at least this share of its usual size.
_LEAST_SCALE = 1e-3
# A substep is at most so many time constants of the fastest mode, or else enclosures grow where runs shrink.
_LONGEST_SUBSTEP = 0.7
# δ is so many times the largest coefficient that was sampled, since a set holds more than the samples.
_HEADROOM = 10.0
# Wide sets need more, so δ is raised up to a whole scale while no first remainder grows by this share of one.
_HARMLESS = 1e-3
# It is lowered where the rates are undefined nearby. They are tried at these shares of the scales.
_SHARES = 2.0, 0.5, 0.125, 0.03, 0.008
# A step's cost grows with the square of its atoms. Accuracy is given up to stay below this many.
_MOST_ATOMS = 5000
_MOST_SUBSTEPS = 32  # a plant that needs more is stiff, which does not suit Taylor series
# A search for violations looks at so many instants of a step, so that it comes near a peak between samples.
_FEWEST_SIMULATED = 8
_SIMULATED_PER_SUBSTEP = 4  # a fast plant gets so many for each substep, which keeps RK4 accurate


def rates_of(problem: ControlProblem) -> Formulas:
    _model, x, u, p = problem.symbols()
    return Formulas(problem.rates(x, u, p), [*x, *u, *p])


@dataclass(frozen=True, eq=False)
class Flow:
    """One step of the plant. Its result is undefined on any set for which the tube cannot be validated."""

    order: int
    substeps: int
    #: δ for each state. It is zero for one that is a polynomial in time, and so has no remainder.
    bounds: Floats
    #: So many steps of RK4 or Radau follow the solution closely.
    simulated_substeps: int = _FEWEST_SIMULATED

    @classmethod
    def suited_to(cls, problem: ControlProblem, points: Floats, steps: int) -> Flow | None:
        """Choose the cheapest that is accurate for so many steps, at rows of states, inputs and signals."""
        builder, n, scales = Builder(), len(problem.states), problem.scales.states.scale
        # A problem's scale may be far larger than anything that this closed loop does.
        scales = np.clip(np.ptp(points[:, :n], axis=0), _LEAST_SCALE * scales, scales)
        x, held = np.split(builder.inputs(points.shape[1]), [n])
        expansion = Expansion(builder, rates_of(problem), x, held, float(problem.dt or 0), 1)
        rows, atoms = [], []
        for k in range(1, max(_SMOOTH_ORDERS) + 2):
            rows += [builder.row_of(term or 0.0) for term in expansion.coefficients(k)]
            atoms.append(len(builder.atoms))
        switches = list(map(builder.row_of, expansion.switches))
        found = Program(builder.atoms, builder.input_rows, rows + switches).record(points, points).outputs
        widest = _defined_share(Program(builder.atoms, builder.input_rows, rows[:n]), points, scales)
        sizes, truths = np.split(np.maximum(-found.lower, found.upper), [len(rows)], axis=1)
        sizes = sizes.reshape(len(points), -1, n) / scales
        jacobians = Program(builder.atoms, builder.input_rows, rows).jacobians(points, points, n)[1]
        jacobians = np.nan_to_num(jacobians, posinf=0, neginf=0).reshape(len(points), -1, n, n)
        speed = np.abs(np.linalg.eigvals(jacobians[:, 0])).max()
        # For each order, how much each state moves any coefficient, in scales.
        gains = (np.abs(jacobians) * scales / scales[:, None]).max(axis=(0, 2))
        fewest = max(1, math.ceil(speed / _LONGEST_SUBSTEP))

        def with_order(k: int) -> tuple[Flow, float]:
            """Also return the number of atoms that the wanted accuracy would take."""
            largest, following = (np.nanmax(sizes[:, j], initial=0.0) for j in (k - 1, k))
            wanted = max(fewest, math.ceil((k / 2 * following * steps / _TOLERANCE) ** (1 / k)))
            size = (_passes(k) + (k == 3)) * atoms[k - 1] + atoms[max(0, k - 2)]
            substeps = max(1, min(wanted, _MOST_ATOMS // size, _MOST_SUBSTEPS))
            harmless = _HARMLESS / np.maximum(gains[k - 1] / substeps**k, _HARMLESS / widest)
            bounds = scales * np.maximum(_HEADROOM * largest / substeps**k, harmless)
            bounds *= [term is not None for term in expansion.coefficients(k)]
            return cls(
                k, substeps, bounds, max(_FEWEST_SIMULATED, _SIMULATED_PER_SUBSTEP * fewest)
            ), wanted * size

        is_differentiable = np.isfinite(sizes[:, 1]).all() and (truths == truths[0]).all()
        orders = (1,) if not is_differentiable else (2,) if expansion.has_kinks else _SMOOTH_ORDERS
        flow, _ = min(map(with_order, orders), key=lambda pair: pair[1])
        return flow if flow.substeps >= fewest else None

    def finer(self) -> Flow:
        return replace(self, substeps=2 * self.substeps, bounds=self.bounds / 2)

    def __call__(
        self, builder: Builder, problem: ControlProblem, x: Objects, u: Objects, p: Objects
    ) -> tuple[Objects, list[Objects]]:
        """Return the next states, and for each substep the states at any time within it."""
        rates, between = rates_of(problem), []
        expand = partial(
            Expansion, builder, rates, held=[*u, *p], dt=float(problem.dt or 0), substeps=self.substeps
        )

        def supposed() -> list[Term]:
            return [builder.noise(-bound, bound) if bound else None for bound in self.bounds.tolist()]

        for substep in range(self.substeps):
            start = expand(x)
            terms = [start.coefficients(k) for k in range(1, self.order)]
            remainder = supposed()
            for attempt in range(_passes(self.order)):
                along = expand(_at_any_time(builder, x, [*terms, remainder])[0])
                remainder = [term and builder.stored(term) for term in along.coefficients(self.order)]
                if attempt == 0:
                    guard = builder.stored(self._guard(along, remainder))
            states, speeds = _at_any_time(builder, x, [*terms, remainder])
            between.append(_inward(builder, problem, states, x + speeds) if substep == 0 else states)
            if self.order == 3:
                # The midpoint rule has a quarter of the remainder, and terms cancel before they are
                # multiplied. The midpoint's own remainder is another mean, so it needs other symbols.
                other = expand(_at_any_time(builder, x, [*terms, supposed()])[0]).coefficients(3)
                middle = _polynomial(builder, x, [*terms, other], 0.5)
                terms = [expand(middle).coefficients(1), [term and term / 4 for term in remainder]]
            else:
                terms.append(remainder)
            x = _polynomial(builder, x + objects([0 * guard] * len(x)), terms, 1.0)
        return x, between

    def _guard(self, along: Expansion, remainder: list[Term]) -> Value | float:
        """Return zero, which is undefined unless the rates are defined on the tube and bear it out."""
        if along.has_kinks and self.order > 2:
            return math.nan
        # The domain of atanh is the open interval from −1 to 1.
        pairs = zip(remainder, self.bounds.tolist(), strict=True)
        checks = [(term / bound).into("atanh") for term, bound in pairs if term is not None]
        return sum(0 * term for term in (*checks, *along.coefficients(1)) if term is not None)


def _defined_share(rates: Program, points: Floats, scales: Floats) -> float:
    """Return by what share of the scales the states may move from these points, with the rates defined."""
    moves = np.pad(scales, (0, points.shape[1] - len(scales)))
    shares = (
        share
        for share in _SHARES
        if rates.record(points - share * moves, points + share * moves).outputs.defined.all()
    )
    # The tube is wider still, by the box and by the step's own motion.
    return next(shares, _SHARES[-1]) / _SHARES[0]


def _passes(order: int) -> int:
    """δ is wide, so the tube is narrowed by the remainder that it has given. A low order needs that twice."""
    return max(2, 4 - order)


def _polynomial(builder: Builder, x: Objects, terms: list[list[Term]], time: float) -> Objects:
    """Return the states at one time. `terms` begin with that of τ."""
    for power, row in enumerate(terms, 1):
        x = x + objects(term or 0.0 for term in row) * time**power
    return np.array(list(map(builder.stored, x)), object)


def _at_any_time(builder: Builder, x: Objects, terms: list[list[Term]]) -> tuple[Objects, Objects]:
    """Return the polynomial x + τ·v at any time τ, and the mean speeds v. `terms` begin with that of τ."""
    time, speeds = builder.noise(0.0, 1.0), objects([0.0] * len(x))
    for row in reversed(terms):
        speeds = objects(
            (term or 0.0) + (speed and time * speed) for term, speed in zip(row, speeds, strict=True)
        )
    return objects(map(builder.stored, x + speeds * time)), speeds


def _inward(builder: Builder, problem: ControlProblem, tube: Objects, reached: Objects) -> Objects:
    """Return the same states, such that one that starts on a bound is not taken to pass it without cause.

    A state x + τ·v lies between x and x + v, which is `reached`. So it keeps any bound that both keep, and
    a step starts within the bounds, or else an earlier check has failed.
    """

    def kept(state: Value, end: Value, lower: float, upper: float) -> Value:
        def where_kept(excess: Value, within: Value, otherwise: Value) -> Value:
            return builder.apply("if", builder.apply(("<=", (False,)), excess, 0.0), within, otherwise)

        def below(top: float) -> Value:
            free = builder.clipped(state, -math.inf, top)
            return (
                free
                if lower == -math.inf
                else where_kept(lower - end, builder.clipped(state, lower, top), free)
            )

        return below(upper) if upper == math.inf else where_kept(end - upper, below(upper), below(math.inf))

    limits = problem.limits
    return objects(map(kept, tube, reached, limits.lower.tolist(), limits.upper.tolist(), strict=True))
