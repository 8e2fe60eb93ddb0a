"""Incremental token counts for the repetition, presence and frequency penalties."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Changes(NamedTuple):
    # If this is not None, discard all earlier counts and start from this prompt.
    prompt: Sequence[int] | None
    # Output tokens to uncount, and to count.
    removed: Sequence[int]
    added: Sequence[int]


class Tally:
    """One request's counts. Call `take_back` after replacing tokens. Only one sampler may call `changes` or `count`."""

    __slots__ = ("_counted", "_said", "_seen", "_valid")

    def __init__(self) -> None:
        # The output as it was last counted, and how many tokens, the prompt's included, are unchanged since.
        self._counted: list[int] = []
        self._valid = -1
        self._seen = self._said = _NO_COUNTS

    def take_back(self, position: int) -> None:
        """The tokens from `position` on may have changed. With -1, everything is counted afresh."""
        if position < self._valid:
            self._valid = position

    def changes(self, tokens: Sequence[int], length: int, prompt_length: int) -> Changes:
        """The changes from the tokens of the previous call to `tokens[:length]`."""
        kept, prompt = min(self._valid, length) - prompt_length, None
        if kept < 0:
            kept, prompt, self._counted = 0, tokens[: min(length, prompt_length)], []
        removed, added = self._counted[kept:], tokens[prompt_length + kept : length]
        self._counted[kept:], self._valid = added, length
        return Changes(prompt, removed, added)

    def count(self, tokens: Sequence[int], length: int, prompt_length: int) -> tuple[Counts, Counts]:
        """The counts of all of `tokens[:length]`, and those of only the output among them."""
        prompt, removed, added = self.changes(tokens, length, prompt_length)
        if prompt is not None:
            self._seen, self._said = Counts(prompt), Counts(())
        for counts in (self._seen, self._said):
            for token in added:
                counts.add(token)
            for token in removed:
                counts.remove(token)
        return self._seen, self._said


class Counts:
    """A counter of tokens, kept in unordered arrays so that NumPy can read it without a Python loop."""

    def __init__(self, tokens: Sequence[int]) -> None:
        counter = Counter(tokens)
        self._tokens, self._times = array("q", counter), array("q", counter.values())
        self._places = {token: place for place, token in enumerate(counter)}

    def tokens(self) -> NDArray[np.int64]:
        return np.array(self._tokens, np.int64)

    def times(self) -> NDArray[np.int64]:
        return np.array(self._times, np.int64)

    def add(self, token: int) -> None:
        place = self._places.setdefault(token, len(self._tokens))
        if place == len(self._tokens):
            self._tokens.append(token)
            self._times.append(0)
        self._times[place] += 1

    def remove(self, token: int) -> None:
        place = self._places[token]
        self._times[place] -= 1
        if not self._times[place]:
            last = self._tokens[-1]
            self._tokens[place], self._times[place], self._places[last] = last, self._times[-1], place
            del self._tokens[-1], self._times[-1], self._places[token]


_NO_COUNTS = Counts(())
