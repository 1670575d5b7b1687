"""Membership attacks by name: the built-in ones, and those that other packages install."""

from importlib.metadata import entry_points

from fldp_audit.attacks.learned import Learned
from fldp_audit.attacks.protocol import MembershipAttack
from fldp_audit.attacks.released_model import LossThreshold, OfflineLira, OnlineLira, Rmia
from fldp_audit.attacks.updates import GradientAlignment, LossChange
from fldp_audit.common.errors import Refusal

ENTRY_POINT_GROUP = "fldp_audit.attacks"

_BUILT_IN = LossThreshold, OnlineLira, OfflineLira, Rmia, LossChange, GradientAlignment, Learned


def membership_attacks() -> dict[str, MembershipAttack]:
    attacks: dict[str, MembershipAttack] = {kind.name: kind() for kind in _BUILT_IN}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            attack = entry.load()()
        except Exception as failure:
            raise Refusal(f"The attack {entry.name!r} could not be loaded: {failure}") from failure
        if not isinstance(attack, MembershipAttack):
            raise Refusal(
                f"{entry.value} is not a subclass of fldp_audit.attacks.MembershipAttack."
            )
        attacks.setdefault(entry.name, attack)
    return attacks
