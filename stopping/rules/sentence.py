"""Land on the end of a sentence, near the token limit or after `wrap_up`.

A false end cuts a sentence in two, while a missed end only delays the landing. So a doubtful full stop never counts.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from stopping.events import Reason
from stopping.output import Output
from stopping.rules import Rule, Verdict
from stopping.text.transcript import Transcript

# Enough to see the longest abbreviation, or a list number and its indentation.
LOOK_BACK = 80
# The greatest distance, in characters, between two numbers on a line that count as items of one list.
LONGEST_ITEM = 400

_END = re.compile(r"""[.!?]["'”’»›)\]}」』）]*(?=\s)|[。！？]""")
_ABBREVIATIONS = (
    "Mr Mrs Ms Mx Dr Prof Sr Jr St Mt Ft Rev Hon Gen Col Capt Lt Sgt Gov Sen Rep Pres Messrs Ph.D Inc Ltd Co Corp Bros "
    "Ave Blvd Rd Dept Univ Fig Figs Eq Eqs Sec Ch Vol Nos Ref Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec "
    "Mon Tue Tues Wed Thu Thur Thurs Fri etc Etc vs Vs cf Cf viz al approx Approx ca dept est excl incl esp misc "
    "p pp vol eq resp"
)
# Each of these matches at the end of the text before a full stop.
_NO_END = re.compile(
    "(?:"
    rf"(?<![\w.])(?:{'|'.join(map(re.escape, _ABBREVIATIONS.split()))})"
    r"|(?<![\w.])(?:[A-Za-z]\.)+[A-Za-z]"  # e.g, U.S.A, p.m
    r"|(?<![\w.'’°/+#-])[A-HJ-Z]"  # An initial. "I" is more often a word.
    r"|(?:^|\n)[ \t>#*(-]*(?:\d{1,3}(?:\.\d{1,3})*|[a-zI]|[ivx]{2,4}|[IVX]{2,4})"  # A list number that opens a line.
    r"|[:;.!?][ \t]+1|[;.][ \t]+\d{1,2}"  # Within a line: a list's first number, or a number that stands alone.
    r")\Z"
)
_NUMBER = re.compile(r"(?<!\S)([0-9]{1,2})\.(?=\s)")


def new_sentence_ends(answer: Transcript, read: int) -> Iterator[int]:
    """The offset just past each sentence end that could not be seen in the first `read` characters alone."""
    start = max(0, read - LONGEST_ITEM - 2 * LOOK_BACK)
    text, known = answer.since(start), read - start
    for end in _END.finditer(text, max(0, known - LOOK_BACK)):
        shown_by = end.end() + (end[0] not in "。！？")
        if shown_by > known and not (end[0][0] == "." and _ends_nothing(text, end.start())):
            yield start + end.end()


def _ends_nothing(text: str, full_stop: int) -> bool:
    if _NO_END.search(text, max(0, full_stop - LOOK_BACK), full_stop):
        return True
    # A number that is the next of a list: the 2 of "Steps: 1. Mix 2. Bake".
    following = None
    for number in _NUMBER.finditer(text, max(0, full_stop - LONGEST_ITEM), full_stop + 2):
        at = number.end(1)
        if int(number[1]) == following or _NO_END.search(text, max(0, at - LOOK_BACK), at):
            if at == full_stop:
                return True
            following = int(number[1]) + 1
    return False


class SentenceEnd(Rule):
    def __init__(self, output: Output, land_within: int) -> None:
        self._output, self._land_within = output, land_within
        self._read = 0

    def check(self) -> Verdict | None:
        output = self._output
        read, self._read = self._read, output.answer.length
        landing = output.wrapping_up or (self._land_within and output.left < self._land_within)
        if not landing or not output.may_stop:
            return None
        if (end := next(new_sentence_ends(output.answer, read), None)) is None:
            return None
        return Verdict(Reason.CANCELLED if output.wrapping_up else output.limit_reason, end, landed=True)
