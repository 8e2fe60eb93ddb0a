"""Try a format on llguidance at compile time, so that one past its limits is refused before generation starts."""

from __future__ import annotations

import random
from functools import cache
from itertools import compress

from llguidance import LLMatcher

from stopping.formats.layout import Layout
from stopping.formats.limits import FormatError
from stopping.formats.planner import planner_for
from stopping.formats.scalars import Text
from stopping.formats.tokens import FormatVocabulary
from stopping.text.vocabulary import Vocabulary

_STEPS = 200
_VISIBLE = range(0x21, 0x7F)


@cache
def single_bytes() -> FormatVocabulary:
    return FormatVocabulary(Vocabulary(bytes((value,)) for value in range(256)))


def rehearse(lark: str, outline: Layout | Text | None) -> int:
    """Verify the first plan, then take a seeded random walk under the masks. Returns the plan's size in bytes, or 0."""
    vocabulary = single_bytes()
    matcher = vocabulary.matcher(lark)
    _check(matcher)
    planner = planner_for(outline, b"")
    closing = planner.closing(planner.start)
    if closing is not None and matcher.validate_tokens([*closing, vocabulary.end]) <= len(closing):
        _check(matcher)
        raise FormatError("its shortest document could not be verified: simplify it")
    rng = random.Random(0)
    for step in range(_STEPS):
        mask = matcher.compute_logit_bias()
        _check(matcher)
        allowed = list(compress(_VISIBLE, mask[_VISIBLE.start :])) or list(compress(range(255), mask))
        if not allowed:
            if step == 0 and not matcher.is_accepting():
                raise FormatError("no text satisfies it: correct it")
            break
        matcher.consume_token(rng.choice(allowed))
    return len(closing or b"")


def _check(matcher: LLMatcher) -> None:
    if "NoExtension" in matcher.get_error():
        raise FormatError("it can reach a point where no text continues or ends it: look for a rule with no base case")
    if matcher.is_error():
        raise FormatError(f"{first_line(matcher.get_error())}: correct or simplify it")


def first_line(error: str) -> str:
    """The first line of an llguidance error. The rest quotes the grammar."""
    return error.strip().partition("\n")[0][:200]
