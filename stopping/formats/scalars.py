"""Read strings, numbers and literals a byte at a time, and find the shortest way to end each from any byte.

A *scan* is the state of a partly read scalar. `step` returns None for a byte after which the scalar has no valid
ending. `avoid` holds the bytes that have no token of their own, which an ending uses only if it must.
"""

from __future__ import annotations

import string
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import ClassVar

from stopping.formats.automaton import FAR, START, Automaton
from stopping.formats.spelling import SHORT_ESCAPES, finish, readings, spell
from stopping.regex.characters import ALL_CHARACTERS, Ranges, intersect, union

# The automaton's state, the characters read, and the bytes of a character that is not yet whole.
Scan = tuple[int, int, bytes]

_UNOPENED, _CLOSED = -1, -2
_QUOTE, _BACKSLASH = b'"\\'
# A run of one letter takes few tokens. Digits come before the other letters so that 100 is not written as 1e2.
_FILLER_CODES = ("a" + string.digits + string.ascii_letters[1:] + "_-. " + string.punctuation + "\n\t").encode()


def cost(text: bytes, avoid: bytes) -> tuple[bool, int]:
    """A sort key for texts: those without a byte to `avoid` come first, and then the shorter."""
    return len(text.translate(None, avoid)) < len(text), len(text)


@dataclass(frozen=True, eq=False)
class Literals:
    """One of a sorted list of spellings."""

    words: tuple[bytes, ...]
    start: ClassVar[Scan] = (0, 0, b"")

    def step(self, scan: Scan, byte: int) -> Scan | None:
        begun = scan[2] + bytes((byte,))
        first = bisect_left(self.words, begun, scan[0])
        return (first, 0, begun) if first < len(self.words) and self.words[first].startswith(begun) else None

    def accepts(self, scan: Scan) -> bool:
        return self.words[scan[0]] == scan[2]

    def ending(self, scan: Scan, avoid: bytes) -> bytes:
        words, begun = self._words(scan), scan[2]
        endings = (word[len(begun) :] for word in words)
        return next((ending for ending in endings if not cost(ending, avoid)[0]), words[0][len(begun) :])

    def choices(self, scan: Scan) -> Iterator[bytes]:
        """Ways to go on, the shortest first."""
        return (word[len(scan[2]) :] for word in self._words(scan) if word != scan[2])

    def _words(self, scan: Scan) -> list[bytes]:
        first, _, begun = scan
        return sorted(self.words[first : bisect_left(self.words, begun + b"\xff", first)], key=len)


@dataclass(frozen=True, eq=False)
class Text:
    """A text of `least` to `most` characters that matches `regex`: a JSON string, or bare if `escapable` is None."""

    regex: int
    automaton: Automaton
    escapable: Ranges | None = None
    least: int = 0
    most: int = FAR - 1

    @property
    def start(self) -> Scan:
        return (START if self.escapable is None else _UNOPENED), 0, b""

    @property
    def possible(self) -> bool:
        return self._left(START, 0) < FAR

    def step(self, scan: Scan, byte: int) -> Scan | None:
        state, count, begun = scan
        if state < 0:
            return (START, 0, b"") if state == _UNOPENED and byte == _QUOTE else None
        if byte == _QUOTE and not begun and self.escapable is not None:
            return (_CLOSED, 0, b"") if self._left(state, count) == 0 else None
        if begun or not 0x20 <= byte < 0x80 or byte == _BACKSLASH:
            begun += bytes((byte,))
            ranges, whole = readings(begun, self.escapable)
            if not (whole and ranges):
                return (state, count, begun) if self._ways(state, count, ranges) else None
            byte = ranges[0][0]
        state = self.automaton.moves[state][self.automaton.class_of(byte)]
        return (state, count + 1, b"") if self._left(state, count + 1) < FAR else None

    def accepts(self, scan: Scan) -> bool:
        state, count, begun = scan
        return state == _CLOSED if self.escapable is not None else not begun and self._left(state, count) == 0

    def ending(self, scan: Scan, avoid: bytes) -> bytes:
        state, count, begun = scan
        quoted, head = self.escapable is not None, b""
        if state == _CLOSED:
            return b""
        if state == _UNOPENED:
            state, head = START, b'"'
        if begun:
            options: list[tuple[bool, int, int, bytes, int]] = []
            for target, ranges in self._ways(state, count, readings(begun, self.escapable)[0]):
                for code in _samples(ranges):
                    avoided, length = cost(rest := finish(begun, code, quoted), avoid)
                    options.append((avoided, length + self._left(target, count + 1), len(options), rest, target))
            *_, head, state = min(options)
            count += 1
        return head + self._fill(state, count, avoid) + b'"' * quoted

    def choices(self, scan: Scan) -> Iterator[bytes]:
        """Ways to go on by one character, the best to write first. There may be a million."""
        state, count, begun = scan
        quoted = self.escapable is not None
        if quoted and not begun:
            yield b'"'
        if state < 0:
            return
        ways = self._ways(state, count, readings(begun, self.escapable)[0] if begun else ALL_CHARACTERS)
        ranges = union(run for _, shared in ways for run in shared)
        plain = [code for code in _FILLER_CODES if intersect(ranges, ((code, code),))]
        others = (code for low, high in reversed(ranges) for code in range(low, high + 1) if code not in plain)
        for code in chain(plain, others):
            # Outside a string this is a number, whose exponents would mostly spell the same values again.
            if quoted or code not in b"eE":
                yield finish(begun, code, quoted) if begun else spell(code, quoted)

    def _left(self, state: int, count: int) -> int:
        left = self.automaton.distances[max(self.least - count, 0) * len(self.automaton.moves) + state]
        return left if count + left <= self.most else FAR

    def _ways(self, state: int, count: int, ranges: Ranges) -> list[tuple[int, Ranges]]:
        """The live states that one of the characters `ranges` leads to, each with the characters that do."""
        return [
            (target, shared)
            for target, members in zip(self.automaton.moves[state], self.automaton.classes, strict=True)
            if self._left(target, count + 1) < FAR and (shared := intersect(members, ranges))
        ]

    def _fill(self, state: int, count: int, avoid: bytes) -> bytes:
        left = self._left(state, count)
        if not left:
            return b""
        fillers = _fillers(self.automaton, self.escapable is not None, avoid)
        moves, distances, states = self.automaton.moves, self.automaton.distances, len(self.automaton.moves)
        text = bytearray()
        while left:
            count, left = count + 1, left - 1
            row, layer = moves[state], max(self.least - count, 0) * states
            for number, filler in fillers:
                if distances[layer + row[number]] == left:
                    if row[number] == state and distances[state] == 0:
                        return bytes(text) + filler * (left + 1)
                    state = row[number]
                    text += filler
                    break
        return bytes(text)


Scalar = Literals | Text


def _samples(ranges: Ranges) -> list[int]:
    """A few of the characters, the best to write first. Many stores reject a NUL, so that comes last."""
    plain = [code for code in _FILLER_CODES if code >= ranges[0][0] and intersect(ranges, ((code, code),))]
    edges = [code for low, high in ranges[:8] for code in (low, min(low + 1, high), high)]
    escapes = [code for code in SHORT_ESCAPES if intersect(ranges, ((code, code),))]
    return plain[:2] + escapes + sorted(edges, key=lambda code: code == 0)


@lru_cache(maxsize=1024)
def _fillers(automaton: Automaton, quoted: bool, avoid: bytes) -> list[tuple[int, bytes]]:
    """Each class with the spelling of its best character, the best class first."""
    codes = [*_FILLER_CODES, *(code for members in automaton.classes[1:] for code in _samples(members))]
    best: dict[int, bytes] = {}
    for code, spelling in sorted(((c, spell(c, quoted)) for c in codes), key=lambda pair: cost(pair[1], avoid)):
        best.setdefault(automaton.class_of(code), spelling)
    return list(best.items())
