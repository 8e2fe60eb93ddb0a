"""Search a transcript for stop strings and patterns: find the first match, and the text to hold until then.

Generations with the same initial stop strings share their automata. Strings added by a steer get a new automaton, so
that a steer costs time only for what it adds. Automata of similar size are merged, which keeps them few. All are merged
once running them separately has cost as much as merging will.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stopping.regex import Patterns, PatternScanner
from stopping.sharing import Shared
from stopping.text.automaton import Automaton, StringScanner
from stopping.text.transcript import Transcript
from stopping.text.vocabulary import Vocabulary

# Building this many bytes of an automaton takes about as long as running one over a token.
_BYTES_A_TOKEN = 200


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
    # If `spelled`: the index of a piece at or before the start of the held text, and the characters fed before it.
    piece: int = 0
    fed_before: int = 0


class _Automata:
    def __init__(self, vocabulary: Vocabulary, strings: Sequence[str]) -> None:
        self.by_spelled = {spelled: Automaton(group) for spelled, group in _grouped(vocabulary, strings).items()}
        self.held_bytes = sum(automaton.held_bytes for automaton in self.by_spelled.values())


_AUTOMATA: Shared[_Automata] = Shared(lambda automata: automata.held_bytes, 8 << 20)


class Matcher:
    def __init__(
        self, transcript: Transcript, vocabulary: Vocabulary, strings: Sequence[str], patterns: Patterns | None = None
    ) -> None:
        self._transcript, self._vocabulary = transcript, vocabulary
        self._patterns = patterns
        self._views = [_View(PatternScanner(patterns), False)] if patterns else []
        # How many pieces have been read, and the first in which a match may begin.
        self._read = self._first = 0
        # How many automata a full merge would save, and how many pieces those extra automata have read.
        self._spare = self._wasted = 0
        self._joining_cost = 0
        if strings:
            self._shared = _AUTOMATA.get((vocabulary, tuple(strings)), lambda: _Automata(vocabulary, strings))
            self._views += [_View(StringScanner(each), spelled) for spelled, each in self._shared.by_spelled.items()]

    def add_strings(self, strings: Sequence[str]) -> None:
        """Add stop strings. A match of one may begin in text that was already read, but not end there."""
        for spelled, group in _grouped(self._vocabulary, strings).items():
            size, joined = sum(map(len, group)), []
            for view, automaton in reversed(self._string_views(spelled)):
                if automaton.characters > 2 * size:
                    break
                size += automaton.characters
                joined.append((view, automaton))
            self._replace(joined, group, spelled)

    def restart(self, piece: int) -> None:
        """Read on from this piece, as if there were none before it."""
        self._read = self._first = piece
        for view in self._views:
            if isinstance(view.scanner, StringScanner):
                view.scanner.reset()
            elif self._patterns and view.fed:
                view.scanner = PatternScanner(self._patterns)
            view.fed, view.piece, view.fed_before = 0, piece, 0

    def scan(self, may_stop: bool, after_pieces: int = 0) -> Match | None:
        """Read the new pieces. A match counts only if `may_stop`, and if it ends after the first `after_pieces`."""
        pieces, unmatched = self._transcript.pieces, self._transcript.unmatched
        while self._read < len(pieces):
            if unmatched and self._read in unmatched:
                self.restart(self._read + 1)
                continue
            if self._spare:
                self._join_if_due()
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
                start = self._spelled_offset(view, view.fed - held) if view.spelled else length - held
                if start < offset:
                    offset = start
        return offset

    def _string_views(self, spelled: bool) -> list[tuple[_View, Automaton]]:
        """The views that scan for strings, each with its automaton, the largest first."""
        views = (view for view in self._views if view.spelled == spelled)
        return [(view, view.scanner.automaton) for view in views if isinstance(view.scanner, StringScanner)]

    def _join_if_due(self) -> None:
        self._wasted += self._spare
        if self._wasted > self._joining_cost:
            self._wasted = 0
            for spelled in (False, True):
                if len(views := self._string_views(spelled)) > 1:
                    self._replace(views, [], spelled)

    def _replace(self, old: list[tuple[_View, Automaton]], added: list[str], spelled: bool) -> None:
        """Put one view in place of the `old`, with their strings and the `added`."""
        automaton = Automaton([*added, *(string for _, each in old for string in each.strings)])
        new = _View(StringScanner(automaton), spelled)
        new.piece, recent = self._recent(automaton.longest, spelled)
        new.scanner.feed(recent, False)
        new.fed = len(recent)
        self._views = [view for view in self._views if not any(view is gone for gone, _ in old)] + [new]
        kinds = [views for kind in (False, True) if len(views := self._string_views(kind)) > 1]
        self._spare = sum(len(views) - 1 for views in kinds)
        self._joining_cost = sum(each.held_bytes for views in kinds for _, each in views) // _BYTES_A_TOKEN

    def _recent(self, characters: int, spelled: bool) -> tuple[int, str]:
        """The last `characters` read, or fewer after a restart. If `spelled`, they start at the returned piece."""
        transcript, piece = self._transcript, self._read
        if not spelled:
            end = transcript.offset_of(piece)
            start = max(transcript.offset_of(self._first), end - characters)
            return piece, transcript.since(start)[: end - start]
        while piece > self._first and characters > 0:
            piece -= 1
            characters -= len(transcript.pieces[piece][0])
        return piece, "".join(text for text, _, _ in transcript.pieces[piece : self._read])

    def _spelled_offset(self, view: _View, fed: int) -> int:
        """The transcript offset after the view's first `fed` characters. Held text never starts earlier than before."""
        pieces = self._transcript.pieces
        text, hidden, start = pieces[view.piece]
        while view.fed_before + len(text) <= fed:
            view.piece, view.fed_before = view.piece + 1, view.fed_before + len(text)
            text, hidden, start = pieces[view.piece]
        return start if hidden else start + fed - view.fed_before

    def _locate(self, view: _View, start: int, end: int) -> tuple[object, object, str, bool, Match]:
        """A match, preceded by its sort key: the earlier end, the earlier start, then ties that ignore list order."""
        transcript = self._transcript
        first = transcript.look_back(self._read, view.fed - start, view.spelled)
        last = transcript.look_back(self._read, view.fed - end, view.spelled)
        pieces = transcript.pieces[first[1] : self._read]
        text = "".join(text for text, hidden, _ in pieces if view.spelled or not hidden)[first[2] :][: end - start]
        by_pattern = isinstance(view.scanner, PatternScanner)
        return last, first, text, by_pattern, Match(first[0], last[0], text, by_pattern)


def _grouped(vocabulary: Vocabulary, strings: Sequence[str]) -> dict[bool, list[str]]:
    """The strings, grouped by whether they contain a special token's spelling."""
    groups: dict[bool, list[str]] = {}
    for string in strings:
        groups.setdefault(bool(vocabulary.special_spelling.search(string)), []).append(string)
    return groups
