"""Single promises of the request actor, the link and the batcher together."""

import functools
import inspect
import json
import random
from dataclasses import replace

import pytest
import trio

from actors.batcher import PATIENCE
from engine.interface import Scoring
from stopping import Format, Reason, Repetition, Rules, Steer
from tests.actors.rig import MOST_UNREAD, STEP, STEP_TIMEOUT, Rig, Setup, run_seeded
from tests.actors.toy import GREEDY, PIECES, POISON, Ask, alone

PROMPT = tuple(random.Random(0).choices(range(2, len(PIECES)), k=60))
WARM = GREEDY._replace(temperature=1.5)
LONG = Ask(PROMPT[:4], Rules(max_tokens=40, ignore_eos=True))
ENDINGS = {
    Reason.EOS: Rules(eos_bias=3),
    Reason.STOP_STRING: Rules(stop_strings=("a", "1"), ignore_eos=True),
    Reason.STOP_PATTERN: Rules(stop_patterns=("[ab12]",), ignore_eos=True),
    Reason.STOP_TOKEN: Rules(stop_token_ids=tuple(range(2, 8)), ignore_eos=True),
    Reason.FORMAT_COMPLETE: Rules(format=Format("regex", "[ab]{4}")),
    Reason.REPETITION: Rules(repetition=Repetition(max_period=8, repeats=2), ignore_eos=True),
    Reason.MAX_TOKENS: Rules(max_tokens=5, ignore_eos=True),
    Reason.CONTEXT: Rules(max_tokens=99, ignore_eos=True),
}


def rigged(**setup):
    """Runs the test on the virtual clock, with a rig that must be left idle."""

    def decorate(test):
        async def run(arguments):
            async with Rig(Setup(**setup), random.Random(0)).running() as rig:
                await test(rig, **arguments)
                if not rig.lost:
                    await rig.assert_idle()

        @functools.wraps(test)
        def wrapper(**arguments):
            run_seeded(0, run, arguments)

        signature = inspect.signature(test)
        wrapper.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        del wrapper.__wrapped__
        return wrapper

    return decorate


@pytest.mark.parametrize("reason", ENDINGS)
@rigged()
async def test_in_lock_step_no_ending_wastes_a_token(rig, reason):
    callers = [rig.start(Ask(PROMPT[:9], ENDINGS[reason], WARM._replace(seed=seed))) for seed in range(6)]
    for caller in callers:
        await caller.done.wait()
    await rig.assert_idle()
    assert reason in {caller.answer.finish.reason for caller in callers}
    assert rig.link.wasted_tokens == 0


@rigged(runs_ahead=True, latency=STEP / 2)
async def test_running_ahead_wastes_one_token_at_a_stop_and_none_at_a_budget(rig):
    await rig.answer(LONG)
    await rig.assert_idle()
    assert rig.link.wasted_tokens == 0
    answer = (await rig.answer(Ask(PROMPT[:9], ENDINGS[Reason.STOP_PATTERN], WARM))).answer
    await rig.assert_idle()
    assert (answer.finish.reason, rig.link.wasted_tokens) == (Reason.STOP_PATTERN, 1)


@rigged(runs_ahead=True, latency=STEP / 2)
async def test_running_ahead_keeps_the_model_from_waiting_for_its_grants(rig):
    assert (await rig.answer(LONG)).answer == alone(LONG)
    assert trio.current_time() < 41 * STEP


@rigged(latency=STEP / 2)
async def test_in_lock_step_the_model_waits_for_each_grant(rig):
    await rig.answer(LONG)
    assert trio.current_time() == pytest.approx(40 * (STEP / 2 + STEP))


@rigged(blocks=4, max_running=1)
async def test_a_stalled_reader_gives_up_its_seat_and_blocks_and_loses_nothing(rig):
    stalled = rig.start(LONG, stalled=True)
    await trio.sleep(10 * STEP_TIMEOUT)
    assert len(stalled.answer.tokens) == MOST_UNREAD
    began, other = trio.current_time(), Ask(PROMPT[:50], Rules(max_tokens=10, ignore_eos=True))
    assert (await rig.answer(other)).answer == alone(other)
    assert trio.current_time() - began < 11 * STEP + PATIENCE
    stalled.catch_up()
    await stalled.done.wait()
    assert (stalled.answer, rig.link.load.preemptions) == (alone(LONG), 1)


@rigged(blocks=5, step_tokens=8)
async def test_a_long_prompt_is_not_starved_by_a_stream_of_short_ones(rig):
    short = Ask(PROMPT[:2], Rules(max_tokens=6, ignore_eos=True))
    for index in range(40):
        rig.start(short)
        if index == 5:
            long = rig.start(Ask(PROMPT, Rules(max_tokens=2)))
        await trio.sleep(2 * STEP)
    assert long.outcome == "finished"
    await trio.sleep(1)


@rigged()
async def test_a_prefix_is_cached_for_the_same_salt_only(rig):
    ask = Ask(PROMPT[:40], Rules(max_tokens=3))
    callers = [await rig.answer(replace(ask, salt=salt)) for salt in (b"", b"", b"other")]
    assert [caller.cached for caller in callers] == [0, 32, 0]
    assert all(caller.answer == alone(ask) for caller in callers)


@rigged()
async def test_logits_that_are_not_finite_fail_that_request_alone(rig):
    poisoned = rig.start(replace(LONG, prompt=(*PROMPT[:4], POISON)))
    assert (await rig.answer(LONG)).answer == alone(LONG)
    assert (poisoned.outcome, poisoned.answer.finish) == ("fault", None)


@pytest.mark.parametrize("scored", [False, True])
@rigged(cheap_rows=16)
async def test_the_model_chooses_again_where_a_format_refuses_its_token_and_forces_none(rig, scored):
    numbers = {"enum": [1, 11, 111, 1111, 11111, 111111]}
    unique = Format("json_schema", json.dumps({"type": "array", "items": numbers, "uniqueItems": True}))
    repeats = GREEDY._replace(logit_bias=((PIECES.index(b","), 60), (PIECES.index(b"1"), 30)))
    ask = Ask(PROMPT[:14], Rules(format=unique, max_tokens=40, land_on_time=True), repeats, Scoring(output=scored))
    assert (await rig.answer(ask, slow=True)).answer == alone(ask)
    for steps in range(4, 12):
        caller = await rig.answer(ask, slow=True, end_at=trio.current_time() + (steps + 10.5) * STEP)
        items = json.loads(caller.answer.text)
        assert (items[:2], len(set(items)), caller.answer.finish.landed) == ([1, 11], len(items), True)
        assert None in dict(caller.generation.events).values()


@rigged()
async def test_a_time_limit_keeps_the_token_in_flight(rig):
    answer = (await rig.answer(LONG, end_from=2.5 * STEP, end_at=9 * STEP)).answer
    assert (answer.finish.reason, len(answer.tokens), rig.link.wasted_tokens) == (Reason.TIME, 3, 0)


@rigged()
async def test_a_time_limit_ends_a_stalled_call_too(rig):
    caller = await rig.answer(LONG, stalled=True, end_from=1, end_at=2)
    assert (caller.answer.finish.reason, trio.current_time()) == (Reason.TIME, 2)


@rigged()
async def test_an_invalid_steer_ends_the_call_and_frees_its_blocks(rig):
    caller = rig.start(LONG)
    await trio.sleep(3 * STEP)
    await caller.steer(Steer(add_stop_strings=("",)))
    await caller.done.wait()
    assert caller.outcome == "refused"


@pytest.mark.parametrize(
    ("disaster", "says", "within"),
    [(Rig.kill_batcher, "exited", 0), (Rig.hang_batcher, "not answered", STEP_TIMEOUT)],
)
@rigged()
async def test_a_dead_or_hung_batcher_is_noticed_in_time(rig, disaster, says, within):
    caller = rig.start(LONG)
    await trio.sleep(3.5 * STEP)
    disaster(rig)
    with trio.fail_after(within + STEP):
        await caller.done.wait()
    assert says in rig.lost
    assert caller.answer.finish is None
