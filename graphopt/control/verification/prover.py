"""Chooses the claims that a proof tries, and the order in which it tries them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from ...solvers.arrays import Bools, Floats
from ..model.lifetime import is_batch
from ..model.problem import ControlProblem
from ..policy.controller import Controller
from .branching import Branching
from .budget import Budget
from .claims import Claim, starts_anywhere
from .closed_loop import ClosedLoop, fits_single_precision
from .descent import may_have_basin, ways_through_basins
from .flow import Flow
from .search import sample
from .settling import Settling
from .tube import MOST_SYMBOLS, Tube

# A proof for all time may wait so many horizons for the state to come back into the initial box.
_LONGEST_RETURN = 4
# A tube may take so many horizons, and then as long as a disturbance takes to die away, to reach its tail.
_LONGEST_APPROACH = 4
# A box is given so many times the steps that samples need to return, since it is wider than any of them.
_PATIENCE = 2
_SPARE_STEPS = 8  # on top of those, for samples that return at once
# If single starts do not reach the tail, they are tried with so many times the symbols.
_MORE_DETAIL = 4
# Between samples, the substeps may be halved so many times. Each halving makes a step four times as costly.
_MOST_REFINEMENTS = 2
_MOST_ROWS = 4000  # a step that has more is too costly to be halved
# So many of the closest starts are enclosed as points, to see whether a claim is worth trying.
_POINTS = 8
_COSTLY_POINTS = 2  # if the plant is large
# The shares of what is left of the budget. The rest is kept for the claims that follow.
_INVARIANCE_SHARE = 0.3
_SETTLING_SHARE = 0.7  # the largest, since it is the strongest claim
_RETURN_SHARE = 0.5  # as much as the horizon is then left
_UNCUT_SHARE = 0.02  # in place of that for a large plant, whose box has too many sides for cuts to help
_LAST_SHARE = 0.95  # where no later claim is easier
_PLANNING_SHARE = 0.25  # for the choice of a way to the tails
# No other way to the tails is sought than one that takes about this much work.
_CHEAP_WORK = 2.0
# Between these amounts of work, the error of a quick estimate could decide whether a proof fits its budget.
_CLEARLY_SMALL = 10.0
_CLEARLY_LARGE = 300.0  # ten times a usual budget


class Estimate(NamedTuple):
    """The likely work of two proofs, in the units of `Budget`."""

    #: Of one-step invariance if the initial box holds all allowed states, and else of the horizon.
    safety: float
    #: Of the strongest that could apply. It is infinite if there is none.
    whole: float
    #: False where not even a smoother controller could be proved to settle.
    could_settle: bool = True


class Proof(NamedTuple):
    #: No excess is larger within the horizon, nor later if the proof is for all time.
    upper: float
    #: A claim that returns and is proved, so that the limits hold for ever.
    returning: Claim | None = None
    #: The tails that every start is proved to reach.
    settling: Settling | None = None

    @property
    def is_for_all_time(self) -> bool:
        return self.returning is not None or self.settling is not None


def _work_of(tubes: list[Tube], budget: Budget, ceiling: float) -> float:
    """Estimate the work of settling all of these tubes' boxes, up to about a ceiling."""
    total = 0.0
    for tube in tubes:
        if total < ceiling:
            doubtful = _CLEARLY_SMALL, min(_CLEARLY_LARGE, ceiling - total)
            total += Branching(tube, budget).estimate(ceiling - total, doubtful)
    return total


def _cheapest_way(tube: Tube, budget: Budget, ceiling: float) -> tuple[list[Tube], float]:
    """Return this tube to the tails, or a pair that leads there through a basin, and its likely work."""
    best, least = [tube], _work_of([tube], budget, ceiling)
    for tubes in (
        ways_through_basins(tube, budget) if least > _CHEAP_WORK and may_have_basin(tube.loop) else ()
    ):
        if (work := _work_of(tubes, budget, min(least, ceiling))) < least:
            best, least = tubes, work
        if least <= _CHEAP_WORK or budget.exhausted:
            break
    return best, least


class Prover:
    def __init__(
        self,
        problem: ControlProblem,
        controller: Controller,
        closest: Floats,
        generator: np.random.Generator,
        refutes: Callable[[Floats, int], bool],
        step: Flow | None = None,
    ) -> None:
        """Prepare proofs about one controller.

        Args:
            closest: Initial states that come near a limit, the nearest first.
            refutes: It is shown any starts that fail within so many steps, and says if that ends the proof.
            step: It takes the place of the problem's integrator.
        """
        self._problem, self._controller, self._generator = problem, controller, generator
        self._closest, self._refutes, self._step = closest, refutes, step
        self._horizon = Claim.over_the_horizon(problem, controller, step.simulated_substeps if step else 1)
        self._points = closest[: _COSTLY_POINTS if problem.is_large else _POINTS]
        #: The number of boxes that were enclosed, and whether a counterexample has turned up.
        self.boxes, self._is_refuted = 0, False
        #: What an estimate has found and a proof can use: results of `_settling`, and the way there.
        self._approaches: dict[bool, tuple[Tube, float]] = {}
        self._way: list[Tube] = []

    @cached_property
    def loop(self) -> ClosedLoop:
        """The cheapest that leaves the closest starts room: with more substeps, or in double precision."""

        def has_room(loop: ClosedLoop) -> bool:
            points = self._points[:_COSTLY_POINTS]
            return bool((Tube(self._horizon, loop).follow(points, points, Budget()).upper <= 0).all())

        first = next(loops := self._loops())
        if self._problem.is_large or has_room(first):
            return first
        return next(filter(has_room, loops), first)

    def _loops(self) -> Iterator[ClosedLoop]:
        loop_with, step = partial(ClosedLoop, self._problem, self._controller), self._step
        is_single = fits_single_precision(self._controller)
        precision: Literal["single", "double"] = "single" if is_single else "double"
        yield (loop := loop_with(precision, step))
        for _ in range(_MOST_REFINEMENTS):
            if step is not None and loop.enclosure.n_rows < _MOST_ROWS:
                yield (loop := loop_with(precision, step := step.finer()))
        if is_single:
            yield loop_with("double", step)

    def ambiguous_start(self) -> Floats | None:
        """Return one of the closest starts whose first step has unknowns, and no enclosure as a point."""
        if not self.loop.enclosure.unknown_rows:
            return None
        points = self._points if self._problem.is_large else self._closest
        return next(iter(points[~self._first_step_is_defined(self._horizon, points)]), None)

    def _first_step_is_defined(self, claim: Claim, points: Floats) -> Bools:
        tube = Tube(replace(claim, steps=1, returns=False), self.loop)
        return np.asarray(tube.follow(points, points, Budget(), stops=False).upper < np.inf)

    def bound(self, steps: int, budget: Budget, enough: float = 0.0) -> float:
        """Return an upper bound on the excesses within so many steps. One of `enough` is not improved."""
        return self._bound(Tube(self._horizon.lasting(steps), self.loop), budget, enough)

    def _bound(self, tube: Tube, budget: Budget, enough: float = 0.0) -> float:
        if self._is_refuted and not enough:
            return math.inf
        found = Branching(tube, budget, enough).run()
        self.boxes += found.boxes
        box = self._problem.start_box
        if len(found.counterexamples) and found.counterexamples.shape[1] == len(box.names):
            starts = tube.claim.with_held_noise(found.counterexamples)
            inside = ((starts >= box.lower) & (starts <= box.upper))[:, self.loop.columns].all(axis=1)
            self._is_refuted = self._is_refuted or (
                bool(inside.any()) and self._refutes(starts[inside], found.steps)
            )
        return found.upper

    def for_all_time(self, budget: Budget) -> Proof:
        """Try one-step invariance, then the tails, and else a return to the initial box.

        The result's bound is that of the horizon if there is a terminal set. Otherwise it is infinite unless
        the proof succeeds.
        """
        has_ending, upper = self._problem.limits.n_terminal > 0, -math.inf
        if has_ending and (upper := self.bound(self._problem.horizon, budget)) > 0:
            return Proof(upper)
        proof = Proof(upper if has_ending else math.inf)
        share = _LAST_SHARE if starts_anywhere(self._problem) else _INVARIANCE_SHARE
        if (tube := self._invariance) and (found := self._bound(tube, budget.part(share))) <= 0:
            proof = Proof(max(upper, found), tube.claim)
        is_safe = proof.is_for_all_time
        # The tail of a flow is costly, and shows only safety, of which an episode has no need.
        is_episode = self._problem.terminal == "none" or is_batch(self._problem)
        if self._step is not None and (is_safe or is_episode):
            return proof
        part = budget.part(_LAST_SHARE if is_safe or has_ending else _SETTLING_SHARE)
        tube, found = self._settling(part, is_safe)
        if tube and (found <= 0 or (found := self._bound_of_approach(tube, part)) <= 0):
            assert tube.settling is not None
            found = proof.upper if is_safe else max(upper, found, tube.settling.most_excess)
            return Proof(found, proof.returning, tube.settling)
        if not is_safe and (tube := self._return()):
            share = _LAST_SHARE if has_ending else _UNCUT_SHARE if self._problem.is_large else _RETURN_SHARE
            found = self._bound(tube, budget.part(share))
            return Proof(max(upper, found), tube.claim) if found <= 0 else proof
        return proof

    def estimate(self, budget: Budget, affordable: float, ceiling: float, for_all_time: bool) -> Estimate:
        """Estimate the work of the proofs that are still to be done, up to a ceiling.

        A figure above `affordable` may be only a lower bound.
        """
        horizon, has_ending = Tube(self._horizon, self.loop), self._problem.limits.n_terminal > 0
        invariance = self._invariance if for_all_time and starts_anywhere(self._problem) else None
        first = [horizon] * has_ending + [invariance] if invariance else [horizon]
        is_needed = invariance is not None or has_ending or not for_all_time
        if self._problem.is_large and not is_needed:
            return self._estimate_uncut(horizon, budget)
        safety = _work_of(first, budget, ceiling)
        # Without a basin, the way to the tails leads through the whole horizon and takes more work than it.
        is_hopeless = safety >= ceiling or (safety > affordable and not may_have_basin(self.loop))
        if not for_all_time or is_hopeless:
            return Estimate(safety, safety)
        tube, upper = self._settling(budget, invariance is not None)
        whole = safety if is_needed else 0.0
        if tube is not None and upper > 0:
            self._way, work = _cheapest_way(tube, budget, ceiling)
            whole += work
        return Estimate(safety, math.inf if tube is None else whole)

    def _estimate_uncut(self, horizon: Tube, budget: Budget) -> Estimate:
        """A large plant's box has too many sides to be cut. It is enclosed at once, or else not at all."""
        tube, upper = self._settling(budget, is_safe=False)
        if upper <= 0:
            return Estimate(0.0, 0.0)
        found = horizon.follow(*horizon.first_boxes(), budget)
        if not (found.upper <= 0).all():
            return Estimate(math.inf, math.inf)
        # With no signals, a tail is missing only if the loop is unstable or too slow, however smooth it is.
        return Estimate(float(found.work.sum()), math.inf, tube is not None or bool(self._problem.ranges))

    def _bound_of_approach(self, tube: Tube, budget: Budget) -> float:
        """Bound the excesses on the way to the tails."""
        way, upper = self._way, -math.inf
        if not way or way[0].settling is not tube.settling:
            planning = budget.part(_PLANNING_SHARE)
            way = _cheapest_way(tube, planning, budget.work_left)[0] if may_have_basin(tube.loop) else [tube]
        for part in way:
            if (upper := max(upper, self._bound(part, budget))) > 0:
                break
        return upper

    @cached_property
    def _invariance(self) -> Tube | None:
        return self._borne_out(Claim.of_invariance(self._problem, self._controller, self._horizon.substeps))

    def _return(self) -> Tube | None:
        problem = self._problem
        is_tried = self._invariance is not None and starts_anywhere(problem)
        if is_tried or len(problem.start_box.profiled) or self._controller.policy.memory_size:
            return None
        return self._borne_out(replace(self._horizon, steps=_LONGEST_RETURN * problem.horizon, returns=True))

    def _borne_out(self, claim: Claim | None) -> Tube | None:
        """Return the tube for a claim that returns, unless samples fail it."""
        if claim is None or self._is_refuted:
            return None
        starts = claim.at(sample(claim, self._generator))
        for count in len(self._closest), len(starts):
            if (needed := claim.steps_needed(claim.run(starts[:count])).max()) == np.inf:
                return None
        if not self._first_step_is_defined(claim, starts[: len(self._closest)]).all():
            return None
        return Tube(replace(claim, steps=min(claim.steps, _PATIENCE * int(needed) + _SPARE_STEPS)), self.loop)

    def _settling(self, budget: Budget, is_safe: bool) -> tuple[Tube | None, float]:
        """Return the tube that ends in the tails, unless there are none or single starts miss them.

        Also return its bound if the box needs no cut, and else infinity.
        """
        if is_safe not in self._approaches:
            tube, upper = self._new_approach(budget, is_safe)
            if tube is None:
                return None, math.inf
            self._approaches[is_safe] = tube, upper
        return self._approaches[is_safe]

    def _new_approach(self, budget: Budget, is_safe: bool) -> tuple[Tube | None, float]:
        problem = self._problem
        if self._is_refuted or len(problem.start_box.profiled):
            return None, math.inf
        settling = Settling.find(self.loop, budget, not is_safe)
        may_be_rounding = self.loop.precision == "single" and self._step is None and not problem.noise
        if settling is None and not is_safe and may_be_rounding:
            # The equilibrium may lie within rounding of a limit.
            settling = Settling.find(ClosedLoop(problem, self._controller, "double"), budget)
        if settling is None:
            return None, math.inf
        claim = self._horizon.lasting(_LONGEST_APPROACH * problem.horizon + settling.decay_steps)
        tube = Tube(claim, settling.loop, settling, is_safe, patience=problem.horizon)
        if len(settling.cells) == 1 and (upper := tube.follow(*tube.first_boxes(), budget).upper[0]) <= 0:
            self.boxes += 1
            return tube, float(upper)
        points, tube = self._points, replace(tube, patience=_LONGEST_APPROACH * problem.horizon)
        while not budget.exhausted:
            found = tube.follow(points, points, budget)
            if (found.upper <= 0).all():
                return replace(tube, patience=max(int(found.steps.max()), problem.horizon)), math.inf
            if tube.most_symbols > MOST_SYMBOLS:
                break
            tube = replace(tube, detail=_MORE_DETAIL * tube.detail)
        return None, math.inf
