"""What stands above the signature: for what and for whom, which model, and what is signed."""

from collections.abc import Iterator, Sequence

from fldp_audit.presentation.blocks import Block, Facts, Heading, Note, Paragraph, SignOff
from fldp_audit.presentation.plain_text import one_line
from fldp_audit.reporting.report import Report
from fldp_audit.store.contents import MODEL_FILE

_LONGEST = 140


def _stated(texts: Sequence[str | None]) -> str:
    """Each run's last section has its text in full."""
    text, *others = {one_line(each or "") for each in texts}
    if others:
        return "Not the same for all the runs. Each run's last section has its own."
    if len(text) > _LONGEST:
        text = f"{text[:_LONGEST].rstrip()}… (in full in the last section)"
    return Note(text) if text else "Not stated."


def signing(report: Report) -> Iterator[Block]:
    runs, disclosures = report.runs, [run.description.disclosure for run in report.runs]
    facts = [
        ("Purpose", _stated([each.purpose for each in disclosures])),
        ("Recipients", _stated([each.recipients for each in disclosures])),
    ]
    for number, run in enumerate(runs, start=1):
        which = f" {number}" if len(runs) > 1 else ""
        facts += [
            (f"Run{which}", run.description.run_id),
            (f"SHA-256 of model{which}", run.model_sha256 or "Not recorded."),
        ]
    these = "this run and this model" if len(runs) == 1 else "these runs and these models"
    yield Heading("What is signed")
    yield Facts(facts)
    yield Paragraph(
        f"By signing, I confirm that I have read this report on {these}, with its verdict and what"
        " is not covered, and that the purpose and recipients are as given. I do not certify"
        f" anonymity or compliance with any law. The SHA-256 is that of shared/{MODEL_FILE}."
    )
    yield SignOff()
