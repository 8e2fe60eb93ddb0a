"""The parts from which a tool call syntax is written: a regular expression, with steps that build the call's JSON.

A string matches itself, and a tuple matches its parts in sequence. Of several alternatives, the earlier is preferred.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias


class Read(enum.Enum):
    """Parts that read something other than a fixed text."""

    # A declared tool's name.
    NAME = enum.auto()
    # JSON as it is, up to the end of the arguments, or of one argument's value.
    JSON = enum.auto()
    JSON_VALUE = enum.auto()
    END_TOKEN = enum.auto()


class Do(enum.Enum):
    """Steps that consume no input. If one fails, that path through the pattern is dropped."""

    # Check that the name so far is a declared tool's whole name.
    END_NAME = enum.auto()
    # Begin the arguments, under the schema of the tool that was named. With no name yet, they are any object.
    BEGIN = enum.auto()
    # Begin an argument's name, after a comma if it is not the first.
    MEMBER = enum.auto()
    # Check that the JSON so far ends in, respectively: a key, one argument's whole value, or the whole arguments.
    AT_KEY = enum.auto()
    AFTER_VALUE = enum.auto()
    AFTER_ARGUMENTS = enum.auto()
    # Check, respectively: that the schema is not enforced, and that the argument just named is declared and new.
    UNENFORCED = enum.auto()
    AWAITED = enum.auto()
    # Check that no call is required.
    MAY_SKIP = enum.auto()


class Mark(enum.Enum):
    """Points of commitment. The first thread to reach a mark is kept, and all other threads are dropped."""

    DECIDED = enum.auto()
    # The text is a call from here on, and can no longer turn out to be an answer.
    OPENED = enum.auto()
    CLOSED = enum.auto()
    # What follows is text again.
    OVER = enum.auto()
    TRACE_OPENED = enum.auto()


@dataclass(frozen=True)
class Space:
    """Any run of white space, or none. `usual` is what `spell` writes for it."""

    usual: str = ""
    characters: str = " \n"


@dataclass(frozen=True)
class Word:
    """A run of `characters` that is read and discarded, such as the model's own id for a call."""

    characters: str
    usual: str


@dataclass(frozen=True)
class Copy:
    """One of `characters`, copied into the JSON unchanged. If `inner`, it must not leave the current argument."""

    characters: str
    inner: bool = False


@dataclass(frozen=True)
class Say:
    """Add this to the JSON."""

    json: str


@dataclass(frozen=True)
class IfType:
    """Check that the schema allows type `name` for this argument, or with `allowed` false, that it does not."""

    name: str
    allowed: bool = True


@dataclass(frozen=True)
class Text:
    """Raw text, matched lazily and escaped into a JSON string. It cannot contain any of `until`.

    Where the schema does not let the string end yet, the text cannot contain all but the last character of `close`
    either.
    """

    until: tuple[str, ...] = ()
    close: str = ""
    # Whether it is exactly one byte.
    once: bool = False


@dataclass(frozen=True)
class Repeat:
    """Zero or more of `part`, matched lazily."""

    part: Part


@dataclass(frozen=True)
class Either:
    options: tuple[Part, ...]


@dataclass(frozen=True)
class Arguments:
    """The pattern of a call's arguments, with a function that writes given arguments in that form."""

    part: Part
    write: Callable[[Mapping[str, Any]], str]


_Plain: TypeAlias = Read | Do | Mark | Space | Word | Copy | Say | IfType | Text
Part: TypeAlias = "str | tuple[Part, ...] | _Plain | Repeat | Either | Arguments"
SPACE, NEW_LINE = Space(), Space("\n")
NAME: Part = (Read.NAME, Do.END_NAME)


def either(*options: Part) -> Either:
    return Either(options)


def maybe(*parts: Part) -> Either:
    """Optional parts that are usually absent, so `spell` leaves them out."""
    return Either(((), parts))


def usually(*parts: Part) -> Either:
    """Optional parts that are usually present, so `spell` writes them."""
    return Either((parts, ()))


def spell(part: Part, name: str = "", arguments: Mapping[str, Any] | None = None) -> str:
    """The usual text of `part`, for a call of this name with these arguments."""
    match part:
        case str():
            return part
        case tuple():
            return "".join(spell(inner, name, arguments) for inner in part)
        case Either(options):
            return spell(options[0], name, arguments)
        case Space(usual, _) | Word(_, usual):
            return usual
        case Arguments(_, write):
            return write(arguments or {})
        case _:
            return name if part is Read.NAME else ""
