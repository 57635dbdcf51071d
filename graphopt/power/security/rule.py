"""What makes an outage a violation."""

from dataclasses import dataclass
from enum import IntEnum

from ...errors import ModelError


@dataclass(frozen=True)
class Rule:
    """The limits that hold after an outage.

    Raises:
        ModelError: If `loading` is not from 1 to 10, or `voltage_margin` not from 0 to 1.
    """

    #: The most apparent power at either end of a branch, in units of its rateA.
    loading: float = 1.2
    #: How far a voltage may leave its bounds, per unit.
    voltage_margin: float = 0.03

    def __post_init__(self) -> None:
        if not 1 <= self.loading < 10:
            raise ModelError(
                f"The loading after an outage is a factor from 1 to 10, such as 1.2, not {self.loading}"
            )
        if not 0 <= self.voltage_margin < 1:
            raise ModelError(
                f"The voltage margin is per unit, from 0 to 1, such as 0.03, not {self.voltage_margin}"
            )


class OutageResult(IntEnum):
    """From `OVERLOAD` on, an outage violates."""

    SAFE = 0
    #: The network splits, but each part with load keeps the rule by itself.
    ISLANDED = 1
    OVERLOAD = 2
    VOLTAGE = 3
    NOT_CONVERGED = 4
    #: An island has load and no generator, or too little generation.
    LOAD_CUT_OFF = 5
    #: An island's generators cannot come down to its load.
    SURPLUS = 6
