"""Run stop patterns over a stream of text, which is read once and not kept.

This is a lazy DFA. The scanner's state is a list of threads, with the offset at which each began. A character's effect
on the threads does not depend on those offsets, so it is computed once and cached as a *move*, which also says whose
offset each new thread inherits. A full cache is cleared: a miss costs only one pass over the automaton, however long
the text is.
"""

from bisect import bisect_right

from stopping.regex.program import Patterns, Threads

CACHE_WORDS = 100_000
"""Roughly how many machine words one scanner's cache may fill."""
_CACHE_WORDS_PER_NODE = 1000
_WORDS_PER_MOVE = 64
_WORDS_PER_THREAD = 6

_Move = tuple[int, list[int] | None, int | None]
"""The next state, the sources of its threads (None if the offsets stay as they are), and the source of a match."""


def cache_words(patterns: Patterns) -> int:
    """Small patterns get a small cache, as they have few moves and a miss costs them little."""
    return min(CACHE_WORDS, _CACHE_WORDS_PER_NODE * len(patterns.onward))


class PatternScanner:
    """Finds the first match in one generation's text, however that text is split into pieces."""

    def __init__(self, patterns: Patterns) -> None:
        self._patterns = patterns
        self._fed = 0
        self._starts: list[int] = []
        # A state is an index into both lists. Numbers, unlike links, leave no cycles for the garbage collector.
        self._threads: list[Threads] = []
        self._moves: list[dict[int, _Move]] = []
        self._states: dict[Threads, int] = {}
        self._words, self._most_words = 0, cache_words(patterns)
        self._state = self._state_of(())

    @property
    def held(self) -> int:
        """The length of the longest tail of the text that more characters could still turn into a match."""
        return self._fed - self._starts[0] if self._starts else 0

    def feed(self, text: str, may_stop: bool) -> tuple[int, int] | None:
        """Read more text. Returns the start and end of a match, in characters from the start of everything fed.

        The match is the one that ends first, and of those that end together the longest. Do not feed the scanner
        after a match. Without `may_stop`, matches are ignored, though a later match may overlap them.
        """
        cuts, moves, state, starts = self._patterns.cuts, self._moves, self._state, self._starts
        for offset, character in enumerate(text, self._fed):
            band = bisect_right(cuts, ord(character))
            state, sources, matched = moves[state].get(band) or self._learn(state, band)
            if matched is not None and may_stop:
                return [*starts, offset][matched], offset + 1
            if sources is not None:
                starts.append(offset)
                starts = [starts[source] for source in sources]
        self._state, self._starts = state, starts
        self._fed += len(text)
        return None

    def _learn(self, state: int, band: int) -> _Move:
        before = self._threads[state]
        if self._words > self._most_words:
            self._forget()
            state = self._state_of(before)
        after, sources, matched = self._patterns.step(before, band)
        unmoved = len(after) == len(before) and sources == list(range(len(before)))
        move = self._moves[state][band] = (self._state_of(after), None if unmoved else sources, matched)
        self._words += _WORDS_PER_MOVE + _WORDS_PER_THREAD * len(after)
        return move

    def _state_of(self, threads: Threads) -> int:
        state = self._states.setdefault(threads, len(self._threads))
        if state == len(self._threads):
            self._threads.append(threads)
            self._moves.append({})
        return state

    def _forget(self) -> None:
        # In place, because `feed` is holding the list of moves.
        self._moves.clear()
        self._threads.clear()
        self._states.clear()
        self._words = 0
