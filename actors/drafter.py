"""Speculative decoding by prompt lookup: if the last few tokens occurred before, draft what followed them then.

A draft never changes the output. The engine samples each position as it would have anyway, and a correct draft only
lets it do several positions in one step.
"""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterable, Sequence

# A match of this length drafts one token, and each further matched token drafts one more.
SHORTEST_MATCH = 3
# Only this many of a prompt's last tokens are matched, since no step has room for a longer draft.
PROMPT_TAIL = 32
_WIDTH = array("I").itemsize


class Drafter:
    """One request's prompt and output, and the earlier place in them that the output is repeating."""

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
        """Up to `most` tokens that are likely to come next. Empty if there is no match."""
        count, period = min(most, self._matched - SHORTEST_MATCH + 1), len(self._bytes) // _WIDTH - self._source
        return tuple(self._token(self._source + index % period) for index in range(count))

    def _token(self, index: int) -> int:
        return int.from_bytes(self._bytes[index * _WIDTH : (index + 1) * _WIDTH], sys.byteorder)

    def _latest_match(self) -> int:
        """Where the latest earlier copy of the last tokens ends, or 0. A match that is not on a token boundary is 0."""
        known = self._bytes
        found = known.rfind(known[-SHORTEST_MATCH * _WIDTH :], 0, len(known) - _WIDTH)
        return 0 if found < 0 or found % _WIDTH else found // _WIDTH + SHORTEST_MATCH
