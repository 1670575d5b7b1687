"""Numerical composition of the privacy loss. docs/accounting.md says why the result is a bound."""

from fldp_audit.accountants.prv.accountant import PrvAccountant

__all__ = ["PrvAccountant"]
