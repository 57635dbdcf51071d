"""The AC power flow of a case as it stands."""

from .case_flow import FlowResult, power_flow

__all__ = ["FlowResult", "power_flow"]
