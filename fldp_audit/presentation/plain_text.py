"""Text for people: users' own made safe to show, and counts with their nouns."""

import re
import unicodedata

# Controls, direction overrides and other invisible marks, line separators, lone surrogates.
_HIDDEN = {"Cc", "Cf", "Zl", "Zp", "Cs"}
_PART_OF_WRITING = frozenset(
    "\u200c\u200d"  # the half-space and the joiner
    "\u200e\u200f\u061c"  # direction marks, which act as a letter of their direction would
    "\u00ad\u200b\u2060\u180e"  # where a word may or may not be divided
    "\u0600\u0601\u0602\u0603\u0604\u0605\u06dd\u070f\u0890\u0891\u08e2"  # signs that span digits
)
_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x85\u2028\u2029]")


def escaped(character: str) -> str:
    return character.encode("unicode_escape").decode()


def visible(text: str) -> str:
    r"""Characters that a terminal or page would act on are spelled out.

    >>> print(visible("red\x1b[31m"))
    red\x1b[31m
    """
    return "".join(
        escaped(each)
        if unicodedata.category(each) in _HIDDEN and each not in _PART_OF_WRITING
        else each
        for each in text
    )


def visible_lines(text: str) -> list[str]:
    r"""For a page, which can show a line break as one, and a tab as a space.

    >>> visible_lines("one\ttwo\r\nthree\n")
    ['one two', 'three']
    """
    return [visible(line.replace("\t", " ")).strip() for line in _LINE_BREAK.split(text.strip())]


def one_line(text: str) -> str:
    return " ".join(filter(None, visible_lines(text)))


def counted(count: int, noun: str) -> str:
    """
    >>> counted(1, "site"), counted(1200, "site")
    ('1 site', '1,200 sites')
    """
    return f"{count:,} {noun}" + ("s" if count != 1 else "")


def as_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, and a terminal its escapes.

    >>> as_cell("=1+1"), as_cell("-1"), as_cell("++")
    ("'=1+1", '-1', '++')
    """
    shown = visible(text)
    is_harmless = re.fullmatch(r"[-+]+|[-+][\d.]+", shown)
    return (
        f"'{shown}"
        if shown.lstrip().startswith(("=", "+", "-", "@")) and not is_harmless
        else shown
    )


def listed(names: list[str], most: int = 6) -> str:
    """The first few names, and how many more there are."""
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")
