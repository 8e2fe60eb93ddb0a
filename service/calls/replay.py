"""Going on with a call whose server was lost, from what its caller had received.

The tokens and interventions go through a fresh `Generation` in their first order. So held text, matchers, reasoning
and formats come out as they were, and nothing is taken on trust.
"""

from __future__ import annotations

import hashlib
import math
import struct
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from actors.toil import Toil
from service.threads import stop_if_abandoned
from stopping import Generation, Progress, Reason, Steer
from stopping.errors import invalid
from stopping.interruption import CHECKPOINT

# Seconds. A check costs as much as a plain token does.
CHECK_EVERY = 0.002


@dataclass(frozen=True, slots=True)
class TimeAllowed:
    tokens: int


@dataclass(frozen=True, slots=True)
class Replay:
    tokens: tuple[int, ...]
    text_length: int
    reasoning_length: int
    # Each after that many tokens: a steer, news of the time, or the model's token that a rule refused.
    interventions: tuple[tuple[int, Steer | TimeAllowed | int], ...]
    # Why the first call ended, if its text shows that it did and its tokens do not.
    ending: Reason


def digest_prompt(prompt: Sequence[int]) -> str:
    """Replicas of different releases compare this, so what goes into it can never change."""
    return hashlib.sha256(struct.pack(f"<{len(prompt)}I", *prompt)).hexdigest()[:32]


class _Checkpoint:
    """Called before each token."""

    def __init__(self) -> None:
        self._toil, self._tokens, self._due = Toil(), 0, -math.inf

    def __call__(self) -> None:
        self._tokens += 1
        if (now := time.monotonic()) >= self._due:
            stop_if_abandoned()
            self._toil.took(self._tokens)
            self._toil.stop(self._tokens)
            self._tokens, self._due = 0, now + CHECK_EVERY


@contextmanager
def stoppable() -> Iterator[None]:
    """In this block, a `Generation` that replays a snapshot stops as `catch_up` would."""
    before = CHECKPOINT.set(_Checkpoint())
    try:
        yield
    finally:
        CHECKPOINT.reset(before)


def catch_up(generation: Generation, replay: Replay) -> Progress:
    """All the text of the replayed tokens, and the `Finish` if they end the generation.

    It has no tool calls, since the caller got each one with the token that closed it. It stops if its thread
    is abandoned, and raises `InvalidRequest` for rules that take too long.
    """
    due, checkpoint = deque(replay.interventions), _Checkpoint()
    step, is_first, position = generation.advance(()), True, 0
    texts, reasoning_texts = [step.text], [step.reasoning_text]
    while step.finish is None and (due or position < len(replay.tokens)):
        checkpoint()
        # As in the first call, where this came before any steer could.
        if step.tokens or is_first:
            generation.forced()
        if due and due[0][0] == position:
            step = _intervene(generation, due.popleft()[1])
            if step.tokens:
                raise invalid("replay.interventions", f": these rules refuse no token at position {position}")
        elif position < len(replay.tokens):
            step = generation.advance(replay.tokens[position : position + 1])
            if not step.tokens:
                raise invalid(f"replay.token_ids[{position}]", " cannot have come from these rules")
            position += 1
        else:
            break
        is_first = False
        texts.append(step.text)
        reasoning_texts.append(step.reasoning_text)
    if due or position < len(replay.tokens):
        raise invalid("replay", " goes on past the generation's end, or is out of order: send it as it was received")
    whole = Progress((), "".join(texts), "".join(reasoning_texts), step.finish)
    # Held text is released only at an end. So the call was lost between its last Delta and its Finish.
    if whole.finish is None and _lacks_text(whole, replay):
        step = generation.end(replay.ending)
        whole = Progress((), whole.text + step.text, whole.reasoning_text + step.reasoning_text, step.finish)
    if _lacks_text(whole, replay):
        raise invalid("replay.text_length", " or reasoning_length is more than replay.token_ids gave")
    return whole


def _intervene(generation: Generation, what: Steer | TimeAllowed | int) -> Progress:
    if isinstance(what, TimeAllowed):
        return generation.time_allows(what.tokens)
    return generation.steer(what) if isinstance(what, Steer) else generation.advance((what,))


def _lacks_text(whole: Progress, replay: Replay) -> bool:
    return len(whole.text) < replay.text_length or len(whole.reasoning_text) < replay.reasoning_length
