"""Accountants by name: the built-in ones, and those that other packages install."""

from importlib.metadata import EntryPoint, entry_points

from fldp_audit.accountants.protocol import Accountant
from fldp_audit.common.errors import Refusal, unknown

ENTRY_POINT_GROUP = "fldp_audit.accountants"

# Named, not imported, because prv-accountant is slow to load. No plug-in can take these names.
_BUILT_IN = {
    "basic": "fldp_audit.accountants.composition:BasicComposition",
    "advanced": "fldp_audit.accountants.composition:AdvancedComposition",
    "rdp": "fldp_audit.accountants.rdp:RenyiAccountant",
    "prv": "fldp_audit.accountants.prv:PrvAccountant",
    "prv-microsoft": "fldp_audit.accountants.microsoft:MicrosoftAccountant",
}


def accountant_names() -> list[str]:
    return [*_BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names - _BUILT_IN.keys())]


def get_accountant(accountant: str | Accountant) -> Accountant:
    """The accountant of that name. An accountant object is passed through."""
    if isinstance(accountant, Accountant):
        return accountant
    if accountant in _BUILT_IN:
        entry = EntryPoint(accountant, _BUILT_IN[accountant], ENTRY_POINT_GROUP)
    elif accountant in accountant_names():
        entry = entry_points(group=ENTRY_POINT_GROUP)[accountant]
    else:
        raise unknown("accountant", str(accountant), accountant_names())
    try:
        loaded = entry.load()()
    except Exception as failure:
        raise Refusal(f"The accountant {accountant!r} could not be loaded: {failure}") from failure
    if not isinstance(loaded, Accountant):
        raise Refusal(f"{entry.value} is not a subclass of fldp_audit.accountants.Accountant.")
    return loaded
