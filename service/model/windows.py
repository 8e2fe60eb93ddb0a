"""Tokenizes a long text one window at a time, since a tokenizer needs up to 300 times its text in memory.

    this window   |.............................|=======|........|
    the next                            |.......|=======|.............................|
                                                        ^ the joint

A window's edges may be split wrongly, so its tokens count only from one joint to the next. Two windows are joined
where they agree on a margin's worth of tokens, on their places and on where words begin. Where they do not, the first
is made wider.

A joint is at the start of a word, as the pre-tokenizer has them, because each word is split on its own. Only BPE may
be joined inside a word, since a sequence of tokens is a valid BPE result whenever each adjacent pair is. Unigram and
WordPiece look at a word as a whole.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from tokenizers import Tokenizer, models

from service.model.runs import Runs
from service.threads import stop_if_abandoned

WINDOW_BYTES, MARGIN_CHARACTERS = 32 << 10, 256
# A window stops growing at so many tokens, or at the context if that is longer, and at so many bytes for each.
WIDEST_TOKENS, WIDEST_BYTES_A_TOKEN = 1 << 17, 8


class TooManyTokens(Exception):
    """Tokenizing was given up, as the text has at least `least` tokens."""

    def __init__(self, least: int) -> None:
        self.least = least


class NoJoint(Exception):
    """The widest window has no joint in so many `characters`. The text has at least `least` tokens."""

    def __init__(self, characters: int, least: int) -> None:
        self.characters, self.least = characters, least


class Window:
    """The tokens of the text from `start` to `end`, tokenized between a `head` and an `ending` that give context."""

    def __init__(self, tokenizer: Tokenizer, head: str, start: int, body: str, ending: str) -> None:
        stop_if_abandoned()
        self.head, self.start, self.end = head, start, start + len(body)
        self._text, self._shift = head + body + ending, start - len(head)
        # Only the batch form lets go of the GIL.
        self._encoding = tokenizer.encode_batch([self._text], add_special_tokens=False)[0]
        self.ids: list[int] = self._encoding.ids
        self._indices = range(len(self.ids))

    def start_of(self, index: int) -> int:
        # A space that the tokenizer puts in front may be placed after the start of the token that follows it.
        starts: list[int] = [self._encoding.token_to_chars(at)[0] for at in self._indices[index : index + 2]]
        return min(starts) + self._shift

    def end_of(self, index: int) -> int:
        return int(self._encoding.token_to_chars(index)[1]) + self._shift

    def first_from(self, place: int) -> int:
        """The first token that starts at this place in the text, or later."""
        return bisect_left(self._indices, place, key=self.start_of)

    def boundary(self, index: int) -> int:
        """Where the text of a token begins. Its own offsets may leave out its spaces."""
        return self.end_of(index - 1) if index else self._shift

    def word_of(self, index: int) -> range:
        word, key = self._encoding.token_to_word(index), self._encoding.token_to_word
        return range(bisect_left(self._indices, word, key=key), bisect_right(self._indices, word, key=key))

    def opening_of(self, word: range, most: int) -> str:
        start, end = self.boundary(word.start), self.end_of(word[:2][-1])
        return self._text[start - self._shift : end - self._shift][-most:]

    def has_true_places(self, word: range) -> bool:
        """Whether a word's offsets can be trusted. They shift if BPE drops a character that it has no token for."""
        following = self.start_of(word.stop) - self._shift if word.stop < len(self.ids) else None
        return not self._text[self.end_of(word[-1]) - self._shift : following].strip(" ")

    def between(self, start: int, end: int) -> list[tuple[int, int, int, bool]]:
        """Each token that starts there, with its place and whether it ends a word."""
        word = self._encoding.token_to_word
        indices = range(self.first_from(start), self.first_from(end))
        return [(self.ids[i], self.start_of(i), self.end_of(i), word(i) != word(i + 1)) for i in indices]


class Stretch(NamedTuple):
    """The tokens between two joints."""

    window: Window
    indices: range
    # The place of the second joint in the text.
    end: int

    @property
    def ids(self) -> list[int]:
        return self.window.ids[self.indices.start : self.indices.stop]


class WindowedTokenizer:
    def __init__(
        self, tokenizer: Tokenizer, context: int = 0, window: int = WINDOW_BYTES, margin: int = MARGIN_CHARACTERS
    ) -> None:
        self._tokenizer, self._window, self._margin = tokenizer, window, margin
        self._widest_tokens = max(context, WIDEST_TOKENS)
        self._joins_in_words = isinstance(tokenizer.model, models.BPE)

    def is_short(self, text: str) -> bool:
        return len(text) <= self._window and len(text.encode()) <= self._window

    def encode(self, text: str, most: int | None = None, add_special_tokens: bool = True) -> list[int]:
        """The ids that the tokenizer gives the whole text.

        Raises `NoJoint`, and `TooManyTokens` if there are far more than `most`.
        """
        if self.is_short(text):
            return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        tokens, after = added_around(self._tokenizer) if add_special_tokens else ([], [])
        # One object for each id, and not for each token, takes a fifth of the memory.
        shared: dict[int, int] = {}
        for stretch in self.stretches(text):
            ids = stretch.ids
            tokens += map(shared.setdefault, ids, ids)
            check_count(len(tokens), most, stretch.end / len(text))
        tokens += after
        return tokens

    def stretches(self, text: str) -> Iterator[Stretch]:
        """All of the text's own tokens, in order. Raises `NoJoint`."""
        runs, size, since, count = Runs(text, self._margin), self._window, 0, 0
        window = self._read(text, runs, "", 0, size)
        while window.end < len(text):
            first = window.first_from(since)
            if joined := self._join(text, runs, window, since):
                since, following = joined
                indices = range(first, window.first_from(since))
                yield Stretch(window, indices, since)
                window, size, count = following, self._window, count + len(indices)
                continue
            # Leave a margin, since the window's last tokens may merge into fewer in the whole text.
            found = max(0, window.first_from(window.end - self._margin) - first - self._margin)
            if found >= self._widest_tokens or size >= (widest := WIDEST_BYTES_A_TOKEN * self._widest_tokens):
                raise NoJoint(window.end - since, count + found)
            size = min(2 * size, widest)
            head, start = window.head, window.start
            del window
            window = self._read(text, runs, head, start, size)
        yield Stretch(window, range(window.first_from(since), len(window.ids)), len(text))

    def _read(self, text: str, runs: Runs, head: str, start: int, size: int) -> Window:
        body = text[start : start + size].encode()[:size].decode(errors="ignore")
        if len(text) - start - len(body) <= self._margin:
            body = text[start:]
        return Window(self._tokenizer, head, start, body, runs.ending(start + len(body)))

    def _join(self, text: str, runs: Runs, window: Window, since: int) -> tuple[int, Window] | None:
        """The place of a joint late in this window, and the window that goes on from there."""
        if (joint := self._find_joint(window, since)) is None:
            return None
        # Two tokens at least, however long they are.
        agreed = min(window.first_from(joint - self._margin), window.first_from(joint) - 2)
        if agreed < 1:
            return None
        shared = window.start_of(agreed), joint
        wanted = window.between(*shared)
        for attempt, (head, start) in enumerate(self._openings(window, agreed)):
            if attempt:
                # A trial is short, and all of them together cost no more than a window.
                end = min(joint + 2 * self._margin, window.end)
                if attempt * (end - start) > self._window:
                    break
                if Window(self._tokenizer, head, start, text[start:end], runs.ending(end)).between(*shared) != wanted:
                    continue
            following = self._read(text, runs, head, start, len(text[start:joint].encode()) + self._window)
            if following.between(*shared) == wanted:
                return joint, following
            if attempt:
                break
        return None

    def _find_joint(self, window: Window, since: int) -> int | None:
        """A candidate joint in the second half of the window's new text, so that no text is read many times."""
        if (last := window.first_from(window.end - self._margin) - 1) < 0:
            return None
        word, earliest = window.word_of(last), (since + window.end) // 2
        if (place := window.start_of(word.start)) > earliest:
            return place
        if self._joins_in_words and (place := window.start_of(last)) > earliest and window.has_true_places(word):
            return place
        return None

    def _openings(self, window: Window, agreed: int) -> Iterator[tuple[str, int]]:
        """Candidates (head, start) for the next window, with which it may split the overlap as this window does."""
        first = max(0, min(window.first_from(window.start_of(agreed) - self._margin), agreed - 2))
        word, start = window.word_of(first), max(window.boundary(first), window.start)
        if (opening := window.boundary(word.start)) >= max(start - self._margin, window.start):
            head, start = "", opening
        else:
            # How a word began decides where the pre-tokenizer ends it.
            head = window.opening_of(word, self._margin)
        # In a run of one character, the head or a space that the tokenizer puts in front can move every boundary.
        for moved in range(start, min(start + self._margin, window.start_of(agreed))):
            yield head, moved


def check_count(found: int, most: int | None, part_read: float) -> None:
    """Raise `TooManyTokens` if a partly read text is far over `most` tokens.

    A text of up to about twice `most` is read to its end, since callers use the exact count to trim it.
    """
    if most is not None and part_read < 1 and found > (most if part_read < 0.5 else 2 * most):
        raise TooManyTokens(found)


def added_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before and after any text, such as a BOS."""
    probe = tokenizer.encode("a")
    own = [at for at, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    return (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else (probe.ids, [])
