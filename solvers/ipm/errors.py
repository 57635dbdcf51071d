"""How far an iterate is from a KKT point."""

from typing import NamedTuple

_MULTIPLIER_SCALE, _LARGEST_SCALE = 100.0, 100.0


class KKTErrors(NamedTuple):
    """The infinity norms of the optimality conditions, with the factors that scale two of them."""

    dual: float
    primal: float
    #: Of a bound's slack and its multiplier.
    largest_product: float
    smallest_product: float
    mean_product: float
    dual_scale: float
    product_scale: float

    def overall(self, mu: float = 0.0) -> float:
        complementarity = max(self.largest_product - mu, mu - self.smallest_product, 0.0)
        return max(self.dual / self.dual_scale, self.primal, complementarity / self.product_scale)


def multiplier_scale(total: float, count: float) -> float:
    """Large multipliers excuse larger errors, up to a point: dependent constraints inflate them freely."""
    return min(max(1.0, total / max(1.0, count) / _MULTIPLIER_SCALE), _LARGEST_SCALE)
