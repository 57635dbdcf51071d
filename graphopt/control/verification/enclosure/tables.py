"""A lookup table as a formula of operations that a proof can enclose."""

from typing import Any

from ....compile.expressions.formulas import Apply
from ....compile.expressions.splines import Spline

# Each knot takes three atoms, so a longer table would use up any budget.
_MOST_KNOTS = 2000


def table_formula(spline: Spline, x: Any, apply: Apply) -> Any:
    """Add up what each piece gains from its start to x. Only the piece that holds x is then nonlinear."""
    if len(spline.knots) > _MOST_KNOTS:
        return float("nan")
    (origin, value, slope, _, _), *pieces = spline.pieces.tolist()
    past = [apply("max", x - knot, 0.0) for knot in spline.knots.tolist()]
    terms = [value, slope * (x - origin - past[0]), pieces[-1][2] * past[-1]]
    for (_, _, linear, quadratic, cubic), start, end in zip(pieces, past, past[1:], strict=False):
        along = start - end
        terms += [linear * along, quadratic * along**2, cubic * along**3]
    return apply("+", *terms)
