"""A report as a file."""

import re
from base64 import b64encode
from pathlib import Path
from typing import Any

from fldp_audit.common import serial
from fldp_audit.common.atomic import write_atomically
from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.presentation.plain_text import visible
from fldp_audit.reporting.report import Report, build_report

FORMATS = "html", "md", "pdf", "json"
_TEMPLATES = Path(__file__).with_name("templates")
# What Markdown acts on anywhere, at the start of a block, and in a bare web or mail address.
_MARKDOWN = re.compile(r"[\\`*_\[\]|~$#!{}]|^[-+=]|(?<=\d)[.)](?= )|:(?=/|\w+:)|(?<=www)\.|@")


def _markdown_text(value: Any) -> str:
    escaped = _MARKDOWN.sub(lambda found: "\\" + found[0], visible(str(value)).strip())
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def render(report: Report, format: str) -> bytes | str:
    if format == "json":
        return serial.dumps(report, indent=1) + "\n"
    # These are slow to import, and JSON and `recheck` do without.
    import jinja2

    from fldp_audit.reporting.document import document, title_of

    blocks, title = list(document(report)), title_of(report)
    if format == "pdf":
        from fldp_audit.reporting.pdf import render_pdf

        return render_pdf(blocks, title)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=format == "html",
        finalize=(lambda value: visible(str(value))) if format == "html" else _markdown_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "base64": lambda content: b64encode(content).decode(),
        "kind": lambda block: type(block).__name__,
    }
    return templates.get_template(f"report.{format}.jinja").render(blocks=blocks, title=title)


def write_report(
    *folders: str | Path, format: str | None = None, out: str | Path | None = None
) -> Path:
    """Write the report on one or more runs. By default it is `report.html` in the only run's folder."""
    suffix = Path(out).suffix.lower()[1:] if out else ""
    format = format or (suffix if suffix in FORMATS else "html")
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    path = Path(out) if out else Path(folders[0] if len(folders) == 1 else ".", f"report.{format}")
    kept = [Path(folder, part).resolve() for folder in folders for part in ("shared", "private")]
    if (
        path.is_dir()
        or any(part in path.resolve().parents for part in kept)
        or (path.exists() and suffix not in ("", *FORMATS))
    ):
        raise Refusal(f"The report would replace {path}, which is no report. Choose another --out.")
    content = render(build_report(*folders), format)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return path
