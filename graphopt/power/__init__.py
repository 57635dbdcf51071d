"""Power systems: MATPOWER cases, and AC optimal power flow."""

from .case import Case, read_case
from .opf import OPF
from .results import OPFResult

__all__ = ["OPF", "Case", "OPFResult", "read_case"]
