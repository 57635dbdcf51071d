"""Searches for violations, and proves that there are none."""

from .offsets import SetPoint
from .verdict import Statistics, Verdict, Witness, changes_since
from .verifier import verify

__all__ = ["SetPoint", "Statistics", "Verdict", "Witness", "changes_since", "verify"]
