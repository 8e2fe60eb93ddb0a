"""Read a regular expression into a regex.

Dialects disagree on `\\d`, `\\w`, `\\s` and `$`. A text must match in all of them, so a pattern is read *narrowly*, as
what every dialect accepts. Under a negation it is read *widely*, as what any dialect accepts.
"""

from __future__ import annotations

import importlib
import re
import unicodedata
import warnings
from functools import cache
from itertools import groupby
from typing import Any

from stopping.errors import excerpt
from stopping.formats.characters import EVERY, Runs, complement, intersect, ranges_of, union
from stopping.formats.limits import MAX_COUNT, MAX_PATTERN_CHARACTERS, FormatError
from stopping.formats.regexes import ANY_CHARACTER, ANYTHING, EMPTY, NOTHING, RegexTable

# Python's own parser, so that a pattern means here what it means to `re`.
_parser: Any = importlib.import_module("re._parser")

_ECMASCRIPT = {
    "DIGIT": ranges_of("0123456789"),
    "WORD": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "SPACE": union([*ranges_of("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"), (0x2000, 0x200A)]),
}
_FOREIGN = re.compile(r"\\[pP]\{[^}]*\}|\\[pP]\w|\\[ux]\{[0-9a-fA-F]{1,6}\}|\\.|\(\?<(?=\w)|\[\^?\]?|\]", re.DOTALL)
_UNSUPPORTED = {
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
    "AT": "an anchor inside a repeat",
    "ASSERT": "a lookahead inside a repeat",
    "ASSERT_NOT": "a lookahead inside a repeat",
}

# What must follow, if nothing has been read yet and if something has. They differ by `^`.
Rest = tuple[int, int]


def read_pattern(regexes: RegexTable, pattern: str, *, whole: bool, wide: bool = False) -> int:
    """The texts that `pattern` matches: as a whole, or else anywhere, as JSON Schema has it."""
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise FormatError(f"a pattern has {len(pattern)} characters, over the limit of {MAX_PATTERN_CHARACTERS}")
    try:
        with warnings.catch_warnings():
            # Python warns of the class syntax that other dialects read differently, such as [[:alpha:]].
            warnings.simplefilter("error", FutureWarning)
            parsed = _parser.parse(_in_python_syntax(pattern))
        end = EMPTY if whole else ANYTHING
        first, later = _Reader(regexes, parsed.state.flags, wide).before(parsed, (end, end))
    except (re.error, FutureWarning, OverflowError, ValueError) as error:
        raise FormatError(f"pattern {excerpt(pattern)} is not a valid regular expression: {str(error)[:100]}") from None
    except _Unsupported as error:
        raise FormatError(f"pattern {excerpt(pattern)} has {error}, which cannot be enforced: rewrite it") from None
    if whole:
        return first
    if first == later:
        return regexes.then(ANYTHING, later)
    return regexes.either([first, regexes.then(ANY_CHARACTER, ANYTHING, later)])


class _Unsupported(Exception):
    pass


class _Reader:
    def __init__(self, regexes: RegexTable, flags: int, wide: bool) -> None:
        self.regexes, self.flags, self.wide = regexes, flags, wide

    def before(self, items: Any, rest: Rest) -> Rest:
        """Read backwards, because an anchor or a lookahead is a condition on all that follows it."""
        for item in reversed(list(items)):
            rest = self._asserted(item, rest) if _asserts([item]) else self._prefixed(self._plain(item), rest)
        return rest

    def _prefixed(self, regex: int, rest: Rest) -> Rest:
        regexes, (first, later) = self.regexes, rest
        joined = regexes.then(regex, later)
        if first == later or not regexes.nullable[regex]:
            return joined, joined
        something = regexes.both([regex, regexes.then(ANY_CHARACTER, ANYTHING)])
        return regexes.either([first, regexes.then(something, later)]), joined

    def _asserted(self, item: Any, rest: Rest) -> Rest:
        regexes = self.regexes
        match str(item[0]), item[1]:
            case "AT", place:
                return self._anchored(str(place), rest)
            case "SUBPATTERN", (_, added, removed, items):
                return _Reader(regexes, (self.flags | added) & ~removed, self.wide).before(items, rest)
            case "BRANCH", (_, branches):
                firsts, laters = zip(*(self.before(branch, rest) for branch in branches), strict=True)
                return regexes.either(firsts), regexes.either(laters)
            case "MAX_REPEAT" | "MIN_REPEAT", (least, 1, items):
                first, later = self.before(items, rest)
                return (first, later) if least else (regexes.either([first, rest[0]]), regexes.either([later, rest[1]]))
            case ("ASSERT" | "ASSERT_NOT") as kind, (direction, items):
                if direction < 0:
                    raise _Unsupported("a lookbehind")
                negated = kind == "ASSERT_NOT"
                first, later = _Reader(regexes, self.flags, self.wide != negated).before(items, (ANYTHING, ANYTHING))
                if negated:
                    first, later = regexes.without(first), regexes.without(later)
                return regexes.both([first, rest[0]]), regexes.both([later, rest[1]])
        return self._prefixed(self._plain(item), rest)

    def _anchored(self, place: str, rest: Rest) -> Rest:
        if "BOUNDARY" in place:
            raise _Unsupported("a word boundary")
        if self.flags & re.MULTILINE and not place.endswith("STRING"):
            raise _Unsupported("a multi-line anchor")
        if "BEGINNING" in place:
            return rest[0], NOTHING
        end = self.regexes.repeat(self.regexes.literal("\n"), 0, 1) if self.wide and place == "AT_END" else EMPTY
        return self.regexes.both([end, rest[0]]), self.regexes.both([end, rest[1]])

    def _sequence(self, items: Any) -> int:
        return self.regexes.then(*map(self._plain, items))

    def _plain(self, item: Any) -> int:
        regexes = self.regexes
        match str(item[0]), item[1]:
            case "LITERAL", _:
                return self._class([item])
            case "NOT_LITERAL", code:
                return self._class([("NEGATE", None), ("LITERAL", code)])
            case "IN", members:
                return self._class(members)
            case "ANY", _:
                return regexes.one_of(EVERY if self.flags & re.DOTALL else complement(ranges_of("\n")))
            case "FAILURE", _:
                return NOTHING
            case "SUBPATTERN", (_, added, removed, items):
                return _Reader(regexes, (self.flags | added) & ~removed, self.wide)._sequence(items)
            case "BRANCH", (_, branches):
                return regexes.either([self._sequence(branch) for branch in branches])
            case "MAX_REPEAT" | "MIN_REPEAT", (least, most, items):
                most = None if most == _parser.MAXREPEAT else most
                if max(least, most or 0) > MAX_COUNT:
                    raise _Unsupported(f"a count over {MAX_COUNT}")
                return regexes.repeat(self._sequence(items), least, most)
        raise _Unsupported(_UNSUPPORTED.get(str(item[0]), str(item[0])))

    def _class(self, members: Any) -> int:
        one, other = self._members(members, python=True), self._members(members, python=False)
        return self.regexes.one_of(union(one + other) if self.wide else intersect(one, other))

    def _members(self, members: Any, python: bool) -> Runs:
        runs: list[tuple[int, int]] = []
        for kind, value in members:
            if str(kind) in ("LITERAL", "RANGE"):
                runs.append(value if str(kind) == "RANGE" else (value, value))
        if runs and self.flags & re.IGNORECASE:
            runs += ranges_of(re.findall(f"[{_listed(union(runs))}]", _cased(), self.flags & (re.I | re.A)))
        for kind, value in members:
            if str(kind) == "CATEGORY":
                name = str(value).rpartition("_")[2]
                ranges = _python_class(name, self.flags & re.ASCII) if python else _ECMASCRIPT[name]
                runs += complement(ranges) if "NOT" in str(value) else ranges
        return complement(union(runs)) if str(members[0][0]) == "NEGATE" else union(runs)


def _asserts(items: Any) -> bool:
    for kind, value in items:
        if str(kind) in ("AT", "ASSERT", "ASSERT_NOT"):
            return True
        if str(kind) in ("SUBPATTERN", "MAX_REPEAT", "MIN_REPEAT") and _asserts(value[-1]):
            return True
        if str(kind) == "BRANCH" and any(map(_asserts, value[1])):
            return True
    return False


def _in_python_syntax(pattern: str) -> str:
    """Rewrite what ECMAScript and Rust have and Python lacks: `\\p{L}`, `\\u{1F30D}`, `\\z` and `(?<name>`."""
    in_class = False

    def rewrite(match: re.Match[str]) -> str:
        nonlocal in_class
        found = match[0]
        if found.startswith("[") and in_class:
            in_class = not found.endswith("]")
        elif found[0] in "[]":
            in_class = found != "]"
        elif found[:2] in (r"\p", r"\P"):
            ranges = _general_category(found[2:].strip("{}"))
            listed = _listed(ranges if found[1] == "p" else complement(ranges))
            return listed if in_class else f"[{listed}]"
        elif found[:3] in (r"\u{", r"\x{"):
            return f"\\U{int(found[3:-1], 16):08x}"
        elif not in_class:
            return {r"\z": r"\Z", "(?<": "(?P<"}.get(found, found)
        return found

    return _FOREIGN.sub(rewrite, pattern)


def _listed(ranges: Runs) -> str:
    return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)


@cache
def _every_character() -> str:
    return "".join(map(chr, range(0x110000)))


@cache
def _cased() -> str:
    return "".join(c for c in map(chr, range(0x20000)) if c.lower() != c or c.upper() != c)


@cache
def _python_class(name: str, flags: int) -> Runs:
    return tuple((m.start(), m.end() - 1) for m in re.finditer(f"\\{name[0].lower()}+", _every_character(), flags))


@cache
def _categories() -> list[tuple[str, int, int]]:
    runs, at = [], 0
    for category, members in groupby(map(unicodedata.category, _every_character())):
        runs.append((category, at, (at := at + sum(1 for _ in members)) - 1))
    return runs


def _general_category(name: str) -> Runs:
    ranges = union((low, high) for category, low, high in _categories() if name and category.startswith(name))
    if not ranges:
        raise _Unsupported(f"the Unicode property {excerpt(name, 30)} (only general categories such as L are known)")
    return ranges
