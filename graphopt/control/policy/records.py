"""What a controller's file and its exports keep of a verdict, and of the problem that it was about."""

import hashlib
import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

#: (lower, upper), with None for no bound.
_Range = list[float | None]


class StrictModel(BaseModel):
    """A read-only part of a saved file, which refuses unknown keys, wrong types, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True, defer_build=True, frozen=True)


class ProblemRecord(StrictModel):
    """A control problem, as far as a verdict depends on it."""

    integrator: str
    dt: float | None = Field(gt=0)
    horizon: int = Field(ge=1)
    #: The states' hard bounds, and the names of all the hard limits.
    bounds: dict[str, _Range]
    limits: list[str]
    #: The range of each state and previous input at the start, and of each signal.
    starts: dict[str, _Range]
    #: A SHA-256 for each part of the statement, such as "dynamics". These cover the equations too.
    fingerprints: dict[str, str]

    def differences(self, other: ProblemRecord) -> list[str]:
        """Return the parts of the other problem's statement that are not as in this one."""
        return [part for part, value in other.fingerprints.items() if self.fingerprints.get(part) != value]


class VerdictRecord(StrictModel):
    """A verdict, with the network and the problem that it is about."""

    status: Literal["proved", "violated", "unknown"]
    scope: Literal["all time", "horizon"] | None
    statement: str
    #: The `fingerprint` of the controller.
    network: str
    problem: ProblemRecord
    #: The coarsest exported C whose rounding a proof covers.
    precision: Literal["single", "double"] | None = None
    #: Whether runs are proved to merge, and whether the limits are proved between the sampling instants too.
    converges: bool = False
    between_samples: bool = False


def digest(values: Any) -> str:
    """Return the SHA-256 of plain data, in which NumPy's arrays and numbers count as Python's."""
    return hashlib.sha256(json.dumps(values, default=lambda array: array.tolist()).encode()).hexdigest()
