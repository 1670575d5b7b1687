"""All that planning, the server and a publishable report may know of the data."""

from dataclasses import dataclass

from fldp_audit.schema.codes import Codes
from fldp_audit.schema.tasks import AnyTask
from fldp_audit.study import UnitName


@dataclass(frozen=True)
class ClientShape:
    """The number of places is public. Where the unit is the client, each of these is 1."""

    name: str
    units: int  # that it trains on
    held_out: int = 0  # that it scores the model on


@dataclass(frozen=True, kw_only=True)
class Schema:
    """Each fact was declared, counts places, or rests on too many units for a few to change it."""

    task: AnyTask
    unit: UnitName
    clients: tuple[ClientShape, ...]
    record_shape: tuple[int, ...]  # before any encoding
    columns: Codes = ()  # as far as they are declared; arrays have none
    sites_per_person: int = 1
    public_data: bool = False
    clients_are_sites: bool = False  # else they were dealt or grouped by lot

    @property
    def undeclared(self) -> Codes:
        return tuple(code for code in self.columns if not code.is_declared)

    def input_shape(self, codes: Codes) -> tuple[int, ...]:
        return (sum(code.width for code in codes),) if codes else self.record_shape


def numbered(client: int) -> str:
    """The name of a client that has none, or whose own may not be published."""
    return f"client {client + 1}"


def fewest_units(all_units: int) -> int:
    """How many units must bear out a fact for it to count as public: 10, or fewer in tiny data."""
    return min(10, max(all_units // 3, 2))
