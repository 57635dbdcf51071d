"""Outward-rounded enclosures of any function that is recorded on a `Builder`, over batches of `Zonotopes`."""

from .builder import Builder, Value
from .enclosure import Enclosure
from .zonotopes import Zonotopes

__all__ = ["Builder", "Enclosure", "Value", "Zonotopes"]
