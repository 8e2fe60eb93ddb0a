"""Replay: continuing a call whose server was lost, from the tokens that its caller had received.

The tokens and interventions are fed to a fresh `Generation` in their original order. That rebuilds the held text, stop
matchers, reasoning state and format, and validates everything that the caller sent.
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

# Seconds between checks of the CPU time. A check costs as much as a plain token, so not every token gets one.
CHECK_EVERY = 0.002


@dataclass(frozen=True, slots=True)
class TimeAllowed:
    """The first call's `Generation.time_allows(tokens)`."""

    tokens: int


@dataclass(frozen=True, slots=True)
class Replay:
    tokens: tuple[int, ...]
    text_length: int
    reasoning_length: int
    # Each with the number of tokens before it: a steer, a `TimeAllowed`, or a sampled token that a rule rejected.
    interventions: tuple[tuple[int, Steer | TimeAllowed | int], ...]
    # The finish reason to use if the text that was received shows that the call had ended, but its tokens do not.
    ending: Reason


def digest_prompt(prompt: Sequence[int]) -> str:
    """`Started.prompt_digest`. Replicas of different releases compare it, so the algorithm can never change."""
    return hashlib.sha256(struct.pack(f"<{len(prompt)}I", *prompt)).hexdigest()[:32]


class _Checkpoint:
    """Called before each token. Raises if the caller has left, or if the rules take too much CPU time."""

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
    """Apply the checks of `_Checkpoint` while a `Generation` that is built in this block replays a resume token."""
    before = CHECKPOINT.set(_Checkpoint())
    try:
        yield
    finally:
        CHECKPOINT.reset(before)


def catch_up(generation: Generation, replay: Replay) -> Progress:
    """Feed `replay` to `generation`. Returns all the replayed text, and the `Finish` if the generation ends.

    The result has no tool calls, since the caller got each with the token that closed it. Raises `InvalidRequest` if
    the replay is inconsistent or its rules take too long, and `trio.Cancelled` if the caller has left.
    """
    due, checkpoint = deque(replay.interventions), _Checkpoint()
    step, is_first, position = generation.advance(()), True, 0
    texts, reasoning_texts = [step.text], [step.reasoning_text]
    while step.finish is None and (due or position < len(replay.tokens)):
        checkpoint()
        # The first call asked for forced tokens after each step, before any steer could apply. Keep that order.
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
    # The caller has text that is still held here, and that is released only at the end. So the first call had ended,
    # and was lost between its last Delta and its Finish.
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
