"""Power systems: MATPOWER cases, and AC optimal power flow."""

from .. import scipy_import as scipy_import
from .case import Case, read_case
from .opf import OPF
from .results import OPFResult

__all__ = ["OPF", "Case", "OPFResult", "read_case"]
