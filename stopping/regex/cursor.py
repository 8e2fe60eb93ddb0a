"""What the two regex parsers share. One reads RE2's syntax for stop patterns, and the other Python's for formats."""

import re

SHORT_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
CONTROL_ESCAPES = {"a": "\a", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
SHORTHAND_CLASS = re.compile(r"\\([dswDSW])")
# A dash at the end of a class is a member.
RANGE_DASH = re.compile(r"-(?=[^\]])")


class Cursor:
    """The base of a parser: a place in a pattern. `_skip` and `_take` move past what they find, if anything."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._at = 0

    def _peek(self) -> str:
        return self._pattern[self._at : self._at + 1]

    def _skip(self, character: str) -> bool:
        found = self._pattern.startswith(character, self._at)
        self._at += found
        return found

    def _take(self, form: re.Pattern[str]) -> re.Match[str] | None:
        if found := form.match(self._pattern, self._at):
            self._at = found.end()
        return found
