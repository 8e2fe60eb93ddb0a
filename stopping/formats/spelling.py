"""How a character is spelled in UTF-8 and in a JSON string."""

from __future__ import annotations

import json
import re

from stopping.regex.characters import ALL_CHARACTERS, Ranges, intersect, ranges_of, union

CONTROLS: Ranges = ((0, 0x1F),)
UNPRINTABLE: Ranges = ((0, 0x1F), (0x7F, 0xD7FF), (0xE000, 0x10FFFF))
UNESCAPED: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
SHORT_ESCAPES = {ord(meant): letter for meant, letter in zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True)}

_MEANING = {ord(letter): meant for meant, letter in SHORT_ESCAPES.items()}
_UNICODE_ESCAPE = re.compile(rb"\\u([0-9a-fA-F]{0,3})|\\u([0-9a-fA-F]{4})(?:\\(?:u([0-9a-fA-F]{0,4}))?)?")


def spell(code: int, quoted: bool) -> bytes:
    """The shortest spelling of a character, inside a JSON string or bare."""
    return (json.dumps(chr(code), ensure_ascii=False)[1:-1] if quoted else chr(code)).encode()


def finish(begun: bytes, code: int, quoted: bool) -> bytes:
    """The bytes that make `begun` a spelling of `code`, which must be one of its `readings`."""
    if not (quoted and begun.startswith(b"\\")):
        return chr(code).encode()[len(begun) :]
    if begun == b"\\" and code in SHORT_ESCAPES:
        return SHORT_ESCAPES[code].encode()
    return ("\\u" + chr(code).encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")).encode()[len(begun) :]


def readings(begun: bytes, escapable: Ranges | None) -> tuple[Ranges, bool]:
    """The characters whose spelling starts with `begun`, and whether that spelling is whole.

    `escapable` holds the characters that may be written as `\\uXXXX`, and is None outside a JSON string.
    """
    if escapable is None or not begun.startswith(b"\\"):
        ranges, whole = _utf8_readings(begun)
        return intersect(ranges, ALL_CHARACTERS if escapable is None else UNESCAPED), whole
    if begun == b"\\":
        return union([*escapable, *((code, code) for code in SHORT_ESCAPES)]), False
    if begun[1] in _MEANING:
        return ranges_of(chr(_MEANING[begun[1]])), True
    match = _UNICODE_ESCAPE.fullmatch(begun)
    if match is None:
        return (), False
    first, last = _units(match[2] or match[1])
    runs = list(intersect(((first, last),), ALL_CHARACTERS))
    if runs and match[2]:
        return intersect(tuple(runs), escapable), True
    first, last = max(first, 0xD800), min(last, 0xDBFF)
    low, high = _units(match[3] or b"")
    low, high = max(low, 0xDC00), min(high, 0xDFFF)
    if first <= last and low <= high:
        runs.append((_paired(first, low), _paired(last, high)))
    return intersect(tuple(runs), escapable), len(begun) == 12


def _units(digits: bytes) -> tuple[int, int]:
    return int(digits.ljust(4, b"0"), 16), int(digits.ljust(4, b"f"), 16)


def _paired(high: int, low: int) -> int:
    return 0x10000 + ((high - 0xD800) << 10) + low - 0xDC00


def _utf8_readings(begun: bytes) -> tuple[Ranges, bool]:
    lead = begun[0]
    if lead < 0x80:
        return ((lead, lead),), True
    if not 0xC2 <= lead <= 0xF4 or any(byte >> 6 != 2 for byte in begun[1:]):
        return (), False
    length, least = (2, 0x80) if lead < 0xE0 else (3, 0x800) if lead < 0xF0 else (4, 0x10000)
    code = lead & (0x7F >> length)
    for byte in begun[1:]:
        code = code << 6 | byte & 0x3F
    missing = 6 * (length - len(begun))
    return union([(max(code << missing, least), ((code + 1) << missing) - 1)]), not missing
