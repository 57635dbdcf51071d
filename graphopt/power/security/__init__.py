"""N-k security-constrained dispatch, by attack and defence."""

from .outage_lists import read_outages
from .report import SCOPFResult
from .rule import Rule
from .scopf import SCOPF

__all__ = ["SCOPF", "Rule", "SCOPFResult", "read_outages"]
