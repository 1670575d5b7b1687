"""The model card in `shared/`: what the model is for, how good it is, and how to apply it."""

from collections.abc import Iterator

from safetensors.numpy import load

from fldp_audit.common.atomic import write_atomically
from fldp_audit.presentation.blocks import (
    Banner,
    Block,
    Bullets,
    Command,
    Facts,
    Heading,
    Note,
    Paragraph,
    Table,
)
from fldp_audit.presentation.plain_text import counted
from fldp_audit.presentation.rounding import rounded_up
from fldp_audit.presentation.typesetting import Typesetter
from fldp_audit.privacy.defaults import LINEAR_MODELS
from fldp_audit.privacy.units import UNITS
from fldp_audit.reporting.quality import HEADING, counted_on, terms_of
from fldp_audit.reporting.report import published_scores
from fldp_audit.schema import Classification, ColumnCode, Encoding, Regression, Survival, Task
from fldp_audit.schema.codes import HASH_BUCKETS, REACH, TAIL_REACH, TEXT_WEIGHT
from fldp_audit.scoring.coefficients import coefficients, meaning_of_coefficients
from fldp_audit.scoring.judgement import warnings_on
from fldp_audit.scoring.tables import metrics_table, parts_table
from fldp_audit.store.contents import CARD_FILE, MEASUREMENTS, MODEL_FILE, OUTCOME
from fldp_audit.store.shared import SharedFolder

_MOST_ROWS = 400
_RULES = {
    "number": (
        f"A number x with a range becomes z = {2 * REACH:g} × (x − middle) / (high − low). Beyond"
        f" ±{REACH:g}, z is cut off or, with tails, grows by log(1 + the excess) up to"
        f" ±{TAIL_REACH:g}. Without a range, z is asinh(x) / 2 within ±{2 * REACH:g}. A missing x"
        " gives z = 0. A flag is 1 if x is missing. Knots are evenly spaced from"
        f" −{REACH:g} to {REACH:g}, and each is 1 where z, cut off, is on it and falls to 0 at its"
        " neighbours."
    ),
    "date": "A date is its number of days from 1970-01-01, and is then a number.",
    "yes/no": "Yes is 1, no is −1, and missing is 0.",
    "category": (
        "A category sets one input to 1. Its text is taken in lower case and with single spaces, and"
        " missing is the empty text. A listed value has its place in the list, and any other the last"
        " place. Where none are listed, its hash is the 4-byte BLAKE2b digest of its UTF-8, as a"
        f" big-endian number, modulo {HASH_BUCKETS}. A common hash has its place among those, and"
        " any other the place after them that is the hash modulo the number of shared inputs."
    ),
    "text": f"A text is its encoder's features, which have a norm of 1, times {TEXT_WEIGHT:g}.",
}


def _about(shared: SharedFolder) -> Iterator[Block]:
    manifest, ledger = shared.manifest, shared.final_ledger()
    about, plan, stated = manifest.description, manifest.plan, manifest.description.disclosure
    privacy = "None. Treat this model as being as sensitive as its data."
    if ledger.is_private:
        privacy = (
            f"ε = {rounded_up(ledger.worst_guarantee().epsilon)} at δ = {rounded_up(plan.delta)}"
            f" is claimed for {UNITS[plan.unit].covers}."
            f" {plan.describe_trust(is_real=bool(about.federation))}"
            " The report has the audit's verdict on that claim."
        )
    given = {
        "Made by": stated.organisation,
        "Intended use": stated.purpose,
        "Data": stated.data_source,
        "Contact": stated.contact,
    }
    yield Heading(f"Model card: {stated.title or manifest.schema.task.label}", level=1)
    yield Facts(
        [
            ("Predicts", f"{manifest.schema.task.describe()}."),
            (
                "Model",
                f"{about.model}, trained at {counted(len(plan.clients), 'site')} on {about.started}.",
            ),
            ("Privacy", privacy),
            *((name, Note(text)) for name, text in given.items() if text),
            (
                "To apply it",
                Command("fldp-audit predict THIS_FOLDER --data new.csv --out predictions.csv"),
            ),
            ("Run", about.run_id),
        ]
    )


def _quality(shared: SharedFolder) -> Iterator[Block]:
    schema, is_exact = shared.manifest.schema, shared.manifest.schema.public_data
    if is_exact:
        scores = list(shared.read(MEASUREMENTS).scorecard)
    else:
        scores = published_scores(schema, shared.manifest.plan, shared.read(OUTCOME))
    yield Heading(HEADING)
    if not (scores and scores[0].metrics):
        yield Paragraph("The budget was too small for a figure that may be published.")
        return
    if warnings := list(warnings_on(schema.task, scores[0], is_noisy=not is_exact)):
        yield Banner("Before you use the model", " ".join(warnings), "caution")
    yield metrics_table(scores[0], None if is_exact else counted_on(schema))
    if (parts := parts_table(scores, "Size", with_intervals=not is_exact)).rows:
        yield parts
    noise = (
        ""
        if is_exact
        else " The figures come from noisy counts, and the intervals include the noise."
    )
    yield Paragraph(
        f"{terms_of(schema.task)}{noise} They are from the sites that trained the model, and say"
        " nothing of others."
    )


def _coefficients(shared: SharedFolder, task: Task, encoding: Encoding) -> Iterator[Block]:
    tensors = load((shared.path / MODEL_FILE).read_bytes())
    found = coefficients(task, encoding, tensors["1.weight"], tensors["1.bias"])
    unflagged = {e.name for e in encoding.columns if e.kind != "category" and not e.flags_missing}
    found = [each for each in found if not (each.term == "missing" and each.column in unflagged)]
    header = ["Class", "Column", "Term", "Coefficient"]
    rows = [[e.output, e.column, e.term, f"{e.value:.4g}"] for e in found[:_MOST_ROWS]]
    if len({each.output for each in found}) < 2:  # then no class need be named
        header, rows = header[1:], [row[1:] for row in rows]
    yield Heading("Coefficients")
    yield Paragraph(
        f"They add up to {meaning_of_coefficients(task)}. They carry the privacy noise and are drawn"
        " towards 0, so they describe this model and are no estimates of effects. A missing number"
        " that has no term counts as the middle of its range. A value that was not declared is known"
        " here only by its hash. The data's owner has the names in private/coefficients.csv."
    )
    yield Table(header, rows, text_columns=len(header) - 1)


def _encoded_as(code: ColumnCode) -> str:
    if code.encoder:
        return f"the encoder {code.encoder.name}"
    if code.categories:
        return f"listed: {', '.join(code.categories)}"
    if code.kind == "category":
        return (
            f"common hashes: {', '.join(map(str, code.buckets)) or 'none'};"
            f" {counted(code.shared_slots, 'shared input')}"
        )
    if code.kind == "yes/no":
        return ""
    parts = ["range {:.6g} to {:.6g}".format(*code.range) if code.range else "no range"]
    if code.has_tails and code.range:
        parts.append("tails")
    if code.flags_missing:
        parts.append("flag")
    if code.knots:
        parts.append(f"{code.knots} knots")
    return "; ".join(parts)


def _output(task: Task, label: ColumnCode | None) -> str:
    if isinstance(task, Classification):
        return f"The softmax of the outputs gives the chances of {', '.join(task.class_names[:_MOST_ROWS])}."
    assert label
    if isinstance(task, Survival):
        return (
            f"The hazard in a unit of {task.label} is exp(output) / {task.unit_of(label):.6g}, at"
            " all times."
        )
    return "The prediction is {:.6g} + {:.6g} × output.".format(*Regression.unit_of(label))


def _encoding(shared: SharedFolder, encoding: Encoding, *, is_linear: bool) -> Iterator[Block]:
    schema, kinds = shared.manifest.schema, {code.kind for code in encoding.columns}
    yield Heading("Applying it without fldp-audit")
    steps = [
        rule
        for kind, rule in _RULES.items()
        if kind in kinds or (kind == "number" and "date" in kinds)
    ]
    if encoding.columns:
        yield Paragraph(
            "Each column gives these inputs, in this order. training.json has the exact figures under codes."
        )
        rows = [
            [e.name, e.kind, _encoded_as(e), str(e.width)] for e in encoding.columns[:_MOST_ROWS]
        ]
        yield Table(["Column", "Kind", "Encoding", "Inputs"], rows, 3)
    else:
        steps.append(f"A record is an array of shape {schema.record_shape}.")
        if encoding.encoder:
            steps.append(
                f"The encoder {encoding.encoder.name} turns it into {encoding.encoder.width:,} inputs."
            )
        elif schema.holds_bytes:
            steps.append("Its pixels are divided by 255.")
    if encoding.scaling:
        steps.append(
            "Each input, or each channel of an image, then becomes (input − centre) × scale, with the"
            " figures under scaling in training.json."
        )
    steps.append(
        f"The outputs are 1.weight × inputs + 1.bias, with the tensors in {MODEL_FILE}."
        if is_linear
        else f"{MODEL_FILE} holds the state of the PyTorch module that gives the outputs."
    )
    yield Bullets([*steps, _output(schema.task, encoding.label)])


def write_model_card(shared: SharedFolder) -> None:
    """Guarantee: it is made from `shared/` alone."""
    from fldp_audit.reporting.markup import render_markup

    encoding, task = shared.encoding, shared.manifest.schema.task
    is_linear = shared.manifest.description.model in LINEAR_MODELS
    blocks = [*_about(shared), *_quality(shared)]
    if is_linear and encoding.columns:
        blocks += _coefficients(shared, task, encoding)
    blocks += _encoding(shared, encoding, is_linear=is_linear)
    typesetter = Typesetter([task.label, *(code.name for code in encoding.columns)])
    write_atomically(
        shared.path / CARD_FILE, render_markup("md", list(map(typesetter.set, blocks)), "")
    )
