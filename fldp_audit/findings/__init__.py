"""What an audit found, as plain data that knows how it is shown."""

from fldp_audit.findings.attributes import AttributeFinding
from fldp_audit.findings.audit import (
    CONFIDENCE,
    FALSE_ALARM_RATE,
    AnyFinding,
    Audit,
    Baseline,
    Baselines,
    RealRowResults,
    Verdict,
)
from fldp_audit.findings.base import Check, Context, Finding, Roc
from fldp_audit.findings.canary import CanaryFinding
from fldp_audit.findings.membership import MembershipFinding
from fldp_audit.findings.properties import PropertyFinding
from fldp_audit.findings.reconstruction import ReconstructionFinding
from fldp_audit.findings.recovery import RecoveryFinding
from fldp_audit.findings.verdict import conclude

__all__ = [
    "CONFIDENCE",
    "FALSE_ALARM_RATE",
    "AnyFinding",
    "AttributeFinding",
    "Audit",
    "Baseline",
    "Baselines",
    "CanaryFinding",
    "Check",
    "Context",
    "Finding",
    "MembershipFinding",
    "PropertyFinding",
    "RealRowResults",
    "ReconstructionFinding",
    "RecoveryFinding",
    "Roc",
    "Verdict",
    "conclude",
]
