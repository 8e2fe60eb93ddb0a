"""Compile a syntax's pattern into a graph over one vocabulary's symbols.

A *symbol* is a byte, the end of the turn, or a special token. So a marker that is a special token is read only as that
token, and its spelling in ordinary tokens stays text.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from stopping.text.vocabulary import Vocabulary
from stopping.tools.patterns import (
    SPACE,
    Arguments,
    Copy,
    Do,
    Either,
    IfType,
    Mark,
    Part,
    Read,
    Repeat,
    Say,
    Space,
    Text,
    Word,
    either,
    maybe,
)
from stopping.tools.syntaxes import Syntax

END, FIRST_SPECIAL = 256, 257
# Each is bounded, or a model could spend its whole budget there.
LONGEST_SPACE, LONGEST_WORD = 32, 64
# Each byte as it is within a JSON string.
ESCAPED = tuple(json.dumps(chr(b))[1:-1].encode() if b < 0x7F else bytes((b,)) for b in range(256))

Step = Do | Say | IfType
_BLANK = Space(characters=" \t\r\n")


class FreeText(NamedTuple):
    """A compiled `Text`. `stops` are the symbols that end it, and the other markers are escaped as in its JSON."""

    stops: frozenset[int]
    until: tuple[bytes, ...]
    nearly_closed: bytes


@dataclass(eq=False)
class Node:
    """A node reads one symbol, takes a step or is a mark, and then leads to `next`. Any other node is a fork."""

    part: Step | Mark | Read | Copy | FreeText | None = None
    # What it may read, if that is a fixed set.
    symbols: frozenset[int] | None = None
    next: list[Node] = field(default_factory=list, repr=False)

    @cached_property
    def ways(self) -> tuple[Way, ...]:
        """Each node that reads or is a mark, and can be reached from here without reading, the preferred first."""
        if self.symbols is not None or isinstance(self.part, Mark | Read | FreeText):
            return (Way((), self),)
        own = (self.part,) if isinstance(self.part, Do | Say | IfType) else ()
        return tuple(Way(own + steps, node) for following in self.next for steps, node in following.ways)

    @cached_property
    def readings(self) -> tuple[Way, ...]:
        return tuple(way for way in self.ways if not isinstance(way.node.part, Mark))

    @cached_property
    def marks(self) -> tuple[Way, ...]:
        return tuple(way for way in self.ways if isinstance(way.node.part, Mark))

    @cached_property
    def may_call(self) -> bool:
        """Whether a call can still close from here before the section is over."""
        seen, todo = {self}, [self]
        while todo and todo[-1].part is not Mark.CLOSED:
            new = [node for node in todo.pop().next if node not in seen]
            seen.update(new)
            todo += new
        return bool(todo)


class Way(NamedTuple):
    """A path to a node that reads or is a mark, with the steps to take on the way there."""

    steps: tuple[Step, ...]
    node: Node


class Program:
    """The entry nodes of one syntax's graph. `trace_open` and `turn` are the model's reasoning markers, or empty."""

    def __init__(self, syntax: Syntax, vocabulary: Vocabulary, trace_open: str, turn: str) -> None:
        self._vocabulary = vocabulary
        # The special tokens that are markup.
        self.specials: set[int] = set()
        marked = [syntax.section] if syntax.call else []
        unmarked = [syntax.unmarked.section] if syntax.unmarked else []
        self.in_text = self._build(either(*marked), Node())
        # The entry for use before any text, where leading white space belongs to the call.
        self.before_text = self._build((_BLANK, either(*marked, *unmarked)), Node())
        self.trace = self._build((_BLANK, maybe(turn, SPACE), trace_open.lstrip(), Mark.TRACE_OPENED), Node())
        self.first_symbols = _first_symbols(self.in_text)
        # The symbols that can begin a call, including a call that has no marker.
        self.starts = _first_symbols(self.before_text) - frozenset(_BLANK.characters.encode())

    def _build(self, part: Part, then: Node) -> Node:
        match part:
            case str():
                for symbol in reversed(symbols := self._symbols(part)):
                    then = Node(None, frozenset((symbol,)), [then])
                self.specials.update(symbol - FIRST_SPECIAL for symbol in symbols if symbol >= FIRST_SPECIAL)
            case tuple():
                for inner in reversed(part):
                    then = self._build(inner, then)
            case Either(options):
                then = Node(next=[self._build(option, then) for option in options])
            case Arguments(inner):
                then = self._build(inner, then)
            case Repeat(inner):
                then = Node(next=[then])
                then.next.append(self._build(inner, then))
            case Space(_, characters):
                then = _up_to(LONGEST_SPACE, frozenset(characters.encode()), then)
            case Word(characters):
                letters = frozenset(characters.encode())
                then = Node(None, letters, [_up_to(LONGEST_WORD - 1, letters, then)])
            case Copy(characters):
                then = Node(part, frozenset(characters.encode()), [then])
            case Read.END_TOKEN:
                then = Node(None, frozenset((END,)), [then])
            case Text(once=True):
                then = Node(self._free_text(part), next=[then])
            case Read() | Text():
                then = Node(next=[then])
                then.next.append(Node(self._free_text(part) if isinstance(part, Text) else part, next=[then]))
            case _:
                then = Node(part, next=[then])
        return then

    def _symbols(self, text: str) -> list[int]:
        return symbols_of(text, self._vocabulary)

    def _free_text(self, text: Text) -> FreeText:
        spelled = {marker: self._symbols(marker) for marker in text.until}
        stops = {m: symbols[0] for m, symbols in spelled.items() if len(symbols) == 1 or symbols[0] >= FIRST_SPECIAL}
        until = tuple(escape(marker.encode()) for marker in spelled if marker not in stops)
        return FreeText(frozenset(stops.values()), until, escape(text.close[:-1].encode()) if until else b"")


# A graph takes some milliseconds to build, and never changes.
program_for = lru_cache(maxsize=64)(Program)


def symbols_of(text: str, vocabulary: Vocabulary) -> list[int]:
    """Every spelling of a special token is taken for that token."""
    symbols: list[int] = []
    spelling = vocabulary.special_spelling
    for plain, special in zip(spelling.split(text), [*spelling.findall(text), None], strict=True):
        symbols += plain.encode()
        if special:
            symbols.append(FIRST_SPECIAL + vocabulary.special_by_spelling[special])
    return symbols


def escape(data: bytes) -> bytes:
    return b"".join(map(ESCAPED.__getitem__, data))


def _first_symbols(node: Node) -> frozenset[int]:
    return frozenset(symbol for way in node.readings for symbol in way.node.symbols or ())


def _up_to(most: int, symbols: frozenset[int], then: Node) -> Node:
    node = then
    for _ in range(most):
        node = Node(next=[then, Node(None, symbols, [node])])
    return node
