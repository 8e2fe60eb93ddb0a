"""Match the headers that may come at one point in an output, and find the tokens that finish a partial one.

An open marker counts as a header. Matching is on bytes, since a token may end in the middle of a character.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from stopping.segments.families import Header
from stopping.segments.markers import Markers
from stopping.text.vocabulary import Vocabulary

# What may come between a header's start and its end. It is bounded, so that no text is held for long.
_BETWEEN = re.compile(rb"[ -~]{0,160}")


class Reading(NamedTuple):
    # Whether this header, once complete, opens the answer rather than a trace.
    answers: bool
    # The bytes that would finish the header. Empty if it is complete.
    missing: bytes
    # What has come after it.
    rest: bytes = b""


class _Form(NamedTuple):
    start: bytes
    end: bytes
    answers: bool


class Headers:
    """Each of `headers` may come after `turn`, or alone."""

    def __init__(self, markers: Markers, headers: Sequence[Header], turn: str) -> None:
        self._markers, self.turn = markers, turn
        starts = [(turn + header.start, header) for header in headers] if turn else []
        starts += [(header.start, header) for header in headers]
        self._forms = [_Form(start.lstrip().encode(), header.end.encode(), header.answers) for start, header in starts]
        self.is_special = any(markers.is_special(start + header.end) for start, header in starts)
        # A model may write these with ordinary tokens.
        self._plain = tuple(
            f.start for f in self._forms if not markers.vocabulary.special_spelling.match(f.start.decode())
        )
        self._usual = next((start for start, header in starts if header.answers), starts[0][0] if starts else "")

    def __bool__(self) -> bool:
        return bool(self._forms)

    def read(self, said: bytes) -> Reading | None:
        """Match `said` as a complete header, or else as a partial one, preferring an answer's. None if neither."""
        begun = None
        for form in self._forms:
            if reading := _read(form, said):
                if not reading.missing:
                    return reading
                if begun is None or reading.answers > begun.answers:
                    begun = reading
        return begun

    def may_be_plain(self, said: bytes) -> bool:
        """Whether `said` could begin a header written in ordinary tokens. The "<" of a special token cannot."""
        return any(start.startswith(said) or said.startswith(start) for start in self._plain)

    def finishing_tokens(self, said: bytes) -> tuple[int, ...] | None:
        """Tokens that finish the header that `said` begins. None if there are none, or one is an end or stop token."""
        if (reading := self.read(said)) is None:
            return None
        # Some headers begin with a space. The model may leave it out, but a forced header includes it.
        space = self._usual.removesuffix(self._usual.lstrip()) if self._markers.family.turn and not said else ""
        tokens = self._markers.spell(space.encode() + reading.missing)
        return tokens if tokens is not None and self._markers.final_tokens.isdisjoint(tokens) else None

    def first_tokens(self) -> tuple[int, ...]:
        """Every token with which a header could begin, white space before it or not."""
        return _first_tokens(self._markers.vocabulary, tuple(form.start for form in self._forms), self._plain)


def _read(form: _Form, said: bytes) -> Reading | None:
    if not said.startswith(form.start):
        return Reading(form.answers, form.start[len(said) :] + form.end) if form.start.startswith(said) else None
    after = said[len(form.start) :]
    between, end, rest = after.partition(form.end) if form.end else (b"", b"", after)
    if not _BETWEEN.fullmatch(between):
        return None
    return Reading(form.answers, b"", rest) if end == form.end else Reading(form.answers, form.end)


@lru_cache(maxsize=32)
def _first_tokens(vocabulary: Vocabulary, starts: tuple[bytes, ...], plain: tuple[bytes, ...]) -> tuple[int, ...]:
    """Cached, because it scans the whole vocabulary."""
    prefixes = {start[:length] for start in plain for length in range(1, len(start))}
    ordinary = (
        token
        for piece, token in vocabulary.plain_by_piece.items()
        if (text := piece.lstrip()) in prefixes or text.startswith(plain)
    )
    special = (
        token
        for spelling, token in vocabulary.special_by_spelling.items()
        if any(start.startswith(spelling.encode()) for start in starts)
    )
    return (*ordinary, *special)
