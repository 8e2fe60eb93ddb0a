"""The stopping rules, written the slow and obvious way.

After every token it decodes everything again and searches everything again, so
it shares no idea, and no bug, with an incremental implementation.
"""

from __future__ import annotations

import codecs
from dataclasses import dataclass
from typing import Any

from tests.scripted.tape import END_TOKENS, RUNNER_UP, SPECIAL_TOKENS


@dataclass(frozen=True)
class Outcome:
    reason: str
    matched_text: str
    pieces: list[bytes]
    # shown[n] is all the text that the caller must have after n tokens.
    shown: list[str]


@dataclass(frozen=True)
class Character:
    value: str
    token: int
    hidden: bool


def play(script: list[bytes], rules: dict[str, Any], room: int) -> Outcome:
    """What a server must answer when the model says `script` with `room` tokens of context left."""
    stops = rules.get("stop_strings", [])
    include = rules.get("include_stop", False)
    stop_tokens = rules.get("stop_tokens", [])
    end_tokens = () if rules.get("ignore_eos") else END_TOKENS
    pieces: list[bytes] = []
    shown = [""]

    def finish(reason: str, characters: list[Character], matched: str = "") -> Outcome:
        return Outcome(reason, matched, pieces, [*shown[: len(pieces)], _visible(characters)])

    if rules.get("max_tokens") == 0:
        return finish("MAX_TOKENS", [])
    for count, piece in enumerate([*script, END_TOKENS[0]], start=1):
        may_end = count > rules.get("min_tokens", 0)
        if not may_end and (piece in end_tokens or piece in stop_tokens):
            piece = RUNNER_UP
        pieces.append(piece)
        if piece in end_tokens:
            return finish("EOS", _decode(pieces[:-1], final=True))
        if piece in stop_tokens:
            return finish("STOP_TOKEN", _decode(pieces if include else pieces[:-1], final=True))
        characters = _decode(pieces, final=False)
        matches = [
            (end, start, stop)
            for stop in stops
            for start, end in _occurrences(characters, stop)
            if may_end and characters[end - 1].token == count
        ]
        if matches:
            end, start, stop = min(matches)
            return finish("STOP_STRING", characters[: end if include else start], stop)
        if count == rules.get("max_tokens"):
            return finish("MAX_TOKENS", characters)
        if count == room:
            return finish("CONTEXT", characters)
        held_from = [] if include else [_open_prefix(characters, stop) for stop in stops]
        shown.append(_visible(characters[: min(held_from, default=len(characters))]))
    raise ValueError("the script never ends: give the case a max_tokens")


def _decode(pieces: list[bytes], final: bool) -> list[Character]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    characters = []
    for count, piece in enumerate(pieces, start=1):
        hidden = piece in SPECIAL_TOKENS
        text = piece.decode() if hidden else decoder.decode(piece)
        characters += [Character(value, count, hidden) for value in text]
    tail = decoder.decode(b"", final) if final else ""
    return characters + [Character(value, len(pieces), False) for value in tail]


def _visible(characters: list[Character]) -> str:
    return "".join(c.value for c in characters if not c.hidden)


def _view(characters: list[Character], stop: str) -> tuple[str, list[int]]:
    """The text that `stop` is matched against, and where each character came from."""
    sees_hidden = any(token.decode() in stop for token in SPECIAL_TOKENS)
    places = [i for i, c in enumerate(characters) if sees_hidden or not c.hidden]
    return "".join(characters[i].value for i in places), places


def _occurrences(characters: list[Character], stop: str) -> list[tuple[int, int]]:
    text, places = _view(characters, stop)
    starts = [i for i in range(len(text)) if text.startswith(stop, i)]
    return [(places[i], places[i + len(stop) - 1] + 1) for i in starts]


def _open_prefix(characters: list[Character], stop: str) -> int:
    """Where the longest tail that could still grow into `stop` begins."""
    text, places = _view(characters, stop)
    tails = (i for i in range(len(text)) if stop.startswith(text[i:]) and text[i:] != stop)
    return next((places[i] for i in tails), len(characters))
