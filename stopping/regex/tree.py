"""A pattern as a tree.

Trees are made by the functions here, which keep two things true:

- `NEVER` is a whole tree or absent from it. Every partial match can therefore be completed, and no text is held for a
  dead branch.
- Each tree knows its `size` in automaton nodes, so one that is too large is refused without being written out.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from stopping.regex.characters import Ranges, occurs_in_text


@dataclass(frozen=True, slots=True)
class _Measured:
    size: int
    matches_empty: bool


@dataclass(frozen=True, slots=True)
class OneOf(_Measured):
    ranges: Ranges


@dataclass(frozen=True, slots=True)
class Chain(_Measured):
    parts: tuple[Tree, ...]


@dataclass(frozen=True, slots=True)
class Choice(_Measured):
    branches: tuple[Tree, ...]


@dataclass(frozen=True, slots=True)
class Repeat(_Measured):
    body: Tree
    least: int
    most: int | None


Tree = OneOf | Chain | Choice | Repeat

EMPTY = Chain(0, True, ())
NEVER = Choice(0, False, ())


def one_of(ranges: Ranges) -> Tree:
    return OneOf(1, False, ranges) if occurs_in_text(ranges) else NEVER


def chain(parts: Iterable[Tree]) -> Tree:
    kept = tuple(part for part in parts if part is not EMPTY)
    if any(part is NEVER for part in kept):
        return NEVER
    if len(kept) <= 1:
        return kept[0] if kept else EMPTY
    return Chain(sum(part.size for part in kept), all(part.matches_empty for part in kept), kept)


def choice(branches: Iterable[Tree]) -> Tree:
    kept = tuple(branch for branch in branches if branch is not NEVER)
    if len(kept) <= 1:
        return kept[0] if kept else NEVER
    forks = len(kept) - 1
    return Choice(forks + sum(branch.size for branch in kept), any(branch.matches_empty for branch in kept), kept)


def repeat(body: Tree, least: int, most: int | None) -> Tree:
    if body is EMPTY or most == 0:
        return EMPTY
    if body is NEVER:
        return NEVER if least else EMPTY
    copies, forks = (max(least, 1), 1) if most is None else (most, most - least)
    return Repeat(copies * body.size + forks, least == 0 or body.matches_empty, body, least, most)
