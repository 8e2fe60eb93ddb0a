"""Merge the constraints of plain schemas on a string or a key into a regex and a range of lengths."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from stopping.errors import excerpt
from stopping.formats import keywords
from stopping.formats.automaton import FAR, START, Automaton, determinize
from stopping.formats.keywords import Derived, Plain
from stopping.formats.patterns import read_pattern
from stopping.formats.regexes import ANYTHING, RegexTable
from stopping.formats.scalars import Text
from stopping.formats.schema import SchemaReader
from stopping.formats.spelling import CONTROLS, UNPRINTABLE
from stopping.formats.string_formats import DESCRIPTIVE_FORMATS, LONGEST, STRING_FORMATS
from stopping.regex.characters import ALL_CHARACTERS

# The escapes of a class such as \p{L}, with its hundreds of ranges, would swamp the lexer.
_MAX_ESCAPED_RANGES = 32


class StringRule(NamedTuple):
    regex: int
    least: int
    most: int


class Strings:
    """The patterns and automata of one schema, each made once."""

    def __init__(self, reader: SchemaReader, regexes: RegexTable) -> None:
        self._reader, self.regexes = reader, regexes
        self._automata: dict[tuple[int, int], Automaton] = {}
        self._patterns: dict[tuple[str, bool, bool], int] = {}

    def automaton(self, regex: int, least: int = 0) -> Automaton:
        if (regex, least) not in self._automata:
            self._automata[regex, least] = determinize(self.regexes, regex, least)
        return self._automata[regex, least]

    def is_possible(self, regex: int) -> bool:
        return self.automaton(regex).distance(START) < FAR

    def pattern(self, pattern: str, whole: bool = False, wide: bool = False) -> int:
        """The regex of the texts that `pattern` matches in every validator, or with `wide` in at least one."""
        if (pattern, whole, wide) not in self._patterns:
            self._patterns[pattern, whole, wide] = read_pattern(self.regexes, pattern, whole=whole, wide=wide)
        return self._patterns[pattern, whole, wide]

    def matches(self, pattern: str, text: str, wide: bool) -> bool:
        return self.automaton(self.pattern(pattern, wide=wide)).matches(text)

    def other_than(self, texts: Iterable[str], patterns: Iterable[str]) -> int:
        taken = [*map(self.regexes.literal, texts), *(self.pattern(pattern, wide=True) for pattern in patterns)]
        return self.regexes.without(self.regexes.either(taken))

    def rule(self, plain: Plain, also: int = ANYTHING) -> StringRule:
        least, most = keywords.bounded_counts(plain, "Length")
        parts, longest = [also], FAR - 1 if most is None else most
        for schema in plain:
            if "pattern" in schema:
                with self._reader.at(schema):
                    parts.append(self.pattern(schema["pattern"]))
            if (name := schema.get("format")) in STRING_FORMATS:
                parts.append(self.pattern(STRING_FORMATS[name], whole=True))
                longest = min(longest, LONGEST.get(name, longest))
            # Zod names many formats of its own, and gives each one's pattern beside it.
            elif name is not None and name not in DESCRIPTIVE_FORMATS and not keywords.every(plain, "pattern"):
                warning = f"the format {excerpt(name)} is not known, so any string passes: add a pattern to enforce it"
                self._reader.warn((schema,), warning)
        excluded = [value for value in keywords.excluded(plain) if isinstance(value, str)]
        parts.append(self.other_than(excluded, keywords.every(plain, Derived.UNMATCHED)))
        return StringRule(self.regexes.both(parts), least, longest)

    def admits(self, rule: StringRule, text: str) -> bool:
        return rule.least <= len(text) <= rule.most and self.automaton(rule.regex).matches(text)

    def text(self, rule: StringRule) -> Text:
        regex, least, most = rule
        size = max(len(self.regexes.nodes[part].ranges) for part in self.regexes.reachable(regex))
        escapable = ALL_CHARACTERS if regex == ANYTHING else CONTROLS if size > _MAX_ESCAPED_RANGES else UNPRINTABLE
        return Text(regex, self.automaton(regex, least), escapable, least, most)
