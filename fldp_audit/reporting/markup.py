"""Blocks as HTML or Markdown, in which users' text stays text."""

import re
from base64 import b64encode
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from fldp_audit.presentation.blocks import Block, Command
from fldp_audit.presentation.typesetting import (
    END,
    NAME_START,
    RIGHT_TO_LEFT_LINE_START,
    characters_of,
    without_isolates,
)
from fldp_audit.reporting.web_fonts import web_fonts

_TEMPLATES = Path(__file__).with_name("templates")
_TAGS = str.maketrans(
    {
        NAME_START: "<bdi>",
        RIGHT_TO_LEFT_LINE_START: '<bdi class="line">',
        END: "</bdi>",
        "\n": "<br>",
    }
)
# What Markdown acts on anywhere, at the start of a block, and in a bare web or mail address.
_MARKDOWN = re.compile(r"[\\`*_\[\]|~$#!{}]|^[-+=]|(?<=\d)[.)](?= )|:(?=/|\w+:)|(?<=www)\.|@")
# A break stays inside its line of the file, so what follows it cannot begin a heading or a row.
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "\n": "<br>"})


def _html_text(value: object) -> Markup:
    return Markup(str(escape(value)).translate(_TAGS))


def markdown_text(value: object) -> str:
    # Isolates would be copied into the shell with a command.
    text = without_isolates(value) if isinstance(value, Command) else str(value)
    return _MARKDOWN.sub(lambda found: "\\" + found[0], text).translate(_ENTITIES)


@cache  # compiling a template takes longer than filling it
def _template(format: str) -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=format == "html",
        finalize=_html_text if format == "html" else markdown_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "base64": lambda image: b64encode(image).decode(),
        "kind": lambda block: type(block).__name__,
        "without_isolates": without_isolates,
    }
    return templates.get_template(f"report.{format}.jinja")


def render_markup(format: str, content: Sequence[Block], title: str, mark: str = "") -> str:
    """The blocks have been through the `Typesetter`."""
    fonts = web_fonts(characters_of(content)) if format == "html" else []
    return _template(format).render(blocks=content, title=title, mark=mark, fonts=fonts)
