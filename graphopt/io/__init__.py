"""Reading files within limits, and saving results safely, for programs such as the case studies."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .atomic import read_json, read_limited
    from .labels import in_order
    from .results import check_writable, save
    from .series import read_series
    from .stamps import time_zone
    from .tables import csv_bytes

__all__ = [
    "check_writable",
    "csv_bytes",
    "in_order",
    "read_json",
    "read_limited",
    "read_series",
    "save",
    "time_zone",
]

_MODULES = {
    "check_writable": "results",
    "csv_bytes": "tables",
    "in_order": "labels",
    "read_json": "atomic",
    "read_limited": "atomic",
    "read_series": "series",
    "save": "results",
    "time_zone": "stamps",
}


def __getattr__(name: str) -> Any:
    # Deferred, so that code which only reads or writes bytes loads neither pandas nor the solvers.
    if name in _MODULES:
        return getattr(import_module(f".{_MODULES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
