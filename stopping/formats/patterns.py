"""Read a pattern into a `RegexTable`.

Regex dialects disagree on `\\d`, `\\w`, `\\s` and `$`. The output must pass a validator in any of them, so a pattern is
read *narrowly*, as what every dialect accepts. Under a negation it is read *widely*, as what any dialect accepts. JSON
Schema specifies ECMAScript's dialect, so in a schema the dialects disagree on `.` too.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import assert_never

from stopping.errors import excerpt
from stopping.formats import dialects
from stopping.formats import pattern_syntax as syntax
from stopping.formats.dialects import Unsupported
from stopping.formats.limits import MAX_COUNT, MAX_PATTERN_CHARACTERS, FormatError
from stopping.formats.pattern_classes import class_ranges, word_characters
from stopping.formats.pattern_syntax import Item
from stopping.formats.regexes import ANY_CHARACTER, ANYTHING, EMPTY, NOTHING, RegexTable
from stopping.regex import characters
from stopping.regex.characters import Ranges, complement, intersect, ranges_of, union

_ECMASCRIPT_DOT = complement(ranges_of("\n\r\u2028\u2029"))
# A repeat with an anchor or a lookahead in it is written out, up to this many times.
_MOST_UNROLLED = 8

_MOST_CONTEXTS = 16
_BOUNDARIES = (r"\b", r"\B")

# The regexes that the remaining text must match: one for the start of the text, and one for each *context*, a set of
# preceding characters that lookbehinds and word boundaries treat alike.
Rest = tuple[int, ...]


def read_pattern(regexes: RegexTable, pattern: str, *, whole: bool, wide: bool = False) -> int:
    """The texts that `pattern` matches: as a whole, or else anywhere, as JSON Schema has it."""
    return regexes.shared((pattern, whole, wide), partial(_read, pattern, whole, wide))


def _read(pattern: str, whole: bool, wide: bool, regexes: RegexTable) -> int:
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise FormatError(f"a pattern has {len(pattern)} characters, over the limit of {MAX_PATTERN_CHARACTERS}")
    try:
        items = _parsed(pattern, whole)
        reader = _PatternReader(regexes, wide, not whole, _contexts(items))
        first, *later = reader.before(items, reader.always(EMPTY if whole else ANYTHING))
    except (re.error, FutureWarning, OverflowError, ValueError) as error:
        raise FormatError(f"pattern {excerpt(pattern)} is not a valid regular expression: {str(error)[:100]}") from None
    except Unsupported as error:
        raise FormatError(f"pattern {excerpt(pattern)} has {error}, which cannot be enforced: rewrite it") from None
    if whole:
        return first
    if set(later) == {first}:
        return regexes.then(ANYTHING, first)
    return regexes.either([first, reader.after_something(regexes.then(ANY_CHARACTER, ANYTHING), later)])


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
    contexts: list[Ranges]

    def always(self, regex: int) -> Rest:
        return (regex,) * (1 + len(self.contexts))

    def before(self, items: list[Item], rest: Rest) -> Rest:
        """Prefix `rest` with `items`. They are read backwards, since an anchor or lookahead constrains what follows."""
        for item in reversed(items):
            rest = self._asserted(item, rest) if _asserts([item]) else self._prefixed(self._plain(item), rest)
        return rest

    def after_something(self, regex: int, later: Sequence[int]) -> int:
        """A match of `regex`, which is never empty, and then what must follow its last character."""
        regexes, ways = self.regexes, []
        if len(set(later)) == 1:
            return regexes.then(regex, later[0])
        for rest in dict.fromkeys(later):
            last = union(
                run for context, its in zip(self.contexts, later, strict=True) if its == rest for run in context
            )
            if ranges := regexes.nodes[regex].ranges:
                ending = regexes.one_of(intersect(ranges, last))
            else:
                ending = regexes.both([regex, regexes.then(ANYTHING, regexes.one_of(last))])
            ways.append(regexes.then(ending, rest))
        return regexes.either(ways)

    def _prefixed(self, regex: int, rest: Rest) -> Rest:
        regexes, (first, *later) = self.regexes, rest
        if not regexes.nullable[regex] or len(set(rest)) == 1:
            return self.always(self.after_something(regex, later))
        something = self.after_something(regexes.both([regex, regexes.then(ANY_CHARACTER, ANYTHING)]), later)
        if len(set(later)) == 1:
            return regexes.either([first, something]), *self.always(regexes.then(regex, later[0]))[1:]
        return _each(regexes.either, rest, self.always(something))

    def _asserted(self, item: Item, rest: Rest) -> Rest:
        regexes = self.regexes
        match item:
            case syntax.Anchor():
                return _each(regexes.both, self._anchored(item), rest)
            case syntax.Alternation(branches):
                return _each(regexes.either, *(self.before(branch, rest) for branch in branches))
            case syntax.Repeated(items, least, most=1):
                return self.before(items, rest) if least else _each(regexes.either, self.before(items, rest), rest)
            case syntax.Repeated() if repeated := self._repeated(item, rest):
                return repeated
            case syntax.Lookaround(items, behind, negated):
                if behind:
                    ranges = class_ranges(_looked_back_at(item), self.wide != negated)
                    held = (NOTHING, *(ANYTHING if intersect(ranges, last) else NOTHING for last in self.contexts))
                else:
                    held = replace(self, wide=self.wide != negated).before(items, self.always(ANYTHING))
                return _each(regexes.both, tuple(map(regexes.without, held)) if negated else held, rest)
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
        allowed, *others = set(self.before(guards, self.always(ANYTHING)))
        ends = {EMPTY: [""], self._end_of_line(): ["", "\n"]}.get(rest[1])
        if others or ends is None or len(set(rest)) > 1:
            return None
        one, counted = self._plain(character), self._plain(syntax.Repeated([character], item.least, item.most))
        run, ways = regexes.repeat(one, 0, None), []
        for end in map(regexes.literal, ends):
            failing = regexes.then(run, regexes.both([regexes.without(allowed), regexes.then(one, run, end)]))
            ways.append(regexes.both([regexes.then(counted, end), regexes.without(failing)]))
        return self.always(regexes.either(ways))

    def _end_of_line(self) -> int:
        """What may follow Python's `$`."""
        return self.regexes.repeat(self.regexes.literal("\n"), 0, 1)

    def _anchored(self, anchor: syntax.Anchor) -> Rest:
        if anchor.spelling in _BOUNDARIES:
            return tuple(self._bounded(anchor, last) for last in ((), *self.contexts))
        if anchor.spelling in ("^", "$") and "m" in anchor.flags:
            raise Unsupported("a multi-line anchor")
        if anchor.spelling in ("^", r"\A"):
            return ANYTHING, *self.always(NOTHING)[1:]
        return self.always(self._end_of_line() if self.wide and anchor.spelling == "$" else EMPTY)

    def _bounded(self, anchor: syntax.Anchor, last: Ranges) -> int:
        """What may follow `\\b` or `\\B` after one of the characters `last`, or at the start if there are none."""
        regexes, words = self.regexes, word_characters(anchor.flags)
        needs_word = [bool(intersect(word, last)) == (anchor.spelling == r"\B") for word in words]
        python, ecmascript = (word if need else complement(word) for word, need in zip(words, needs_word, strict=True))
        following = union(python + ecmascript) if self.wide else intersect(python, ecmascript)
        # Before Python 3.14, \B does not match an empty text.
        may_end = not all(needs_word) if self.wide else bool(last) and not any(needs_word)
        return regexes.either([regexes.then(regexes.one_of(following), ANYTHING), EMPTY if may_end else NOTHING])

    def _sequence(self, items: list[Item]) -> int:
        return self.regexes.then(*map(self._plain, items))

    def _plain(self, item: Item) -> int:
        match item:
            case syntax.CharacterClass():
                return self.regexes.one_of(class_ranges(item, self.wide))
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
                raise Unsupported(f"a {'lookbehind' if item.behind else 'lookahead'} inside a repeat")
            case syntax.Unenforceable(what):
                raise Unsupported(what)
        assert_never(item)


def _each(combine: Callable[[Iterable[int]], int], *rests: Rest) -> Rest:
    return tuple(map(combine, zip(*rests, strict=True)))


def _contexts(items: list[Item]) -> list[Ranges]:
    """Split the characters into the sets that the pattern's lookbehinds and word boundaries tell apart."""
    contexts, todo = [characters.ALL_CHARACTERS], list(items)
    told_apart: set[Ranges] = set()
    while todo:
        todo += _inner(item := todo.pop())
        if isinstance(item, syntax.Anchor) and item.spelling in _BOUNDARIES:
            told_apart.update(word_characters(item.flags))
        elif isinstance(item, syntax.Lookaround) and item.behind:
            told_apart.update(class_ranges(_looked_back_at(item), wide) for wide in (False, True))
    for ranges in sorted(told_apart):
        sides = ranges, complement(ranges)
        contexts = [part for context in contexts for side in sides if (part := intersect(context, side))]
        if len(contexts) > _MOST_CONTEXTS:
            raise Unsupported("too many different lookbehinds")
    return contexts


def _looked_back_at(lookbehind: syntax.Lookaround) -> syntax.CharacterClass:
    match lookbehind.items:
        case [syntax.CharacterClass() as character]:
            return character
    raise Unsupported("a lookbehind of other than one character or class")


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
    """Whether `items` repeat an anchor or lookaround. Unrolling nested repeats of those would be exponential."""
    if any(isinstance(item, syntax.Repeated) and item.most != 1 and _asserts(item.items) for item in items):
        return True
    return any(_repeats_assertions(_inner(item)) for item in items)


def _unanchored(items: list[Item]) -> list[Item]:
    """With `^` and `$` failing, as they do in the middle of a text."""

    def rewritten(item: Item) -> Item:
        match item:
            case syntax.Anchor(spelling) if spelling not in _BOUNDARIES:
                return syntax.Alternation([])
            case syntax.Alternation(branches):
                return syntax.Alternation([_unanchored(branch) for branch in branches])
            case syntax.Repeated(inner, least, most):
                return syntax.Repeated(_unanchored(inner), least, most)
        return item

    return list(map(rewritten, items))
