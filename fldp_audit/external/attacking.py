"""The one function that reads a user's model, tables and updates, and plays the games on them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import nn

from fldp_audit.accountants import limits
from fldp_audit.auditing.recovery.failures import skippable
from fldp_audit.common.arrays import Indices
from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.common.progress import Progress, quiet
from fldp_audit.common.user_code import load_function
from fldp_audit.engine.generators import torch_seeded
from fldp_audit.external import remarks
from fldp_audit.external.attributes import infer_attributes
from fldp_audit.external.case import Case, Claim
from fldp_audit.external.document import TITLE, document
from fldp_audit.external.exposure import Exposure, concluded
from fldp_audit.external.fit import fit_of
from fldp_audit.external.inputs import WIDEST_TABLE, Inputs, Preprocess
from fldp_audit.external.labels import Labels, as_classes, as_numbers, class_name, count_classes
from fldp_audit.external.membership import FEWEST_A_SIDE, infer_membership
from fldp_audit.external.model import Adapted, Source, TheirModel, kind_of, load_model, probe
from fldp_audit.external.overlap import Overlap, overlap_of
from fldp_audit.external.reconstruction import reconstruct_rows
from fldp_audit.external.shift import Shift, shift_of
from fldp_audit.external.tables import Tables, as_codes, read_tables
from fldp_audit.external.updates import Recording, Sent, read_recording
from fldp_audit.presentation.plain_text import listed
from fldp_audit.reporting.document import CONFIDENTIAL
from fldp_audit.reporting.standalone import check_destination, write_document
from fldp_audit.study import DataOptions, Mark, Study

_MOST_A_SIDE = 5000
_MOST_SHADOWS = 256


def _claim(epsilon: float | None, delta: float | None) -> Claim | None:
    if epsilon is None and delta is None:
        return None
    if epsilon is None or delta is None:
        raise Refusal("A claim needs both --epsilon and --delta.")
    limits.check_epsilon(epsilon)
    limits.check_delta(delta, or_zero=True)
    return Claim(epsilon, delta)


def _adapted(
    source: Source, weights: Path | None, tables: Tables, inputs: Inputs, options: DataOptions
) -> tuple[Adapted, Labels]:
    is_number = options.task == "regression"
    expected = 1 if is_number else count_classes(tables, options.classes)
    model = load_model(source, weights, tuple(inputs.values.shape[1:]), expected)
    outputs, takes_whole = probe(model, inputs.values)
    count = outputs.shape[1]
    labels = as_numbers(tables, count) if is_number else as_classes(tables, count, options.classes)
    return Adapted(model, kind_of(outputs, labels.task), labels, takes_whole), labels


def _recording(folder: Path, model: nn.Module, sent: Sent) -> Recording:
    """What the updates never touch is frozen, as it was in training."""
    recording = read_recording(folder, model, sent)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in recording.trained)
    return recording


def _clients(tables: Tables, recording: Recording | None) -> tuple[Indices, list[str]]:
    if tables.clients is None:
        return np.zeros(len(tables.labels), np.int64), []
    client_of, names = as_codes(tables.clients)
    senders = {each.client for each in recording.saved} if recording else set()
    if strangers := sorted(senders - set(names)):
        raise Refusal(
            f"The updates are from {listed(strangers)}, but the rows' clients are {listed(names)}."
            " Name each client's folder as --client-column names it."
        )
    return client_of, names


def _refuse_few(overlap: Overlap, tables: Tables) -> None:
    others, members = np.bincount(tables.is_member[overlap.distinct], minlength=2)
    if min(others, members) < FEWEST_A_SIDE:
        shared = ""
        if overlap.in_both:
            shared = f" {overlap.in_both:,} non-members are among the members too."
        raise Refusal(
            f"The attacks need {FEWEST_A_SIDE} different members and as many non-members, but there"
            f" are {members:,} and {others:,}.{shared}"
        )


def _sensitive(wanted: Sequence[str], tables: Tables, inputs: Inputs) -> list[str]:
    names = list(dict.fromkeys(map(tables.find, wanted)))
    for name in names:
        if name != tables.label_name and name not in inputs.used_columns:
            raise Refusal(
                f"The column {name!r} does not reach the model, so it cannot be --sensitive."
            )
    return names


def _shift(case: Case, rows: Indices) -> Shift:
    """In all that an attack could use: the inputs, the label and the client."""
    tables, columns = case.tables, case.inputs.used_columns
    labels = tables.labels[rows]
    beside = {tables.label_name: labels.astype(object) if case.labels.task.outputs > 1 else labels}
    if tables.clients is not None:
        beside["their clients"] = tables.clients[rows].astype(object)
    named = {k: v[rows] for k, v in columns.items()} if len(columns) <= WIDEST_TABLE else {}
    inputs = case.inputs.values[rows].flatten(1).numpy()
    return shift_of(inputs, named, beside, tables.is_member[rows], case.random)


def attack(
    model: Source,
    members: Any,
    non_members: Any,
    *,
    weights: str | Path | None = None,
    label: str | None = None,
    task: Literal["classification", "regression"] = "classification",
    classes: Iterable[object] = (),
    preprocess: Preprocess | str | None = None,
    drop: str | Sequence[str] = (),
    sensitive: str | Sequence[str] = (),
    updates: str | Path | None = None,
    client_column: str | None = None,
    sent: Sent = "weights",
    batch_size: int | None = None,
    local_steps: int = 1,
    clip_norm: float | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    shadows: int = 8,
    seed: int = 0,
    out: str | Path | None = None,
    missing: str | float | Sequence[str | float] = (),
    decimal: Mark | None = None,
    encoding: str | None = None,
    no_header: bool = False,
    header_row: int | None = None,
    sheet: str | None = None,
    progress: Progress = quiet,
) -> Exposure:
    """Run the membership, attribute and reconstruction attacks on a model that was trained elsewhere.

    `model` is a trained module, which is left alone, or a factory for the `weights` in a safetensors
    file. The `members` were trained on and the `non_members` were not. Each is a path, a data frame,
    a pair (x, y) or a PyTorch data set. The columns other than `label` reach the model in order and as
    they are, unless `preprocess` turns a data frame of them, or the array x, into its inputs.

    `updates` is a folder that `UpdateRecorder` wrote, and `out` a report in HTML, Markdown or PDF.
    docs/models-from-elsewhere.md has the other options.

    Assumes that the two tables are a random split of one source, and warns where they seem not to
    be. A leak is then the least that the model gives away. No result confirms or refutes an ε.

    >>> attack(net, train, test, label="ill", sensitive="smoker").outcome  # doctest: +SKIP
    """
    if task not in ("classification", "regression"):
        raise unknown("task", task, ("classification", "regression"))
    if sent not in get_args(Sent):
        raise unknown("--sent", sent, get_args(Sent))
    limits.check_count("number of shadow models", shadows, 0, _MOST_SHADOWS)
    if shadows % 2 or shadows == 2:
        raise Refusal("Shadow models come in pairs. Give --shadows 0, or an even number from 4.")
    claim = _claim(epsilon, delta)
    given: dict[str, Any] = {
        "label": label,
        "task": task,
        "classes": classes if isinstance(classes, str) else list(map(class_name, classes)),
        "drop": drop,
        "sensitive": sensitive,
        "client_column": client_column,
        "batch_size": batch_size,
        "local_steps": local_steps,
        "clip_norm": clip_norm,
        "seed": seed,
        "missing": missing,
        "decimal": decimal,
        "encoding": encoding,
        "no_header": no_header,
        "header_row": header_row,
        "sheet": sheet,
    }
    study = Study(**given)
    if out is not None:
        check_destination(Path(out))
    function = load_function(preprocess) if isinstance(preprocess, str) else preprocess

    with torch_seeded(seed), torch.enable_grad():
        random, tables = np.random.default_rng(seed), read_tables(members, non_members, study.data)
        inputs = Inputs(tables, function)
        names = _sensitive(study.audit.sensitive, tables, inputs)
        path = None if weights is None else Path(weights)
        adapted, labels = _adapted(model, path, tables, inputs, study.data)
        overlap = overlap_of(inputs.values, labels.values, tables.is_member, random)
        _refuse_few(overlap, tables)
        recording = None if updates is None else _recording(Path(updates), adapted.own, sent)
        theirs = TheirModel(adapted, labels.task)
        seen = list(recording.updates(theirs, tables.members)) if recording else []
        client_of, client_names = _clients(tables, recording)
        case = Case(
            tables=tables,
            inputs=inputs,
            labels=labels,
            overlap=overlap,
            model=theirs,
            updates=seen,
            client_of=client_of,
            client_names=client_names,
            claim=claim,
            clip_norm=clip_norm,
            random=random,
            progress=progress,
        )
        rows, skipped = case.some_of(overlap.distinct, _MOST_A_SIDE), list[str]()
        outputs = theirs.predict(theirs.final[None], inputs.values[rows])[0]
        fit = fit_of(labels.task, outputs, labels.values[rows], tables.is_member[rows])
        shift = _shift(case, rows)
        played = infer_membership(case, rows, shadows, skipped)
        played += infer_attributes(case, names, skipped)
        if seen:
            with skippable("Reconstruction", skipped):
                played.append(reconstruct_rows(case, batch_size, local_steps, skipped))

    unjudged = Exposure(
        warnings=list(remarks.warnings(case, shift, fit, recording)),
        not_examined=[
            *dict.fromkeys(skipped),
            *remarks.not_examined(case, recording, names, len(rows)),
        ],
        shift=shift,
        fit=fit,
        members=tables.members,
        non_members=len(tables.labels) - tables.members,
        rows_in_both=overlap.in_both,
        updates=len(seen),
        claimed_epsilon=epsilon,
        claimed_delta=delta,
        reading=remarks.reading(case, is_preprocessed=function is not None),
    )
    exposure = concluded(
        unjudged, played, updates_seem_misread=bool(recording and recording.seems_misread)
    )
    if out is None:
        return exposure
    own_names = *tables.columns, tables.label_name, *client_names
    write_document(Path(out), TITLE, document(exposure), mark=CONFIDENTIAL, names=own_names)
    return replace(exposure, report=str(out))
