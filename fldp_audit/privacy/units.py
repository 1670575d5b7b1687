"""What a guarantee protects, and what stays public around it."""

from dataclasses import dataclass

from fldp_audit.common.errors import Refusal
from fldp_audit.study import UnitName


@dataclass(frozen=True, kw_only=True)
class Unit:
    # A whole site has a private size and a name that identifies it, and owns its held-out rows.
    is_whole_site: bool
    covers: str
    definition: str  # {sites} is the cap on one person's sites
    plural: str
    public: str
    not_covered: tuple[str, ...] = ()


UNITS: dict[UnitName, Unit] = {
    "record": Unit(
        is_whole_site=False,
        covers="each row of data",
        definition="One row of the data.",
        plural="rows",
        public="Each site's name and number of rows",
        not_covered=("A person with several rows, who is less protected than one row is.",),
    ),
    "person": Unit(
        is_whole_site=False,
        covers="each person, with all their rows",
        definition="One person, with all their rows at up to {sites}.",
        plural="people",
        public="Each site's name and number of people",
    ),
    "client": Unit(
        is_whole_site=True,
        covers="each site, with all its data",
        definition="One site, with all its data.",
        plural="sites",
        public="The number of sites",
    ),
}


def choose_unit(asked: UnitName | None, *, has_people: bool) -> UnitName:
    if asked == "person" and not has_people:
        raise Refusal("--unit person needs --person-column, to know whose rows belong together.")
    return asked or ("person" if has_people else "record")
