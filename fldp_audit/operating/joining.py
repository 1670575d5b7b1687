"""Setting up a site or a coordinator, and pinning the others' cards."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from fldp_audit.common import serial, user_code
from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.network.coordinator_folder import CoordinatorFolder
from fldp_audit.network.identities import Card
from fldp_audit.network.parties import Party, read_card, stored
from fldp_audit.network.site_folder import (
    COHORT_FILE,
    STRONGEST_FIRST,
    Rules,
    SiteFolder,
)
from fldp_audit.privacy.cohort import Cohort
from fldp_audit.store.cohort_file import CohortFile
from fldp_audit.study import Study, flag
from fldp_audit.study.keywords import SiteKeywords, spelled_out
from fldp_audit.study.options import BUILT_IN_DATA, TrustName


def _with_absolute_path(name: str) -> str:
    """Of FILE.py:FUNCTION or an encoder's folder. Any other name stays as it is."""
    if ":" in Path(name).name:
        file, function = user_code.locate(name)
        return f"{file}:{function}"
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _allowed(names: Sequence[str]) -> tuple[str, ...]:
    from fldp_audit.encoders.choice import HASHING, SCATTERING
    from fldp_audit.models import BUILT_IN

    return *map(_with_absolute_path, names or BUILT_IN), SCATTERING, HASHING


def _own_options(data: str | Path, options: dict[str, Any]) -> Study:
    from fldp_audit.data import loading

    if others := options.keys() - SiteKeywords.__annotations__.keys():
        raise Refusal(f"{flag(min(others))} is no option of a site.")
    if not isinstance(data, str | Path) or (data in BUILT_IN_DATA and not Path(data).exists()):
        raise Refusal("A site's data is a file or a folder of its own.")
    own = Study(data=str(Path(data).expanduser().resolve()), **options)
    if own.privacy.unit not in (None, "record"):
        raise Refusal(
            "At a site, --unit can only be record, which says that each row is another person."
        )
    content = None if loading.is_image_folder(own.data) else loading.read(own.data)
    if own.data.person_column and content and hasattr(content, "find"):
        content.find(own.data.person_column)
    return own


@spelled_out
def init_site(
    path: str | Path,
    *,
    name: str,
    data: str | Path,
    epsilon: float | None = None,
    delta: float | None = None,
    cohort: str | Path | None = None,
    allow_trust: TrustName = "local",
    colluders: int = 1,
    allow_model: Sequence[str] = (),
    unattended: bool = False,
    **options: Unpack[SiteKeywords],
) -> Card:
    """Set a site up in a new folder, with a new cap of `epsilon` and `delta`, or on an existing `cohort`.

    Returns the card that the coordinator and the other sites must pin. It is `card.json` in the folder.
    """
    Party.refuse_occupied(Path(path))
    has_new_cap = epsilon is not None and delta is not None and not cohort
    has_existing_cap = cohort and epsilon is None and delta is None
    if not (has_new_cap or has_existing_cap):
        raise Refusal(
            "Give the site's cap with --epsilon and --delta, or else an existing --cohort."
        )
    if allow_trust not in STRONGEST_FIRST:
        raise unknown("trust model", allow_trust, STRONGEST_FIRST)
    files, cohort_file = {}, COHORT_FILE
    if cohort:
        existing = CohortFile(cohort)
        existing.read()  # refuses a file that is no cohort
        cohort_file = str(existing.path)
    else:
        files[COHORT_FILE] = stored(Cohort(epsilon=epsilon or 0, delta=delta or 0))
    rules = Rules(
        options=serial.plain(_own_options(data, dict(options)).given),
        cohort=cohort_file,
        allow_trust=allow_trust,
        colluders=Study(colluders=colluders).privacy.colluders,
        allow_models=_allowed([allow_model] if isinstance(allow_model, str) else allow_model),
        unattended=unattended,
    )
    return SiteFolder.create(Path(path), name, rules, files).card


def init_coordinator(path: str | Path, *, address: str, name: str = "coordinator") -> Card:
    """Set a coordinator up in a new folder. Sites will dial its superlink at `address`, as HOST:PORT."""
    return CoordinatorFolder.create(Path(path), name, address).card


def pin_cards(path: str | Path, *cards: str | Path) -> list[Card]:
    """Trust these cards from now on, at a site or a coordinator. Returns all that it has pinned."""
    party = SiteFolder(path) if read_card(path).role == "site" else CoordinatorFolder(path)
    party.pin(list(map(read_card, cards)))
    return [*party.pinned("coordinator"), *party.pinned("site")]
