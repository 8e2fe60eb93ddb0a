"""Speculation by prompt lookup: where the last few tokens have come before, guess that the same ones follow.

A guess changes no output. The engine samples each position as it would have anyway, and a draft only lets it do several
positions in one step.
"""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterable, Sequence

# A match must be this long to be worth a guess, and each further token of it earns one more.
SHORTEST_MATCH = 3
# A match is followed from this far before a prompt's end. No step has rows for a longer guess.
PROMPT_TAIL = 32
_WIDTH = array("I").itemsize


class Drafter:
    def __init__(self, tokens: Sequence[int]) -> None:
        # Searching these bytes costs far less than a step's attention over them. An index would be 40 times the size.
        self._bytes = bytearray(array("I", tokens[:-PROMPT_TAIL]))
        # The end of the earlier text that the last tokens repeat, and how many of them do.
        self._source = self._matched = 0
        self.extend(tokens[-PROMPT_TAIL:])

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            follows = self._matched and self._token(self._source) == token
            self._bytes += token.to_bytes(_WIDTH, sys.byteorder)
            if follows:
                self._source, self._matched = self._source + 1, self._matched + 1
            else:
                self._source = self._latest_match()
                self._matched = SHORTEST_MATCH if self._source else 0

    def draft(self, most: int) -> tuple[int, ...]:
        count, period = min(most, self._matched - SHORTEST_MATCH + 1), len(self._bytes) // _WIDTH - self._source
        return tuple(self._token(self._source + index % period) for index in range(count))

    def _token(self, index: int) -> int:
        return int.from_bytes(self._bytes[index * _WIDTH : (index + 1) * _WIDTH], sys.byteorder)

    def _latest_match(self) -> int:
        """Where the last tokens' latest earlier occurrence ends, or 0. One that straddles tokens is as good as none."""
        known = self._bytes
        found = known.rfind(known[-SHORTEST_MATCH * _WIDTH :], 0, len(known) - _WIDTH)
        return 0 if found < 0 or found % _WIDTH else found // _WIDTH + SHORTEST_MATCH
