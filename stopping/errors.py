"""`InvalidRequest`, and the types from which error messages and warnings are built.

Messages name fields as the gRPC API does. HTTP protocols and the command line have other names for them, so a message
records which of its parts are fields, and `rename_fields` replaces those. Searching the text would be unsafe, because a
quoted value may look like a field.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

Code = Literal["invalid_argument", "context_length_exceeded"]


class Field(str):
    """The path of a field within a message, such as `stopping.stop_strings[2]`."""


class Phrase(str):
    """A string that remembers the plain strings and `Field`s from which it was joined."""

    parts: tuple[str, ...]

    def __new__(cls, *parts: str) -> Phrase:
        phrase = super().__new__(cls, "".join(parts))
        phrase.parts = tuple(inner for part in parts for inner in _parts(part))
        return phrase


class InvalidRequest(ValueError):
    """An invalid request. The message names the field, its value, and how to correct it."""

    # The field at fault, if there is one.
    field: str | None = None
    code: Code = "invalid_argument"
    # The message, with its fields marked.
    phrase: Phrase | None = None


def invalid(subject: str, *rest: str, code: Code = "invalid_argument") -> InvalidRequest:
    """Build an `InvalidRequest` whose message is the arguments, joined.

    `subject` is the path of the field at fault, or a `Phrase` that contains that field. Wrap any other field that the
    message names in `Field`.
    """
    subject = subject if isinstance(subject, Phrase) else Field(subject)
    phrase = Phrase(subject, *rest)
    error = InvalidRequest(str(phrase))
    error.phrase = phrase
    error.field, error.code = next((str(part) for part in _parts(subject) if isinstance(part, Field)), None), code
    return error


def rename_fields(message: str, name_of: Callable[[str], str]) -> str:
    """An error's or a warning's text, with each field under the name that `name_of` gives its path."""
    return "".join(name_of(part) if isinstance(part, Field) else part for part in _parts(message))


def excerpt(text: str, most: int = 60) -> str:
    """A caller's text, quoted and cut to a size that fits in an error message."""
    return repr(text) if len(text) <= most else f"{text[:most]!r}..."


def _parts(text: str) -> tuple[str, ...]:
    return text.parts if isinstance(text, Phrase) else (text,)
