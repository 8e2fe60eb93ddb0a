"""All stop strings in one Aho-Corasick automaton: one look-up a character, however many there are.

A state is the longest tail of the text that is a prefix of some stop string.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable


class StringScanner:
    """Finds the match that ends first, and of those that end together the longest."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._next: list[dict[str, int]] = [{}]
        # By state: the length of the longest string that ends there, and of the longest tail that could go on.
        self._match = [0]
        for string in strings:
            self._insert(string)
        self._fallback = [0] * len(self._next)
        self._open = [0] * len(self._next)
        self._link()
        self.reset()

    def reset(self) -> None:
        """Forget all that was fed."""
        self._state = self._fed = self.held = 0

    def feed(self, text: str, may_stop: bool) -> tuple[int, int] | None:
        """The start and end of a match that ends in `text`, counted from the first character ever fed."""
        edges, match, state, end = self._next, self._match, self._state, self._fed
        for character in text:
            end += 1
            while state and character not in edges[state]:
                state = self._fallback[state]
            state = edges[state].get(character, 0)
            if match[state] and may_stop:
                return end - match[state], end
        self._state, self._fed, self.held = state, end, self._open[state]
        return None

    def _insert(self, string: str) -> None:
        state = 0
        for character in string:
            state = self._next[state].setdefault(character, len(self._next))
            if state == len(self._next):
                self._next.append({})
                self._match.append(0)
        self._match[state] = len(string)

    def _link(self) -> None:
        queue = deque((state, 1) for state in self._next[0].values())
        while queue:
            state, depth = queue.popleft()
            fallback = self._fallback[state]
            self._match[state] = self._match[state] or self._match[fallback]
            self._open[state] = depth if self._next[state] else self._open[fallback]
            for character, child in self._next[state].items():
                shorter = fallback
                while shorter and character not in self._next[shorter]:
                    shorter = self._fallback[shorter]
                self._fallback[child] = self._next[shorter].get(character, 0)
                queue.append((child, depth + 1))
