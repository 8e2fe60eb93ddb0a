"""Regular expressions over characters, with intersection and complement, and their Brzozowski derivatives.

A regex is the index of its node in a `RegexTable`. Equal regexes get one index, which keeps their derivatives few.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from stopping.formats.limits import MAX_REGEX_NODES, MAX_REGEX_STEPS, TooComplex
from stopping.regex.characters import ALL_CHARACTERS, Ranges, intersect

NOTHING, EMPTY, ANY_CHARACTER, ANYTHING = range(4)


class RegexNode(NamedTuple):
    kind: Literal["empty", "set", "then", "repeat", "either", "both", "not"]
    parts: tuple[int, ...] = ()
    ranges: Ranges = ()
    least: int = 0
    most: int | None = None


class RegexTable:
    """The regexes of one format. Any method that makes one raises `TooComplex` once the table is past its limits."""

    def __init__(self) -> None:
        self.nodes: list[RegexNode] = []
        self.nullable: list[bool] = []
        # The character sets that a regex's first character is tested against.
        self.tested: list[frozenset[int]] = []
        self._index: dict[RegexNode, int] = {}
        self._derivatives: dict[tuple[int, frozenset[int]], int] = {}
        self._steps = 0
        self._add(RegexNode("either"), False)
        self._add(RegexNode("empty"), True)
        self.one_of(ALL_CHARACTERS)
        self.repeat(ANY_CHARACTER, 0, None)

    def one_of(self, ranges: Ranges) -> int:
        ranges = intersect(ranges, ALL_CHARACTERS)
        return self._add(RegexNode("set", ranges=ranges), False) if ranges else NOTHING

    def literal(self, text: str) -> int:
        return self.then(*(self.one_of(((ord(character), ord(character)),)) for character in text))

    def then(self, *parts: int) -> int:
        if NOTHING in parts:
            return NOTHING
        rest = EMPTY
        for part in reversed(parts):
            if rest == EMPTY:
                rest = part
            elif part != EMPTY and not part == rest == ANYTHING:
                rest = self._add(RegexNode("then", (part, rest)), self.nullable[part] and self.nullable[rest])
        return rest

    def repeat(self, part: int, least: int, most: int | None) -> int:
        if most == 0 or part == EMPTY:
            return EMPTY
        if part == NOTHING:
            return NOTHING if least else EMPTY
        if least == most == 1:
            return part
        least = 0 if self.nullable[part] else least
        return self._add(RegexNode("repeat", (part,), least=least, most=most), least == 0)

    def either(self, parts: Iterable[int]) -> int:
        flat = self._flatten("either", parts)
        if ANYTHING in flat:
            return ANYTHING
        if len(flat) == 1:
            return flat[0]
        return self._add(RegexNode("either", flat), any(self.nullable[part] for part in flat))

    def both(self, parts: Iterable[int]) -> int:
        flat = self._flatten("both", (part for part in parts if part != ANYTHING))
        if NOTHING in flat:
            return NOTHING
        if len(flat) <= 1:
            return flat[0] if flat else ANYTHING
        nullable = all(self.nullable[part] for part in flat)
        if EMPTY in flat:
            return EMPTY if nullable else NOTHING
        return self._add(RegexNode("both", flat), nullable)

    def without(self, part: int) -> int:
        if part in (NOTHING, ANYTHING):
            return ANYTHING if part == NOTHING else NOTHING
        return self._add(RegexNode("not", (part,)), not self.nullable[part])

    def derive(self, regex: int, inside: frozenset[int]) -> int:
        """What may follow a first character that lies in the sets `inside`, and in no other."""
        key = (regex, inside & self.tested[regex])
        if key not in self._derivatives:
            self._steps += 4
            self._derivatives[key] = self._derive(*key)
        return self._derivatives[key]

    def reachable(self, regex: int) -> set[int]:
        seen, todo = {regex}, [regex]
        while todo:
            new = set(self.nodes[todo.pop()].parts) - seen
            seen |= new
            todo += new
        return seen

    def _derive(self, regex: int, inside: frozenset[int]) -> int:
        kind, parts, _, least, most = self.nodes[regex]
        match kind:
            case "empty" | "set":
                return EMPTY if regex in inside else NOTHING
            case "then":
                begun = self.then(self.derive(parts[0], inside), parts[1])
                return self.either([begun, self.derive(parts[1], inside)]) if self.nullable[parts[0]] else begun
            case "repeat":
                again = self.repeat(parts[0], max(least - 1, 0), None if most is None else most - 1)
                return self.then(self.derive(parts[0], inside), again)
            case "either":
                return self.either([self.derive(part, inside) for part in parts])
            case "both":
                return self.both([self.derive(part, inside) for part in parts])
            case "not":
                return self.without(self.derive(parts[0], inside))

    def _flatten(self, kind: str, parts: Iterable[int]) -> tuple[int, ...]:
        flat: set[int] = set()
        for part in parts:
            inner = self.nodes[part].parts if self.nodes[part].kind == kind else (part,)
            flat.update(inner)
            self._steps += 1 + len(inner) // 8
        return tuple(sorted(flat))

    def _add(self, regex: RegexNode, nullable: bool) -> int:
        index = self._index.setdefault(regex, len(self.nodes))
        if index == len(self.nodes):
            first = regex.parts[:1] if regex.kind == "then" and not self.nullable[regex.parts[0]] else regex.parts
            self.tested.append(frozenset([index] if regex.ranges else ()).union(*(self.tested[p] for p in first)))
            self.nodes.append(regex)
            self.nullable.append(nullable)
        if index > MAX_REGEX_NODES or self._steps > MAX_REGEX_STEPS:
            raise TooComplex("the patterns and bounds are too complex: use fewer or simpler ones")
        return index
