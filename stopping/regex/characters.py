"""Sets of characters, as ranges of code points. The Unicode tables are Python's own, read on first use.

Stop patterns and formats share these set operations. Their dialects differ on `\\s`, `\\p{C}` and case folding, so each
defines those beside its own parser.
"""

import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import groupby

Range = tuple[int, int]
"""The first code point and the last, both included."""
Ranges = tuple[Range, ...]
"""In order, with a gap between each and the next."""

ALL_CODE_POINTS: Ranges = ((0, sys.maxunicode),)
ALL_CHARACTERS: Ranges = ((0, 0xD7FF), (0xE000, sys.maxunicode))
"""All but the surrogates, which no text holds: UTF-8 cannot spell them."""


def union(ranges: Iterable[Range]) -> Ranges:
    """`ranges` may overlap and come in any order. One that ends before it starts is empty."""
    merged: list[Range] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        elif low <= high:
            merged.append((low, high))
    return tuple(merged)


def intersect(one: Ranges, other: Ranges) -> Ranges:
    both, i, j = [], 0, 0
    while i < len(one) and j < len(other):
        low, high = max(one[i][0], other[j][0]), min(one[i][1], other[j][1])
        if low <= high:
            both.append((low, high))
        if one[i][1] < other[j][1]:
            i += 1
        else:
            j += 1
    return tuple(both)


def complement(ranges: Ranges) -> Ranges:
    """Every other code point, surrogates included."""
    lows = [0, *(high + 1 for _, high in ranges)]
    highs = [*(low - 1 for low, _ in ranges), sys.maxunicode]
    return tuple((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)


def occurs_in_text(ranges: Ranges) -> bool:
    """False for a set that is empty or all surrogates."""
    return any(low < 0xD800 or high > 0xDFFF for low, high in ranges)


def ranges_of(spans: Iterable[str]) -> Ranges:
    """Each span is one character, or a range such as `a-z`. So a plain string gives the set of its characters."""
    return union((ord(span[0]), ord(span[-1])) for span in spans)


@cache
def categories() -> dict[str, Ranges]:
    """The general categories by their one- and two-letter names. Unassigned code points are `Cn`, and so in `C`."""
    found: defaultdict[str, list[Range]] = defaultdict(list)
    low = 0
    for name, run in groupby(map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))):
        high = low + sum(1 for _ in run) - 1
        found[name].append((low, high))
        found[name[0]].append((low, high))
        low = high + 1
    return {name: union(ranges) for name, ranges in found.items()}


# Later planes hold ideographs, tags and private use only.
CASED_PLANES = range(0x20000)
NOT_NEWLINE = complement(ranges_of("\n"))
POSIX = {
    "alnum": ranges_of(["0-9", "A-Z", "a-z"]),
    "alpha": ranges_of(["A-Z", "a-z"]),
    "ascii": ranges_of(["\x00-\x7f"]),
    "blank": ranges_of(["\t", " "]),
    "cntrl": ranges_of(["\x00-\x1f", "\x7f"]),
    "digit": ranges_of(["0-9"]),
    "graph": ranges_of(["!-~"]),
    "lower": ranges_of(["a-z"]),
    "print": ranges_of([" -~"]),
    "punct": ranges_of(["!-/", ":-@", "[-`", "{-~"]),
    "space": ranges_of(["\t-\r", " "]),
    "upper": ranges_of(["A-Z"]),
    "word": ranges_of(["0-9", "A-Z", "a-z", "_"]),
    "xdigit": ranges_of(["0-9", "A-F", "a-f"]),
}
