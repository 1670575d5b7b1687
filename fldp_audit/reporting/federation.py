"""Whether a run's federation was real or simulated, and whose word its checks are."""

from collections.abc import Iterator

from fldp_audit.presentation.blocks import Block, Paragraph, Table
from fldp_audit.presentation.plain_text import counted
from fldp_audit.reporting.report import RunReport
from fldp_audit.witness.parties import rounds_to_examine


def _role(run: RunReport) -> str | None:
    return run.description.federation.role if run.description.federation else None


def who_held_the_rows(run: RunReport) -> str:
    site = run.plan.clients[run.description.site or 0].name
    return {
        None: "The federation was simulated: one operator held every site's rows.",
        "owner": (
            "The federation was real, but on one machine: each site was a process of its own, and one"
            " operator held every site's rows."
        ),
        "coordinator": (
            "The federation was real: each site kept its own rows and budget. The checks of each site's"
            " training are that site's own, signed word."
        ),
        "site": (
            f"The federation was real, and this is the report of {site}. It saw only its own rows and"
            " training, and takes the rest from the coordinator."
        ),
    }[_role(run)]


def who_watched(run: RunReport) -> str:
    """The start of a sentence, for a run that was witnessed."""
    return {
        "coordinator": "Each site watched its own training",
        "site": "We watched this site's training",
    }.get(_role(run) or "", "We watched this training")


def confidential_edition(run: RunReport) -> str:
    return ("the" if run.description.holds_rows else "each site's") + " confidential edition"


def side_channels(run: RunReport) -> str:
    if _role(run) in (None, "owner"):
        return "One operator holds all the data, and alone sees any message about a row."
    return (
        "The coordinator sees how long each site takes to answer. Only a site's operator sees any"
        " message about its rows."
    )


def not_covered(run: RunReport) -> Iterator[str]:
    if _role(run) in ("coordinator", "site") and run.plan.unit != "client":
        sites = run.plan.sites_per_person
        yield (
            f"A person at more than {counted(sites, 'site')}, who is less protected. No site can"
            " tell if there is one."
        )


def sites_words(run: RunReport) -> Iterator[Block]:
    if _role(run) == "site":
        yield Paragraph(
            "That is this site's own training. Other sites and the server were out of its sight."
        )
    if not (run.testimony and run.testimony.sites):
        return
    yield Paragraph(
        "Each site ran these checks on its own training, and signed the result. The coordinator checked the"
        " signatures, its own steps and any noise of its own, and the ledger. It cannot see a site's noise,"
        " clipping, sampling or counts: for those, this report has only that site's word."
    )
    rows = [
        [
            word.site,
            "FAILED" if seen.problems else "Passed",
            word.card,
            word.code[:22],
            f"{seen.rounds:,} of {rounds_to_examine(run.plan, site):,}",
        ]
        for site, word in enumerate(run.testimony.sites)
        if (seen := word.examination)
    ]
    yield Table(["Site", "Its word", "Its card", "Its code", "Rounds examined"], rows, 4)
