"""Many stop strings in one Aho-Corasick automaton: one look-up a character, however many there are.

A state is the longest tail of the text that is a prefix of some stop string. States are numbered along the sorted
strings, so a state's first transition leads to the next number. Its character is stored in the *spine*, and only other
transitions need a table. For `he`, `hers` and `his`:

    state   0    1    2    3    4    5    6
    prefix       h    he   her  hers hi   his
    spine   -    e    r    s    -    s    -       starts: h -> 1      forks: i -> {1: 5}

A state takes about 14 bytes. Its failure link is computed when a text first reaches it, since most are never reached.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable

# Marks a state with no transition in the spine. Decoded text never contains a surrogate.
_NO_WAY = "\ud800"
_UNKNOWN = -1
_NO_FORKS: dict[int, int] = {}


class Automaton:
    """The automaton of a set of strings, which any number of scanners and threads may share.

    Links are filled in lazily, without a lock. Any thread that links a state writes the same values, and writes `match`
    last, which marks the state as linked.
    """

    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = sorted(set(strings))
        self.longest, self.characters = max(map(len, self.strings), default=0), sum(map(len, self.strings))
        self.held_bytes = automaton_bytes(len(self.strings), self.characters)
        self.starts: dict[str, int] = {}
        # By character, and then by the state that it leaves.
        self.forks: dict[str, dict[int, int]] = {}
        spine, ends, leaves = self._lay_out()
        self.spine, size = spine, len(spine)
        self.fallback, self._depth = array("i", [0]) * size, array("h", [0]) * size
        # By state: the length of the longest string that ends there, and of the longest tail that may yet
        # become a match, which is the text to hold.
        self.match, self.open = array("h", [_UNKNOWN]) * size, array("h", [0]) * size
        self.match[0] = 0
        # 1 where a string ends, and 2 if no other goes on from there.
        self._ends = bytearray(size)
        for state in ends:
            self._ends[state] = 1
        for state in leaves:
            self._ends[state] = 2

    def link(self, parent: int, character: str, state: int) -> None:
        """Compute the failure links of `state`, reached by `character` from a linked `parent`, and of its fallbacks."""
        spine, fallback, forks = self.spine, self.fallback, self.forks.get(character, _NO_FORKS)
        unlinked = []
        while self.match[state] == _UNKNOWN:
            unlinked.append((state, self._depth[parent] + 1))
            state = 0
            while parent and not state:
                if parent := fallback[parent]:
                    state = parent + 1 if spine[parent] == character else forks.get(parent, 0)
                else:
                    state = self.starts.get(character, 0)
        for longer, depth in reversed(unlinked):
            fallback[longer], self._depth[longer] = state, depth
            self.open[longer] = self.open[state] if self._ends[longer] == 2 else depth
            self.match[longer] = depth if self._ends[longer] else self.match[state]
            state = longer

    def _lay_out(self) -> tuple[str, list[int], list[int]]:
        """The spine, the states at which strings end, and those of them from which none goes on."""
        parts: list[str] = []
        ends, leaves, last, previous = [], [], 0, ""
        # The runs of states that spell the previous string: the depth at which each begins, and its first state.
        runs: list[tuple[int, int]] = []
        for string in self.strings:
            shared = _shared_length(previous, string)
            while runs and runs[-1][0] > shared:
                runs.pop()
            if shared and shared == len(previous):
                parts.append(string[shared:])
            else:
                if shared:
                    depth, first = runs[-1]
                    self.forks.setdefault(string[shared], {})[first + shared - depth] = last + 1
                else:
                    self.starts[string[0]] = last + 1
                parts += _NO_WAY, string[shared + 1 :]
                leaves.append(last)
                runs.append((shared + 1, last + 1))
            last, previous = last + len(string) - shared, string
            ends.append(last)
        return "".join(parts) + _NO_WAY, ends, [*leaves, last]


class StringScanner:
    """Finds the match that ends first, and of those that end together the longest."""

    __slots__ = ("_fed", "_state", "_tables", "automaton", "held")

    def __init__(self, automaton: Automaton) -> None:
        self.automaton = automaton
        self._tables = automaton.spine, automaton.starts, automaton.forks, automaton.fallback, automaton.match
        self.reset()

    def reset(self) -> None:
        """Forget all that was fed."""
        self._state = self._fed = self.held = 0

    def feed(self, text: str, may_stop: bool) -> tuple[int, int] | None:
        """The start and end of a match that ends in `text`, counted from the first character ever fed."""
        spine, starts, forks, fallback, match = self._tables
        state, end = self._state, self._fed
        for character in text:
            end += 1
            parent = state
            while parent:
                if spine[parent] == character:
                    state = parent + 1
                    break
                if character in forks and parent in forks[character]:
                    state = forks[character][parent]
                    break
                parent = fallback[parent]
            else:
                if character not in starts:
                    state = 0
                    continue
                state = starts[character]
            if match[state]:
                if match[state] == _UNKNOWN:
                    self.automaton.link(parent, character, state)
                if match[state] and may_stop:
                    return end - match[state], end
        self._state, self._fed, self.held = state, end, state and self.automaton.open[state]
        return None


def automaton_bytes(strings: int, characters: int) -> int:
    """An upper bound on an automaton's memory, with its strings. At worst each forks on a different character."""
    return 1500 + 450 * strings + 17 * characters


def _shared_length(one: str, other: str) -> int:
    length = 0
    for mine, theirs in zip(one, other, strict=False):
        if mine != theirs:
            break
        length += 1
    return length
