"""Read a pattern into a `RegexTable`.

Dialects disagree on `\\d`, `\\w`, `\\s` and `$`. A text must match in all of them, so a pattern is read *narrowly*, as
what every dialect accepts. Under a negation it is read *widely*, as what any dialect accepts.
"""

from __future__ import annotations

import re
from functools import cache, lru_cache, partial
from typing import assert_never

from stopping.errors import excerpt
from stopping.formats import pattern_syntax as syntax
from stopping.formats.limits import MAX_COUNT, MAX_PATTERN_CHARACTERS, FormatError
from stopping.formats.pattern_syntax import Item
from stopping.formats.regexes import ANY_CHARACTER, ANYTHING, EMPTY, NOTHING, RegexTable
from stopping.regex import characters
from stopping.regex.characters import POSIX, Ranges, complement, intersect, ranges_of, union

_ASCII = {"d": POSIX["digit"], "s": POSIX["space"], "w": POSIX["word"]}
_ECMASCRIPT = _ASCII | {"s": ranges_of(["\t-\r", "\u2000-\u200a", *" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"])}
_FOREIGN = re.compile(r"\\[pP]\{[^}]*\}|\\[pP]\w|\\[ux]\{[0-9a-fA-F]{1,6}\}|\\.|\(\?<(?=\w)|\[\^?\]?|\]", re.DOTALL)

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
        first, later = _PatternReader(regexes, wide).before(syntax.parse(_in_python_syntax(pattern)), (end, end))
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


class _PatternReader:
    def __init__(self, regexes: RegexTable, wide: bool) -> None:
        self.regexes, self.wide = regexes, wide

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
            case syntax.Lookaround(items, behind, negated):
                if behind:
                    raise _Unsupported("a lookbehind")
                first, later = _PatternReader(self.regexes, self.wide != negated).before(items, (ANYTHING, ANYTHING))
                if negated:
                    first, later = without(first), without(later)
                return both([first, rest[0]]), both([later, rest[1]])
        return self._prefixed(self._plain(item), rest)

    def _anchored(self, anchor: syntax.Anchor, rest: Rest) -> Rest:
        if anchor.spelling in (r"\b", r"\B"):
            raise _Unsupported("a word boundary")
        if anchor.spelling in ("^", "$") and "m" in anchor.flags:
            raise _Unsupported("a multi-line anchor")
        if anchor.spelling in ("^", r"\A"):
            return rest[0], NOTHING
        end = self.regexes.repeat(self.regexes.literal("\n"), 0, 1) if self.wide and anchor.spelling == "$" else EMPTY
        return self.regexes.both([end, rest[0]]), self.regexes.both([end, rest[1]])

    def _sequence(self, items: list[Item]) -> int:
        return self.regexes.then(*map(self._plain, items))

    def _plain(self, item: Item) -> int:
        match item:
            case syntax.CharacterClass():
                return self.regexes.one_of(_class_ranges(item, self.wide))
            case syntax.Dot(flags):
                return ANY_CHARACTER if "s" in flags else self.regexes.one_of(characters.NOT_NEWLINE)
            case syntax.Alternation(branches):
                return self.regexes.either([self._sequence(branch) for branch in branches])
            case syntax.Repeated(items, least, most):
                if max(least, most or 0) > MAX_COUNT:
                    raise _Unsupported(f"a count over {MAX_COUNT}")
                return self.regexes.repeat(self._sequence(items), least, most)
            case syntax.Anchor():
                raise _Unsupported("an anchor inside a repeat")
            case syntax.Lookaround():
                raise _Unsupported("a lookahead inside a repeat")
            case syntax.Unenforceable(what):
                raise _Unsupported(what)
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


@lru_cache(maxsize=256)
def _class_ranges(item: syntax.CharacterClass, wide: bool) -> Ranges:
    """The characters that both Python and ECMAScript match, or if `wide` those that either does."""
    listed = union((m, m) if isinstance(m, int) else m for m in item.members if not isinstance(m, str))
    if listed and "i" in item.flags:
        flags = re.IGNORECASE | (re.ASCII if "a" in item.flags else 0)
        listed = union(listed + ranges_of(re.findall(f"[{_listed(listed)}]", _cased(), flags)))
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
            listed = _listed(ranges if found[1] == "p" else intersect(complement(ranges), characters.ALL_CHARACTERS))
            return listed if in_class else f"[{listed}]"
        elif found[:3] in (r"\u{", r"\x{"):
            return f"\\U{int(found[3:-1], 16):08x}"
        elif not in_class:
            return {r"\z": r"\Z", "(?<": "(?P<"}.get(found, found)
        return found

    return _FOREIGN.sub(rewrite, pattern)


def _listed(ranges: Ranges) -> str:
    return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)


@cache
def _cased() -> str:
    return "".join(c for c in map(chr, characters.CASED_PLANES) if c.lower() != c or c.upper() != c)


@cache
def _every_code_point() -> str:
    return "".join(map(chr, range(0x110000)))


@cache
def _python_class(letter: str) -> Ranges:
    return tuple((match.start(), match.end() - 1) for match in re.finditer(rf"\{letter}+", _every_code_point()))


def _general_category(name: str) -> Ranges:
    if name not in characters.categories():
        raise _Unsupported(f"the Unicode property {excerpt(name, 30)} (only general categories such as L are known)")
    return characters.categories()[name]
