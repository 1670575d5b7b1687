"""From what the readers propose to the schema that everyone may know.

Guarantee: two tables with the same places, which are both accepted and differ in fewer than
`fewest_units` units, have the same schema and are read in the same way. What is declared is not
checked. A refusal goes to the data's owner alone, before any run folder exists.
"""

import logging
from dataclasses import replace

import numpy as np

from fldp_audit.common.arrays import Indices, Mask
from fldp_audit.common.errors import Refusal
from fldp_audit.data.constants import BUILT_IN_PIXELS
from fldp_audit.data.dataset import IMAGES, Categories, Dataset, Inference
from fldp_audit.data.encoding import declared_code, declared_codes
from fldp_audit.data.holdings import Holdings
from fldp_audit.data.split import grouped
from fldp_audit.data.tables.categories import OBVIOUS_PAIRS
from fldp_audit.presentation.plain_text import counted
from fldp_audit.privacy.units import UNITS
from fldp_audit.schema import Classification, ClientShape, Codes, Regression, Schema, Survival
from fldp_audit.schema.schema import Group, fewest_units, numbered
from fldp_audit.schema.tasks import AnyTask
from fldp_audit.study import DataOptions, SplitOptions

logger = logging.getLogger(__name__)

_MOST_NAMED = 100  # categories of a public column; a column with more is hashed
_FIRST_LOOK = 1000  # rows, which nearly always settle it


class Evidence:
    """Whether enough units bear something out."""

    def __init__(self, owner_of: Indices) -> None:
        self._owner_of = owner_of
        self.needed = fewest_units(int(np.count_nonzero(np.bincount(owner_of[owner_of >= 0]))))

    def suffices(self, rows: Indices | Mask) -> bool:
        owners = self._owner_of[rows]
        owners = owners[owners >= 0]
        return any(len(np.unique(each)) >= self.needed for each in (owners[:_FIRST_LOOK], owners))

    def bears_out(self, inference: Inference) -> bool:
        """A choice that touches one unit's rows alone is a part of that unit's data."""
        is_own = inference.scope is not None and np.ptp(self._owner_of[inference.scope]) == 0
        return bool(is_own) or self.suffices(inference.evidence)


def _refuse_rare_classes(holdings: Holdings, evidence: Evidence) -> None:
    dataset, labels = holdings.dataset, holdings.dataset.labels
    by_class = grouped(np.arange(len(dataset)), labels.codes.astype(np.int64), len(labels.keys))
    rare = [code for code, rows in enumerate(by_class) if not evidence.suffices(rows)]
    # The commoner class of such a pair implies the rarer, which so needs no evidence of its own.
    is_implied = len(rare) == 1 and tuple(labels.keys) in OBVIOUS_PAIRS
    if rare and not is_implied:
        raise Refusal(
            f"In {dataset.describe_row(by_class[rare[0]][0])}, column {dataset.label_name!r}:"
            f" fewer than {evidence.needed} {UNITS[holdings.unit].plural} have the class"
            f" {labels.names[rare[0]]!r}, and the model's shape would give them away. Mend it, or"
            " declare every class that could occur: give --classes for each, or classes = [...] in"
            " the study file."
        )


def _spellings(holdings: Holdings, needed: int) -> tuple[str, ...]:
    """A class is spelled as three quarters of its units spell it, and else in lower case.

    Guarantee: between those two cases lies a refusal, across which fewer than `needed` units cannot
    move a class. A unit's rows share one vote, and one changed unit moves the margin by at most 4.
    """
    labels, owners = holdings.dataset.labels, holdings.owner_of
    if labels.spellings is None:
        return tuple(labels.names)
    (index, texts), names = labels.spellings, list(labels.keys)
    votes = np.bincount(
        index, np.where(owners < 0, 0, 1 / np.bincount(owners + 1)[owners + 1]), len(texts)
    )
    class_of = np.zeros(len(texts), np.int64)
    class_of[index] = labels.codes
    totals = np.bincount(class_of, votes)
    for text, own, code in zip(texts, votes, class_of, strict=True):
        if text.lower() == labels.keys[code] != text:
            margin = 3 * (totals[code] - own) - own + needed
            if 0 < margin < 4 * needed:
                raise Refusal(
                    f"Too few cells settle whether the class {text!r} is spelled that way, and its"
                    " name is published. Declare every class with --classes."
                )
            names[code] = text if margin <= 0 else names[code]
    return tuple(names)


def _task(holdings: Holdings, needed: int) -> AnyTask:
    dataset = holdings.dataset
    if dataset.event_name:
        return Survival(dataset.label_name, dataset.event_name)
    if dataset.targets:
        return Regression(dataset.label_name)
    classes, spellings = tuple(dataset.labels.keys), _spellings(holdings, needed)
    return Classification(
        dataset.label_name, classes, spellings=() if spellings == classes else spellings
    )


def _public_codes(dataset: Dataset, data: DataOptions) -> Codes:
    """Public data has no secret, so its categories are named."""
    codes = declared_codes(dataset)
    named = {
        name: tuple(each.names)
        for name, each in dataset.columns.items()
        if data.is_public and isinstance(each, Categories) and 0 < len(each.keys) <= _MOST_NAMED
    }
    return tuple(
        replace(c, categories=named[c.name], shared_slots=1) if c.name in named else c
        for c in codes
    )


def _sites_per_person(holdings: Holdings, declared: int | None, needed: int) -> int:
    if holdings.unit != "person":
        return 1
    if declared:
        return min(declared, holdings.clients)
    most = int(holdings.sites_of_owners.max())
    if most > 1 and (holdings.sites_of_owners == most).sum() < needed:
        raise Refusal(
            f"Fewer than {needed} people are at {most} sites, and a guarantee that is sized for"
            " them would give them away. Declare a public cap with --sites-per-person, from what"
            " you know of the sites and not from these rows. Rows beyond it are left out."
        )
    return most


def _clients(holdings: Holdings, needed: int) -> tuple[ClientShape, ...]:
    """A site's name is published only if it has the `needed` units; else it could be one unit's."""
    shapes, whole_sites = [], UNITS[holdings.unit].is_whole_site
    rows = holdings.split.outsiders
    outsiders = grouped(rows, holdings.split.client_of[rows], holdings.clients)
    for client, name in enumerate(holdings.names):
        units = holdings.places_among(holdings.split.members[client])
        held_out = 1 if whole_sites else holdings.places_among(holdings.held_out[client])
        # A test set of its own is dealt to the clients in turn, so its rows are not this site's.
        own = units + holdings.places_among(outsiders[client])
        is_public = (1 if whole_sites else own) >= needed
        shapes.append(ClientShape(name if is_public else numbered(client), units, held_out))
    if len({shape.name for shape in shapes}) < len(shapes):  # a site is itself called "client 2"
        shapes = [ClientShape(numbered(k), e.units, e.held_out) for k, e in enumerate(shapes)]
    if hidden := sum(each.name != name for each, name in zip(shapes, holdings.names, strict=True)):
        logger.warning(
            "In what may be published, %s will go by number, since a name could identify someone."
            " Declare names that are public with --sites.",
            counted(hidden, "site"),
        )
    return tuple(shapes)


def agree_schema(
    holdings: Holdings, data: DataOptions, split: SplitOptions, *, protects: bool
) -> Schema:
    """`protects` says that there is a secret to keep: the data is private and the run makes a claim."""
    dataset, needed = holdings.dataset, 0
    if protects:
        if split.partition == "dirichlet":
            raise Refusal(
                "--partition dirichlet deals rows by their labels, so one label would change many"
                " clients' rows and no guarantee would hold for the file. Use iid or natural, or"
                " --public-data if the rows are no secret."
            )
        evidence = Evidence(holdings.owner_of)
        needed = evidence.needed
        for inference in dataset.inferences:
            if not evidence.bears_out(inference):
                raise Refusal(inference.doubt)
        if not (
            data.classes or dataset.targets or data.facts_of_column(dataset.label_name).categories
        ):
            _refuse_rare_classes(holdings, evidence)
    has_built_in_pixels = data.is_built_in and dataset.holds_bytes and not dataset.embedded
    return Schema(
        task=_task(holdings, needed),
        unit=holdings.unit,
        clients=_clients(holdings, 0 if data.sites else needed),
        record_shape=dataset.record_shape,
        columns=_public_codes(dataset, data),
        label=declared_code(dataset, dataset.label_name) if dataset.targets else None,
        encoder=dataset.embedded[IMAGES].code if IMAGES in dataset.embedded else None,
        scaling=BUILT_IN_PIXELS if has_built_in_pixels else None,
        holds_bytes=None if dataset.array is None else dataset.holds_bytes,
        has_test_set=dataset.is_test is not None,
        groups=tuple(Group(name, tuple(each.keys)) for name, each in dataset.groups.items()),
        sites_per_person=_sites_per_person(holdings, split.sites_per_person, needed),
        public_data=data.is_public,
        clients_are_sites=holdings.split.names is not None,
    )
