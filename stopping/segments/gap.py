"""The *gap*: white space before a document, which is skipped rather than given to the format.

The white space is held until other text comes. A format may itself begin with white space, so the document keeps some
of it if that is valid: as little as possible after a trace, and as much as possible with no trace.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stopping.errors import InvalidRequest, invalid
from stopping.events import Constraint
from stopping.formats import Document
from stopping.output import Output
from stopping.rules import Verdict
from stopping.rules.format import Formatted
from stopping.text.vocabulary import Vocabulary

# After this many characters the document must begin, or a model could spend its whole budget on white space.
LONGEST_GAP = 32


class _Entry(NamedTuple):
    """One way to begin the document: how many bytes of white space are skipped, and tokens for the rest."""

    skipped: int
    tokens: tuple[int, ...]
    document: Document


class Gap:
    """Decides where the document begins.

    In every method, `said` is all the bytes since the last marker, and `left` is the number of tokens left after them.
    """

    def __init__(self, output: Output, vocabulary: Vocabulary, format: Formatted) -> None:
        self._output, self._vocabulary, self.format = output, vocabulary, format
        self.after_trace = False
        # How many characters have been skipped. During a replay, `replayed` is how many the snapshot had skipped.
        self.passed = 0
        self.replayed: int | None = None

    def passes(self, said: bytes, left: int) -> bool:
        """Whether `said` is only white space, and may still be held."""
        if not said or said.strip():
            return not said
        if self.replayed is not None:
            return self.passed + len(said) <= self.replayed
        return len(said) <= LONGEST_GAP and not self._output.wrapping_up and self.has_room(left)

    def has_room(self, left: int) -> bool:
        return (needed := self.format.room_to_close()) is None or needed <= left

    def accepts(self, said: bytes) -> bool:
        """Whether `said` begins a valid document, ignoring the token limit."""
        return any(self._entries(said))

    def admits(self, said: bytes, left: int) -> bool:
        """Whether `said` may be held, or begins a document that can close within `left` tokens."""
        return self.passes(said, left) or any(self._fits(entry, left) for entry in self._entries(said))

    def enter(self, said: bytes, token: int) -> int:
        """Begin the document, now that `token` has come, and return how many characters it leaves out.

        Raises `InvalidRequest` if the format does not allow `said`.
        """
        if self.replayed is None:
            fitting = (entry for entry in self._entries(said) if self._fits(entry, self._output.left))
            entry = next(fitting, None) or next(self._entries(said), None)
        else:
            # Snapshots from 0.1.0 record 0 here, even if white space was dropped with the open marker.
            skipped = max(0, self.replayed - self.passed)
            entry = next((entry for entry in self._entries(said) if entry.skipped == skipped), None)
        if entry is None:
            raise invalid(self.format.field, f" does not allow token {token} here")
        for part in entry.tokens:
            self.format.push(part)
        self.passed += entry.skipped
        return entry.skipped

    def constrain(self, constraint: Constraint, space: bytes, left: int) -> Constraint:
        """The format's own constraint, widened to the other tokens that may follow the white space `space`."""
        constraint, table = self.format.constrain(constraint), _spaced_tokens(self._vocabulary)
        own = _bits(constraint.mask or b"")
        bits = own.copy()
        for entry in self._entries(space):
            bits |= _bits(entry.document.mask())
        bits[table.tokens[own[table.first_parts]]] = True
        if self.passes(space + b" ", left):
            bits[table.blanks[table.blank_lengths <= LONGEST_GAP - len(space)]] = True
        final = list(self._output.final_tokens)
        bits[final] = own[final]
        return constraint._replace(mask=np.packbits(bits, bitorder="little").tobytes())

    def vet(self, token: int, space: bytes, left: int) -> Verdict | tuple[int, ...]:
        piece = self._vocabulary.pieces[token]
        if token in self._output.final_tokens or self.admits(space + piece, left):
            return ()
        if piece.strip() and (space or piece[:1].isspace()) and not self.accepts(space + piece):
            # The mask allowed this token for the start of its text only, so force the longest part of it that the
            # format allows.
            texts = (piece[start:end] for start in _starts(piece) for end in range(len(piece), start, -1))
            for part in map(self._vocabulary.plain_by_piece.get, texts):
                if part is not None and self.format.allows(part):
                    self._output.overruled += 1
                    return self.format.vet(part) or (part,)
        return self.format.vet(token)

    def _fits(self, entry: _Entry, left: int) -> bool:
        if self.format.room_to_close() is None:
            return True
        return (plan := entry.document.plan()) is not None and len(plan) <= left

    def _entries(self, said: bytes) -> Iterator[_Entry]:
        """The ways in which `said` can begin the document, the best first."""
        skips = range(min(len(said) - len(said.lstrip()) + 1, len(said)))
        for skipped in reversed(skips) if self.after_trace else skips:
            tokens = self._vocabulary.spell(said[skipped:], self._output.final_tokens)
            if tokens and self.format.allows(tokens[0]):
                document = self.format.document.fork()
                try:
                    for token in tokens:
                        document.push(token)
                except InvalidRequest:
                    continue
                yield _Entry(skipped, tokens, document)


class _SpacedTokens(NamedTuple):
    """The tokens that begin with white space."""

    blanks: NDArray[np.intp]
    blank_lengths: NDArray[np.intp]
    # The tokens that also have other text, repeated once for each of their `_first_parts`.
    tokens: NDArray[np.intp]
    first_parts: NDArray[np.intp]


@lru_cache(maxsize=4)
def _spaced_tokens(vocabulary: Vocabulary) -> _SpacedTokens:
    spaced = [(t, p) for t, p in enumerate(vocabulary.pieces) if p[:1].isspace() and t not in vocabulary.special]
    blanks = [(token, len(piece)) for token, piece in spaced if piece.isspace()]
    parts = [(token, part) for token, piece in spaced if piece.strip() for part in _first_parts(vocabulary, piece)]
    return _SpacedTokens(*np.array(blanks, np.intp).reshape(-1, 2).T, *np.array(parts, np.intp).reshape(-1, 2).T)


def _starts(piece: bytes) -> range:
    """Where `piece` could begin once white space is passed over, the latest first."""
    return range(len(piece) - len(piece.lstrip()), -1, -1)


def _first_parts(vocabulary: Vocabulary, piece: bytes) -> Iterator[int]:
    """For each amount of leading white space that `piece` could lose, the longest token that begins the rest."""
    for start in _starts(piece)[:-1]:
        for end in range(len(piece), start, -1):
            if (token := vocabulary.plain_by_piece.get(piece[start:end])) is not None:
                yield token
                break


def _bits(mask: bytes) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").view(np.bool_)
