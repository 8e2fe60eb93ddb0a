"""The characters that a class in a pattern matches. Python and ECMAScript do not always agree on them."""

from __future__ import annotations

import re
from functools import cache, lru_cache

import numpy as np

from stopping.formats import dialects
from stopping.formats import pattern_syntax as syntax
from stopping.regex import characters
from stopping.regex.characters import POSIX, Ranges, complement, intersect, ranges_of, union

_ASCII = {"d": POSIX["digit"], "s": POSIX["space"], "w": POSIX["word"]}
_ECMASCRIPT = _ASCII | {"s": ranges_of(["\t-\r", "\u2000-\u200a", *" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"])}


@lru_cache(maxsize=256)
def class_ranges(item: syntax.CharacterClass, wide: bool) -> Ranges:
    """The characters that both Python and ECMAScript match, or if `wide` those that either does."""
    listed = union((m, m) if isinstance(m, int) else m for m in item.members if not isinstance(m, str))
    if listed and "i" in item.flags:
        flags = re.IGNORECASE | (re.ASCII if "a" in item.flags else 0)
        listed = union(listed + ranges_of(re.findall(f"[{dialects.listed(listed)}]", _cased(), flags)))
    shorthands = [member for member in item.members if isinstance(member, str)]
    if not shorthands:
        return complement(listed) if item.negated else listed

    def reading(meanings: dict[str, Ranges]) -> Ranges:
        sets = (meanings[s] if s.islower() else complement(meanings[s.lower()]) for s in shorthands)
        ranges = union(sum(sets, listed))
        return complement(ranges) if item.negated else ranges

    unicode = {s.lower(): _python_class(s.lower()) for s in shorthands}
    python, ecmascript = reading(_ASCII if "a" in item.flags else unicode), reading(_ECMASCRIPT)
    return union(python + ecmascript) if wide else intersect(python, ecmascript)


def word_characters(flags: frozenset[str]) -> tuple[Ranges, Ranges]:
    """What `\\b` takes for the letters of a word, in Python and in ECMAScript."""
    return _ASCII["w"] if "a" in flags else _python_class("w"), _ECMASCRIPT["w"]


@cache
def _cased() -> str:
    return "".join(c for c in map(chr, characters.CASED_PLANES) if c.lower() != c or c.upper() != c)


@cache
def _every_code_point() -> str:
    return np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@cache
def _python_class(letter: str) -> Ranges:
    return tuple((match.start(), match.end() - 1) for match in re.finditer(rf"\{letter}+", _every_code_point()))
