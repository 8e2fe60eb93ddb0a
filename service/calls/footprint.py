"""Estimates of the bytes that a call holds, for `service.calls.memory`. The figures are measured, and rounded up.

A constant named `A_THING` is the bytes for each such thing.
"""

from __future__ import annotations

from service.calls.validation import Request
from service.calls.weights import rule_bytes
from stopping import Rules, Steer
from stopping.request import Compiled

# A prompt token is held once for the request, and again for each choice, in the batcher and the drafter.
A_PROMPT_TOKEN, A_CHOICES_TOKEN = 16, 16
# A token of output is held by its `Generation`, and perhaps for a reply that is sent whole.
A_GENERATED_TOKEN, A_KEPT_TOKEN = 300, 64
# Each log probability, as a message and then as JSON.
A_PROMPT_SCORE, A_KEPT_SCORE = 80, 160
# Choices share the JSON of their prompt's log probabilities, but each sends it. This keeps a reply under a gigabyte.
A_CHOICES_SCORE = 8
# A stop string that a steer adds, with its record for a replay.
A_STEERED_STOP, A_STEERED_CHARACTER = 200, 16


def prompt_bytes(request: Request) -> int:
    """What all choices of one prompt share."""
    scores = (request.scoring.top + 2) * A_PROMPT_SCORE if request.scoring.prompt else 0
    return len(request.carried) + len(request.prompt) * (A_PROMPT_TOKEN + scores)


def choice_bytes(request: Request) -> int:
    """What a choice holds when it starts, beside its rules."""
    earlier = len(request.tokens) - len(request.prompt) + (len(request.replay.tokens) if request.replay else 0)
    scores = (request.scoring.top + 2) * A_CHOICES_SCORE if request.scoring.prompt else 0
    return len(request.prompt) * (A_CHOICES_TOKEN + scores) + earlier * A_GENERATED_TOKEN


def format_bytes(compiled: Compiled) -> int:
    """The part of `rule_bytes` that is also shared with other requests that have the same format."""
    return rule_bytes(Rules(), Compiled(format=compiled.format))[0]


def steer_bytes(steer: Steer) -> int:
    return sum(A_STEERED_STOP + A_STEERED_CHARACTER * len(string) for string in steer.add_stop_strings)


def kept_token_bytes(request: Request) -> int:
    return A_KEPT_TOKEN + ((request.scoring.top + 1) * A_KEPT_SCORE if request.scoring.output else 0)
