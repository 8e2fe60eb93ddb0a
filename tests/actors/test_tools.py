"""However the model's tokens are fetched, a request with tools says exactly what it would alone and in lock step."""

import json
from dataclasses import replace

import pytest
import trio

from actors.drafter import Drafter
from engine.interface import Scoring
from stopping import Format, Model, Reason, Reasoning, Rules, Steer, Tool, Tools, Vocabulary
from tests.actors.rig import STEP
from tests.actors.test_requests import PROMPT, WARM, rigged
from tests.actors.toy import CONTEXT, EOS, OPEN, SPECIAL, Ask, alone

# The toy model says these at random. So it opens calls, breaks them, and makes a whole one in a single token.
PIECES = (
    *SPECIAL,
    *(
        b"a",
        b" ",
        b"1",
        b"{",
        b"}",
        b'"a":',
        b"<tool_call>\n{",
        b"\n",
        b"<tool_call>",
        b"</tool_call>",
        b"<t>",
        b"</t>",
    ),
    *(b'"name": "f", "arguments": ', b'"name": "g", "arguments": ', b'{"a": 1}', b"{}"),
    *(b'<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>', b"a</t>"),
)
MODEL = Model(Vocabulary(PIECES, range(len(SPECIAL))), frozenset([EOS]), CONTEXT)
F = Tool("f", json.dumps({"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}))
TOOLS = Tools((F, Tool("g", '{"properties": {}}')), syntax="hermes")
THINKS = Reasoning(open="<t>", close="</t>")
CASES = {
    "auto": Rules(tools=TOOLS),
    "enforced": Rules(tools=replace(TOOLS, enforce=True, only=("g",))),
    "none": Rules(tools=replace(TOOLS, choice="none")),
    "one call": Rules(tools=replace(TOOLS, parallel=False)),
    "after a trace": Rules(tools=TOOLS, reasoning=THINKS),
    "required after a trace": Rules(tools=replace(TOOLS, choice="required"), reasoning=THINKS),
    "or a document": Rules(tools=TOOLS, reasoning=THINKS, format=Format("regex", "[a1]{4}")),
}


def ask_for(rules, seed, scored=False):
    prompt = (*PROMPT[:4], OPEN) if rules.reasoning else PROMPT[:5]
    sampling = WARM._replace(seed=seed, logit_bias=((EOS, -2.0),))
    return Ask(prompt, replace(rules, max_tokens=40), sampling, Scoring(output=scored), model=MODEL)


async def check_against_solo_runs(rig, rules, seeds):
    answers, refusals = [], 0
    for seed in seeds:
        ask = ask_for(rules, seed, scored=seed % 4 == 3)
        Clairvoyant.expected = ask.prompt + alone(ask).tokens if rig.setup.cheap_rows else ()
        caller = rig.start(ask, slow=True)
        if seed % 3 == 2:
            await trio.sleep((3 + seed % 20) * STEP)
            await caller.steer(Steer(wrap_up=True) if seed % 2 else Steer(max_tokens=30))
        await caller.done.wait()
        assert caller.outcome == "finished"
        assert caller.answer == alone(ask, caller.generation.events), seed
        assert caller.answer.tool_calls == caller.answer.finish.tool_calls
        answers.append(caller.answer)
        refusals += sum(event is None for _, event in caller.generation.events)
    assert refusals if rules.tools.choice == "none" else any(answer.tool_calls for answer in answers)


class Clairvoyant(Drafter):
    """Prompt lookup seldom finds a repeat in random text. This guesses the answer, calls and all."""

    expected = ()

    def draft(self, most):
        return self.expected[len(self._bytes) // 4 :][:most]


@pytest.fixture(autouse=True)
def _good_guesses(monkeypatch):
    monkeypatch.setattr("tests.actors.rig.Drafter", Clairvoyant)


RUNS = [
    *(pytest.param(case, range(4), id=case) for case in ("auto", "none")),
    *(pytest.param(case, range(4, 30), id=f"{case}, longer", marks=pytest.mark.slow) for case in CASES),
]


@pytest.mark.parametrize(("case", "seeds"), RUNS)
@rigged(runs_ahead=True, latency=STEP / 2)
async def test_running_ahead_changes_no_call(rig, case, seeds):
    await check_against_solo_runs(rig, CASES[case], seeds)


@pytest.mark.parametrize(("case", "seeds"), RUNS)
@rigged(cheap_rows=8)
async def test_drafts_change_no_call(rig, case, seeds):
    await check_against_solo_runs(rig, CASES[case], seeds)
    assert rig.link.accepted_drafts


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@rigged(runs_ahead=True, cheap_rows=8, lag=3 * STEP)
async def test_both_together_change_no_call_on_a_late_wire(rig, case):
    await check_against_solo_runs(rig, CASES[case], range(30, 45))


@rigged()
async def test_no_token_is_computed_after_a_final_call(rig):
    callers = [await rig.answer(ask_for(CASES["one call"], seed), slow=True) for seed in range(4)]
    await rig.assert_idle()
    assert Reason.TOOL_CALL in [caller.answer.finish.reason for caller in callers]
    assert rig.link.wasted_tokens == 0
