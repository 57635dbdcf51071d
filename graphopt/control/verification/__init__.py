"""Searches for violations, and proves that there are none."""

from .verdict import Statistics, Verdict, Witness, changes_since
from .verifier import verify

__all__ = ["Statistics", "Verdict", "Witness", "changes_since", "verify"]
