"""Runs a nonlinear solver until its answer passes the independent check, or cannot be made to."""

from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..arrays import Floats
from ..interface import SETBACKS, SOLVED, Result, Solver, Status
from ..kkt.interface import KKTSystem
from ..kkt.schur import SchurSystem
from ..monitor import Monitor
from ..nlp import BlockNLP, Point, Units
from ..reduced.rounds import solve_without_newton
from .conditioning import (
    COMFORTABLE,
    Conditioning,
    conditioning_at,
    first_point,
    natural_units,
    with_objective_for,
)
from .curvature import WayOn, gain_unit, is_plainly_convex, lowest_curvature
from .inflections import way_off_inflection
from .optimality import Errors, Judgement, tolerance_for
from .plateaus import box_around, edge_of_plateau, flat_change
from .posing import leaves_out_real_bounds, passes_a_bound_left_out, solve_posed, within
from .rescaled import rescaled

# Each repair is a further solve, and the last one tries new units.
_MOST_REPAIRS = 4
# Each saddle costs two further solves, so a long chain of them counts as a failure.
_MOST_SADDLES = 6
_PATIENCE = 200  # iterations for each repair
_FIRST_PATIENCE = 1000  # iterations, after which other units get their turn
_LARGEST_BIAS = 2.0  # in the variables, as a multiple of the tolerance
# Polishing starts at a solution, so it ends in a few steps or not at all.
_POLISHING_STEPS = 10
# In a model with more variables, some are always nearly degenerate, and polishing costs a third more.
_MOST_POLISHED = 500
_LIMITS = Status.ITERATION_LIMIT, Status.TIME_LIMIT
_ENDINGS = Status.STOPPED, Status.INTERRUPTED, *_LIMITS
# A solver's errors follow its tolerance only roughly, so a repair asks for this much more than is missing.
_MARGIN = 20.0
_TIGHTEST = 1e-6  # of the solver's own tolerance
# After a failure, natural units are worth a try if they differ from the model's by this factor.
_WORTH_RESCALING = 300.0
# A point that its solver was unsure of must be right to about 13 digits in each variable.
_EXACT_SHARE = 1e-7
# With more variables on a rank, the factors are not worth their memory between solves.
_MOST_KEPT = 200_000


class _Answer(NamedTuple):
    """A solver's result in the model's units, and what the check says of it."""

    result: Result
    conditioning: Conditioning
    point: Point
    judgement: Judgement
    errors: Errors

    @property
    def shortfall(self) -> float:
        return float(self.errors.worst[0])


def solve_checked(solver: Solver, nlp: BlockNLP, monitor: Monitor, claim: Result | None = None) -> Result:
    """Solve in suitable units. The result is "optimal" or "acceptable" only if the check agrees.

    A `claim` is an answer that was found in another way. It takes the place of the solver's first run.
    """
    # Units are chosen, and answers checked, with derivatives that such a model has no room for.
    if claim is None and (result := solve_without_newton(solver, nlp, monitor)) is not None:
        return result
    result = _CheckedSolve(solver, nlp, monitor, claim).run()
    worth_keeping = result.status in SOLVED and nlp.comm.max(len(nlp.lower)) <= _MOST_KEPT
    return replace(result, iterations=monitor.iterations, analysis=result.analysis if worth_keeping else None)


class _CheckedSolve:
    """All the runs of one solve: the first, any in other units, their repairs, and those off a saddle."""

    def __init__(self, solver: Solver, nlp: BlockNLP, monitor: Monitor, claim: Result | None) -> None:
        self._solver, self._nlp, self._monitor, self._claim = solver, nlp, monitor, claim
        self._tolerance = tolerance_for(solver.tol)
        self._solved = partial(solve_posed, solver, nlp, monitor)

    def run(self) -> Result:
        answer = self._first_answer()
        for _ in range(_MOST_SADDLES):
            if answer.result.status not in SOLVED or (way := self._way_on(answer)) is None:
                break
            before = answer
            if way.is_saddle:
                answer = self._off_saddle(before, way.step)
            if (
                self._is_no_better(answer, before)
                and self._nlp.may_have_plateaus
                and self._solver.leaves_plateaus
            ):
                answer = self._off_plateau(before, way.step)
            if self._is_no_better(answer, before):
                # Where the multipliers are not unique, a minimum too can have negative curvature.
                break
        else:
            return replace(
                answer.result, status=Status.FAILED, detail="it went from saddle point to saddle point"
            )
        self._nlp.conditioning = answer.conditioning
        return answer.result

    def _is_no_better(self, answer: _Answer, before: _Answer) -> bool:
        gain = abs(before.point.objective - answer.point.objective)
        return answer.result.status in SOLVED and gain <= self._tolerance * _gain_unit(before)

    def _off_plateau(self, flat: _Answer, direction: Floats) -> _Answer:
        """Solve again from the edge of the plateau, if it has one, and take the better answer."""
        nlp, objective, unit = self._nlp, flat.point.objective, _gain_unit(flat)
        with nlp.stopwatch("check"):
            x = edge_of_plateau(flat.point, flat.result.multipliers, flat.judgement, direction, unit)
        if x is None:
            return flat
        # From far away, a first step may well land on the plateau again. So it is first kept near the edge.
        with within(nlp, *box_around(x, flat.point)):
            near = self._answer(self._natural_at(x), x, patience=_PATIENCE)
        if near.result.status in _ENDINGS:
            return near
        if not (near.errors.infeasibility[0] <= 1 and near.point.objective < objective):
            return flat
        answer = self._answer(self._natural_at(near.point.x), near.point.x, patience=_FIRST_PATIENCE)
        status = answer.result.status
        if status in _ENDINGS or (status in SOLVED and answer.point.objective < objective):
            return answer
        if objective - near.point.objective <= _MARGIN * self._tolerance * unit:
            return flat
        detail = "it left a plateau, and found no minimum beyond it"
        return near._replace(result=replace(near.result, status=Status.FAILED, detail=detail))

    def _natural_at(self, x: Floats) -> Conditioning:
        point = Point(self._nlp, x)
        return with_objective_for(point, self._nlp.given_units or natural_units(point, 1.0))

    def _off_saddle(self, saddle: _Answer, step: Floats) -> _Answer:
        """Solve again from both sides, which may lead to different minima, and take the better answer."""
        nlp, result, answers = self._nlp, saddle.result, []
        for start in result.x + step, result.x - step:
            x = np.clip(start, nlp.lower, nlp.upper)
            is_far = nlp.comm.norm(step / saddle.judgement.sizes) > 1
            conditioning = conditioning_at(Point(nlp, x)) if is_far else saddle.conditioning
            answers.append(self._answer(conditioning, x, result.multipliers, result.analysis))
            if answers[-1].result.status in (*_ENDINGS, Status.UNBOUNDED):
                return answers[-1]
        if solved := [answer for answer in answers if answer.result.status in SOLVED]:
            return min(solved, key=lambda answer: answer.point.objective)
        detail = "it reached a saddle point, and found no minimum beyond it"
        return saddle._replace(result=replace(result, status=Status.FAILED, detail=detail))

    @cached_property
    def _first_conditioning(self) -> Conditioning:
        nlp, earlier = self._nlp, self._nlp.conditioning
        if isinstance(earlier, Conditioning) and nlp.multipliers is not None:
            # The values are an earlier solution, whose zeros are noise that says nothing of the units.
            conditioning = with_objective_for(first_point(nlp), nlp.given_units or earlier.units)
            tightening = min(conditioning.tightening, earlier.tightening)
            return conditioning._replace(tightening=tightening, idle=earlier.idle)
        return conditioning_at(first_point(nlp))

    def _first_answer(self) -> _Answer:
        """Solve from the user's start, and after a failure once more if other units suggest themselves."""
        nlp, conditioning = self._nlp, self._first_conditioning
        analysis, nlp.analysis = nlp.analysis, None
        # Rescaling must not lose a model that its own units would solve.
        is_a_guess = conditioning.units is not None and nlp.given_units is None
        began = self._monitor.iterations
        first = self._answer(conditioning, nlp.start, nlp.multipliers, analysis, _FIRST_PATIENCE)
        if (
            first.result.status is Status.FAILED
            and self._monitor.iterations >= began + _FIRST_PATIENCE
            and not is_a_guess
        ):
            # So long a way has shown the model's sizes, which its start did not.
            units = nlp.given_units or natural_units(first.point, 1.0)
            return self._answer(with_objective_for(first.point, units), first.result.x)
        status = first.result.status
        if status not in (*SETBACKS, Status.UNBOUNDED) or nlp.given_units is not None:
            return first
        if conditioning.units is not None:
            other = with_objective_for(first_point(nlp), None)
        elif (other := conditioning_at(first_point(nlp), _WORTH_RESCALING)).units is None:
            return first
        second = self._answer(other, nlp.start, patience=max(_PATIENCE, 2 * self._monitor.iterations))
        is_better = second.result.status in (*SOLVED, *_ENDINGS) or status is Status.FAILED
        return second if is_better and second.result.status is not Status.EVALUATION_ERROR else first

    def _answer(
        self,
        conditioning: Conditioning,
        start: Floats,
        y: Floats | None = None,
        analysis: object = None,
        patience: float = np.inf,
    ) -> _Answer:
        """Solve and repair. Bounds that were left out as idle are put back if the solver has need of them."""
        with self._monitor.at_most(patience):
            answer = self._attempt(conditioning, start, y, analysis)
        if answer.result.status is Status.UNBOUNDED and leaves_out_real_bounds(self._nlp, conditioning):
            answer = self._attempt(conditioning._replace(idle=np.inf), start)
            if answer.result.status in (Status.UNBOUNDED, Status.FAILED):
                # The way to those bounds was too long, but it has shown the model's true sizes.
                units = natural_units(answer.point, _WORTH_RESCALING)
                answer = self._attempt(with_objective_for(answer.point, units)._replace(idle=np.inf), start)
        # After a warm start, the last steps show the change of the data and not the barrier.
        return self._repaired(self._polished(answer) if y is None else answer)

    def _polished(self, answer: _Answer) -> _Answer:
        """Go on with a weaker barrier, if the last one has left the variables visibly off."""
        result, conditioning = answer.result, answer.conditioning
        if (
            result.status is not Status.OPTIMAL
            or answer.shortfall > 1
            or not self._is_worth_polishing(answer)
        ):
            return answer
        excess = self._monitor.bias.relative_to(answer.judgement.sizes, self._nlp.comm) / self._tolerance
        if not excess > _LARGEST_BIAS:
            return answer
        # Beside a bound that is only just active, the error falls with the root of the barrier.
        tighter = conditioning._replace(
            tightening=max(_TIGHTEST, conditioning.tightening / min(excess, 100.0) ** 2)
        )
        with self._monitor.at_most(_POLISHING_STEPS):
            polished = self._attempt(tighter, result.x, result.multipliers, result.analysis, answer)
        if polished.result.status in (Status.STOPPED, Status.INTERRUPTED):
            return polished
        is_better = polished.result.status in SOLVED and polished.shortfall <= 1
        polish = tighter.tightening / conditioning.tightening
        return polished._replace(conditioning=conditioning._replace(polish=polish)) if is_better else answer

    def _is_worth_polishing(self, answer: _Answer) -> bool:
        nlp = self._nlp
        bounded = np.isfinite(nlp.lower) | np.isfinite(nlp.upper)
        has_barrier = nlp.comm.any(bool(bounded.any() or (nlp.row_lower != nlp.row_upper).any()))
        is_small = nlp.comm.sum(float(nlp.owned_variables.sum())) <= _MOST_POLISHED
        return has_barrier and is_small and bool(answer.judgement.cost()[0] < np.inf)

    def _repaired(self, first: _Answer) -> _Answer:
        """Solve again from an answer that fails the check: more tightly, and at last in new units."""
        if first.result.status not in SOLVED:
            return first
        best = answer = latest = first
        is_warm = True
        for repair in range(1, _MOST_REPAIRS + 1):
            if best.shortfall <= 1:
                break
            conditioning = self._stricter(answer.conditioning, latest, renews_units=repair == _MOST_REPAIRS)
            result = latest.result
            with self._monitor.at_most(_PATIENCE):
                y = result.multipliers if is_warm else None
                answer = self._attempt(conditioning, result.x, y, result.analysis, first)
            status = answer.result.status
            if status in (Status.STOPPED, Status.INTERRUPTED):
                return answer
            # A solver that cannot reach a tighter tolerance may still have got far enough.
            best = answer if answer.shortfall < best.shortfall else best
            latest, is_warm = (answer, True) if status in SOLVED else (best, False)
            if status in (*_LIMITS, Status.INFEASIBLE) or (
                status not in SOLVED and best.errors.are_acceptable()[0]
            ):
                break
            if repair > 2 and self._passes_in_given_units(best, first.conditioning):
                break
        if best.errors.are_acceptable()[0]:
            # The solver's own test has the last word on a tolerance that is tighter than the check's.
            unsure = first.result.status is not Status.OPTIMAL and self._solver.tol < Solver.tol
            status = Status.OPTIMAL if best.shortfall <= 1 and not unsure else Status.ACCEPTABLE
            return best._replace(result=replace(best.result, status=status, detail=""))
        if answer.result.status in (*_LIMITS, Status.INFEASIBLE):
            return answer
        if self._passes_in_given_units(best, first.conditioning):
            return best._replace(result=replace(best.result, status=Status.ACCEPTABLE, detail=""))
        return best._replace(result=replace(best.result, status=Status.FAILED, detail=best.errors.describe()))

    def _passes_in_given_units(self, answer: _Answer, first: Conditioning) -> bool:
        """Whether an answer lacks only digits of values that are far below the model's units."""
        y, sizes = answer.result.multipliers, first.sizes
        judgement = Judgement(answer.point, y, sizes, self._tolerance, first.cost, doubts_units=False)
        return bool(answer.errors.infeasibility[0] <= 1 and judgement.errors().worst[0] <= 1)

    def _stricter(self, last: Conditioning, answer: _Answer, renews_units: bool) -> Conditioning:
        """The conditioning for a repair of this answer."""
        nlp, judgement = self._nlp, answer.judgement
        tightening = last.tightening / _MARGIN / answer.shortfall
        units, old = self._units_for_repair(last, answer, renews_units), last.units or _ones(nlp)
        if units is last.units and tightening >= _TIGHTEST and not renews_units:
            return last._replace(tightening=tightening)
        # No tolerance can make up for an objective that is far too small.
        units = units or old
        units = units._replace(objective=min(units.objective, float(judgement.cost()[0])))
        # A tolerance is relative to the units. So it may be loosened by as much as some unit has changed.
        changes = np.log(np.append(units.variables / old.variables, units.objective / old.objective))
        tightening *= np.exp(nlp.comm.norm(changes))
        return last._replace(units=units, tightening=float(np.clip(tightening, _TIGHTEST, 1 / _MARGIN)))

    def _units_for_repair(self, last: Conditioning, answer: _Answer, renews: bool) -> Units | None:
        """New units if the answer is far from the size of the last ones, or else the last ones."""
        nlp, judgement = self._nlp, answer.judgement
        if nlp.comm.any(bool((judgement.is_small & (judgement.sizes < last.sizes / _WORTH_RESCALING)).any())):
            return with_objective_for(answer.point, natural_units(answer.point, 1.0)).units or _ones(nlp)
        if nlp.given_units is not None:
            return last.units
        if renews:
            return natural_units(answer.point, 1.0) or last.units
        if last.units is not None and nlp.comm.norm(answer.point.x / last.sizes) > COMFORTABLE:
            # A row is not scaled down here, since it must still be met in the model's own units.
            rows = np.where(judgement.row_sizes > 0, np.minimum(judgement.row_sizes, 1.0), 1.0)
            return Units(judgement.sizes, rows, 1.0)
        return last.units

    def _attempt(
        self,
        conditioning: Conditioning,
        start: Floats,
        y: Floats | None = None,
        analysis: object = None,
        repairing: _Answer | None = None,
    ) -> _Answer:
        """Run the solver once. A repair is judged by the same sizes as the answer that it is `repairing`."""
        nlp, result = self._nlp, self._claim or self._solved(conditioning, start, y, analysis)
        x, y, self._claim = result.x, result.multipliers, None
        point = Point(nlp, np.clip(x, nlp.lower, nlp.upper))
        result = replace(result, x=point.x, multipliers=y)
        sizes = (repairing.conditioning if repairing else conditioning).sizes
        with nlp.stopwatch("check"):
            judgement = Judgement(point, y, sizes, self._tolerance, conditioning.cost)
            errors = judgement.errors()
            if result.status not in _ENDINGS and passes_a_bound_left_out(conditioning, x, point):
                result = replace(result, status=Status.UNBOUNDED)
            elif result.status is Status.FAILED and judgement.errors(_EXACT_SHARE).worst[0] <= 1:
                result = replace(result, status=Status.ACCEPTABLE, detail="")
        return _Answer(result, conditioning, point, judgement, errors)

    def _way_on(self, answer: _Answer) -> WayOn | None:
        """None if the answer is a minimum beyond doubt."""
        nlp, result, judgement, units = self._nlp, answer.result, answer.judgement, answer.conditioning.units
        cost = float(judgement.cost()[0])
        if not nlp.curved_anywhere:
            return None
        if cost == np.inf:
            # The objective has no slope nearby. If it is not constant, it has underflowed.
            return WayOn(0 * result.x, False) if answer.point.objective and nlp.may_have_plateaus else None
        with nlp.stopwatch("check"):
            if (step := way_off_inflection(answer.point, judgement)) is not None:
                return WayOn(step, True)
            if result.is_minimum:
                return None
            margins = (
                flat_change(answer.point, _gain_unit(answer)) / judgement.sizes**2 * nlp.may_have_plateaus
            )
            if is_plainly_convex(answer.point, result.multipliers, margins):
                return None
            point, y, (variables, rows, objective) = (
                answer.point,
                result.multipliers,
                units or (1.0, 1.0, 1.0),
            )
            if units is not None:
                point, y = Point(rescaled(nlp, units), point.x / variables), y * rows / objective
            kkt = (
                result.analysis if isinstance(result.analysis, KKTSystem) else SchurSystem(point.nlp, "auto")
            )
            curvatures = judgement.curvatures * variables**2 / objective
            way = lowest_curvature(point, y, kkt, judgement.sizes / variables, curvatures, cost / objective)
        return way and way._replace(step=way.step * variables)


def _gain_unit(answer: _Answer) -> float:
    cost = float(answer.judgement.cost()[0])
    return gain_unit(answer.point, cost) if cost < np.inf else 0.0


def _ones(nlp: BlockNLP) -> Units:
    return Units(np.ones(len(nlp.lower)), np.ones(len(nlp.row_lower)), 1.0)
