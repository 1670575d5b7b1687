"""Publishing a run together with what its witness says."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

from torch import nn

import fldp_audit
from fldp_audit import accountants
from fldp_audit.findings.testimony import Examination, SiteWord, Testimony
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.plan import Plan
from fldp_audit.store.contents import Outcome
from fldp_audit.store.shared import SharedFolder
from fldp_audit.witness.tails import noise_power


@cache
def _code() -> str:
    """The release, and a hash of the source that trains and accounts."""
    digest = hashlib.sha256()
    for package in fldp_audit, accountants:
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return f"{version('fldp-audit')}+{digest.hexdigest()}"


def is_witnessed(plan: Plan) -> bool:
    return bool(plan.witness_delta) and Ledger.forecast(plan).is_private


def publish(
    shared: SharedFolder,
    ledger: Ledger,
    model: nn.Module,
    outcome: Outcome,
    seen: Examination | None,
    sites: tuple[SiteWord, ...] = (),
) -> None:
    def testify(digests: dict[str, str]) -> Testimony:
        return Testimony(
            examination=seen,
            detectable_noise_shortfall=noise_power(ledger, seen),
            code=_code(),
            digests=digests,
            sites=sites,
        )

    shared.publish(ledger, model.state_dict(), outcome, testify)
