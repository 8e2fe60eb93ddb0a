"""A model with markers runs ahead in its trace and its answer, and says exactly what it would in lock step."""

from dataclasses import replace

import pytest
import trio

from engine.interface import Scoring
from stopping import Format, Reasoning, Rules, Steer
from tests.actors.rig import STEP
from tests.actors.test_requests import PROMPT, WARM, rigged
from tests.actors.toy import OPEN, PIECES, Ask, alone

THINKS = Reasoning(open="<t>", close="</t>")
CLOSE = (PIECES.index(b"</"), PIECES.index(b"t>"))


@pytest.mark.parametrize(("tail", "budget"), [(CLOSE, None), ((OPEN,), None), ((OPEN,), 9)])
@rigged(runs_ahead=True, latency=STEP / 2)
async def test_the_model_does_not_wait_for_its_grants(rig, tail, budget):
    ask = Ask(PROMPT[:4] + tail, Rules(max_tokens=40, ignore_eos=True, reasoning=replace(THINKS, max_tokens=budget)))
    assert (await rig.answer(ask)).answer == alone(ask)
    assert trio.current_time() < 42 * STEP


@pytest.mark.parametrize("scored", [False, True])
@pytest.mark.parametrize("format", [None, Format("regex", "[ab]{4}")])
@rigged(runs_ahead=True, latency=STEP / 2)
async def test_a_token_from_after_an_unforeseen_close_is_taken_back(rig, format, scored):
    """The model's end token closes some of these traces, its own marker some, and a steer the others."""
    reasoning, cuts = replace(THINKS, answer_reserve=4), set()
    rules = Rules(max_tokens=40, reasoning=reasoning, format=format)
    for seed in range(25):
        ask = Ask((*PROMPT[:4], OPEN), rules, WARM._replace(seed=seed), Scoring(output=scored))
        caller = rig.start(ask, slow=bool(format))
        await trio.sleep((3 + seed) * STEP)
        await caller.steer(Steer(wrap_up=True))
        await caller.done.wait()
        assert caller.answer == alone(ask, caller.generation.events)
        cuts.add(caller.answer.finish.reasoning_cut)
    assert True in cuts
    await rig.assert_idle()
