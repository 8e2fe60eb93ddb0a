"""Parse tool calls one symbol at a time, and translate their arguments into JSON.

Markup can be ambiguous until more text comes: a line break may be part of a value, or the start of its close marker. So
every possible parse is kept as a `Thread`, in order of preference, until one reaches a `Mark`. States are immutable, so
`masks` can try many continuations from one state.
"""

from __future__ import annotations

import enum
import json
import threading
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from stopping.formats.limits import MAX_NESTING
from stopping.formats.planner import planner_for
from stopping.formats.states import Done, InContainer, InKey, InScalar
from stopping.sharing import Shared
from stopping.text.vocabulary import Vocabulary
from stopping.tools.definitions import Tools
from stopping.tools.patterns import Copy, Do, Mark, Read, Say
from stopping.tools.program import END, ESCAPED, FIRST_SPECIAL, FreeText, Node, Program, Step, escape, program_for
from stopping.tools.schemas import CompiledTool, any_arguments, compile_tools
from stopping.tools.syntaxes import syntax_named, write_calls

# The JSON so far is kept in two parts, so that adding a byte copies only the short one.
_RECENT_BYTES, _KEPT_BYTES = 4096, 256
# How many name prefixes a reader caches the next bytes for, and the memory that one entry takes.
_KEPT_STARTS, _BYTES_A_START = 1024, 512
# Several times as fast as `_replace`, which would be most of a byte's cost.
_new = tuple.__new__


class Mode(enum.Enum):
    # The text is an answer unless it turns out to be a call, which may begin anywhere, or only before any other text.
    ANYWHERE = enum.auto()
    AT_START = enum.auto()
    # The text must become a call, or is in a section of calls.
    BOUND = enum.auto()


class Arguments:
    """The schema rules and the walker that validate one tool's arguments."""

    def __init__(self, tool: CompiledTool) -> None:
        self.tool, self.rules = tool, tool.enforced or any_arguments()

    @cached_property
    def walker(self) -> Any:
        return planner_for(self.rules.layout, b"")


class Thread(NamedTuple):
    """One possible parse of the text so far."""

    node: Node
    # How many characters it has read while they could still be prose.
    age: int = 0
    owes_call: bool = False
    name: bytes = b""
    arguments: Arguments | None = None
    # The walker's state, and the JSON so far in two parts.
    place: Any = None
    earlier: bytes = b""
    recent: bytes = b""

    @property
    def json(self) -> bytes:
        return self.earlier + self.recent


class State(NamedTuple):
    mode: Mode
    threads: tuple[Thread, ...] = ()
    # The marks that the last symbol reached, and the name and arguments of any call that it closed.
    marks: tuple[Mark, ...] = ()
    call: tuple[str, str] | None = None

    @property
    def held(self) -> int:
        """How many of the last characters could still become a call."""
        return max((thread.age for thread in self.threads), default=0)


class Reader:
    """The parser for one syntax and one set of callable tools. Requests and threads may share it."""

    def __init__(self, program: Program, vocabulary: Vocabulary, tools: tuple[CompiledTool, ...]) -> None:
        self.program, self.vocabulary = program, vocabulary
        # Stands for this reader in a cache, without keeping its schemas alive.
        self.identity = object()
        self.tools = {tool.name.encode(): Arguments(tool) for tool in tools}
        self._unnamed = Arguments(CompiledTool(""))
        self._bytes_after = lru_cache(maxsize=_KEPT_STARTS)(partial(_continuations, sorted(self.tools)))
        self.held_bytes = sum(tool.held_bytes for tool in tools) + _KEPT_STARTS * _BYTES_A_START
        # Arguments written before the tool's name are not checked against a schema, so that order is allowed only if no
        # schema is enforced.
        self._name_may_follow = not any(tool.enforced for tool in tools)
        self._shortest_call: int | None = None
        self._lock = threading.Lock()

    def shortest_call(self, syntax: str) -> int:
        """The fewest tokens that make a call, with its usual white space. `syntax` is that of the program."""
        with self._lock:
            if self._shortest_call is None:
                tools = (each.tool for each in self.tools.values())
                calls = ((tool.name, json.loads(tool.enforced.shortest) if tool.enforced else {}) for tool in tools)
                text = min((write_calls(syntax, [call]) for call in calls), key=len)
                plain = [part.encode() for part in self.vocabulary.special_spelling.split(text)]
                self._shortest_call = len(plain) - 1 + sum(len(self.vocabulary.spell(part) or part) for part in plain)
            return self._shortest_call

    def before_text(self, mode: Mode, owes_call: bool = False, may_trace: bool = False) -> State:
        nodes = [self.program.before_text, *[self.program.trace] * may_trace]
        return State(mode, tuple(Thread(node, owes_call=owes_call) for node in nodes))

    def advance(self, state: State, symbols: Iterable[int]) -> State | None:
        for symbol in symbols:
            if (following := self.step(state, symbol)) is None:
                return None
            state = following
        return state

    def step(self, state: State, symbol: int) -> State | None:
        """The state after `symbol`, or None if it breaks a call. After a section of calls, the mode is `ANYWHERE`."""
        mode, threads = state.mode, state.threads
        if mode is Mode.ANYWHERE and symbol in self.program.first_symbols:
            threads += (Thread(self.program.in_text),)
        width = 0 if mode is Mode.BOUND else self._width(symbol)
        moved: dict[Node, Thread] = {}
        for thread in threads:
            for steps, node in thread.node.readings:
                if (node.symbols is None or symbol in node.symbols) and node.next[0] not in moved:
                    ready = self.take(steps, thread) if steps else thread
                    if ready and (after := self._read(ready, node, symbol, alone=not moved)):
                        moved[node.next[0]] = _new(Thread, (node.next[0], thread.age + width, *after[2:]))
        if moved:
            return self._settle(mode, tuple(moved.values()))
        if mode is Mode.BOUND:
            return None
        # A special token outside the syntax is hidden, so it does not count as text before a call.
        is_unseen = (
            mode is Mode.AT_START and symbol >= FIRST_SPECIAL and symbol - FIRST_SPECIAL not in self.program.specials
        )
        return State(mode, tuple(t._replace(age=t.age + width) for t in state.threads) if is_unseen else ())

    def take(self, steps: Sequence[Step], thread: Thread) -> Thread | None:
        for step in steps:
            if (following := self._take(step, thread)) is None:
                return None
            thread = following
        return thread

    def name_bytes(self, thread: Thread) -> frozenset[int]:
        """The bytes that can continue the tool's name."""
        return self._bytes_after(thread.name)

    def can_close(self, state: State) -> bool:
        """Whether the call can still be completed. Under `uniqueItems` and a few others, a valid prefix may not be."""
        return not state.threads or any(
            not (each := thread.arguments)
            or not each.rules.layout.has_dead_ends
            or each.walker.closing(thread.place) is not None
            for thread in state.threads
        )

    def _width(self, symbol: int) -> int:
        if symbol >= FIRST_SPECIAL:
            return len(self.vocabulary.texts[symbol - FIRST_SPECIAL] or "")
        return symbol != END and symbol & 0xC0 != 0x80

    def _settle(self, mode: Mode, threads: tuple[Thread, ...]) -> State:
        marks: tuple[Mark, ...] = ()
        call = None
        while reached := self._first_mark(threads):
            mark, thread = reached
            marks += (mark,)
            if mark is Mark.OVER:
                return self.before_text(Mode.ANYWHERE)._replace(marks=marks, call=call)
            if mark is Mark.TRACE_OPENED:
                return State(Mode.AT_START, (), marks)
            if mark is Mark.CLOSED:
                call, thread = (thread.name.decode(), thread.json.decode()), Thread(thread.node)
            mode, threads = Mode.BOUND, (thread,)
        return State(mode, threads, marks, call)

    def _first_mark(self, threads: tuple[Thread, ...]) -> tuple[Mark, Thread] | None:
        for index, thread in enumerate(threads):
            for steps, node in thread.node.marks:
                if isinstance(node.part, Mark) and (ready := self.take(steps, thread)):
                    # Within the quotes of a value that is JSON so far, a marker is text.
                    if any(map(_is_quoting, threads[:index])):
                        return None
                    return node.part, ready._replace(node=node.next[0])
        return None

    def _take(self, step: Step, thread: Thread) -> Thread | None:
        arguments, place = thread.arguments, thread.place
        if step is Do.END_NAME:
            holds = thread.name in self.tools
        elif step is Do.MAY_SKIP:
            holds = not thread.owes_call
        elif step is Do.BEGIN:
            arguments = self.tools[thread.name] if thread.name else self._unnamed
            holds = bool(thread.name or self._name_may_follow)
            thread = thread._replace(arguments=arguments, place=arguments.walker.start)
        elif isinstance(step, Say):
            return _say(thread, step.json.encode())
        elif step is Do.MEMBER:
            return _say(thread, b', "' if place.contents.written else b'"')
        elif step is Do.UNENFORCED:
            holds = not (arguments and arguments.tool.enforced)
        elif step is Do.AWAITED:
            name = place.slot.name
            holds = arguments is not None and name in arguments.tool.types and name not in place.slot.before.seen
        elif step is Do.AT_KEY:
            holds = isinstance(place, InKey)
        elif step is Do.AFTER_ARGUMENTS:
            holds = isinstance(place, Done)
        elif step is Do.AFTER_VALUE:
            # Only the byte after it says that a number has ended.
            ended = arguments.walker.step(place, ord(" ")) if arguments and isinstance(place, InScalar) else place
            holds = isinstance(ended, InContainer) and not ended.slot.depth
            thread = thread._replace(place=ended) if holds else thread
        else:
            holds = arguments is not None and (step.name in arguments.tool.types_of(place.slot.name)) == step.allowed
        return thread if holds else None

    def _read(self, thread: Thread, node: Node, symbol: int, alone: bool) -> Thread | None:
        part = node.part
        if part is None:
            return thread
        if part is Read.NAME:
            fits = symbol in self.name_bytes(thread)
            return thread._replace(name=thread.name + bytes((symbol,))) if fits else None
        if symbol == END:
            return None
        spelled = self.vocabulary.pieces[symbol - FIRST_SPECIAL] if symbol > END else None
        if isinstance(part, FreeText):
            after = None if symbol in part.stops else _say(thread, escape(spelled) if spelled else ESCAPED[symbol])
            if after is None or after.recent.endswith(part.until):
                return None
            return None if alone and part.nearly_closed and after.recent.endswith(part.nearly_closed) else after
        if spelled is not None:
            return _say(thread, escape(spelled)) if spelled and is_in_string(thread) else None
        after = _say(thread, bytes((symbol,)))
        is_inner = part is Read.JSON_VALUE or (isinstance(part, Copy) and part.inner)
        return None if after is None or (is_inner and _has_left_value(after.place)) else after


def is_in_string(thread: Thread) -> bool:
    """Whether the JSON is in a string that could go on with a marker's spelling."""
    return any(_say(thread, start) for start in (b"<|", b"[T")) and _say(thread, b"\\/") is not None


def _say(thread: Thread, data: bytes) -> Thread | None:
    assert thread.arguments, "a pattern writes JSON only after Do.BEGIN"
    walker = thread.arguments.walker
    place = walker.advance(thread.place, data)
    if place is None or (place.slot.depth >= MAX_NESTING and walker.depth(place) > MAX_NESTING):
        return None
    earlier, recent = thread.earlier, thread.recent + data
    if len(recent) > _RECENT_BYTES:
        earlier, recent = earlier + recent[:-_KEPT_BYTES], recent[-_KEPT_BYTES:]
    return _new(Thread, (*thread[:5], place, earlier, recent))


def _is_quoting(thread: Thread) -> bool:
    return any(way.node.part is Read.JSON_VALUE for way in thread.node.readings if not way.steps) and is_in_string(
        thread
    )


def _has_left_value(place: Any) -> bool:
    return isinstance(place, Done) or (isinstance(place, InContainer) and place.after_comma and not place.slot.depth)


def _continuations(names: list[bytes], start: bytes) -> frozenset[int]:
    """The bytes that follow `start` in any of the sorted names."""
    found, index = [], bisect_right(names, start)
    while index < len(names) and names[index].startswith(start):
        found.append(names[index][len(start)])
        # No name holds the byte 0xFF.
        index = bisect_right(names, names[index][: len(start) + 1] + b"\xff", index)
    return frozenset(found)


# An agent sends the same tools at every turn, and the masks that have been found for them stay with their reader.
_READERS: Shared[Reader] = Shared(lambda reader: reader.held_bytes, 32 << 20)
_BYTES = Vocabulary(bytes((value,)) for value in range(256))


def reader_for(program: Program, vocabulary: Vocabulary, tools: tuple[CompiledTool, ...]) -> Reader:
    return _READERS.get((program, vocabulary, tools), lambda: Reader(program, vocabulary, tools))


def read_calls(syntax: str, text: str, tools: Tools) -> list[tuple[str, str]]:
    """The names and arguments of the calls in `text`, up to the first point where a call is invalid."""
    reader = Reader(program_for(syntax_named(syntax), _BYTES, "", ""), _BYTES, compile_tools(tools))
    state, calls = reader.before_text(Mode.ANYWHERE), []
    for symbol in (*text.encode(), END):
        if (following := reader.step(state, symbol)) is None:
            break
        state = following
        calls += [state.call] if state.call else []
    return calls
