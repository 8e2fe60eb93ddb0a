"""A seeded run of the real actors and engine under injected faults, checked against solo runs.

python -m tests.actors.simulation SEED          replays one seed
python -m tests.actors.simulation FIRST END     runs a range
"""

from __future__ import annotations

import math
import random
import sys
from collections import Counter

import trio

from engine.interface import Scoring
from stopping import EosRamp, Format, Reason, Reasoning, Repetition, Rules, Steer
from tests.actors.rig import STEP, Caller, Rig, Setup, run_seeded
from tests.actors.toy import CONTEXT, GREEDY, OPEN, PIECES, POISON, Ask, alone, prompt_logprobs

FORMATS = (
    Format("regex", r"abc{3}[ab]{1,9}\."),
    Format("json_schema", '{"type": "array", "items": {"type": "integer"}, "minItems": 1}'),
    Format("json_schema", '{"type": "array", "items": {"enum": [1, 2, 12, 21]}, "uniqueItems": true}'),
)
MISHAPS = (None, None, None, None, "end", "drop", "time", "time", "stall", "stutter", "steer", "steer", "poison")


def simulate(seed: int) -> Counter:
    """Raises if a promise is broken. Returns what happened, by kind."""
    try:
        return run_seeded(seed, _simulate, random.Random(seed))
    except Exception as error:
        error.add_note(f"replay with: python -m tests.actors.simulation {seed}")
        raise


async def _simulate(rng: random.Random) -> Counter:
    setup = Setup(
        blocks=rng.choice([4, 4, 5, 7, 32]),
        step_tokens=rng.choice([7, 24, 64]),
        max_running=rng.choice([2, 8, 8]),
        prefix_caching=rng.random() < 0.8,
        runs_ahead=rng.random() < 0.4,
        cheap_rows=rng.choice([0, 6, 16]),
        lag=rng.choice([0, 0.004, 0.04]),
        slots=0 if rng.random() < 0.6 else rng.choice([2, 3, 5, 30]),
    )
    stem, gentle = _tokens(rng, 40), rng.random() < 0.25
    mishaps = [None if gentle else rng.choice(MISHAPS) for _ in range(rng.randint(2, 5))]
    disaster = rng.choice([Rig.kill_batcher, Rig.hang_batcher]) if rng.random() < 0.08 else None
    async with Rig(setup, rng).running() as rig:
        if disaster:
            rig.nursery.start_soon(_later, rng.uniform(0, 20 * STEP), disaster, rig)
        callers = []
        for mishap in mishaps:
            callers.append(_start(rig, rng, _ask(rng, stem, mishap == "poison"), mishap))
            await trio.sleep(rng.choice([0, 0, rng.uniform(0, 6 * STEP)]))
        # Those who stall read nothing until all others are done, so they had better not be in the way.
        for caller, mishap in zip(callers, mishaps, strict=True):
            if mishap != "stall":
                await caller.done.wait()
        for caller in callers:
            caller.catch_up()
            await caller.done.wait()
        if not disaster:
            await rig.assert_idle()
            assert rig.lost is None
    for caller, mishap in zip(callers, mishaps, strict=True):
        _check(caller, mishap, bool(rig.lost))
    assert rig.link.wasted_tokens <= sum(_cut_short(caller) + setup.runs_ahead for caller in callers)
    seen = Counter(c.answer.finish.reason.name if c.answer.finish else c.outcome for c in callers)
    return seen + Counter(
        preemptions=rig.engine.scheduler.preemptions,
        cached=sum(caller.cached for caller in callers),
        accepted_drafts=rig.link.accepted_drafts,
        rejected_drafts=rig.link.rejected_drafts,
        lost=int(bool(rig.lost)),
    )


def _tokens(rng: random.Random, count: int) -> tuple[int, ...]:
    return tuple(rng.choices(range(POISON + 1, len(PIECES)), k=count))


def _ask(rng: random.Random, stem: tuple[int, ...], poisoned: bool) -> Ask:
    def maybe(share, value, otherwise=None):
        return value if rng.random() < share else otherwise

    format = maybe(0.15, rng.choice(FORMATS))
    reasoning = maybe(0.25, Reasoning(open="<t>", close="</t>", max_tokens=rng.choice([None, 0, 5]), answer_reserve=3))
    prompt = stem[: rng.choice([1, 13, 16, 29, 32, 40])] + _tokens(rng, rng.choice([0, 0, 2, 5, 0 if format else 15]))
    prompt += (POISON,) * poisoned + (OPEN,) * bool(reasoning)
    stops = {
        "stop_strings": maybe(0.5, tuple(rng.sample(["#", "b.", "c a", "é", "1,"], 2)), ()),
        "stop_patterns": maybe(0.15, ("[12][abc]",), ()),
        "stop_token_ids": maybe(0.15, (PIECES.index(b"c"),), ()),
        "land_within": maybe(0.2, 6, 0),
    }
    rules = Rules(
        max_tokens=rng.randint(10, 16) if format else rng.choice([0, 3, 9, 18, 18, CONTEXT * (len(prompt) > 40) or 24]),
        repetition=maybe(0.1, Repetition(max_period=2, repeats=3)),
        eos_ramp=maybe(0.1, EosRamp(target_tokens=9, bias=3)),
        reasoning=reasoning,
        format=format,
        land_on_time=rng.random() < 0.4,
        **({} if format else stops),
    )
    sampling = maybe(0.4, GREEDY._replace(temperature=0.7, seed=rng.getrandbits(64), presence_penalty=0.2), GREEDY)
    scoring = Scoring(output=rng.random() < 0.25, prompt=rng.random() < 0.1)
    return Ask(prompt, rules, sampling, scoring, maybe(0.15, b"other", b""))


def _start(rig: Rig, rng: random.Random, ask: Ask, mishap: str | None) -> Caller:
    when, config = rng.uniform(0, 14 * STEP), {"slow": bool(ask.rules.format)}
    if mishap == "time":
        config["end_at"] = trio.current_time() + when + rng.choice([0, STEP])
        config["end_from"] = math.inf if ask.rules.land_on_time else trio.current_time() + when
    caller = rig.start(ask, stalled=mishap in ("stall", "stutter") or (bool(mishap) and rng.random() < 0.2), **config)

    async def steer():
        for _ in range(2):
            await trio.sleep(when / 2)
            steers = (Steer(max_tokens=rng.randint(0, 20)), Steer(add_stop_strings=("a ", "2")), Steer(wrap_up=True))
            await caller.steer(rng.choice(steers))

    async def stutter():
        while not caller.done.is_set():
            await trio.sleep(rng.uniform(0, 5 * STEP))
            caller.catch_up(for_good=rng.random() < 0.1)

    if mishap not in (None, "stall"):
        rig.nursery.start_soon(stutter)
    if mishap == "end":
        rig.nursery.start_soon(_later, when, caller.end, rng.choice([Reason.CANCELLED, Reason.SHUTDOWN]))
    elif mishap == "drop":
        rig.nursery.start_soon(_later, when, caller.scope.cancel)
    elif mishap == "steer":
        rig.nursery.start_soon(steer)
    return caller


async def _later(delay: float, function, *arguments) -> None:
    await trio.sleep(delay)
    function(*arguments)


def _cut_short(caller: Caller) -> bool:
    return not caller.answer.finish or caller.generation.ended_from_outside


def _check(caller: Caller, mishap: str | None, lost: bool) -> None:
    ask, answer = caller.ask, caller.answer
    allowed = {"finished", {"drop": "dropped", "poison": "fault", "steer": "refused"}.get(mishap), lost and "dropped"}
    assert caller.outcome in allowed
    assert (caller.outcome == "finished") == (answer.finish is not None)
    if mishap == "poison":
        assert not answer.finish or answer.finish.reason.truncated, "logits that are not finite looked like a stop"
        return
    solo = alone(ask, caller.generation.events)
    if answer.finish:
        assert answer == solo
    else:
        assert answer.tokens == solo.tokens[: len(answer.tokens)]
        assert answer.logprobs == solo.logprobs[: len(answer.logprobs)]
        assert solo.text.startswith(answer.text)
        assert solo.reasoning_text.startswith(answer.reasoning_text)
    # A document can be closed on time before its prompt has been read.
    unread = ask.rules.land_on_time and mishap == "time" and not caller.prompt_logprobs
    if ask.scoring.prompt and answer.tokens and not unread:
        assert caller.prompt_logprobs == prompt_logprobs(ask.prompt)


if __name__ == "__main__":
    first, *end = map(int, sys.argv[1:])
    print(dict(sum(map(simulate, range(first, end[0] if end else first + 1)), Counter())))
