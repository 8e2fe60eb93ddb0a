"""Regular expressions over characters, with intersection and complement, and their Brzozowski derivatives.

A regex is the index of its node in a `RegexTable`. Equal regexes get one index, which keeps their derivatives few.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stopping.formats.limits import MAX_REGEX_NODES, MAX_REGEX_STEPS, TooComplex
from stopping.formats.memo import Memo
from stopping.regex.characters import ALL_CHARACTERS, Ranges, intersect

NOTHING, EMPTY, ANY_CHARACTER, ANYTHING = range(4)
_TOO_COMPLEX = "the patterns and bounds are too complex: use fewer or simpler ones"


class RegexNode(NamedTuple):
    kind: Literal["empty", "set", "then", "repeat", "either", "both", "not"]
    parts: tuple[int, ...] = ()
    ranges: Ranges = ()
    least: int = 0
    most: int | None = None


@dataclass(frozen=True, eq=False)
class SharedRegex:
    """A regex outside any table, for caching. Nodes come after their parts, as (index, node, nullable)."""

    key: Hashable
    root: int
    nodes: tuple[tuple[int, RegexNode, bool], ...]
    steps: int


_SHARED: Memo[SharedRegex] = Memo(lambda shared: sum(4 + len(node.ranges) for _, node, _ in shared.nodes), 400_000)


class RegexTable:
    """The regexes of one format. Any method that makes one raises `TooComplex` once the table is past its limits."""

    def __init__(self) -> None:
        self.nodes: list[RegexNode] = []
        self.nullable: list[bool] = []
        # The character sets that a regex's first character is tested against. It lies in at least one of them.
        self.tested: list[frozenset[int]] = []
        self._index: dict[RegexNode, int] = {}
        self._derivatives: dict[tuple[int, frozenset[int]], int] = {}
        self._sets: dict[Ranges, int] = {}
        self._adopted: dict[Hashable, int] = {}
        self._paid: set[Hashable] = set()
        self._steps = 0
        self.origins: dict[int, SharedRegex] = {}
        self._add(RegexNode("either"), False)
        self._add(RegexNode("empty"), True)
        self.one_of(ALL_CHARACTERS)
        self.repeat(ANY_CHARACTER, 0, None)

    @property
    def steps(self) -> int:
        """The work done so far."""
        return self._steps

    def spend(self, steps: int, once_for: Hashable) -> None:
        """Count work that was done in another table."""
        if once_for not in self._paid:
            self._paid.add(once_for)
            self._steps += steps
        if self._steps > MAX_REGEX_STEPS:
            raise TooComplex(_TOO_COMPLEX)

    def shared(self, key: Hashable, make: Callable[[RegexTable], int]) -> int:
        """The regex that `make` builds, which is kept under `key` for other formats.

        Its work is counted even when it was done earlier, so that no refusal depends on what else has been compiled.
        """

        def build() -> SharedRegex:
            table = RegexTable()
            root = make(table)
            nodes = tuple((index, table.nodes[index], table.nullable[index]) for index in sorted(table.reachable(root)))
            return SharedRegex(key, root, nodes, table.steps)

        if key not in self._adopted:
            shared = _SHARED.get(key, build)
            self.spend(shared.steps, once_for=key)
            self._adopted[key] = self.adopt(shared)
        return self._adopted[key]

    def adopt(self, shared: SharedRegex) -> int:
        here: dict[int, int] = {}
        for index, node, nullable in shared.nodes:
            if node.parts:
                parts = [here[part] for part in node.parts]
                node = RegexNode(node.kind, tuple(parts if node.kind == "then" else sorted(parts)), *node[2:])
            here[index] = self._add(node, nullable)
        self.origins.setdefault(here[shared.root], shared)
        return here[shared.root]

    def one_of(self, ranges: Ranges) -> int:
        if ranges not in self._sets:
            members = intersect(ranges, ALL_CHARACTERS)
            self._sets[ranges] = self._add(RegexNode("set", ranges=members), False) if members else NOTHING
        return self._sets[ranges]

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
        parts = [part for part in parts if part != NOTHING]
        if len(parts) <= 1:
            return parts[0] if parts else NOTHING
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
        if not key[1]:
            return NOTHING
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
                return self.either([self.derive(p, inside) for p in parts if not inside.isdisjoint(self.tested[p])])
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
            if regex.kind == "then" and not self.nullable[regex.parts[0]]:
                self.tested.append(self.tested[regex.parts[0]])
            else:
                own = [index] if regex.ranges else [ANY_CHARACTER] if regex.kind == "not" else []
                self.tested.append(frozenset(own).union(*[self.tested[part] for part in regex.parts]))
            self.nodes.append(regex)
            self.nullable.append(nullable)
        if index > MAX_REGEX_NODES or self._steps > MAX_REGEX_STEPS:
            raise TooComplex(_TOO_COMPLEX)
        return index
