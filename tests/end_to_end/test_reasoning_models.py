"""Chat templates in the styles of Qwen3 and DeepSeek-R1, with markers that are plain tokens or special ones."""

import pytest

from tests.end_to_end.calls import CHAT, describe, generate, refusal
from tests.running import serving
from tests.scripted import chain

STYLES = {"qwen3": (chain.QWEN3_TALK, chain.QWEN3_TEMPLATE), "r1": (chain.R1_TALK, chain.R1_TEMPLATE)}
TRACE, ANSWER = "Let me see Q:", "\n\nSeven."


@pytest.fixture(scope="module", params=["qwen3", "qwen3-special", "r1", "r1-special"])
def thinker(request, tmp_path_factory):
    style, _, special = request.param.partition("-")
    folder = tmp_path_factory.mktemp("thinker")
    chain.build(folder, *STYLES[style], special_markers=bool(special))
    with serving(folder, "--threads", 1) as server:
        server.style = style
        yield server


def test_the_trace_is_kept_apart_without_being_asked(thinker):
    reply = generate(thinker, chat=CHAT, stopping={"stop_strings": ["Q:"]})
    assert (reply.reasoning, reply.text, reply.reason) == (TRACE, ANSWER, "EOS")
    assert reply.finish.usage.reasoning_tokens == 4
    assert (describe(thinker).reasoning.open, describe(thinker).reasoning.close) == ("<think>", "</think>")


def test_thinking_can_be_switched_off(thinker):
    off = CHAT | {"enable_thinking": False}
    if thinker.style == "qwen3":
        reply = generate(thinker, chat=off)
        assert (reply.reasoning, reply.text, reply.finish.reasoning_cut) == ("", "Seven.", False)
    else:
        assert "reasoning.max_tokens to 0" in refusal(thinker, chat=off)
    reply = generate(thinker, chat=CHAT, reasoning={"max_tokens": 0})
    assert (reply.reasoning, reply.text, reply.finish.reasoning_cut) == ("", ANSWER, True)


def test_the_thinking_budget_counts_across_parts(thinker):
    start = {"chat": CHAT, "reasoning": {"max_tokens": 3}}
    whole = generate(thinker, **start)
    assert (whole.reasoning, whole.text, whole.finish.reasoning_cut) == ("Let me see", ANSWER, True)
    for cut in range(len(whole.tokens)):
        first = generate(thinker, **start, stopping={"max_tokens": cut}, resumable=True)
        second = generate(thinker, resume_token=first.finish.resume_token)
        assert (first.reasoning + second.reasoning, first.text + second.text) == (whole.reasoning, whole.text)
        assert first.finish.usage.reasoning_tokens + second.finish.usage.reasoning_tokens == 3


def test_a_reserve_buys_an_answer_where_there_would_be_none(thinker):
    cut = generate(thinker, chat=CHAT, stopping={"max_tokens": 4})
    assert (cut.text, cut.finish.reasoning_open) == ("", True)
    saved = generate(thinker, chat=CHAT, stopping={"max_tokens": 7}, reasoning={"answer_reserve": 4})
    assert (saved.text, saved.reason, saved.finish.reasoning_cut) == (ANSWER, "EOS", True)


@pytest.mark.parametrize("regex", ["Six|Seven", r"\s*Seven"])
def test_a_format_waits_for_the_answer_and_passes_over_its_blank_line(thinker, regex):
    reply = generate(thinker, chat=CHAT, format={"regex": regex})
    assert (reply.reasoning, reply.text, reply.reason) == (TRACE, "Seven", "FORMAT_COMPLETE")
    assert reply.finish.usage.overruled_tokens == 0


def test_the_blank_line_after_a_trace_is_no_stop(thinker):
    assert generate(thinker, chat=CHAT, stopping={"stop_strings": ["\n"]}).text == ANSWER
