"""Attacks on a model that was trained elsewhere. Nobody here chose its members, so no ε is bounded."""

from fldp_audit.external.attacking import attack
from fldp_audit.external.exposure import Exposure

__all__ = ["Exposure", "attack"]
