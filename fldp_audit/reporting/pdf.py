"""Blocks as a PDF."""

import io
from collections.abc import Iterator, Sequence
from functools import cache, partial
from html import escape
from pathlib import Path
from typing import Any

import matplotlib as mpl
from reportlab import platypus
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase.pdfmetrics import registerFont
from reportlab.pdfbase.ttfonts import TTFont

from fldp_audit.presentation import blocks
from fldp_audit.presentation.plain_text import escaped, visible

_MARGIN = 48
_WIDTH = A4[0] - 2 * _MARGIN - 12  # a frame pads 6 points on each side
_INK, _SOFT, _RULE = "#1b2430", "#55606e", "#d5dae1"
_TONES = {
    "good": ("#e8f4fa", "#0072b2"),
    "caution": ("#fdf4dd", "#b97d00"),
    "bad": ("#fde9e0", "#b8400a"),
}
_LONGEST_CELL = 300  # a table row cannot run over a page
_FLUSH = [
    ("LEFTPADDING", (0, 0), (0, -1), 0),
    ("RIGHTPADDING", (-1, 0), (-1, -1), 0),
    ("VALIGN", (0, 0), (-1, -1), "TOP"),
]


@cache
def _font(name: str) -> Any:
    font = TTFont(name, str(Path(mpl.get_data_path(), "fonts/ttf", f"{name}.ttf")))
    registerFont(font)
    return font


def _text(text: str, size: float = 9, *, bold: bool = False, **style: Any) -> platypus.Paragraph:
    """A character that the font lacks is spelled out, so that names stay distinct."""
    font = _font("DejaVuSans-Bold" if bold else "DejaVuSans")
    shown = "".join(
        each if ord(each) in font.face.charToGlyph else escaped(each) for each in visible(text)
    )
    settings = {
        "fontName": font.fontName,
        "fontSize": size,
        "leading": 1.35 * size,
        "textColor": _INK,
    } | style
    return platypus.Paragraph(escape(shown), ParagraphStyle("text", **settings))


def _table(block: blocks.Table) -> platypus.Table:
    def cell(text: str, place: int, bold: bool) -> platypus.Paragraph:
        return _text(
            text[:_LONGEST_CELL], 7.8, bold=bold, alignment=0 if place < block.text_columns else 2
        )

    rows = [
        [cell(text, place, not number) for place, text in enumerate(row)]
        for number, row in enumerate([block.header, *block.rows])
    ]
    needs = [
        3
        + max(
            1.15 * max(map(len, name.split()), default=0),
            *(min(len(row[place]), 36) for row in block.rows),
        )
        for place, name in enumerate(block.header)
    ]
    style = [
        *_FLUSH,
        ("VALIGN", (0, 0), (-1, 0), "BOTTOM"),
        ("LINEBELOW", (0, 1), (-1, -1), 0.4, _RULE),
        ("LINEBELOW", (0, 0), (-1, 0), 0.7, _INK),
    ]
    return platypus.Table(
        rows,
        [_WIDTH * need / sum(needs) for need in needs],
        style=style,
        repeatRows=1,
        spaceBefore=3,
        spaceAfter=6,
    )


def _figures(block: blocks.Figures) -> Iterator[platypus.Table]:
    width = _WIDTH / 2 - 8
    cells = [
        [
            platypus.Image(io.BytesIO(each.png), width, width, kind="proportional"),
            _text(each.caption, 7.5, textColor=_SOFT),
        ]
        for each in block.figures
    ]
    for first in range(0, len(cells), 2):
        yield platypus.Table(
            [[*cells[first : first + 2], ""][:2]], [_WIDTH / 2] * 2, style=_FLUSH, spaceAfter=6
        )


def _flowables(block: blocks.Block) -> Iterator[platypus.Flowable]:
    match block:
        case blocks.Heading():
            yield platypus.PageBreak() if block.new_page else platypus.CondPageBreak(70)
            yield _text(
                block.text, 18 if block.level == 1 else 11, bold=True, spaceBefore=9, spaceAfter=3
            )
        case blocks.Paragraph():
            yield _text(
                block.text,
                7.8 if block.small else 9,
                textColor=_SOFT if block.small else _INK,
                spaceAfter=3,
            )
        case blocks.Banner():
            fill, edge = _TONES[block.tone]
            style: list[Any] = [
                ("BACKGROUND", (0, 0), (0, 0), fill),
                ("LINEBEFORE", (0, 0), (0, 0), 5, edge),
                ("LEFTPADDING", (0, 0), (0, 0), 12),
            ]
            style += [(side, (0, 0), (0, 0), 7) for side in ("TOPPADDING", "BOTTOMPADDING")]
            yield platypus.Table(
                [[[_text(block.title, 13, bold=True), _text(block.text)]]],
                [_WIDTH],
                style=style,
                spaceBefore=6,
                spaceAfter=4,
            )
        case blocks.Bullets():
            yield from (
                _text(f"• {item}", leftIndent=8, firstLineIndent=-8, spaceAfter=1.5)
                for item in block.items
            )
        case blocks.Table():
            yield _table(block)
        case blocks.Facts():
            rows = [[_text(name, 7.8, bold=True), _text(text, 7.8)] for name, text in block.pairs]
            yield platypus.Table(
                rows,
                [110, _WIDTH - 110],
                style=[*_FLUSH, ("LINEABOVE", (0, 0), (-1, -1), 0.4, _RULE)],
                splitInRow=1,
                spaceAfter=4,
            )
        case blocks.Figures():
            yield from _figures(block)
        case blocks.SignOff():
            names = [_text(name, 7.5, textColor=_SOFT) for name in block.fields]
            style = [*_FLUSH, ("LINEABOVE", (0, 0), (-1, 0), 0.6, _INK)]
            yield platypus.Table(
                [names], [_WIDTH / len(names)] * len(names), style=style, spaceBefore=34
            )


def _page_marks(mark: str, canvas: Any, document: Any) -> None:
    canvas.setFont(_font("DejaVuSans").fontName, 7)
    canvas.drawCentredString(A4[0] / 2, _MARGIN / 2, str(document.page))
    canvas.setFont(_font("DejaVuSans-Bold").fontName, 8)
    canvas.setFillColor(_TONES["bad"][1])
    canvas.drawCentredString(A4[0] / 2, A4[1] - _MARGIN / 2, mark)


def render_pdf(content: Sequence[blocks.Block], title: str, mark: str = "") -> bytes:
    """`mark` stands at the top of every page."""
    output = io.BytesIO()
    margins = dict.fromkeys(("leftMargin", "rightMargin"), _MARGIN) | dict.fromkeys(
        ("topMargin", "bottomMargin"), _MARGIN - 10
    )
    document = platypus.SimpleDocTemplate(
        output, pagesize=A4, title=visible(title), creator="fldp-audit", author="", **margins
    )
    marks = partial(_page_marks, mark)
    document.build([each for block in content for each in _flowables(block)], marks, marks)
    return output.getvalue()
