"""Auditing somebody else's client update, given as a function."""

from fldp_audit.verification.referee import assert_private, verify

__all__ = ["assert_private", "verify"]
