"""Numbers written with either decimal mark, with or without grouping and units."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Mark = Literal["point", "comma"]

_ORNAMENTS = r"[$€£¥%]|\b(USD|EUR|GBP|CHF)\b"
_GAPS = r"[ '’\x{a0}\x{202f}\x{2009}]"


def _grammar(decimal: str, group: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}(({group}|{_GAPS})\d{{2,3}})*({group}|{_GAPS})\d{{3}})"
    return rf"^[+-]?({whole}({decimal}\d*)?|{decimal}\d+)([eE][+-]?\d+)?$"


_GRAMMARS: dict[Mark, str] = {"point": _grammar(r"\.", ","), "comma": _grammar(",", r"\.")}


class NumberTexts:
    """The distinct texts of a column, read as numbers under each decimal mark."""

    def __init__(self, texts: pa.Array) -> None:
        if pc.any(pc.match_substring_regex(texts, r"[^0-9.,eE+-]|-$|^[+-]?$")).as_py():
            texts = pc.utf8_trim_whitespace(
                pc.replace_substring_regex(pc.utf8_normalize(texts, "NFKC"), _ORNAMENTS, "")
            )
            texts = pc.replace_substring_regex(texts, r"^[−–-]\s*", "-")
            texts = pc.replace_substring_regex(texts, r"^\((.*)\)$|^(.*\d)-$", r"-\1\2")
        self.texts = texts
        self.fits: dict[Mark, NDArray[np.bool_]] = {
            mark: np.asarray(pc.match_substring_regex(texts, grammar))
            for mark, grammar in _GRAMMARS.items()
        }

    def needing(self) -> dict[Mark, NDArray[np.bool_]]:
        """The texts that need each mark: "1,5" needs the comma, while "1,234" fits both."""
        point, comma = self.fits["point"], self.fits["comma"]
        return {"point": point & ~comma, "comma": comma & ~point}

    def holding(self, character: str) -> NDArray[np.bool_]:
        return np.asarray(pc.match_substring(self.texts, character))

    def values(self, mark: Mark) -> NDArray[np.float64]:
        """NaN where the text is no number."""
        texts = pc.if_else(self.fits[mark], self.texts, None)
        group = "," if mark == "point" else r"\."
        if pc.any(pc.match_substring_regex(texts, rf"{group}|{_GAPS}|^\+")).as_py():
            texts = pc.replace_substring_regex(texts, rf"{group}|{_GAPS}|^\+", "")
        return np.asarray(pc.replace_substring(texts, ",", ".").cast(pa.float64()))
