"""Tests a solver's word that a program is unbounded or infeasible, which its tolerances may have caused."""

from dataclasses import replace

import numpy as np

from ..arrays import Floats
from ..check.optimality import Judgement
from ..interface import SOLVED
from ..nlp import Units
from .attempt import Attempt, Run
from .program import LinearPoint, LinearProgram

# Along a ray, rows must hold and the objective must fall by this share of their own terms.
_RAY_TOLERANCE = 1e-9
# A ray has entries of at most 1, and those below this are rounding.
_NOISE = 1e-13


def feasible_point(attempt: Attempt, run: Run) -> Floats | None:
    """Solve with no objective. Return the point in the user's units if it passes the check, or None."""
    program = replace(attempt.program, cost=0 * attempt.program.cost)
    result = run(replace(attempt, program=program, is_restricted=True))
    if result.status in SOLVED and attempt.errors(result.x).worst[0] <= 1:
        return attempt.point(result.x).x
    return None


def has_ray(attempt: Attempt, run: Run) -> bool:
    """Return whether the objective falls along some direction that no bound stops."""
    cone = _directions(attempt.program)
    variables, rows, objective = attempt.units
    model = cone.in_units(Units(1 / variables, 1 / rows, 1 / objective))
    result = run(replace(attempt, program=cone, model=model, is_strict=True, is_restricted=True))
    ray = LinearPoint(cone, cone.rounded(np.where(np.abs(result.x) > _NOISE, result.x, 0.0)))
    holds = Judgement(ray, None, 0.0, _RAY_TOLERANCE).errors().worst[0] <= 1
    return bool(holds and ray.objective < -_RAY_TOLERANCE * cone.total(np.abs(cone.cost * ray.x)))


def _directions(program: LinearProgram) -> LinearProgram:
    """Return the program over its recession cone, cut off by the unit box."""
    return replace(
        program,
        offset=0.0,
        lower=np.where(program.lower > -np.inf, 0.0, -1.0),
        upper=np.where(program.upper < np.inf, 0.0, 1.0),
        row_lower=np.where(program.row_lower > -np.inf, 0.0, -np.inf),
        row_upper=np.where(program.row_upper < np.inf, 0.0, np.inf),
        integer=np.zeros(len(program.cost), bool),
    )
