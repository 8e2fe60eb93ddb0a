"""Marks that are inserted into a caller's text before the template runs, and removed before tokenizing.

A *wedge* splits the spelling of a special token, so that it is not mistaken for one that the template wrote. A *tag*
shows whether a message reached the prompt. Both are random digits, which survive Jinja's `trim`, `lower`, `tojson` and
`escape`.
"""

from __future__ import annotations

import itertools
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


def any_of(spellings: Collection[str], after_single: str = "") -> re.Pattern[str]:
    """A regex for the longest of `spellings` at a position. `after_single` must follow one of a single character.

    It is built as a trie, since a flat list of a thousand spellings would be tried one by one at each `<` of a text.
    """

    def tree(group: list[str], depth: int) -> str:
        shared = next((at for at in range(depth, len(group[0])) if group[0][at] != group[-1][at]), len(group[0]))
        longer = [spelling for spelling in group if len(spelling) > shared]
        branches = [tree(list(rest), shared) for _, rest in itertools.groupby(longer, lambda s: s[shared])]
        if len(longer) < len(group):
            branches.append(after_single if shared == 1 else "")
        return f"{re.escape(group[0][depth:shared])}(?:{'|'.join(branches)})"

    return re.compile(tree(sorted(set(spellings)), 0) if spellings else "(?!)")


class Marks:
    """`spellings` are those of the tokens that only the template may write.

    The reasoning `markers` are left whole unless they contain such a spelling, since templates look for them to drop
    old traces.
    """

    def __init__(self, spellings: Collection[str], markers: Iterable[str] = ()) -> None:
        self._wedge, self._tag, self.cut = (str(10**18 + secrets.randbelow(9 * 10**18)) for _ in range(3))
        # One character cannot be split, so the wedge after it says that it is text.
        self.spelling = any_of(spellings, after_single=f"(?!{self._wedge})")
        self._wedged = {spelling[0]: spelling[0] + self._wedge for spelling in spellings}
        whole = "|".join(re.escape(marker) for marker in markers if not self.spelling.search(marker)) or "(?!)"
        firsts = "|".join(map(re.escape, sorted(self._wedged))) or "(?!)"
        self._first = re.compile(f"({whole})|{firsts}")
        self._tags = re.compile(self._tag + r"(\d{6})(\d)")

    def sealed_length(self, text: str) -> int:
        """About the greatest length that `seal` could give this text."""
        return len(text) + len(self._wedge) * sum(map(text.count, self._wedged))

    def wedge(self, text: str) -> str:
        """Put a wedge in each reserved spelling in `text`, and change nothing else."""
        pieces, at = [], 0
        # One character on each time, since spellings may overlap.
        while found := self.spelling.search(text, at):
            pieces.append(text[at : found.start() + 1])
            at = found.start() + 1
        return self._wedge.join([*pieces, text[at:]]) if pieces else text

    def seal(self, text: str, before: str | None = None, after: str | None = None) -> str:
        """Put a wedge wherever a reserved spelling could begin, and a tag or a wedge at each end.

        Unlike `wedge`, this also stops the template from forming a spelling by joining or slicing texts.
        """
        if not (body := text.strip()):
            return text
        start = len(text) - len(text.lstrip())
        sealed = self._first.sub(lambda found: found[1] or self._wedged[found[0]], body)
        return "".join((text[:start], before or self._wedge, sealed, after or self._wedge, text[start + len(body) :]))

    def disguise(self, word: str) -> str:
        """Make `word` unrecognisable to the template. It is unchanged in the final prompt."""
        return word + self._wedge

    def tag(self, index: int, place: Place) -> str:
        return f"{self._tag}{index:06}{place:d}"

    def tags_in(self, text: str) -> set[tuple[int, int]]:
        return {(int(index), int(place)) for index, place in self._tags.findall(text)}

    def tokens_in(self, text: str) -> Counter[str]:
        return Counter(self.spelling.findall(text))

    def remove(self, text: str) -> str:
        return self._tags.sub("", text).replace(self._wedge, "").replace(self.cut, "")
