"""Attacks: an observer's view and unlabelled candidates in, scores out.

No attack can reach the run folder, the data or the referee, so none learns who was a member.
"""

from fldp_audit.attacks.protocol import Knowledge, MembershipAttack, Shadows
from fldp_audit.attacks.views import ClientView, PublicView, ServerView, View

__all__ = [
    "ClientView",
    "Knowledge",
    "MembershipAttack",
    "PublicView",
    "ServerView",
    "Shadows",
    "View",
]
