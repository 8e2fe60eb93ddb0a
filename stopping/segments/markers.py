"""The markers that reasoning models put around a trace: which are known, and how a model's tokens spell them."""

from __future__ import annotations

from collections.abc import Sequence

from stopping.errors import excerpt, invalid
from stopping.request import Reasoning
from stopping.segments import Event
from stopping.segments.families import markers_shown
from stopping.text.detokenizer import detokenizer_after
from stopping.text.vocabulary import Vocabulary

# Prompt tokens searched for a marker, besides one for each of its bytes.
TAIL = 64


def find_markers(template: str) -> tuple[str, str] | None:
    """Some chat templates spell only the close marker, to cut old traces out of the history."""
    return markers_shown(template)


class Markers:
    """One request's markers. Raises `InvalidRequest` if no tokens spell the close marker, which may have to be fed."""

    def __init__(self, reasoning: Reasoning, vocabulary: Vocabulary, final_tokens: frozenset[int]) -> None:
        self.vocabulary, self._final_tokens = vocabulary, final_tokens
        self.open, self.close = reasoning.open.lstrip(), reasoning.close
        self.close_tokens = self._spell(self.close)
        if not self.close_tokens:
            raise invalid("reasoning.close", f" is {excerpt(self.close)}, which this model's tokens cannot spell")
        # Only a marker that holds a special token's spelling is matched against special tokens.
        self.open_is_special = bool(vocabulary.special_spelling.search(self.open))
        self.close_is_special = bool(vocabulary.special_spelling.search(self.close))

    def at_end_of(self, prompt: Sequence[int]) -> Event | None:
        """The marker in which the prompt ends, white space aside. If one marker ends in the other, the longer."""
        vocabulary = self.vocabulary
        tail = prompt[-(TAIL + len((self.open + self.close).encode())) :]
        reader = detokenizer_after(vocabulary, ())
        text = "".join(vocabulary.pieces[t].decode() if t in vocabulary.special else reader.push(t) for t in tail)
        markers = [(self.open.strip(), Event.TRACE_OPENED), (self.close.strip(), Event.TRACE_CLOSED)]
        markers.sort(key=lambda pair: -len(pair[0]))
        return next((event for marker, event in markers if text.rstrip().endswith(marker)), None)

    def openings(self) -> dict[int, tuple[int, ...]]:
        """The ways to say the open marker, each under its first token."""
        ways = [self._spell(self.open)]
        if not self.open_is_special:
            for length in range(1, len(self.open)):
                first = self.vocabulary.plain_by_piece.get(self.open[:length].encode())
                if first is not None and (rest := self._spell(self.open[length:])):
                    ways.append((first, *rest))
        return {way[0]: way for way in reversed(ways) if way and self._final_tokens.isdisjoint(way)}

    def _spell(self, marker: str) -> tuple[int, ...]:
        """Tokens for exactly `marker`, or none. A tokenizer's own encoding will not do: it may put a space in front."""
        tokens: list[int] = []
        vocabulary, spelling = self.vocabulary, self.vocabulary.special_spelling
        for plain, special in zip(spelling.split(marker), [*spelling.findall(marker), None], strict=True):
            spelled = vocabulary.spell(plain.encode(), self._final_tokens)
            # A stop token in the marker is the caller's wish to end there, and the marker must still be the real one.
            if (whole := vocabulary.plain_by_piece.get(plain.encode())) is not None:
                spelled = (whole,)
            if spelled is None:
                return ()
            tokens += spelled if special is None else [*spelled, vocabulary.special_by_spelling[special]]
        return tuple(tokens)
