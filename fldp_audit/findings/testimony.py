"""What the witness says of the run that took place, and which files that is about."""

import hashlib
import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fldp_audit.common import serial
from fldp_audit.common.serial import added
from fldp_audit.findings.base import Check

# What may be said of each aspect of training if the witness found no problem.
ASPECTS = {
    "noise": "The real run's noise was fresh, Gaussian and of the planned size.",
    "clipping": "In the real steps that were checked, each unit was clipped on its own.",
    "sampling": "The real run drew its units as often as planned.",
    "counts": "Any counts for preprocessing and evaluation had their noise.",
    "rounds": "The real run took the planned steps and rounds, and released their result.",
    "ledger": "The ledger pays for all of that.",
}


_CLIPPING_IF_WARY = (
    "Where records are clipped, made-up ones were each clipped on their own at the run's weights."
    " The real rows' clipping and counts are not covered here: each site's operator alone is told"
    " of those."
)


@lru_cache(maxsize=8)  # a run's files are checked each time that one is used
def _canonical(text: str) -> bytes:
    return json.dumps(json.loads(text, parse_int=float), sort_keys=True).encode()


def digest(content: Any) -> str:
    """Of bytes, or of JSON values however they are laid out."""
    if not isinstance(content, bytes):
        content = _canonical(json.dumps(content))
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Examination:
    problems: dict[str, str]  # by aspect
    rounds: int  # fewer than were released, if a crash cut the examination short
    noise_values: int  # in the test of the noise's size over the whole run
    starts: int  # 1, and one more for each resume
    limits: list[str]
    witnesses: int = added(1)  # who share the false-alarm rate: each site's, and the coordinator's
    is_wary: bool = added(False)  # what it found on real rows went to the site's operator alone


@dataclass(frozen=True, kw_only=True)
class SiteWord:
    """What one site says of its own training. Nobody else saw that, so they can check only who said it."""

    site: str
    card: str  # the fingerprint
    signing_key: str
    examination: Examination | None
    code: str
    digests: dict[str, str]  # of the files that do not depend on the machine
    signature: str = ""


@dataclass(frozen=True, kw_only=True)
class Testimony:
    examination: Examination | None  # None where the run claims no privacy
    detectable_noise_shortfall: float | None
    code: str  # the release, and a hash of its source
    digests: dict[str, str]  # by the name of the file
    sites: tuple[SiteWord, ...] = added(())  # where the examination rests on their word

    @property
    def seal(self) -> str:
        """What an audit cites, to show which run it is about."""
        return digest([self.code, self.digests, *serial.plain([self.examination, *self.sites])])

    def checks(self) -> list[Check]:
        if not (seen := self.examination):
            return []
        if_passed = ASPECTS | ({"clipping": _CLIPPING_IF_WARY} if seen.is_wary else {})
        shortfall = self.detectable_noise_shortfall
        return [
            Check(
                f"{aspect} in the real run",
                passed=aspect not in seen.problems,
                summary=seen.problems.get(aspect, summary),
                detectable_noise_shortfall=shortfall if aspect == "noise" else None,
                of_real_run=True,
            )
            for aspect, summary in if_passed.items()
            if aspect in seen.problems or seen.rounds or aspect == "ledger"
        ]
