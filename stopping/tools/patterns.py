"""The terms in which a syntax is written: a regular expression, with steps that build the call as it is read.

A string stands for itself, and a tuple for its parts in a row. Where there is a choice, the earlier is preferred.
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
    """Steps that read nothing. One that fails rules out the way through it."""

    # The name so far is a whole one.
    END_NAME = enum.auto()
    # Begin the arguments, under the schema of the tool that was named. With no name yet, they are any object.
    BEGIN = enum.auto()
    # Begin an argument's name, after a comma if it is not the first.
    MEMBER = enum.auto()
    # The JSON so far ends in: the start of a name, a whole value of one argument, the whole arguments.
    AT_KEY = enum.auto()
    AFTER_VALUE = enum.auto()
    AFTER_ARGUMENTS = enum.auto()
    # The arguments are the model's own, and the one that has just been named is declared and has not come yet.
    UNENFORCED = enum.auto()
    AWAITED = enum.auto()
    # No call is owed.
    MAY_SKIP = enum.auto()


class Mark(enum.Enum):
    """The first reading to reach one of these is the only one that goes on."""

    DECIDED = enum.auto()
    # The text is a call from here on, and can no longer turn out to be an answer.
    OPENED = enum.auto()
    CLOSED = enum.auto()
    # What follows is text again.
    OVER = enum.auto()
    TRACE_OPENED = enum.auto()


@dataclass(frozen=True)
class Space:
    """Any run of white space, or none."""

    usual: str = ""
    characters: str = " \n"


@dataclass(frozen=True)
class Word:
    """Something that is read and forgotten, such as the model's own id for a call."""

    characters: str
    usual: str


@dataclass(frozen=True)
class Copy:
    """One of these characters, which is JSON as it is. If it is `inner`, it must stay within one argument."""

    characters: str
    inner: bool = False


@dataclass(frozen=True)
class Say:
    """Add this to the JSON."""

    json: str


@dataclass(frozen=True)
class IfType:
    """The schema allows this argument to be of that type, or with `allowed` false, does not."""

    name: str
    allowed: bool = True


@dataclass(frozen=True)
class Text:
    """As little unescaped text as will do, which goes into a JSON string. It holds none of `until`.

    Where the string may not end yet, it cannot hold nearly all of its `close` marker either.
    """

    until: tuple[str, ...] = ()
    close: str = ""
    # Whether it is exactly one byte.
    once: bool = False


@dataclass(frozen=True)
class Repeat:
    """As few times as will do, which may be none."""

    part: Part


@dataclass(frozen=True)
class Either:
    options: tuple[Part, ...]


@dataclass(frozen=True)
class Arguments:
    part: Part
    write: Callable[[Mapping[str, Any]], str]


_Plain: TypeAlias = Read | Do | Mark | Space | Word | Copy | Say | IfType | Text
Part: TypeAlias = "str | tuple[Part, ...] | _Plain | Repeat | Either | Arguments"
SPACE, NEW_LINE = Space(), Space("\n")
NAME: Part = (Read.NAME, Do.END_NAME)


def either(*options: Part) -> Either:
    return Either(options)


def maybe(*parts: Part) -> Either:
    """Usually absent."""
    return Either(((), parts))


def usually(*parts: Part) -> Either:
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
