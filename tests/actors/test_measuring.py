"""What the batcher tells a front end that predicts waits."""

import random

import trio

from actors.messages import Limits
from engine.backend import BLOCK, CPU_CAPABILITIES
from stopping import Rules
from tests.actors.rig import STEP, Rig, Setup, run_seeded
from tests.actors.toy import Ask, alone


def test_the_limits_and_two_rehearsals_come_first_and_idle_time_is_no_part_of_a_step():
    ask, heard = Ask((5,) * 40, Rules(max_tokens=2, ignore_eos=True)), []

    async def run():
        rig = Rig(Setup(blocks=32, step_tokens=24, max_running=8), random.Random(0))
        rig.engine.backend.capabilities = CPU_CAPABILITIES
        rig.link.measure(heard.append)
        async with rig.running():
            await trio.sleep(3)
            assert (await rig.answer(ask)).answer == alone(ask)

    run_seeded(0, run)
    limits, *steps = heard
    assert limits == Limits(32 * BLOCK, BLOCK, 24, 8)
    assert [(step.tokens, step.unfinished) for step in steps] == [
        (24, ()),
        (1, ()),
        (24, ((0, 24),)),
        (16, ()),
        (1, ()),
    ]
    assert steps[2].seconds == 0 < STEP <= steps[3].seconds < 2 * STEP
