"""Stop strings and patterns over one transcript: where the first match is, and what must be held back meanwhile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stopping.regex import Patterns, PatternScanner
from stopping.text.automaton import StringScanner
from stopping.text.transcript import Transcript
from stopping.text.vocabulary import Vocabulary


class Match(NamedTuple):
    start: int
    end: int
    text: str
    by_pattern: bool


@dataclass(slots=True)
class _View:
    """A scanner, and whether it sees special tokens spelled out."""

    scanner: StringScanner | PatternScanner
    spelled: bool
    fed: int = 0


class Matcher:
    def __init__(
        self, transcript: Transcript, vocabulary: Vocabulary, strings: Sequence[str], patterns: Patterns | None = None
    ) -> None:
        self._transcript, self._vocabulary = transcript, vocabulary
        self._patterns = patterns
        self._pattern_views = [_View(PatternScanner(patterns), False)] if patterns else []
        # How many pieces have been read, and the first in which a match may begin.
        self._read = self._first = 0
        self.set_strings(strings)

    def set_strings(self, strings: Sequence[str]) -> None:
        """Replace the stop strings. A match may begin in text already read, but not end there."""
        by_view: dict[bool, list[str]] = {}
        for string in strings:
            by_view.setdefault(bool(self._vocabulary.special_spelling.search(string)), []).append(string)
        views = [_View(StringScanner(group), spelled) for spelled, group in by_view.items()]
        transcript = self._transcript
        first = max(self._first, transcript.piece_at(transcript.length - max(map(len, strings), default=0)))
        for view in views:
            recent = "".join(
                text for text, hidden, _ in transcript.pieces[first : self._read] if view.spelled or not hidden
            )
            view.scanner.feed(recent, False)
            view.fed = len(recent)
        self._views = views + self._pattern_views

    def restart(self, piece: int) -> None:
        """Read on from this piece, as if there were none before it."""
        self._read = self._first = piece
        for view in self._views:
            if isinstance(view.scanner, StringScanner):
                view.scanner.reset()
            elif self._patterns and view.fed:
                view.scanner = PatternScanner(self._patterns)
            view.fed = 0

    def scan(self, may_stop: bool, after_pieces: int = 0) -> Match | None:
        """Read what the transcript has gained. A match counts if `may_stop`, and it ends past `after_pieces` pieces."""
        pieces, unmatched = self._transcript.pieces, self._transcript.unmatched
        while self._read < len(pieces):
            if unmatched and self._read in unmatched:
                self.restart(self._read + 1)
                continue
            text, hidden, _ = pieces[self._read]
            self._read += 1
            found = []
            for view in self._views:
                if view.spelled or not hidden:
                    view.fed += len(text)
                    if span := view.scanner.feed(text, may_stop and self._read > after_pieces):
                        found.append(self._locate(view, *span))
            if found:
                return min(found)[-1]
        return None

    def held_from(self) -> int:
        """Where the longest tail that could still become a match begins."""
        length = offset = self._transcript.length
        for view in self._views:
            if held := view.scanner.held:
                start = self._transcript.look_back(self._read, held, True)[0] if view.spelled else length - held
                if start < offset:
                    offset = start
        return offset

    def _locate(self, view: _View, start: int, end: int) -> tuple[object, object, str, bool, Match]:
        """A match, behind what ranks it: the earlier end, the earlier start, and then anything but list order."""
        transcript = self._transcript
        first = transcript.look_back(self._read, view.fed - start, view.spelled)
        last = transcript.look_back(self._read, view.fed - end, view.spelled)
        pieces = transcript.pieces[first[1] : self._read]
        text = "".join(text for text, hidden, _ in pieces if view.spelled or not hidden)[first[2] :][: end - start]
        by_pattern = isinstance(view.scanner, PatternScanner)
        return last, first, text, by_pattern, Match(first[0], last[0], text, by_pattern)
