"""Read a pattern into a `RegexTable`.

Dialects disagree on `\\d`, `\\w`, `\\s` and `$`. A text must match in all of them, so a pattern is read *narrowly*, as
what every dialect accepts. Under a negation it is read *widely*, as what any dialect accepts. A schema's pattern is
ECMAScript's by the standard, so there the dialects disagree on `.` too.
"""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import assert_never

import numpy as np

from stopping.errors import excerpt
from stopping.formats import dialects
from stopping.formats import pattern_syntax as syntax
from stopping.formats.dialects import Unsupported
from stopping.formats.limits import MAX_COUNT, MAX_PATTERN_CHARACTERS, FormatError
from stopping.formats.pattern_syntax import Item
from stopping.formats.regexes import ANY_CHARACTER, ANYTHING, EMPTY, NOTHING, RegexTable
from stopping.regex import characters
from stopping.regex.characters import POSIX, Ranges, complement, intersect, ranges_of, union

_ASCII = {"d": POSIX["digit"], "s": POSIX["space"], "w": POSIX["word"]}
_ECMASCRIPT = _ASCII | {"s": ranges_of(["\t-\r", "\u2000-\u200a", *" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"])}
_ECMASCRIPT_DOT = complement(ranges_of("\n\r\u2028\u2029"))
# A repeat with an anchor or a lookahead in it is written out, up to this many times.
_MOST_UNROLLED = 8

# What must follow, if nothing has been read yet and if something has. They differ by `^`.
Rest = tuple[int, int]


def read_pattern(regexes: RegexTable, pattern: str, *, whole: bool, wide: bool = False) -> int:
    """The texts that `pattern` matches: as a whole, or else anywhere, as JSON Schema has it."""
    return regexes.shared((pattern, whole, wide), partial(_read, pattern, whole, wide))


def _read(pattern: str, whole: bool, wide: bool, regexes: RegexTable) -> int:
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise FormatError(f"a pattern has {len(pattern)} characters, over the limit of {MAX_PATTERN_CHARACTERS}")
    try:
        end = EMPTY if whole else ANYTHING
        first, later = _PatternReader(regexes, wide, in_schema=not whole).before(_parsed(pattern, whole), (end, end))
    except (re.error, FutureWarning, OverflowError, ValueError) as error:
        raise FormatError(f"pattern {excerpt(pattern)} is not a valid regular expression: {str(error)[:100]}") from None
    except Unsupported as error:
        raise FormatError(f"pattern {excerpt(pattern)} has {error}, which cannot be enforced: rewrite it") from None
    if whole:
        return first
    if first == later:
        return regexes.then(ANYTHING, later)
    return regexes.either([first, regexes.then(ANY_CHARACTER, ANYTHING, later)])


def _parsed(pattern: str, whole: bool) -> list[Item]:
    *likelier, last = [pattern] if whole else dialects.readings(pattern)
    for reading in likelier:
        with suppress(re.error, FutureWarning):
            return syntax.parse(dialects.in_python_syntax(reading))
    try:
        return syntax.parse(dialects.in_python_syntax(last))
    except (re.error, FutureWarning):
        # The error should quote the caller's own spelling.
        return syntax.parse(dialects.in_python_syntax(pattern))


@dataclass(frozen=True)
class _PatternReader:
    regexes: RegexTable
    wide: bool
    in_schema: bool

    def before(self, items: list[Item], rest: Rest) -> Rest:
        """Read backwards, because an anchor or a lookahead is a condition on all that follows it."""
        for item in reversed(items):
            rest = self._asserted(item, rest) if _asserts([item]) else self._prefixed(self._plain(item), rest)
        return rest

    def _prefixed(self, regex: int, rest: Rest) -> Rest:
        regexes, (first, later) = self.regexes, rest
        joined = regexes.then(regex, later)
        if first == later or not regexes.nullable[regex]:
            return joined, joined
        something = regexes.both([regex, regexes.then(ANY_CHARACTER, ANYTHING)])
        return regexes.either([first, regexes.then(something, later)]), joined

    def _asserted(self, item: Item, rest: Rest) -> Rest:
        either, both, without = self.regexes.either, self.regexes.both, self.regexes.without
        match item:
            case syntax.Anchor():
                return self._anchored(item, rest)
            case syntax.Alternation(branches):
                firsts, laters = zip(*(self.before(branch, rest) for branch in branches), strict=True)
                return either(firsts), either(laters)
            case syntax.Repeated(items, least, most=1):
                first, later = self.before(items, rest)
                return (first, later) if least else (either([first, rest[0]]), either([later, rest[1]]))
            case syntax.Repeated() if repeated := self._repeated(item, rest):
                return repeated
            case syntax.Lookaround(items, behind, negated):
                if behind:
                    raise Unsupported("a lookbehind")
                first, later = replace(self, wide=self.wide != negated).before(items, (ANYTHING, ANYTHING))
                if negated:
                    first, later = without(first), without(later)
                return both([first, rest[0]]), both([later, rest[1]])
        return self._prefixed(self._plain(item), rest)

    def _repeated(self, item: syntax.Repeated, rest: Rest) -> Rest | None:
        """A repeat with an anchor or a lookahead in it, if it is of a kind that can be written out."""
        items, least, most = item.items, item.least, item.most
        once, perhaps = syntax.Repeated(items, 1, 1), syntax.Repeated(items, 0, 1)
        if _repeats_assertions(items):
            return None
        if most is not None and most <= _MOST_UNROLLED:
            return self.before([*[once] * least, *[perhaps] * (most - least)], rest)
        if _asserts(unanchored := _unanchored(items)):
            return self._guarded(item, rest)
        if most is not None or least > _MOST_UNROLLED:
            return None
        # An anchor holds only in the first turn that reads a character, in the last (or the last but a line break), or
        # in empty turns around those, which matter only to reach the least count.
        middle: list[Item] = [perhaps, syntax.Repeated(unanchored, 0, None), perhaps, perhaps]
        ways = [[*[once] * early, *middle, *[once] * (least - early)] for early in range(least + 1)]
        return self._asserted(syntax.Alternation(ways), rest)

    def _guarded(self, item: syntax.Repeated, rest: Rest) -> Rest | None:
        """The idiom `((?!word).)*$`, which fails if a lookahead does before any character that it reads."""
        regexes, items = self.regexes, item.items
        while len(items) == 1 and isinstance(group := items[0], syntax.Repeated) and group.least == group.most == 1:
            items = group.items
        *guards, character = items
        if not isinstance(character, syntax.CharacterClass | syntax.Dot):
            return None
        if not all(isinstance(guard, syntax.Lookaround) for guard in guards):
            return None
        first, allowed = self.before(guards, (ANYTHING, ANYTHING))
        ends = {EMPTY: [""], self._end_of_line(): ["", "\n"]}.get(rest[1])
        if first != allowed or ends is None or rest[0] != rest[1]:
            return None
        one, counted = self._plain(character), self._plain(syntax.Repeated([character], item.least, item.most))
        run, ways = regexes.repeat(one, 0, None), []
        for end in map(regexes.literal, ends):
            failing = regexes.then(run, regexes.both([regexes.without(allowed), regexes.then(one, run, end)]))
            ways.append(regexes.both([regexes.then(counted, end), regexes.without(failing)]))
        return regexes.either(ways), regexes.either(ways)

    def _end_of_line(self) -> int:
        """What may follow Python's `$`."""
        return self.regexes.repeat(self.regexes.literal("\n"), 0, 1)

    def _anchored(self, anchor: syntax.Anchor, rest: Rest) -> Rest:
        if anchor.spelling in (r"\b", r"\B"):
            raise Unsupported("a word boundary")
        if anchor.spelling in ("^", "$") and "m" in anchor.flags:
            raise Unsupported("a multi-line anchor")
        if anchor.spelling in ("^", r"\A"):
            return rest[0], NOTHING
        end = self._end_of_line() if self.wide and anchor.spelling == "$" else EMPTY
        return self.regexes.both([end, rest[0]]), self.regexes.both([end, rest[1]])

    def _sequence(self, items: list[Item]) -> int:
        return self.regexes.then(*map(self._plain, items))

    def _plain(self, item: Item) -> int:
        match item:
            case syntax.CharacterClass():
                return self.regexes.one_of(_class_ranges(item, self.wide))
            case syntax.Dot(flags):
                dot = _ECMASCRIPT_DOT if self.in_schema and not self.wide else characters.NOT_NEWLINE
                return ANY_CHARACTER if "s" in flags else self.regexes.one_of(dot)
            case syntax.Alternation(branches):
                return self.regexes.either([self._sequence(branch) for branch in branches])
            case syntax.Repeated(items, least, most):
                if max(least, most or 0) > MAX_COUNT:
                    raise Unsupported(f"a count over {MAX_COUNT}")
                return self.regexes.repeat(self._sequence(items), least, most)
            case syntax.Anchor():
                raise Unsupported("an anchor inside a repeat")
            case syntax.Lookaround():
                raise Unsupported("a lookahead inside a repeat")
            case syntax.Unenforceable(what):
                raise Unsupported(what)
        assert_never(item)


def _asserts(items: list[Item]) -> bool:
    for item in items:
        if isinstance(item, syntax.Anchor | syntax.Lookaround):
            return True
        if isinstance(item, syntax.Repeated) and _asserts(item.items):
            return True
        if isinstance(item, syntax.Alternation) and any(map(_asserts, item.branches)):
            return True
    return False


def _inner(item: Item) -> list[Item]:
    if isinstance(item, syntax.Alternation):
        return [inner for branch in item.branches for inner in branch]
    return item.items if isinstance(item, syntax.Repeated | syntax.Lookaround) else []


def _repeats_assertions(items: list[Item]) -> bool:
    """Writing out such a repeat within another would multiply the work with each level."""
    if any(isinstance(item, syntax.Repeated) and item.most != 1 and _asserts(item.items) for item in items):
        return True
    return any(_repeats_assertions(_inner(item)) for item in items)


def _unanchored(items: list[Item]) -> list[Item]:
    """With every anchor failing, as it does in the middle of a text."""

    def rewritten(item: Item) -> Item:
        match item:
            case syntax.Anchor():
                return syntax.Alternation([])
            case syntax.Alternation(branches):
                return syntax.Alternation([_unanchored(branch) for branch in branches])
            case syntax.Repeated(inner, least, most):
                return syntax.Repeated(_unanchored(inner), least, most)
        return item

    return list(map(rewritten, items))


@lru_cache(maxsize=256)
def _class_ranges(item: syntax.CharacterClass, wide: bool) -> Ranges:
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


@cache
def _cased() -> str:
    return "".join(c for c in map(chr, characters.CASED_PLANES) if c.lower() != c or c.upper() != c)


@cache
def _every_code_point() -> str:
    return np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@cache
def _python_class(letter: str) -> Ranges:
    return tuple((match.start(), match.end() - 1) for match in re.finditer(rf"\{letter}+", _every_code_point()))
