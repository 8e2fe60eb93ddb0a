"""Decodes the text files that users write, which Windows saves with a byte order mark, and often as UTF-16."""

from __future__ import annotations

import io
import json

# How much of a file's start `open_text` looks at.
_SAMPLE_BYTES = 256


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, or UTF-16 or UTF-32 if a byte order mark says so, dropping the mark. Raises as `bytes.decode`."""
    return data.decode(_marked_encoding(data) or "utf-8", errors)


def open_text(file: io.BufferedReader) -> io.TextIOWrapper:
    """Like `decode_text`, for a file or pipe of any size. It also reads unmarked UTF-16 that is mostly ASCII.

    In UTF-8, a bad byte becomes a lone surrogate, so that the other lines can still be read. In UTF-16 and UTF-32 it
    raises `UnicodeError` when it is reached. Line ends become `\\n`. Closing the result closes `file`.
    """
    start = file.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES]
    encoding = _marked_encoding(start) or _unmarked_encoding(start)
    return io.TextIOWrapper(file, encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict")


def _marked_encoding(start: bytes) -> str | None:
    # Only a byte order mark is trusted. Without one, json guesses from the first character, which it assumes is ASCII.
    # It would silently misread UTF-16 that opens with 一, and UTF-8 with an early NUL.
    encoding = json.detect_encoding(start)
    return encoding if encoding in ("utf-8-sig", "utf-16", "utf-32") else None


def _unmarked_encoding(start: bytes) -> str:
    """In UTF-16, each ASCII character has a NUL on the same side."""
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
