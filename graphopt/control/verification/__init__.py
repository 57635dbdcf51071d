"""Searches for violations, and proves that there are none."""

from .verdict import Statistics, Verdict, Witness
from .verifier import verify

__all__ = ["Statistics", "Verdict", "Witness", "verify"]
