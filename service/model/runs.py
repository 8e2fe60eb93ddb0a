"""For `windows`: handles a window that ends inside a long run of white space, digits or capitals.

How a tokenizer splits the start of such a run can depend on its end, however far away that is. An added token may
swallow the white space before it. Pre-tokenizers end a word at the last line break in white space, group digits in
threes from the right, and join capitals to the small letter after them.
"""

from __future__ import annotations

import re

# Python's regular expressions have no class for capitals. The last of them is in the plane after the basic one.
_CAPITALS = "".join(filter(str.istitle, map(chr, range(0x20000))))
_RUN = re.compile(rf"([^\S\x1c-\x1f]+)|(\d+)|([{_CAPITALS}]+)")
# A regular expression holds the GIL, so a long run is scanned in parts.
_SCANNED_AT_ONCE = 1 << 16
# What is left out of a run is a multiple of this, so that groups of digits keep their places.
_GROUP = 12


class Runs:
    """Each run of one text is scanned once, however many windows end in it."""

    def __init__(self, text: str, margin: int) -> None:
        self._text, self._margin = text, margin
        self._start = self._end = self._last_break = 0

    def ending(self, at: int) -> str:
        """A shortened rest of the run at `at`. Appended to a window, it makes the run end as in the whole text."""
        if not self._start <= at < self._end:
            self._scan(at)
        resumed = at + max(0, self._end - at - self._margin) // _GROUP * _GROUP
        return "\n" * (at <= self._last_break < resumed) + self._text[resumed : self._end + self._margin]

    def _scan(self, start: int) -> None:
        text, end, kind = self._text, start, None
        while (found := _RUN.match(text, end, end + _SCANNED_AT_ONCE)) and kind in (None, found.lastindex):
            end, kind = found.end(), found.lastindex
        self._start, self._end = start, end
        self._last_break = max(text.rfind(character, start, end) for character in "\r\n")
