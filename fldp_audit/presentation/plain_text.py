"""Text for people: users' own made safe to show, and counts with their nouns."""

import unicodedata

# Controls, direction overrides and other invisible marks, line separators, lone surrogates.
_HIDDEN = {"Cc", "Cf", "Zl", "Zp", "Cs"}


def escaped(character: str) -> str:
    return character.encode("unicode_escape").decode()


def visible(text: str) -> str:
    r"""Characters that a terminal or page would act on are spelled out.

    >>> print(visible("red\x1b[31m"))
    red\x1b[31m
    """
    return "".join(
        escaped(each) if unicodedata.category(each) in _HIDDEN else each for each in text
    )


def counted(count: int, noun: str) -> str:
    """
    >>> counted(1, "site"), counted(1200, "site")
    ('1 site', '1,200 sites')
    """
    return f"{count:,} {noun}" + "s" * (count != 1)
