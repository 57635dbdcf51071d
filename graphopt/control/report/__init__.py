"""The HTML report on a controller."""

from .page import Report, write_report

__all__ = ["Report", "write_report"]
