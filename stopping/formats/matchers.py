"""Copies of one llguidance matcher for a large grammar, which takes about 0.1 s and megabytes to build.

Copies share one lexer, which grows as they use it, so they take turns under a lock. A copy that finds the shared lexer
past its limits builds a matcher of its own. So what other generations have written never changes a copy's results.
"""

from __future__ import annotations

import threading
from array import array
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import TypeVar

from llguidance import LLMatcher

from stopping.formats.tokens import FormatVocabulary

Result = TypeVar("Result")

# llguidance holds the GIL while it takes tokens.
_TOKENS_AT_ONCE = 256


class SharingMatcher:
    """A stand-in for `LLMatcher` whose copies can run in different threads. Each copy is for one thread at a time."""

    # Keeps the matcher that this was copied from alive in its cache, so that other generations can copy it too.
    original: object = None

    def __init__(self, vocabulary: FormatVocabulary, lark: str) -> None:
        self._build = partial(vocabulary.matcher, lark)
        self._matcher, self._tokens = self._build(), array("I")
        # llguidance has a lock of its own, but would wait for that with the GIL held.
        self._turn = threading.Lock()
        self._is_alone = False
        # Cached, so that ending a generation never waits for another copy to compute its mask.
        self._is_accepting = self._matcher.is_accepting()

    def deep_copy(self) -> SharingMatcher:
        other = copy(self)
        other._matcher, other._tokens = self._matcher.deep_copy(), self._tokens[:]
        return other

    def is_error(self) -> bool:
        return self._matcher.is_error()

    def get_error(self) -> str:
        return self._matcher.get_error()

    def is_accepting(self) -> bool:
        return self._is_accepting

    def compute_bitmask(self) -> bytes:
        return self._ask(LLMatcher.compute_bitmask)

    def consume_token(self, token: int) -> bool:
        return self.consume_tokens([token])

    def consume_tokens(self, tokens: list[int]) -> bool:
        taken, self._is_accepting = self._ask(lambda matcher: (matcher.consume_tokens(tokens), matcher.is_accepting()))
        self._tokens.extend(tokens)
        return taken

    def rollback(self, count: int) -> bool:
        done, self._is_accepting = self._ask(lambda matcher: (matcher.rollback(count), matcher.is_accepting()))
        del self._tokens[len(self._tokens) - count :]
        return done

    def validate_tokens(self, tokens: list[int]) -> int:
        accepted = self._ask(lambda matcher: matcher.validate_tokens(tokens))
        if accepted == len(tokens) or self._is_alone:
            return accepted
        # A lexer that is past its limits refuses tokens, and says why only when it is asked for a mask.
        with self._turn:
            (probe := self._matcher.deep_copy()).compute_bitmask()
        if not probe.is_error():
            return accepted
        self._go_alone()
        return self._matcher.validate_tokens(tokens)

    def _ask(self, question: Callable[[LLMatcher], Result]) -> Result:
        with self._turn:
            answer = question(self._matcher)
        if self._is_alone or not self._matcher.is_error():
            return answer
        self._go_alone()
        return question(self._matcher)

    def _go_alone(self) -> None:
        self._matcher, self._turn, self._is_alone = self._build(), threading.Lock(), True
        for start in range(0, len(self._tokens), _TOKENS_AT_ONCE):
            self._matcher.consume_tokens(self._tokens[start : start + _TOKENS_AT_ONCE].tolist())


Matcher = LLMatcher | SharingMatcher
