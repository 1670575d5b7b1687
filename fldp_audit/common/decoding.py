"""Bytes as text."""

import codecs

import webencodings

from fldp_audit.common.errors import Refusal


def decode(content: bytes, file: str, remedy: str, encoding: str | None = None) -> str:
    """In `encoding` or else UTF-8, unless a byte-order mark says otherwise."""
    name = encoding or "UTF-8"
    try:
        "".encode(name)  # Python also has codecs that are not for text
        codec = webencodings.Encoding(name, codecs.lookup(name))
        text, _ = webencodings.decode(content, codec, "strict")
        return str(text)
    except LookupError:
        raise Refusal(f"Unknown encoding {name!r}. Use a name such as windows-1252.") from None
    except UnicodeError as problem:
        line = content.count(b"\n", 0, getattr(problem, "start", 0)) + 1
        raise Refusal(f"Line {line} of {file} is not text in {name}. {remedy}") from problem
