"""Share the start-up cost of a large format: build its matcher once, as an *original*, and copy it for each use."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from stopping.formats.compiled import CompiledFormat
from stopping.formats.document import Document
from stopping.formats.matchers import Matcher, SharingMatcher
from stopping.formats.tokens import FormatVocabulary
from stopping.sharing import Shared

Value = TypeVar("Value")

# A generated grammar within both of these sizes takes only a few milliseconds to start, so it is not shared.
LARGE_GRAMMAR, LONG_CLOSING = 4096, 512
# Copies share a lexer, which grows with use. So an original gives only as many copies as a request may have choices.
MOST_COPIES = 128


@dataclass(eq=False)
class _Original(Generic[Value]):
    value: Value
    copies: int = 1

    def serves_another(self) -> bool:
        self.copies += 1
        return self.copies <= MOST_COPIES


_ORIGINALS: Shared[_Original[Any]] = Shared(lambda _: 1, 2)


def is_large(compiled: CompiledFormat) -> bool:
    """Whether the format is worth sharing. A caller's own grammar always is, since a short one can be costly."""
    return len(compiled.lark) > LARGE_GRAMMAR or compiled.shortest > LONG_CLOSING or compiled.format.kind == "grammar"


def begin_document(compiled: CompiledFormat, vocabulary: FormatVocabulary, reserved: frozenset[int]) -> Document:
    if not is_large(compiled):
        return Document(compiled, vocabulary, reserved)

    def begin() -> Document:
        document = Document(compiled, vocabulary, reserved, SharingMatcher(vocabulary, compiled.lark))
        document.plan()
        return document

    original = _original((compiled, vocabulary, reserved), begin)
    document = original.value.fork()
    document.original = original
    return document


def begin_matcher(lark: str, vocabulary: FormatVocabulary) -> Matcher:
    if len(lark) <= LARGE_GRAMMAR:
        return vocabulary.matcher(lark)
    original = _original((lark, vocabulary), lambda: SharingMatcher(vocabulary, lark))
    matcher = original.value.deep_copy()
    matcher.original = original
    return matcher


def _original(key: Hashable, make: Callable[[], Value]) -> _Original[Value]:
    return _ORIGINALS.get(key, lambda: _Original(make()), _Original.serves_another)
