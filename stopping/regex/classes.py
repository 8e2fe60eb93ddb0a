"""The character classes in which RE2 differs from other dialects: `\\s`, the `\\p` categories, and case folding."""

from bisect import bisect_left
from collections import defaultdict
from functools import cache

from stopping.regex import characters
from stopping.regex.characters import ALL_CODE_POINTS, CASED_PLANES, POSIX, Range, Ranges

SHORTHANDS = {"d": POSIX["digit"], "s": characters.ranges_of("\t\n\f\r "), "w": POSIX["word"]}


@cache
def unicode_classes() -> dict[str, Ranges]:
    """What `\\p` can name. Unassigned code points are in no general category."""
    named = characters.categories() | {"Any": ALL_CODE_POINTS}
    named["C"] = characters.intersect(named["C"], characters.complement(named.pop("Cn")))
    return named


def other_cases(ranges: Ranges) -> list[Range]:
    """One range for each other case of each letter in the set."""
    pairs = _case_pairs()
    return [
        (other, other)
        for low, high in ranges
        for _, other in pairs[bisect_left(pairs, (low,)) : bisect_left(pairs, (high + 1,))]
    ]


@cache
def _case_pairs() -> list[tuple[int, int]]:
    """Every two characters that simple case folding makes equal, in order. So `k` pairs with the Kelvin sign too."""
    alike: defaultdict[str, set[str]] = defaultdict(set)
    for character in map(chr, CASED_PLANES):
        folded = character.casefold()
        if len(folded) > 1:
            folded = character.lower()
        if folded != character and len(folded) == 1:
            alike[folded] |= {folded, character}
    return sorted((ord(one), ord(other)) for cases in alike.values() for one in cases for other in cases - {one})
