"""One request's markers: the family that they belong to, and how the model's tokens spell them."""

from __future__ import annotations

from collections.abc import Sequence

from stopping.errors import excerpt, invalid
from stopping.segments import Event
from stopping.segments.families import Family
from stopping.text.detokenizer import detokenizer_after
from stopping.text.vocabulary import Vocabulary

# How many of the prompt's last tokens are searched for a marker, plus one for each byte of the markers.
TAIL = 64


class Markers:
    """The tokens that spell a family's markers.

    Raises `InvalidRequest` if no tokens spell the close marker, since it may have to be forced. Without
    `answer_follows`, the forced marker leaves out the answer's header. `final_tokens` are the end and stop tokens,
    which a spelling avoids.
    """

    def __init__(
        self, family: Family, vocabulary: Vocabulary, final_tokens: frozenset[int], answer_follows: bool = True
    ) -> None:
        self.family, self.vocabulary, self.final_tokens = family, vocabulary, final_tokens
        # What ends the trace. The rest of the close marker, if there is any, is the answer's header.
        self.end = family.end or family.close
        self.end_is_special = self.is_special(self.end)
        end, header = self.spell(self.end.encode()), self.spell(family.close[len(self.end) :].encode())
        if end is None or header is None:
            raise invalid("reasoning.close", f" is {excerpt(family.close)}, which this model's tokens cannot spell")
        header = header if answer_follows else ()
        self.end_tokens, self.header_tokens, self.close_tokens = end, header, end + header

    def is_special(self, marker: str) -> bool:
        """Whether `marker` contains a special token's spelling. Only then is it matched against special tokens."""
        return bool(self.vocabulary.special_spelling.search(marker))

    def tail_of(self, prompt: Sequence[int]) -> str:
        """The end of the prompt, with special tokens spelled out and no white space after it."""
        vocabulary, family = self.vocabulary, self.family
        tail = prompt[-(TAIL + len((family.open + family.close).encode())) :]
        reader = detokenizer_after(vocabulary, ())
        text = "".join(vocabulary.pieces[t].decode() if t in vocabulary.special else reader.push(t) for t in tail)
        return text.rstrip()

    def at_end_of(self, tail: str) -> Event | None:
        """The event for the marker that ends a prompt's `tail`, if any. If two markers match, the longer wins."""
        family = self.family
        markers = [(family.open, Event.TRACE_OPENED), (family.close, Event.ANSWER_OPENED)]
        markers += [(h.start, Event.ANSWER_OPENED) for h in family.first_headers if h.answers and not h.end]
        markers += [(h.start + h.end, Event.ANSWER_OPENED) for h in family.first_headers[:1] if h.answers]
        markers += [(family.end, Event.TRACE_CLOSED)] if family.end else []
        markers.sort(key=lambda pair: -len(pair[0].strip()))
        return next((event for marker, event in markers if tail.endswith(marker.strip())), None)

    def spell(self, data: bytes) -> tuple[int, ...] | None:
        """Tokens for exactly `data`, or None. The tokenizer's own encoding is not used: it may add a leading space."""
        tokens: list[int] = []
        vocabulary, spelling = self.vocabulary, self.vocabulary.special_spelling
        # The rest of a marker may begin in the middle of a character.
        marker = data.decode(errors="surrogateescape")
        for text, special in zip(spelling.split(marker), [*spelling.findall(marker), None], strict=True):
            plain = text.encode(errors="surrogateescape")
            spelled = vocabulary.spell(plain, self.final_tokens)
            # Use the marker's own token even if it is a stop token: the caller asked to stop there, and the model knows
            # the marker only in that form.
            if (whole := vocabulary.plain_by_piece.get(plain)) is not None:
                spelled = (whole,)
            if spelled is None:
                return None
            tokens += spelled if special is None else [*spelled, vocabulary.special_by_spelling[special]]
        return tuple(tokens)
