"""Going on with a call whose server was lost, from what its caller had received.

The tokens and interventions go through a fresh `Generation` in their first order. So held text, matchers, reasoning
and formats come out as they were, and nothing is taken on trust.
"""

from __future__ import annotations

import hashlib
import struct
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from stopping import Generation, Progress, Reason, Steer
from stopping.errors import invalid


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


def catch_up(generation: Generation, replay: Replay) -> Progress:
    """All the text of the replayed tokens, and the `Finish` if they end the generation.

    It has no tool calls, since the caller got each one with the token that closed it.
    """
    due = deque(replay.interventions)
    steps = [generation.advance(())]
    position = 0
    while steps[-1].finish is None and (due or position < len(replay.tokens)):
        # As in the first call, where this came before any steer could.
        if steps[-1].tokens or len(steps) == 1:
            generation.forced()
        if due and due[0][0] == position:
            steps.append(_intervene(generation, due.popleft()[1]))
            if steps[-1].tokens:
                raise invalid("replay.interventions", f": these rules refuse no token at position {position}")
        elif position < len(replay.tokens):
            steps.append(generation.advance(replay.tokens[position : position + 1]))
            if not steps[-1].tokens:
                raise invalid(f"replay.token_ids[{position}]", " cannot have come from these rules")
            position += 1
        else:
            break
    if due or position < len(replay.tokens):
        raise invalid("replay", " goes on past the generation's end, or is out of order: send it as it was received")
    # Held text is released only at an end. So the call was lost between its last Delta and its Finish.
    if steps[-1].finish is None and _lacks_text(_join(steps), replay):
        steps.append(generation.end(replay.ending))
    if _lacks_text(whole := _join(steps), replay):
        raise invalid("replay.text_length", " or reasoning_length is more than replay.token_ids gave")
    return whole


def _intervene(generation: Generation, what: Steer | TimeAllowed | int) -> Progress:
    if isinstance(what, TimeAllowed):
        return generation.time_allows(what.tokens)
    return generation.steer(what) if isinstance(what, Steer) else generation.advance((what,))


def _join(steps: list[Progress]) -> Progress:
    text, reasoning_text = "".join(step.text for step in steps), "".join(step.reasoning_text for step in steps)
    return Progress((), text, reasoning_text, steps[-1].finish)


def _lacks_text(whole: Progress, replay: Replay) -> bool:
    return len(whole.text) < replay.text_length or len(whole.reasoning_text) < replay.reasoning_length
