"""The constants by which every enclosure is rounded outward."""

from typing import NamedTuple

#: The distance between 1 and the next number, which is twice the largest relative error of one operation.
EPSILON = 2.0**-52
#: Covers the rounding of a short formula, with library functions that are good to a few last places.
PAD = 64 * EPSILON
#: A sum of up to a million positive terms, multiplied by this, is at least the exact sum.
UPWARD = 1 + 2.0**-32
#: Anything larger counts as an overflow, so that no product of two values can overflow unseen.
LARGEST = 1e150
#: Covers underflow, even in a factor that is then multiplied by `LARGEST`.
TINY = 1e-160


class Precision(NamedTuple):
    """How the arithmetic of an operation may differ from the exact one."""

    #: The largest relative error of one operation.
    roundoff: float
    #: An activation may miss its function by this times 1 + |argument|.
    inaccuracy: float
    #: Up to this size of a formula's result, nothing in it overflows.
    largest: float
    #: What underflow can add to a formula.
    underflow: float


#: For the plant, whose equations are meant exactly, and are rounded only in being enclosed or simulated.
EXACT = Precision(EPSILON, 0.0, LARGEST, 0.0)
#: Those in which a controller can be exported, from the coarsest. Each covers the next.
PRECISIONS = {
    "single": Precision(2.0**-24, 16 * 2.0**-24, 1e15, 1e-18),
    "double": Precision(EPSILON, 8 * EPSILON, LARGEST, 0.0),
}
