"""From a `Chat` to a prompt, its warnings and the phase in which its output begins."""

import json

import pytest

from service.calls.resume import write_resume_token
from stopline.v1 import generation_pb2 as pb
from tests.scripted import chain
from tests.service.calls.test_validation import refusal
from tests.service.loading import begin, load

QUESTION = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    chain.build(folder := tmp_path_factory.mktemp("chats"))
    return folder


@pytest.fixture(scope="module")
def thinker(folder):
    return load(folder, chat_template="{{ note }}" + chain.QWEN3_TEMPLATE)


def prompt_of(loaded, **chat):
    request, _ = begin(loaded, chat={"messages": [QUESTION]} | chat)
    return loaded.tokenizer.decode(request.prompt, skip_special_tokens=False)


def test_each_field_reaches_the_template(thinker):
    plain, off = prompt_of(thinker), prompt_of(thinker, enable_thinking=False)
    assert off == plain + "<think>\n\n</think>\n\n" == prompt_of(thinker, reasoning_effort="none")
    assert prompt_of(thinker, template_kwargs='{"note": "é", "enable_thinking": false}') == "é" + off
    assert prompt_of(thinker, template_kwargs='{"reasoning_effort": "none", "enable_thinking": null}') == off
    assert prompt_of(thinker, add_generation_prompt=False) + "<assistant>\n" == plain
    assert prompt_of(thinker, continue_final_message=True).endswith("Hi")
    request, _ = begin(thinker, chat={"messages": [QUESTION | {"name": "Ann"}], "reasoning_effort": "low"})
    assert [warning.split()[0] for warning in request.warnings] == ["chat.reasoning_effort", "chat.messages[0].name"]


@pytest.mark.parametrize(
    ("chat", "field"),
    [
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"reasoning_effort": "very high"}, "reasoning_effort"),
        ({"template_kwargs": '{"enable_thinking": "false"}'}, "template_kwargs.enable_thinking"),
        ({"template_kwargs": '{"enable_thinking": true}', "enable_thinking": False}, "enable_thinking"),
        ({"template_kwargs": json.dumps({"note": "a" * 100_000})}, "messages"),
        *(
            ({"template_kwargs": text}, "template_kwargs")
            for text in ("{", "[]", '{"note": NaN}', r'{"note": "\ud800"}', '{"note": %s}' % ("[" * 40 + "]" * 40))
        ),
        ({"template_kwargs": "[" * 1000}, "template_kwargs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_is_named(thinker, chat, field):
    assert refusal(thinker, chat={"messages": [QUESTION]} | chat).field == f"chat.{field}"


@pytest.mark.parametrize(
    ("said", "in_trace"),
    [("<think>hm", True), ("<think>hm</think>It is", False), ("It is", False), ("I use <think> to", False)],
)
def test_a_continued_trace_goes_on_as_a_trace_also_after_a_resume(thinker, said, in_trace):
    chat = {"messages": [QUESTION, {"role": "assistant", "content": said}], "continue_final_message": True}
    request, generation = begin(thinker, chat=chat, stopping={"max_tokens": 1}, resumable=True)
    first = generation.advance([thinker.tokenizer.token_to_id("a")])
    token = write_resume_token(request.carried, first.finish.snapshot, thinker.fingerprint)
    second = begin(thinker, resume_token=token)[1].advance([thinker.tokenizer.token_to_id("b")])
    texts = first.reasoning_text + second.reasoning_text, first.text + second.text
    assert texts == (("ab", "") if in_trace else ("", "ab"))


def test_a_special_marker_in_a_continued_message_is_text_and_is_warned_of(tmp_path):
    chain.build(tmp_path, template=chain.QWEN3_TEMPLATE, special_markers=True)
    chat = {"messages": [QUESTION, {"role": "assistant", "content": "<think>Hm"}], "continue_final_message": True}
    request, _ = begin(loaded := load(tmp_path), chat=chat)
    assert loaded.tokenizer.token_to_id("<think>") not in request.prompt
    assert request.warnings[0].startswith("chat.messages[1].content spells the special token <think>")


def test_a_resumed_generation_has_only_the_markers_that_it_began_with(folder, thinker):
    request, generation = begin(load(folder), prompt="a", stopping={"max_tokens": 1}, resumable=True)
    snapshot = generation.advance([thinker.tokenizer.token_to_id("<think>")]).finish.snapshot
    token = write_resume_token(request.carried, snapshot, thinker.fingerprint)
    assert begin(thinker, resume_token=token)[0].rules.reasoning is None


def test_a_replay_under_another_template_is_refused_though_the_fingerprint_is_the_same(folder, thinker):
    start = pb.Start(chat={"messages": [QUESTION]}, sampling={"seed": 1})
    first = load(folder)
    digest = begin(first, start)[0].prompt_digest
    start.replay.fingerprint, start.replay.prompt_digest = first.fingerprint, digest
    assert begin(first, start)[0].replay
    assert refusal(thinker, start=start).field == "replay.prompt_digest"
