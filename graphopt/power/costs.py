"""The costs of generators and DC lines."""

from typing import Any, NamedTuple

import numpy as np

from ..errors import ModelError

#: The most points or coefficients. The test of convexity takes memory for the square of this.
LONGEST_COST = 1000
#: MATPOWER's two models of a cost.
_PIECEWISE_LINEAR, _POLYNOMIAL = 1, 2
#: A file's rounded figures may miss convexity by this share of the largest price.
_ROUNDING = 1e-6


class Cost(NamedTuple):
    """In $/h of MW or MVAr: a polynomial with the highest power first, or the largest of some lines."""

    coefficients: tuple[float, ...] = ()
    #: Slopes and intercepts.
    lines: tuple[tuple[float, float], ...] = ()

    def at(self, power: Any) -> Any:
        """Return the cost of a power, or of each in an array."""
        if self.lines:
            return np.max([slope * power + intercept for slope, intercept in self.lines], axis=0)
        return np.polyval(self.coefficients, power)

    def slope_at(self, power: float) -> float:
        """Return the marginal cost."""
        if self.lines:
            return max(self.lines, key=lambda line: line[0] * power + line[1])[0]
        return float(np.polyval(np.polyder(self.coefficients or (0.0,)), power))

    def mirrored(self) -> Cost:
        """Return the same cost as a function of the opposite power."""
        degree = len(self.coefficients) - 1
        return Cost(
            tuple(factor * (-1) ** (degree - place) for place, factor in enumerate(self.coefficients)),
            tuple((-slope, intercept) for slope, intercept in self.lines),
        )


def cost_of(model: float, size: float, numbers: list[float]) -> Cost:
    """Return the cost that a row of MATPOWER's gencost states."""
    if model not in (_PIECEWISE_LINEAR, _POLYNOMIAL):
        raise ModelError("a cost's model must be 1 or 2")
    is_polynomial = model == _POLYNOMIAL
    # A point is a power and a price.
    n_numbers, least_size = (size, 0) if is_polynomial else (2 * size, 2)
    if not (n_numbers <= len(numbers) and size % 1 == 0 and size >= least_size):
        wanted = "coefficients" if is_polynomial else "points, and at least 2"
        raise ModelError(f"this cost does not have {size:g} {wanted}")
    if size > LONGEST_COST:
        raise ModelError(f"this cost has more than the limit of {LONGEST_COST:,} points or coefficients")
    if not np.isfinite(used := numbers[: int(n_numbers)]).all():
        raise ModelError("a cost is not a finite number")
    if is_polynomial:
        return Cost(tuple(used))
    powers, prices = np.array(used[::2]), np.array(used[1::2])
    if (np.diff(powers) <= 0).any():
        raise ModelError("the points of a piecewise-linear cost must be in rising order of power")
    slopes = np.diff(prices) / np.diff(powers)
    intercepts = prices[:-1] - slopes * powers[:-1]
    if not np.isfinite([slopes, intercepts]).all():
        raise ModelError("a piece of this cost is too steep")
    # The largest of the lines must pass through every point, to within the rounding of a file's figures.
    envelope = (slopes[:, None] * powers + intercepts[:, None]).max(axis=0)
    if (envelope - prices).max() > _ROUNDING * np.abs(prices).max():
        raise ModelError("this piecewise-linear cost is not convex")
    return Cost(lines=tuple(zip(slopes.tolist(), intercepts.tolist(), strict=True)))
