"""A coordinator's folder: besides its keys, its superlink's certificates and the studies that it proposed."""

from dataclasses import replace
from pathlib import Path
from typing import Self

from fldp_audit.common.atomic import write_atomically
from fldp_audit.common.errors import Refusal
from fldp_audit.network.certificates import host_and_port, new_tls
from fldp_audit.network.identities import Card, Keys, digest_of
from fldp_audit.network.parties import Party, read_stored, stored
from fldp_audit.network.protocol import Proposal

AUTHORITY, CERTIFICATE, TLS_KEY = "authority.pem", "superlink.pem", "superlink.key"


class CoordinatorFolder(Party):
    role = "coordinator"

    @classmethod
    def create(cls, path: Path, name: str, address: str) -> Self:
        keys, tls = Keys.new(), new_tls(host_and_port(address)[0])
        card = keys.card(cls.role, name, address=address, certificate=tls.authority.decode())
        files = dict(zip((AUTHORITY, CERTIFICATE, TLS_KEY), tls, strict=True))
        return cls._create(path, keys, card, files)

    @property
    def authority(self) -> bytes:
        return (self.card.certificate or "").encode()

    def sites_of(self, proposal: Proposal) -> list[Card]:
        pinned = {card.fingerprint: card for card in self.pinned("site")}
        if unpinned := [each for each in proposal.roster if each not in pinned]:
            raise Refusal(
                f"The site with the card {unpinned[0]} is no longer pinned in {self.path}."
            )
        return [pinned[each] for each in proposal.roster]

    def _pending(self, proposal: Proposal, out: Path) -> Path:
        key = digest_of([str(out.resolve()), replace(proposal, run_id="")])
        return self.path / "proposals" / f"pending-{key[:32]}.json"

    def proposed(self, proposal: Proposal, out: Path) -> Proposal:
        """A command that is repeated before its study began proposes the same one, so approvals stand."""
        if not (path := self._pending(proposal, out)).is_file():
            write_atomically(path, stored(proposal))
        return read_stored(Proposal, path)

    def begin(self, proposal: Proposal, out: Path) -> None:
        write_atomically(self.path / "proposals" / f"{proposal.run_id}.json", stored(proposal))
        self._pending(proposal, out).unlink(missing_ok=True)

    def begun(self, run_id: str) -> Proposal | None:
        path = self.path / "proposals" / f"{run_id}.json"
        return read_stored(Proposal, path) if path.is_file() else None
