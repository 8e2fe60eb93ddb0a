"""`Finding`: a fault in how a model's answers end, with its fix, as `stopline doctor` reports it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from stopping import Vocabulary

# Each end token, with the places that name it.
Sources = Mapping[int, tuple[str, ...]]


@dataclass(frozen=True)
class Finding:
    # A stable, public name for this sort of fault.
    kind: str
    problem: str
    fix: str


def token_name(token: int, vocabulary: Vocabulary) -> str:
    if not 0 <= token < len(vocabulary):
        return str(token)
    return f"{token} {vocabulary.pieces[token].decode(errors='replace')!r}"
