"""Makes a solver's answer to a mixed-integer program hold with integers that are exactly whole.

A solver takes a value within its tolerance of a whole number for that number, so its answer is one of a
relaxation. Its bound holds, but its point may break a row once it is rounded. The other variables are then
solved for again. If that leaves a gap, the search branches on the integer that the solver bent.
"""

from dataclasses import replace

import numpy as np

from ..arrays import Floats
from ..interface import SOLVED, Result, Status
from . import big_m
from .attempt import Attempt, Run
from .program import NO_MULTIPLIERS, LinearPoint, LinearProgram

# Each branch is a whole solve, so the search gives up after this many.
_MOST_BRANCHES = 200
# A point that uses more than this share of the tolerance may owe some of its objective to that.
_CLEAN = 1e-2
_TOO_BIG = (
    "an integer variable's coefficient is too large for its rounding to be harmless, so use a smaller big M"
)


def solve_with_integers(attempt: Attempt, run: Run) -> Result:
    """Solve a mixed-integer program, with any big Ms made safe first.

    An "optimal" result is feasible when it is rounded, and has met its bound unless the solver gave none.
    """
    program = attempt.program
    if not program.comm.any(bool(big_m.big_entries(program).any())):
        return _Search(attempt, run).below(program)
    search, safe = _Search(replace(attempt, is_strict=True), run), big_m.restricted(program)
    result = search.below(safe, is_restricted=True)
    # The first answer is a cutoff, which often shows that the restriction lost nothing.
    tight = big_m.tightened(program, search.cutoff())
    if not program.comm.any(bool((tight.magnitudes.data > safe.magnitudes.data).any())):
        return result
    if result.status in (*SOLVED, Status.INFEASIBLE, Status.FAILED):
        return search.below(tight)
    return replace(result, bound=-np.inf)


class _Search:
    """This keeps the best point that is feasible with whole numbers, over several solves."""

    def __init__(self, attempt: Attempt, run: Run) -> None:
        self._attempt, self._run = attempt, run
        self._best: Floats | None = None
        self._objective = np.inf

    def cutoff(self) -> float:
        """Return a value that the optimum cannot exceed, even if the best point leans on the tolerance."""
        return np.inf if self._best is None else self._objective + self._attempt.allowed_gap(self._best)

    def below(self, root: LinearProgram, is_restricted: bool = False) -> Result:
        """Search a program by depth-first branch and bound. The solver's own answers are the relaxations."""
        attempt = replace(self._attempt, is_restricted=is_restricted)
        pending, bounds, status = [(root, -np.inf)], [], Status.OPTIMAL
        for _ in range(_MOST_BRANCHES):
            program, inherited = pending.pop()
            result = self._run(replace(attempt, program=program))
            bound = inherited if result.bound is None else max(inherited, result.bound)
            if result.status in SOLVED:
                claim = LinearPoint(program, result.x).objective
                self._offer(program, result.x, polishes=True)
                if self._reaches(claim) or self._reaches(bound):
                    status = Status.ACCEPTABLE if result.status is Status.ACCEPTABLE else status
                    bounds.append(bound)
                elif not attempt.is_strict:
                    return replace(result, status=Status.FAILED, detail=_TOO_BIG, bound=bound)
                elif branches := _branches(program, result.x):
                    pending += [(branch, bound) for branch in branches]
                    attempt = replace(attempt, is_restricted=True)
                else:
                    return replace(result, status=Status.FAILED, detail=_TOO_BIG, bound=None)
            elif result.status is not Status.INFEASIBLE:
                self._offer(program, result.x)
                return self._result(result, [*bounds, bound, *(each for _, each in pending)])
            if not pending:
                break
        else:
            status = Status.FAILED
        if self._best is None and status is not Status.FAILED:
            return root.unsolved(Status.INFEASIBLE)
        result = replace(result, status=status, detail=_TOO_BIG if status is Status.FAILED else "")
        return self._result(result, [*bounds, *(each for _, each in pending)])

    def _result(self, last: Result, bounds: list[float]) -> Result:
        """Return the last result with the best point, and with the least of the branches' bounds."""
        x = last.x if self._best is None or last.status is Status.UNBOUNDED else self._best
        return replace(last, x=x, multipliers=NO_MULTIPLIERS, bound=min([self._objective, *bounds]))

    def _reaches(self, value: float) -> bool:
        """Return whether the best point's objective is at most this value, to within the allowed gap."""
        return self._best is not None and self._objective <= value + self._attempt.allowed_gap(self._best)

    def _offer(self, program: LinearProgram, x: Floats, polishes: bool = False) -> None:
        """Keep the rounded point if it is feasible and the best so far.

        With `polishes`, the other variables are solved for again if the rounding has done harm.
        """
        claim, point = LinearPoint(program, x).objective, LinearPoint(program, program.rounded(x))
        error = self._attempt.errors(point.x).worst[0]
        if polishes and (error > _CLEAN or point.objective > claim + self._attempt.allowed_gap(x)):
            polished = self._polished(program, x)
            if polished.status in SOLVED and self._attempt.errors(polished.x).worst[0] <= 1:
                point, error = point.moved_to(program.rounded(polished.x)), 0.0
        if error <= 1 and point.objective < self._objective:
            self._best, self._objective = point.x, point.objective

    def _polished(self, program: LinearProgram, x: Floats) -> Result:
        """Solve for the other variables, with the integers fixed."""
        integer, whole = program.whole, program.rounded(x)
        fixed = replace(
            program,
            lower=np.where(integer, whole, program.lower),
            upper=np.where(integer, whole, program.upper),
            integer=np.zeros(len(x), bool),
        )
        return self._run(replace(self._attempt, program=fixed, is_strict=True, is_restricted=True))


def _branches(program: LinearProgram, x: Floats) -> list[LinearProgram]:
    """Branch on the integer whose rounding matters most: at its rounded value, below it, and above it."""
    whole = program.rounded(x)
    weights = LinearPoint(program, x).jacobian_transpose(np.ones(len(program.row_lower)), absolute=True)
    shifts = np.where(program.whole & (program.lower < program.upper), np.abs(x - whole), 0.0)
    if program.comm.size > 1:
        # All ranks must choose alike.
        shifts[program.n_shared[0] :] = 0.0
    if not shifts.any():
        return []
    column = int((shifts * (weights + np.abs(program.cost))).argmax())
    value, branches = whole[column], []
    for least, most in (value, value), (program.lower[column], value - 1), (value + 1, program.upper[column]):
        if least <= most:
            lower, upper = program.lower.copy(), program.upper.copy()
            lower[column], upper[column] = least, most
            branches.append(replace(program, lower=lower, upper=upper))
    return branches
