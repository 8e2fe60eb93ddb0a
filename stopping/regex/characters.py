"""Sets of characters, as ranges of code points. The Unicode tables are Python's own, read on first use."""

import sys
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import groupby

Range = tuple[int, int]
"""The first code point, and the one after the last."""
Ranges = tuple[Range, ...]
"""In order, with a gap between each and the next."""

_END = sys.maxunicode + 1
_END_OF_CASED = 0x20000  # Later planes hold ideographs, tags and private use only.
ANY: Ranges = ((0, _END),)


def union(ranges: Iterable[Range]) -> Ranges:
    merged: list[Range] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return tuple(merged)


def complement(ranges: Ranges) -> Ranges:
    starts = [0, *(end for _, end in ranges)]
    ends = [*(start for start, _ in ranges), _END]
    return tuple((start, end) for start, end in zip(starts, ends, strict=True) if start < end)


def between(first: str, last: str) -> Ranges:
    return ((ord(first), ord(last) + 1),)


def occurs_in_text(ranges: Ranges) -> bool:
    """False for a set that is empty or all surrogates, which text read from UTF-8 never holds."""
    return any(start < 0xD800 or end > 0xE000 for start, end in ranges)


def other_cases(ranges: Ranges) -> list[Range]:
    """One range for each other case of each letter in the set."""
    pairs = _case_pairs()
    return [
        (other, other + 1)
        for start, end in ranges
        for _, other in pairs[bisect_left(pairs, (start,)) : bisect_left(pairs, (end,))]
    ]


@cache
def _case_pairs() -> list[tuple[int, int]]:
    """Every two characters that simple case folding makes equal, in order. So `k` pairs with the Kelvin sign too."""
    alike: defaultdict[str, set[str]] = defaultdict(set)
    for character in map(chr, range(_END_OF_CASED)):
        folded = character.casefold()
        if len(folded) > 1:
            folded = character.lower()
        if folded != character and len(folded) == 1:
            alike[folded] |= {folded, character}
    return sorted((ord(one), ord(other)) for cases in alike.values() for one in cases for other in cases - {one})


@cache
def categories() -> dict[str, Ranges]:
    """The general categories by their one- and two-letter names. As in RE2, unassigned code points are in none."""
    found: defaultdict[str, list[Range]] = defaultdict(list)
    start = 0
    for name, run in groupby(map(unicodedata.category, map(chr, range(_END)))):
        end = start + sum(1 for _ in run)
        if name != "Cn":
            found[name].append((start, end))
            found[name[0]].append((start, end))
        start = end
    return {name: union(ranges) for name, ranges in found.items()} | {"Any": ANY}


def _spans(*spans: str) -> Ranges:
    return union((ord(span[0]), ord(span[-1]) + 1) for span in spans)


POSIX = {
    "alnum": _spans("0-9", "A-Z", "a-z"),
    "alpha": _spans("A-Z", "a-z"),
    "ascii": _spans("\x00-\x7f"),
    "blank": _spans("\t", " "),
    "cntrl": _spans("\x00-\x1f", "\x7f"),
    "digit": _spans("0-9"),
    "graph": _spans("!-~"),
    "lower": _spans("a-z"),
    "print": _spans(" -~"),
    "punct": _spans("!-/", ":-@", "[-`", "{-~"),
    "space": _spans("\t-\r", " "),
    "upper": _spans("A-Z"),
    "word": _spans("0-9", "A-Z", "a-z", "_"),
    "xdigit": _spans("0-9", "A-F", "a-f"),
}
PERL = {"d": POSIX["digit"], "s": _spans("\t", "\n", "\f", "\r", " "), "w": POSIX["word"]}
NOT_NEWLINE = complement(_spans("\n"))
