"""Runs a linear solver until its answer passes the independent check, or cannot be made to."""

from dataclasses import replace

import numpy as np

from ..arrays import Floats
from ..check.optimality import TOLERANCE, Errors
from ..interface import SOLVED, Result, Status
from ..nlp import Units
from .attempt import Attempt, Run
from .integers import solve_with_integers
from .program import NO_MULTIPLIERS, LinearPoint, LinearProgram
from .scaling import first_units, own_units, power_of_two, units_at, without_far_bounds
from .verdicts import feasible_point, has_ray

# There is one repair for each choice of units in `_units_for_repair`.
_MOST_REPAIRS = 3
# With these, the user has ended the solve.
_ENDINGS = Status.STOPPED, Status.INTERRUPTED
# A solver cannot see gains of less than about 1e-7 of the objective's unit, so the terms must sum to this.
_SMALLEST_TERMS = 0.1
# An answer is doubted if it would fail the check were the units only this share of what they seem.
_DOUBTFUL = 1e-6


def solve_linear(program: LinearProgram, run: Run, tolerance: float = TOLERANCE) -> Result:
    """Solve in suitable units. The result is "optimal" only if the check agrees. It is collective.

    A solver says "acceptable" if it stopped at a gap that its user allows. That stands if the gap is open.
    """
    program = _tidied(program)
    return _CheckedSolve(program, run, tolerance).run()


def _tidied(program: LinearProgram) -> LinearProgram:
    """Return the program without entries that are zero, and with whole bounds on the integers."""
    matrix, integer = program.matrix.copy(), program.integer
    matrix.eliminate_zeros()
    lower = np.where(integer, np.ceil(program.lower - TOLERANCE), program.lower)
    upper = np.where(integer, np.floor(program.upper + TOLERANCE), program.upper)
    return replace(program, matrix=matrix, lower=lower, upper=upper)


class _CheckedSolve:
    """One solve with its repairs, which use tighter tolerances and then other units."""

    def __init__(self, program: LinearProgram, run: Run, tolerance: float) -> None:
        self._program, self._run, self._tolerance = program, run, tolerance
        self._drops_idle, self._iterations = True, 0
        #: Why a run was stopped, if one was.
        self._cut_short: Status | None = None

    def run(self) -> Result:
        program, units = self._program, first_units(self._program)
        if program.comm.any(bool((program.lower > program.upper).any())):
            return program.unsolved(Status.INFEASIBLE, "an integer variable's bounds leave it no value")
        best: Result | None = None
        for repair in range(_MOST_REPAIRS + 1):
            attempt, result = self._solve(units, is_strict=repair > 0)
            result, is_final = self._judged(attempt, result)
            # A repair cannot take back a point that is known to be feasible.
            if best is None or best.status not in SOLVED or result.status in (Status.OPTIMAL, *_ENDINGS):
                best = result
            if is_final:
                break
            units = self._units_for_repair(units, result, repair)
        assert best is not None
        return replace(best, iterations=self._iterations)

    def _solve(self, units: Units, is_strict: bool) -> tuple[Attempt, Result]:
        """Solve without the bounds that seem idle, and then with them if they are not."""
        model = without_far_bounds(self._program, units, self._drops_idle)
        attempt = Attempt(model.in_units(units), model, units, self._tolerance, is_strict)
        result = self._once(attempt)
        if self._drops_idle and self._needs_more_bounds(attempt, result):
            self._drops_idle = False
            return self._solve(units, is_strict)
        return attempt, result

    def _once(self, attempt: Attempt) -> Result:
        if attempt.program.has_integers:
            return solve_with_integers(attempt, self._counted)
        return self._counted(attempt)

    def _counted(self, attempt: Attempt) -> Result:
        """Run the solver once, and note its iterations and whether it was stopped."""
        result = self._run(attempt)
        self._iterations += result.iterations
        if result.status in (*_ENDINGS, Status.TIME_LIMIT, Status.ITERATION_LIMIT):
            self._cut_short = result.status
        return result

    def _needs_more_bounds(self, attempt: Attempt, result: Result) -> bool:
        """Return whether the answer passes a bound that was left out, or is unbounded without those."""
        model, point = attempt.model, attempt.point(result.x)
        full = without_far_bounds(self._program, attempt.units, drops_idle=False)
        # With its far bounds, the model may be bounded after all.
        anywhere = result.status is Status.UNBOUNDED
        sides = (
            (model.lower < full.lower, point.x < full.lower),
            (model.upper > full.upper, point.x > full.upper),
            (model.row_lower < full.row_lower, point.constraints < full.row_lower),
            (model.row_upper > full.row_upper, point.constraints > full.row_upper),
        )
        return model.comm.any(any(bool((left_out & (passed | anywhere)).any()) for left_out, passed in sides))

    def _judged(self, attempt: Attempt, result: Result) -> tuple[Result, bool]:
        """Return the result in the model's units with the status that it earns, and whether that is final."""
        program, x, unit = self._program, result.x, attempt.units.objective
        has_duals = result.status in SOLVED and not program.has_integers
        y = result.multipliers if has_duals and len(result.multipliers) == len(program.row_lower) else None
        point = LinearPoint(program, program.rounded(attempt.point(x).x))
        answer = replace(
            result,
            x=point.x,
            multipliers=NO_MULTIPLIERS if y is None else attempt.multipliers(y),
            bound=None if result.bound is None else unit * result.bound,
        )
        if result.status in (Status.UNBOUNDED, Status.INFEASIBLE):
            answer = self._verdict_tested(attempt, answer)
        if result.status not in SOLVED:
            return answer, answer.status is not Status.FAILED
        errors = self._errors(replace(attempt, model=program), x, y)
        if not errors.are_acceptable()[0]:
            return replace(answer, status=Status.FAILED, detail=errors.describe()), False
        passes = bool(errors.worst[0] <= 1)
        if y is None:
            gap = 0.0 if answer.bound in (None, -np.inf) else point.objective - answer.bound
            if gap > unit * attempt.allowed_gap(x):
                return replace(answer, status=Status.ACCEPTABLE), result.status is Status.ACCEPTABLE
            passes = passes and not 0 < self._terms(point) < _SMALLEST_TERMS * unit
        return replace(answer, status=Status.OPTIMAL if passes else Status.ACCEPTABLE), passes

    def _errors(self, attempt: Attempt, x: Floats, y: Floats | None) -> Errors:
        """Judge an answer. Units that are too large would excuse a violation, so its own sizes count too."""
        errors, sizes = attempt.errors(x, y), attempt.units.variables
        if errors.worst[0] > 1 or attempt.errors(x, sizes=_DOUBTFUL * sizes).worst[0] <= 1:
            return errors
        refitted = units_at(self._program, attempt.point(x).x).variables
        return errors._replace(
            infeasibility=attempt.errors(x, sizes=np.minimum(sizes, refitted)).infeasibility
        )

    def _verdict_tested(self, attempt: Attempt, answer: Result) -> Result:
        """Test a claim that the model is unbounded or infeasible, and turn it into a failure if it is wrong.

        An unbounded model must show a point and a ray. An infeasible one must stay so in its own units.
        """
        if answer.status is Status.UNBOUNDED:
            if has_ray(attempt, self._once) and (x := feasible_point(attempt, self._once)) is not None:
                return replace(answer, x=x)
            detail = "the solver called it unbounded, but no point and ray bear that out"
            return replace(answer, status=self._cut_short or Status.FAILED, detail=detail)
        program, own = self._program, own_units(self._program)
        if program.comm.any(not all(map(np.array_equal, own[:2], attempt.units[:2], strict=True))):
            model = without_far_bounds(program, attempt.units, drops_idle=False)
            x = feasible_point(
                Attempt(model, model, own._replace(objective=1.0), self._tolerance), self._once
            )
            if (
                x is not None
                and replace(attempt, model=program).errors(x / attempt.units.variables).worst[0] <= 1
            ):
                return replace(answer, status=Status.FAILED, x=x, detail="the solver took it for infeasible")
        return replace(answer, status=self._cut_short if self._cut_short in _ENDINGS else answer.status)

    def _terms(self, point: LinearPoint) -> float:
        """Return the sum of the magnitudes of the objective's terms."""
        return self._program.total(np.abs(point.gradient * point.x))

    def _units_for_repair(self, last: Units, failed: Result, repair: int) -> Units:
        """Return the same units at first, then those that the answer suggests, and last the model's own."""
        program = self._program
        if repair == 0:
            units = last
        elif repair == 1:
            units = units_at(program, failed.x)
        else:
            units = own_units(program)
        if 0 < (terms := self._terms(LinearPoint(program, failed.x))) < units.objective:
            return units._replace(objective=float(power_of_two(np.array(terms))))
        return units
