"""The states of a `Walker` in a JSON document. They are never changed, so many continuations can be tried from one."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stopping.formats.layout import Position
from stopping.formats.scalars import Scan

_MOST_RECENT = 256


class Want(NamedTuple):
    """An expected value: if `value` comes, the container `shape` moves to position `then`."""

    shape: int
    value: int
    then: Position


class Seen:
    """An immutable set, kept in two parts so that adding a member copies only the small part."""

    __slots__ = ("_earlier", "_recent")

    def __init__(self, earlier: frozenset[Hashable] = frozenset(), recent: frozenset[Hashable] = frozenset()) -> None:
        self._earlier, self._recent = earlier, recent

    def __contains__(self, member: object) -> bool:
        return member in self._recent or member in self._earlier

    def __len__(self) -> int:
        return len(self._earlier) + len(self._recent)

    def plus(self, member: Hashable) -> Seen:
        if member in self:
            return self
        if len(self._recent) >= _MOST_RECENT:
            return Seen(self._earlier | self._recent, frozenset((member,)))
        return Seen(self._earlier, self._recent | {member})


class Contents(NamedTuple):
    """What a container holds so far."""

    written: int = 0
    # An object's names, or an array's items if they are compared.
    seen: Seen = Seen()
    # Its items, or its names with their values, if the container itself is compared.
    parts: tuple[Any, ...] = ()


_NOTHING = Contents()


@dataclass(slots=True, eq=False, repr=False)
class Slot:
    """The place of one value in the document.

    `tails` maps each shape that the value may have to the text that closes the document after it. A shape with no such
    text is left out.
    """

    parent: Slot | None
    name: int | str
    depth: int
    wants: list[Want]
    tails: dict[int, bytes]
    before: Contents = _NOTHING
    # Whether the value is, or is part of, an item that has to differ from others.
    compared: bool = False
    # Whether some container around it refuses a repeated item or name.
    guarded: bool = False

    @property
    def pointer(self) -> str:
        steps, slot = [], self
        while slot.parent is not None:
            steps.append("/" + str(slot.name).replace("~", "~0").replace("/", "~1"))
            slot = slot.parent
        return "".join(reversed(steps))


@dataclass(slots=True)
class BeforeValue:
    slot: Slot
    needs_colon: bool = False
    spaces: int = 0


@dataclass(slots=True)
class InScalar:
    """`text` is kept only in a slot that is compared."""

    slot: Slot
    scans: list[tuple[int, Scan]]
    text: bytes = b""


@dataclass(slots=True)
class InContainer:
    """After an opening bracket, a member, or an object's comma. `places` are shapes with their positions."""

    slot: Slot
    places: dict[int, Position]
    contents: Contents = _NOTHING
    after_comma: bool = False
    spaces: int = 0


@dataclass(slots=True)
class InKey:
    slot: Slot
    scans: list[tuple[int, Scan]]
    wants: dict[int, list[Want]]
    key: bytes
    contents: Contents


@dataclass(slots=True)
class Done:
    slot: Slot


State = BeforeValue | InScalar | InContainer | InKey | Done
