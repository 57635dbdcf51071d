"""The HTML report on a controller."""

from .page import ControllerReport, write_report

__all__ = ["ControllerReport", "write_report"]
