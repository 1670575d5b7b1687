"""Serving a site or a coordinator's superlink, until it is stopped."""

import logging
import time
from contextlib import closing, suppress
from pathlib import Path

from fldp_audit.common.errors import Failure
from fldp_audit.flower import processes, require_flower
from fldp_audit.network.coordinator_folder import CoordinatorFolder
from fldp_audit.network.site_folder import SiteFolder, StudyFile

logger = logging.getLogger(__name__)

_BETWEEN_LOOKS = 1.0  # seconds


def audit_own_rows(site: SiteFolder, file: StudyFile) -> None:
    """Once for each study. Whatever comes of it stays at the site."""
    from fldp_audit.api.runs import audit

    own = site.own_options
    options = {name: own.given[name] for name in own.audit.names() if name in own.given}
    try:
        found = audit(file.run, data=own.data.data, **options)
        logger.warning(
            "The study %s is over: %s. The site's reports are in %s.",
            file.run_id[:8],
            found.verdict,
            file.run,
        )
    except Exception as problem:
        logger.warning("The study in %s is over, but its audit failed: %s", file.run, problem)
    file.mark_audited()


def serve_site(path: str | Path, *, superlink: str | None = None) -> None:
    """Start the site's Flower node and answer its coordinator, until the process is interrupted.

    `superlink` stands in for the address on the coordinator's card.
    """
    require_flower()
    site, port = SiteFolder(path), processes.free_port()
    address = superlink or site.coordinator.address or ""
    with site.served(), processes.supernode(site, address, port) as node:
        from fldp_audit.api.federated.desk import Desk  # slow, so the node starts meanwhile
        from fldp_audit.flower.node import answer_messages

        def between_messages() -> None:
            for file in site.awaiting_audit() if site.rules.audits else ():
                audit_own_rows(site, file)

        logger.warning("%s is served, and dials the superlink at %s.", site.card.name, address)
        with closing(Desk(site)) as desk:
            answer_messages(node, port, desk.answer, between_messages)


def serve_superlink(path: str | Path, *, listen: str | None = None) -> None:
    """Start the coordinator's superlink and let the pinned sites in, until the process is interrupted.

    `listen` stands in for the address on the coordinator's card.
    """
    require_flower()
    import httpx

    from fldp_audit.flower.link import register

    coordinator = CoordinatorFolder(path)
    address, authority = listen or coordinator.card.address or "", coordinator.authority
    reached_at, let_in = address.replace("0.0.0.0", processes.LOOPBACK), None
    with coordinator.served(), processes.superlink(coordinator, address) as link:
        while link.status is None:
            if (sites := coordinator.pinned("site")) != let_in:
                with suppress(httpx.HTTPError):
                    register(reached_at, authority, sites)
                    let_in, names = sites, ", ".join(card.name for card in sites)
                    logger.warning(
                        "The superlink listens at %s. It lets in: %s.",
                        address,
                        names or "no site yet",
                    )
            time.sleep(_BETWEEN_LOOKS)
        raise Failure(f"The superlink has ended. {link.exit_reason}")
