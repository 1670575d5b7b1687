"""The JSON files of a run folder, and the type of each. A change to any of them needs a new format."""

from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar

from fldp_audit.common.serial import added
from fldp_audit.findings import Audit, RealRowResults
from fldp_audit.findings.testimony import Testimony, digest
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.plan import Plan
from fldp_audit.schema import Codes, ColumnCode, Encoding, Schema
from fldp_audit.schema.codes import Scaling
from fldp_audit.schema.estimates import estimate_share
from fldp_audit.scoring.metrics import Scores
from fldp_audit.study import Disclosure

FORMAT = 4

Content = TypeVar("Content")


@dataclass(frozen=True)
class Federation:
    """Whose folder this is, where each site was a process of its own.

    The `owner` had all the rows, and dealt them to sites on its own machine.
    """

    role: Literal["owner", "coordinator", "site"]
    site: int | None = None  # the client's number, at a site


@dataclass(frozen=True, kw_only=True)
class Description:
    """The settings of a run as the user gave them. Paths are cut to their last part."""

    run_id: str
    started: str  # the day alone, since the hours of two runs tell how long the rows took
    data: str
    model: str
    options: dict[str, Any]
    disclosure: Disclosure
    versions: dict[str, str]
    first_format: int = FORMAT  # that of the release which began the run
    federation: Federation | None = added(None)  # None is a simulation

    @property
    def site(self) -> int | None:
        return self.federation.site if self.federation else None

    @property
    def holds_rows(self) -> bool:
        return not (self.federation and self.federation.role == "coordinator")


@dataclass(frozen=True)
class Manifest:
    """All that is fixed before any row is used."""

    description: Description
    schema: Schema
    plan: Plan
    format: int = FORMAT


@dataclass(frozen=True)
class Outcome:
    """What the server worked out from the releases, besides the model."""

    codes: Codes
    parameters: int
    held_out_tallies: list[float] | None  # noisy, and None if the plan paid for none
    label: ColumnCode | None = added(None)
    scaling: Scaling | None = added(None)
    clip_norms: tuple[float, ...] = added(())  # after each pass of adaptive clipping

    def encoding(self, schema: Schema) -> Encoding:
        return Encoding(self.codes, label=self.label, encoder=schema.encoder, scaling=self.scaling)


@dataclass(frozen=True)
class Origin:
    """Private: it has paths, and a hash of data can confirm a guess at that data."""

    settings: dict[str, Any]
    data_fingerprint: str
    split_fingerprint: str
    model_fingerprint: str
    shuffle_key: str | None = added(None)


@dataclass(frozen=True)
class Score:
    round: int
    metrics: dict[str, float]


@dataclass(kw_only=True)
class Measurements:
    """Exact, and paid for by no ledger."""

    test_rows: int
    site_names: list[str]  # as their owner knows them
    history: list[Score] = field(default_factory=list)  # on held-out rows
    kept_rounds: list[int] = field(default_factory=list)
    seconds: float = 0.0
    run_id: str | None = None  # format 1 did not say
    scorecard: tuple[Scores, ...] = added(())  # of the released model: all rows, then their parts
    # What a site's witness found on real rows. The coordinator is not told of it.
    suspicions: tuple[str, ...] = added(())

    def overall(self, headline: str) -> Scores:
        """Formats 1 and 2 measured the accuracy alone."""
        if self.scorecard:
            return self.scorecard[0]
        hits = round(self.history[-1].metrics[headline] * self.test_rows)
        estimate = estimate_share(hits, self.test_rows - hits, self.test_rows)
        return Scores("", "All", self.test_rows, {headline: estimate})


@dataclass(frozen=True)
class File(Generic[Content]):
    name: str
    kind: type[Content]
    when_absent: str = ""  # {} is the run folder
    from_real_rows: bool = False  # so it may be in `shared/` only if the data is public

    def numbered(self, number: int) -> "File[Content]":
        """Where an earlier version is kept."""
        return replace(self, name=self.name.replace(".json", f"-{number}.json"))


_UNFINISHED = "Training has not finished. Go on with: fldp-audit train --resume --out {}"
_OWNER_ONLY = "Only the data owner can do this: the private part of {} is missing."

MANIFEST = File("run.json", Manifest)
LEDGER = File("ledger.json", Ledger)
OUTCOME = File("training.json", Outcome, _UNFINISHED)
AUDIT = File("audit.json", Audit, "The run has not been audited. Run: fldp-audit audit {}")
# The first that was found, so that removing or editing another file does not lift it.
VIOLATION = File("violation.json", Audit)
WITNESS = File("witness.json", Testimony)
ORIGIN = File("study.json", Origin, _OWNER_ONLY, from_real_rows=True)
MEASUREMENTS = File("measurements.json", Measurements, _OWNER_ONLY, from_real_rows=True)
ATTACKS = File("attacks.json", RealRowResults, from_real_rows=True)
FILES: tuple[File[Any], ...] = (
    MANIFEST,
    LEDGER,
    OUTCOME,
    WITNESS,
    AUDIT,
    VIOLATION,
    ORIGIN,
    MEASUREMENTS,
    ATTACKS,
)

TRIALS_FILE = "trials.json"  # in private/, beside the folder of a tuned sweep's trials
MODEL_FILE, START_FILE, CARD_FILE = "model.safetensors", "start.safetensors", "model-card.md"


def digests_of(manifest: dict[str, Any], ledger: Any, outcome: Any) -> dict[str, str]:
    """Of the JSON as it was stored. The disclosure is left out, since it may be edited."""
    fixed = [manifest["description"]["run_id"], manifest["schema"], manifest["plan"]]
    return {
        MANIFEST.name: digest(fixed),
        LEDGER.name: digest(ledger),
        OUTCOME.name: digest(outcome),
    }
