"""Blocks as a document of their own, for results that have no run folder."""

import os
from collections.abc import Iterable
from pathlib import Path

from fldp_audit.common.atomic import write_atomically
from fldp_audit.common.errors import Refusal
from fldp_audit.presentation.blocks import Block
from fldp_audit.presentation.plain_text import one_line
from fldp_audit.presentation.typesetting import Typesetter
from fldp_audit.store.shared import holds_run

SUFFIXES = ".html", ".md", ".pdf"


def check_destination(path: Path) -> None:
    """Refuse a path that `write_document` could not write, before the work is done. Nothing is made."""
    if path.suffix.lower() not in SUFFIXES:
        raise Refusal(f"The name of the report {path} must end in .html, .md or .pdf.")
    try:
        target = path.parent.resolve() / path.name
        folder = next(each for each in target.parents if each.exists())
        is_folder = target.is_dir()
    except (OSError, RuntimeError) as problem:  # a name that is too long, or a loop of links
        raise Refusal(f"The report cannot be written to {path}: {problem}.") from problem
    if is_folder:
        raise Refusal(f"The report would replace the folder {path}. Choose another --out.")
    if not folder.is_dir():
        raise Refusal(f"The report cannot be written to {path}, since {folder} is not a folder.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise Refusal(f"The report cannot be written to {path}, since {folder} is read-only.")
    if run := next((each for each in target.parents if holds_run(each)), None):
        raise Refusal(f"{path} is inside the run folder {run}. Choose an --out outside it.")


def write_document(
    path: Path,
    title: str,
    blocks: Iterable[Block],
    *,
    mark: str = "",
    names: Iterable[str] = (),
) -> Path:
    """Write the blocks as HTML, Markdown or PDF, by the suffix. The file is whole or absent.

    `title` is the file's own, and a `Heading` shows one on the page. A `mark` stands on every page
    of a confidential document, which only its owner can read. `names` are users' names in the
    blocks, which are kept whole where they run from right to left.
    """
    check_destination(path)
    content = list(map(Typesetter(names).set, blocks))
    path.parent.mkdir(parents=True, exist_ok=True)
    text = rendered(path.suffix.lower()[1:], content, one_line(title), mark)
    write_atomically(path, text, owner_only=bool(mark))
    return path


def rendered(format: str, content: list[Block], title: str, mark: str) -> bytes | str:
    """The blocks have been through the `Typesetter`. Both renderers are slow to import."""
    if format == "pdf":
        from fldp_audit.reporting.pdf import render_pdf

        return render_pdf(content, title, mark)
    from fldp_audit.reporting.markup import render_markup

    return render_markup(format, content, title, mark)
