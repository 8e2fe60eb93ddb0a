"""Landing on time, on the virtual clock."""

import json
import re
from dataclasses import replace

import pytest
import trio

from actors.closings import CLOSINGS_REMEMBERED, MOST_FOR_OTHERS, TOKEN_COST, Closings
from actors.pace import PLENTY, Pace
from engine.interface import Scoring
from stopping import Format, Reason, Reasoning, Rules, Steer
from tests.actors.rig import MOST_UNREAD, STEP
from tests.actors.test_requests import LONG, PROMPT, rigged
from tests.actors.toy import GREEDY, OPEN, PIECES, Ask, alone

NUMBERS = Format("json_schema", '{"type": "array", "items": {"type": "integer"}, "minItems": 4}')


def wanting(bias):
    return GREEDY._replace(temperature=1.0, logit_bias=tuple((PIECES.index(piece), by) for piece, by in bias.items()))


# None of these ends before the context is full, after 60 steps.
LIST = Ask(PROMPT[:4], Rules(format=NUMBERS, land_on_time=True), wanting({b"]": -99, b",": 2}))
PROSE = Ask(PROMPT[:4], Rules(ignore_eos=True, land_on_time=True), wanting({b"ab": 9, b". ": 7}))
THINKING = Reasoning(open="<t>", close="</t>", answer_reserve=10)
THINKER = Ask((*PROMPT[:3], OPEN), replace(PROSE.rules, reasoning=THINKING), wanting({b"</": -99}))


def assert_landed(caller, end_at):
    finish = caller.answer.finish
    assert (finish.reason, finish.truncated, finish.landed) == (Reason.TIME, True, True)
    assert 0.8 * end_at <= trio.current_time() <= end_at
    if caller.ask.rules.format:
        assert len(json.loads(caller.answer.text)) >= 4
        assert finish.cut_pointer is not None
    else:
        assert caller.answer.text.endswith(".")


@pytest.mark.parametrize("ask", [LIST, PROSE], ids=["document", "prose"])
@pytest.mark.parametrize("setup", [{}, {"runs_ahead": True, "latency": STEP / 2}, {"cheap_rows": 16}], ids=str)
def test_an_answer_that_would_overrun_lands_in_its_last_moments(ask, setup):
    @rigged(**setup)
    async def run(rig):
        caller = await rig.answer(ask, end_at=25.5 * STEP, slow=bool(ask.rules.format))
        assert_landed(caller, 25.5 * STEP)
        assert caller.answer == alone(ask, caller.generation.events)

    run()


@pytest.mark.parametrize("ask", [LIST, PROSE], ids=["document", "prose"])
@rigged()
async def test_an_answer_that_ends_in_its_last_step_is_unchanged(rig, ask):
    ask = replace(ask, rules=replace(ask.rules, max_tokens=20))
    caller = await rig.answer(ask, end_at=20.5 * STEP)
    assert caller.answer == alone(replace(ask, rules=replace(ask.rules, land_on_time=False)))


@pytest.mark.parametrize(("ask", "streamed"), [(LIST, True), (PROSE, False)], ids=["document", "prose"])
@rigged()
async def test_a_step_that_takes_all_the_time_left_does_not_make_it_late(rig, ask, streamed):
    caller = rig.start(ask, end_at=300 * STEP, streamed=streamed)
    await trio.sleep(20.5 * STEP)
    rig.step = 400 * STEP
    await caller.done.wait()
    assert_landed(caller, 300 * STEP)
    assert PLENTY not in dict(caller.generation.events).values(), "sentences were let go with nobody to read them"
    rig.step = STEP
    await trio.sleep(400 * STEP)


@rigged()
async def test_a_stream_that_is_surprised_by_such_a_step_still_ends_on_a_whole_word(rig):
    ask = replace(PROSE, sampling=wanting({b"ab": 30, b" ": 29}))
    caller = rig.start(ask, end_at=300 * STEP)
    await trio.sleep(20.5 * STEP)
    rig.step = 400 * STEP
    await caller.done.wait()
    assert (caller.answer.finish.reason, caller.answer.finish.landed) == (Reason.TIME, False)
    assert alone(ask).text.startswith(caller.answer.text + " ")
    assert caller.answer.text.endswith("ab")
    rig.step = STEP
    await trio.sleep(400 * STEP)


@pytest.mark.parametrize("end_at", [-1, 9 * STEP])
@rigged(max_running=1)
async def test_time_that_ends_before_the_first_token_gives_the_least_document(rig, end_at):
    rig.start(LONG)
    await trio.sleep(STEP)
    caller = await rig.answer(LIST, end_at=end_at, slow=True)
    finish = caller.answer.finish
    assert (len(json.loads(caller.answer.text)), finish.landed, finish.cut_pointer) == (4, True, "")
    assert trio.current_time() <= max(end_at, STEP)


@rigged()
async def test_a_stalled_reader_finds_a_closed_document(rig):
    caller = await rig.answer(LIST, stalled=True, end_at=1)
    assert_landed(caller, 1)
    assert caller.generation.events == [(MOST_UNREAD, 0)]


@rigged()
async def test_a_closing_that_needs_scores_begins_in_time_to_get_them(rig):
    ask = replace(LIST, rules=replace(LIST.rules, format=Format("regex", "a*b{20}")), scoring=Scoring(output=True))
    answer = (await rig.answer(replace(ask, sampling=wanting({b"a": 99})), end_at=30.5 * STEP)).answer
    assert re.fullmatch("a{20,}b{20}", answer.text)
    assert (answer.finish.reason, answer.finish.landed, len(answer.logprobs)) == (Reason.TIME, True, len(answer.tokens))


@rigged()
async def test_no_score_is_made_up_when_there_is_no_time_for_one(rig):
    answer = (await rig.answer(replace(LIST, scoring=Scoring(output=True)), end_at=1.5 * STEP)).answer
    assert (answer.finish.reason, answer.finish.landed, len(answer.logprobs)) == (Reason.TIME, False, 1)
    assert answer.text == "["


@pytest.mark.parametrize("step", [STEP, 4 * STEP])
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_trace_leaves_time_for_the_reserve_at_any_pace(step, runs_ahead):
    @rigged(runs_ahead=runs_ahead)
    async def run(rig):
        rig.step = step
        caller = await rig.answer(THINKER, end_at=35.5 * rig.step)
        finish = caller.answer.finish
        assert (finish.reason, finish.reasoning_cut, finish.reasoning_open) == (Reason.TIME, True, False)
        assert 10 <= finish.completion_tokens - finish.reasoning_tokens - len(["</", "t>"]) <= 12
        assert caller.answer == alone(THINKER, caller.generation.events)

    run()


@rigged()
async def test_a_slow_start_does_not_close_a_trace(rig):
    rig.step = 20 * STEP
    caller = rig.start(replace(THINKER, rules=replace(THINKER.rules, max_tokens=40)), end_at=240 * STEP)
    await trio.sleep(50 * STEP)
    rig.step = STEP
    await caller.done.wait()
    assert caller.answer.finish.reasoning_tokens == 40 - THINKING.answer_reserve - len(["</", "t>"])


@rigged()
async def test_a_callers_wrap_up_keeps_its_own_reason(rig):
    caller = rig.start(LIST, end_at=30 * STEP)
    await trio.sleep(10.5 * STEP)
    await caller.steer(Steer(wrap_up=True))
    await caller.done.wait()
    assert (caller.answer.finish.reason, caller.answer.finish.landed) == (Reason.CANCELLED, True)


@rigged()
async def test_requests_that_must_close_together_leave_time_for_each_other(rig):
    ask = Ask(PROMPT[:4], Rules(format=Format("regex", "a*b{20}"), land_on_time=True), wanting({b"a": 99}))
    closings, end_at = Closings(), 30 * STEP
    dropped, *callers = (rig.start(ask, end_at=end_at, closings=closings) for _ in range(8))
    await trio.sleep(5 * STEP)
    dropped.scope.cancel()
    for caller in callers:
        await caller.done.wait()
    assert trio.current_time() == pytest.approx(end_at - 7 * 20 * TOKEN_COST, abs=7 * TOKEN_COST)
    assert closings.change(end_at, 0, 0) == end_at


@rigged()
async def test_after_a_slow_closing_more_time_is_left_for_a_while(rig):
    closings = Closings()
    closings.change(9, 0, 100)
    with closings.measuring(9):
        await trio.sleep(500 * TOKEN_COST)
    for _ in range(CLOSINGS_REMEMBERED):
        assert closings.change(9, 100, 100) == pytest.approx(9 - 500 * TOKEN_COST)
        with closings.measuring(9):
            pass
    assert closings.change(9, 100, 100) == pytest.approx(9 - 100 * TOKEN_COST)


def test_other_closings_count_only_if_they_are_due_at_about_the_same_time_and_only_so_much():
    closings = Closings()
    assert closings.change(500, 0, 10**6) == pytest.approx(500 - 10**6 * TOKEN_COST)
    assert [closings.change(due, 0, 0) for due in (499, 500.01, 501)] == [499, 500.01 - MOST_FOR_OTHERS, 501]


def test_the_next_seconds_are_expected_to_be_like_as_many_last_ones():
    pace = Pace()
    outlooks = [pace.after_step(now, 2, 100) for now in range(61)]
    assert (outlooks[20], outlooks[60]) == ((PLENTY, PLENTY), (40, 80))
    # Steps become four times as long. At first that counts for little, and in the end for all.
    outlooks = [pace.after_step(now, 2, 100) for now in range(64, 100, 4)]
    assert (outlooks[0].steps, outlooks[-3].steps) == (33, 3)
