"""Speculation by prompt lookup: where the last few tokens have come before, guess that the same ones follow.

A guess changes no output. The engine samples each position as it would have anyway, and a draft only lets it do several
positions in one step.
"""

from __future__ import annotations

from collections.abc import Iterable

# A match must be this long to be worth a guess, and each further token of it earns one more.
SHORTEST_MATCH = 3


class Drafter:
    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens: list[int] = []
        # For each run of SHORTEST_MATCH tokens, where its latest occurrence ends.
        self._ends: dict[tuple[int, ...], int] = {}
        # The end of the earlier text that the last tokens repeat, and how many of them do.
        self._source = self._matched = 0
        self.extend(tokens)

    def extend(self, tokens: Iterable[int]) -> None:
        known = self._tokens
        for token in tokens:
            follows = self._matched and known[self._source] == token
            known.append(token)
            key = tuple(known[-SHORTEST_MATCH:])
            if follows:
                self._source, self._matched = self._source + 1, self._matched + 1
            else:
                self._source = self._ends.get(key, 0)
                self._matched = SHORTEST_MATCH if self._source else 0
            self._ends[key] = len(known)

    def draft(self, most: int) -> tuple[int, ...]:
        count, period = min(most, self._matched - SHORTEST_MATCH + 1), len(self._tokens) - self._source
        return tuple(self._tokens[self._source + index % period] for index in range(count))
