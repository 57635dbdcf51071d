"""How far an iterate is from the KKT conditions."""

from ..jit.functions import jitable
from ..jit.structs import Struct

# Multipliers excuse errors once their mean size passes this, which is IPOPT's `s_max`,
_MULTIPLIER_SCALE = 100.0
# but by no more than this factor.
_LARGEST_SCALE = 100.0


class KKTErrors(Struct):
    """The scaled KKT errors of an iterate."""

    dual: float
    primal: float
    #: The range and the mean of slack × multiplier.
    largest_product: float
    smallest_product: float
    mean_product: float
    dual_scale: float
    product_scale: float

    def overall(self, mu: float) -> float:
        """The error of the barrier problem for this μ."""
        return max(self.dual / self.dual_scale, self.apart_from_dual(mu))

    def apart_from_dual(self, mu: float) -> float:
        complementarity = max(max(self.largest_product - mu, mu - self.smallest_product), 0.0)
        return max(self.primal, complementarity / self.product_scale)


@jitable
def multiplier_scale(total: float, count: float) -> float:
    """Large multipliers excuse larger errors, up to a point: dependent constraints inflate them freely."""
    return min(max(1.0, total / max(1.0, count) / _MULTIPLIER_SCALE), _LARGEST_SCALE)
