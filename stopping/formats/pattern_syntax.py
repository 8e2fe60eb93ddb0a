"""Python's syntax for regular expressions, read into a tree.

`re` judges whether a pattern is valid and words the error, so the parser here only ever sees valid patterns.
"""

from __future__ import annotations

import re
import unicodedata
import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

from stopping.regex.characters import Range
from stopping.regex.cursor import CONTROL_ESCAPES, RANGE_DASH, SHORT_REPEATS, SHORTHAND_CLASS, Cursor

_COMMENTS = re.compile(r"(?:\(\?#(?:\\.|[^\\)])*\))+", re.DOTALL)
_VERBOSE_FILLER = re.compile(rf"(?:[ \t-\r]|#(?:\\.|[^\\\n])*|{_COMMENTS.pattern})+", re.DOTALL)
_LITERALS = re.compile(r"[^][\\.^$*+?{()|#\s]+")
_REPEAT = re.compile(r"(?:([*+?])|\{(?!\})([0-9]*)(?:,([0-9]*))?\})([?+]?)")
_GLOBAL_FLAGS = re.compile(r"\(\?([a-z]+)\)")
_OPENING = re.compile(
    r"\((?:\?(?:P<(?P<name>[^>]*)>|(?P<on>[a-z]*)(?:-(?P<off>[a-z]+))?:|\((?P<test>[^)]*)\)|(?P<kind><?[=!]|>)))?"
)
_ANCHOR = re.compile(r"[$^]|\\[AZzbB]")
_BACKREFERENCE = re.compile(r"\\(?![0-7]{3})([1-9][0-9]?)|\(\?P=([^)]*)\)")
_CHARACTER = re.compile(r"\\(?:(x..|u.{4}|U.{8})|([0-7]{1,3})|N\{([^}]*)\}|(.))|.", re.DOTALL)
_ESCAPES = CONTROL_ESCAPES | {"b": "\b"}

# A code point, a range of them, or the letter of a shorthand such as \d.
ClassMember = int | Range | str


class CharacterClass(NamedTuple):
    """One character. A literal is a class with one member."""

    members: tuple[ClassMember, ...]
    flags: frozenset[str]
    negated: bool = False


@dataclass(frozen=True)
class Dot:
    flags: frozenset[str]


@dataclass(frozen=True)
class Anchor:
    spelling: str
    flags: frozenset[str]


@dataclass(frozen=True)
class Unenforceable:
    """Valid syntax that no automaton follows. Two are equal only if they refer back to the same group."""

    what: str
    identity: object = field(default_factory=object)


@dataclass(eq=False)
class Alternation:
    branches: list[list[Item]]


@dataclass(eq=False)
class Repeated:
    """Also a group that captures or sets flags, which is its items exactly once."""

    items: list[Item]
    least: int
    most: int | None


@dataclass(eq=False)
class Lookaround:
    items: list[Item]
    behind: bool
    negated: bool


Item = CharacterClass | Dot | Anchor | Unenforceable | Alternation | Repeated | Lookaround


def parse(pattern: str) -> list[Item]:
    """Raises what `re.compile` does for an invalid pattern, and `FutureWarning` for one that it warns of."""
    with warnings.catch_warnings():
        # Python warns of the class syntax that other dialects read differently, such as [[:alpha:]].
        warnings.simplefilter("error", FutureWarning)
        if not _is_well_formed(pattern):
            re.compile(pattern)
        return _PythonParser(pattern).whole()


def _is_well_formed(pattern: str) -> bool:
    """Ask `re` without letting it compile, which takes milliseconds for each wide range and fills its cache.

    Surplus parentheses make the pattern fail, and only a well-formed pattern fails at the first of them. The line break
    before them ends a verbose comment.
    """
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        return False
    try:
        re.compile(pattern + "\n" + ")" * (pattern.count("(") + 1))
    except (re.error, ValueError) as error:
        return isinstance(error, re.error) and error.pos == len(pattern) + 1
    return False


class _PythonParser(Cursor):
    def __init__(self, pattern: str) -> None:
        super().__init__(pattern)
        self._flags: frozenset[str] = frozenset()
        # The name, if any, of each capturing group. Group 0 is the whole match.
        self._groups: list[str | None] = [None]
        self._highest_tested = 0

    def whole(self) -> list[Item]:
        items = self._alternation()
        if self._highest_tested >= len(self._groups):
            re.compile(self._pattern)  # A condition on a missing group is an error that only the end reveals.
        return items

    def _alternation(self) -> list[Item]:
        """Sequences are read here too, so that a level of nesting takes no more stack than it does in `re`."""
        branches: list[list[Item]] = [[]]
        last: list[Item] = []  # What a repeat would apply to: one item, or all that (?:...) holds.
        while True:
            self._take(_VERBOSE_FILLER if "x" in self._flags else _COMMENTS)
            items, character = branches[-1], self._peek()
            if character in ("", ")"):
                return _factored(branches) if len(branches) > 1 else items
            if literals := self._take(_LITERALS):
                items += [CharacterClass((ord(literal),), self._flags) for literal in literals[0]]
                last = items[-1:]
            elif self._skip("|"):
                branches.append([])
            elif operator := self._take(_REPEAT):
                items[len(items) - len(last) :] = [_repetition(last, *operator.groups())]
            elif reference := self._take(_BACKREFERENCE):
                number = int(reference[1] or self._groups.index(reference[2]))
                items += (last := [Unenforceable("a backreference", number)])
            elif character != "(":
                items += (last := [self._atom()])
            elif flags := self._take(_GLOBAL_FLAGS):
                self._flags = self._flags.union(flags[1])
            else:
                items += (last := self._group())

    def _group(self) -> list[Item]:
        opening, outer_flags = self._take(_OPENING), self._flags
        assert opening
        name, on, off, test, kind = opening.groups()
        if name or opening[0] == "(":
            self._groups.append(name)
        if test and not test.isidentifier():
            self._highest_tested = max(self._highest_tested, int(test))
        self._flags = self._flags.union(on or "").difference(off or "")
        items = self._alternation()
        self._skip(")")
        self._flags = outer_flags
        if test or kind == ">":
            return [Unenforceable("a conditional group" if test else "an atomic group")]
        if kind:
            return [Lookaround(items, behind="<" in kind, negated="!" in kind)]
        return items if opening[0] == "(?:" else [Repeated(items, 1, 1)]

    def _atom(self) -> Item:
        if anchor := self._take(_ANCHOR):
            return Anchor(anchor[0], self._flags)
        if self._skip("."):
            return Dot(self._flags)
        if not self._skip("["):
            shorthand = self._take(SHORTHAND_CLASS)
            return CharacterClass((shorthand[1] if shorthand else self._character(),), self._flags)
        negated = self._skip("^")
        # A ] that comes first is a member, not the end.
        members = [self._member()]
        while not self._skip("]"):
            members.append(self._member())
        return CharacterClass(tuple(dict.fromkeys(members)), self._flags, negated)

    def _member(self) -> ClassMember:
        if shorthand := self._take(SHORTHAND_CLASS):
            return shorthand[1]
        first = self._character()
        return (first, self._character()) if self._take(RANGE_DASH) else first

    def _character(self) -> int:
        found = self._take(_CHARACTER)
        assert found
        hexadecimal, octal, name, escaped = found.groups()
        if hexadecimal or octal:
            return int(hexadecimal[1:], 16) if hexadecimal else int(octal, 8)
        return ord(unicodedata.lookup(name) if name else _ESCAPES.get(escaped, found[0][-1]))


def _repetition(items: list[Item], short: str | None, first: str, last: str | None, mode: str) -> Item:
    if mode == "+":
        return Unenforceable("a possessive repeat")
    if short:
        return Repeated(items, *SHORT_REPEATS[short])
    return Repeated(items, int(first or 0), None if last == "" else int(last or first))


def _factored(branches: list[list[Item]]) -> list[Item]:
    """Take out what all branches start with, and make one class of the rests if each is a single character.

    That class can allow more than its parts: dialects differ on whether `é` is `\\w`, but all match it with `\\w|\\W`.
    """
    shared = 0
    while all(shared < len(branch) and branch[shared] == branches[0][shared] for branch in branches):
        shared += 1
    start, ends = branches[0][:shared], [branch[shared:] for branch in branches]
    classes = [end[0] for end in ends if len(end) == 1 and isinstance(end[0], CharacterClass) and not end[0].negated]
    if len(classes) < len(ends):
        return [*start, Alternation(ends)]
    members = dict.fromkeys(member for one in classes for member in one.members)
    return [*start, CharacterClass(tuple(members), classes[0].flags)]
