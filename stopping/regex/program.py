"""All of a request's stop patterns as one Thompson automaton.

A node is a number. It is `MATCH`, or a *fork*, which leads two ways without reading, or a *reader*, which takes one
character from its set and leads one way. A *thread* is a partial match that waits at a reader.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import assert_never

from stopping.errors import excerpt, invalid
from stopping.regex.characters import Ranges
from stopping.regex.limits import MAX_PATTERNS, MAX_SIZE
from stopping.regex.syntax import Allowance, StopPatternError, parse
from stopping.regex.tree import NEVER, Chain, Choice, OneOf, Repeat, Tree

MATCH = 0

Threads = tuple[int, ...]
"""The readers at which threads wait, the thread that began earliest first."""


@dataclass(frozen=True, slots=True)
class Patterns:
    """Compiled stop patterns. They never change, so any number of scanners may share them."""

    onward: tuple[int, ...]
    """For each node, where it leads."""
    aside: tuple[int | None, ...]
    """For each fork, its second way."""
    entries: Threads
    """The readers at which a match can begin."""
    cuts: tuple[int, ...]
    """Code points that cut Unicode into *bands*, within which no reader tells one character from another."""
    takers: tuple[int, ...]
    """For each band, a bit set of the readers that accept its characters."""

    def step(self, threads: Threads, band: int) -> tuple[Threads, list[int], int | None]:
        """Read one character, visiting each node at most once.

        Returns the threads that go on, the source of each, and the source of the longest match that ends here. A source
        is an index into `threads`; `len(threads)` stands for a thread that begins with this character.
        """
        onward, aside = self.onward, self.aside
        # Testing a bit of a long integer copies the integer. Indexing its digits does not.
        takes = f"{self.takers[band]:0{len(onward)}b}"[::-1]
        seen = [False] * len(onward)
        readers: list[int] = []
        sources: list[int] = []
        matched = None
        pending: list[int] = []
        indexes = [*range(len(threads)), *[len(threads)] * len(self.entries)]
        # Threads that reach the same node behave alike from there, so only the first is kept. It began earliest.
        for source, node in zip(indexes, threads + self.entries, strict=True):
            if takes[node] == "0":
                continue
            node = onward[node]
            while True:
                if not seen[node]:
                    seen[node] = True
                    if (other := aside[node]) is not None:
                        pending.append(other)
                        node = onward[node]
                        continue
                    if node == MATCH:
                        matched = source
                    else:
                        readers.append(node)
                        sources.append(source)
                if not pending:
                    break
                node = pending.pop()
        return tuple(readers), sources, matched


def compile_patterns(patterns: Sequence[str]) -> Patterns:
    """Check and compile a request's stop patterns, or raise `InvalidRequest` for the first that cannot be served."""
    if len(patterns) > MAX_PATTERNS:
        raise invalid(
            "stopping.stop_patterns",
            f" has {len(patterns)} patterns but the limit is {MAX_PATTERNS}: remove some, or join them with |",
        )
    allowance = Allowance()
    trees: list[Tree] = []
    for index, pattern in enumerate(patterns):
        try:
            tree = parse(pattern, allowance)
            _check(tree, room=MAX_SIZE - sum(earlier.size for earlier in trees))
        except StopPatternError as refusal:
            raise invalid(f"stopping.stop_patterns[{index}]", f" {excerpt(pattern)} {refusal}") from None
        trees.append(tree)
    builder = _ProgramBuilder()
    entries = builder.readers_from([builder.add(tree, MATCH) for tree in trees])
    return Patterns(tuple(builder.onward), tuple(builder.aside), entries, *builder.bands())


def _check(tree: Tree, room: int) -> None:
    if tree.matches_empty:
        raise StopPatternError(
            "can match the empty string, so it would stop at once: require a character, as with + for *"
        )
    if tree is NEVER:
        raise StopPatternError("can never match, as it requires a class that no text is in: correct the class")
    if tree.size > room:
        raise StopPatternError(
            f"takes the patterns past a size of {MAX_SIZE} characters, classes and branches, with repeats written out: "
            "lower the repeat counts, use * or +, or remove a pattern"
        )


class _ProgramBuilder:
    """Turns trees into nodes from back to front, so that each node's successor exists before the node does."""

    def __init__(self) -> None:
        self.onward = [MATCH]
        self.aside: list[int | None] = [None]
        self._readers: defaultdict[Ranges, int] = defaultdict(int)

    def add(self, tree: Tree, then: int) -> int:
        """Add nodes that match `tree` and lead to `then`. Returns the first."""
        match tree:
            case OneOf():
                first = self._node(then)
                self._readers[tree.ranges] |= 1 << first
            case Chain():
                first = then
                for part in reversed(tree.parts):
                    first = self.add(part, first)
            case Choice():
                first = self.add(tree.branches[0], then)
                for branch in tree.branches[1:]:
                    first = self._node(self.add(branch, then), aside=first)
            case Repeat():
                first = self._repeat(tree, then)
            case _:
                assert_never(tree)
        return first

    def _repeat(self, tree: Repeat, then: int) -> int:
        first, copies = then, tree.least
        if tree.most is None:
            loop = self._node(then, aside=then)
            self.onward[loop] = self.add(tree.body, loop)
            first, copies = (self.onward[loop], copies - 1) if copies else (loop, 0)
        else:
            for _ in range(tree.most - tree.least):
                first = self._node(self.add(tree.body, first), aside=then)
        for _ in range(copies):
            first = self.add(tree.body, first)
        return first

    def _node(self, onward: int, aside: int | None = None) -> int:
        self.onward.append(onward)
        self.aside.append(aside)
        return len(self.onward) - 1

    def readers_from(self, nodes: list[int]) -> Threads:
        """The readers that can be reached from `nodes` without reading a character."""
        seen: set[int] = set()
        pending = list(nodes)
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                if (other := self.aside[node]) is not None:
                    pending += self.onward[node], other
        return tuple(node for node in sorted(seen) if self.aside[node] is None)

    def bands(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The cuts, and the takers of each band: a reader's bit flips at both ends of each of its ranges."""
        flips: defaultdict[int, int] = defaultdict(int)
        for ranges, readers in self._readers.items():
            for low, high in ranges:
                flips[low] ^= readers
                flips[high + 1] ^= readers
        cuts = sorted(flips)
        takers = [0]
        distinct: dict[int, int] = {}  # Most bands repeat another's takers, and can share that integer.
        for cut in cuts:
            readers = takers[-1] ^ flips[cut]
            takers.append(distinct.setdefault(readers, readers))
        return tuple(cuts), tuple(takers)
