"""Marks that go into a caller's text while the template runs, and come out again before it is tokenized.

A wedge splits a token's spelling, so that it is not taken for one that the template wrote. A tag shows where a
message went. Both are random digits, which no filter changes: not `trim`, `lower`, `tojson` or `escape`.
"""

from __future__ import annotations

import re
import secrets
from collections import Counter
from collections.abc import Collection, Iterable
from enum import IntEnum


class Place(IntEnum):
    START = 0
    END = 1
    NAME = 2
    # These count tools and calls, not messages.
    TOOL = 3
    CALL = 4
    ARGUMENTS = 5


class Marks:
    """`spellings` are those of the tokens that only the template may write.

    `markers` are left whole if they hold no such spelling, since a template cuts old traces out of the history at them.
    """

    def __init__(self, spellings: Collection[str], markers: Iterable[str] = ()) -> None:
        self._wedge, self._tag, self.cut = (str(10**18 + secrets.randbelow(9 * 10**18)) for _ in range(3))
        longest_first = sorted(spellings, key=len, reverse=True)
        # One character cannot be split, so the wedge after it says that it is text.
        patterns = (re.escape(s) + (f"(?!{self._wedge})" if len(s) == 1 else "") for s in longest_first)
        self.spelling = re.compile("|".join(patterns) or "(?!)")
        whole = "|".join(re.escape(marker) for marker in markers if not self.spelling.search(marker)) or "(?!)"
        firsts = "|".join(sorted({re.escape(spelling[0]) for spelling in spellings})) or "(?!)"
        self._first = re.compile(f"({whole})|{firsts}")
        self._tags = re.compile(self._tag + r"(\d{6})(\d)")

    def wedge(self, text: str) -> str:
        """Splits the spellings that are in the text. The template sees all else as it was sent."""
        pieces, at = [], 0
        # One character on each time, since spellings may overlap.
        while found := self.spelling.search(text, at):
            pieces.append(text[at : found.start() + 1])
            at = found.start() + 1
        return self._wedge.join([*pieces, text[at:]])

    def seal(self, text: str, before: str | None = None, after: str | None = None) -> str:
        """Splits even the spellings that the template could make of the text, by joining it or by cutting into it."""
        if not (body := text.strip()):
            return text
        start = len(text) - len(text.lstrip())
        sealed = self._first.sub(lambda found: found[1] or found[0] + self._wedge, body)
        return text[:start] + (before or self._wedge) + sealed + (after or self._wedge) + text[start + len(body) :]

    def disguise(self, word: str) -> str:
        """The same to a reader of the prompt, but another word to the template."""
        return word + self._wedge

    def tag(self, index: int, place: Place) -> str:
        return f"{self._tag}{index:06}{place:d}"

    def tags_in(self, text: str) -> set[tuple[int, int]]:
        return {(int(index), int(place)) for index, place in self._tags.findall(text)}

    def tokens_in(self, text: str) -> Counter[str]:
        return Counter(self.spelling.findall(text))

    def remove(self, text: str) -> str:
        return self._tags.sub("", text).replace(self._wedge, "").replace(self.cut, "")
