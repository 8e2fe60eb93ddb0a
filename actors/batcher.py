"""The batcher actor, which owns the engine. It has its process to itself, so a step may block the event loop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import assert_never

import trio

from actors.messages import Admit, Failed, FromBatcher, Grant, Load, Pause, Release, Sampled, Score, ToBatcher
from engine import sampler
from engine.core import Engine, Fault, Output, Scoring

# After a step, how long to wait for the requests that were in it. One that is late sits out a step.
PATIENCE = 0.015
# How long to listen for news between steps when nobody owes an answer.
GLANCE = 0.001


async def run_batcher(
    engine: Engine,
    inbox: trio.abc.ReceiveChannel[Sequence[ToBatcher]],
    out: trio.abc.SendChannel[Sequence[FromBatcher]],
) -> None:
    """Step for as long as anyone has credit. Returns when the front end has gone."""
    owing: set[int] = set()
    wait = math.inf
    with suppress(trio.EndOfChannel, trio.BrokenResourceError):
        while True:
            with trio.move_on_after(wait):
                async for frame in inbox:
                    for message in frame:
                        _apply(engine, message)
                        owing.discard(message.request)
                    if not owing:
                        break
                else:
                    return
            results = engine.step()
            owing = {result.request for result in results or () if isinstance(result, Output)}
            wait = math.inf if results is None else PATIENCE if owing else GLANCE
            await out.send([*map(_message, results or ()), _load(engine)])


def _apply(engine: Engine, message: ToBatcher) -> None:
    match message:
        case Grant():
            constraints = tuple(
                sampler.Constraint(only=item) if isinstance(item, int) else sampler.Constraint(*item)
                for item in message.constraints
            )
            engine.grant(message.request, message.position, constraints, message.forced, message.draft)
        case Admit():
            sampling, scoring = sampler.Sampling(**message.sampling._asdict()), Scoring(**message.scoring._asdict())
            engine.admit(message.request, message.tokens, message.prompt_length, sampling, scoring)
        case Pause():
            engine.pause(message.request)
        case Release():
            engine.release(message.request)
        case _:
            assert_never(message)


def _message(result: Output | Fault) -> Sampled | Failed:
    if isinstance(result, Fault):
        return Failed(result.request, result.cause)
    return Sampled(
        result.request, result.tokens, result.overruled, _scores(result.scores), _scores(result.prompt_scores)
    )


def _scores(scores: tuple[sampler.Score, ...]) -> tuple[Score, ...]:
    return tuple([Score(score.logprob, score.top, score.watched_probability) for score in scores])


def _load(engine: Engine) -> Load:
    scheduler = engine.scheduler
    running = scheduler.running
    return Load(running, len(engine) - running, scheduler.used_blocks, scheduler.preemptions)
