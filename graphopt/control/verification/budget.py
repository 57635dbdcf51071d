"""Budgets that are counted in work, so that a result does not depend on how busy the machine is.

Work is estimated from the sizes of the arrays that are processed, and is never measured. One unit takes
roughly a second on an idle core. The clock counts only where the user has given a time limit.
"""

import math
import time


class Budget:
    """So much work and so many seconds from now. It is exhausted as soon as either runs out."""

    def __init__(
        self, work: float = math.inf, seconds: float = math.inf, parent: Budget | None = None
    ) -> None:
        """Any work that is spent from this budget is spent from its `parent` too."""
        self._work, self._seconds, self._parent = work, seconds, parent
        self._began = time.perf_counter()
        self.work_spent = 0.0

    def spend(self, work: float) -> None:
        self.work_spent += work
        if self._parent is not None:
            self._parent.spend(work)

    @property
    def share_used(self) -> float:
        """The share of the work or of the seconds that is gone, whichever is larger."""
        if self._work <= 0 or self._seconds <= 0:
            return 1.0
        return max(self.work_spent / self._work, self._elapsed / self._seconds)

    @property
    def work_left(self) -> float:
        """About how much more it allows. A second counts as a unit of work."""
        return min(self._work - self.work_spent, self.seconds_left)

    @property
    def seconds_left(self) -> float:
        return self._seconds - self._elapsed

    @property
    def exhausted(self) -> bool:
        return self.share_used >= 1

    def part(self, share: float) -> Budget:
        """Return a budget for this share of what is left."""
        return Budget(share * (self._work - self.work_spent), share * self.seconds_left, self)

    @property
    def _elapsed(self) -> float:
        return time.perf_counter() - self._began
