"""Messages as callers send them, and the options of a chat's template."""

import json

import pytest
from openai.types.chat import ChatCompletionMessage, ParsedChatCompletionMessage

from service.http.errors import Refusal
from stopline.v1 import generation_pb2 as pb
from tests.end_to_end.calls import CHAT
from tests.scripted import chain
from tests.service.http.openai.test_requests import error_of, read, warnings_of
from tests.service.loading import begin, load

SAID = {"role": "assistant", "content": "Hi"}


def chat_of(loaded, **body):
    return read(loaded, **CHAT | body).starts[0].chat


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"role": "user", "content": "a", "name": "Ada"}, {"role": "user", "content": "a", "name": "Ada"}),
        ({"role": "assistant", "content": None}, {"role": "assistant"}),
        ({"role": "assistant"}, {"role": "assistant"}),
        (ChatCompletionMessage(**SAID, reasoning_content="hm", annotations=[]).model_dump(), SAID),
        (ParsedChatCompletionMessage(**SAID, parsed={"a": 1}, tool_calls=[], reasoning="hm").model_dump(), SAID),
        (ChatCompletionMessage(role="assistant", refusal="Hi").model_dump(), SAID),
        ({"role": "assistant", "content": [{"type": "refusal", "refusal": "Hi"}]}, SAID),
    ],
)
def test_a_message_is_taken_as_clients_send_it(loaded, given, message):
    assert chat_of(loaded, messages=[given]) == pb.Chat(messages=[message])


def test_the_templates_options_are_taken_at_the_top_or_among_its_variables(loaded):
    options = {"add_generation_prompt": False, "continue_final_message": True, "reasoning_effort": "low"}
    for body in (options, {"chat_template_kwargs": options}, options | {"chat_template_kwargs": options}):
        assert chat_of(loaded, **body) == pb.Chat(**CHAT, **options)


def test_any_other_variable_goes_to_the_template_as_it_is(loaded):
    variables = {"documents": [{"title": "é", "page": None}], "thinking": False}
    assert json.loads(chat_of(loaded, chat_template_kwargs=variables).template_kwargs) == variables


def test_verbosity_reaches_a_template_that_reads_it_and_an_unread_variable_is_named(tmp_path):
    chain.build(tmp_path, template="{{ verbosity }}" + chain.CHAT_TEMPLATE)
    loaded = load(tmp_path)
    prompt = begin(loaded, read(loaded, **CHAT, verbosity="high").starts[0])[0].prompt
    assert loaded.tokenizer.decode(prompt).startswith("high")
    assert warnings_of(loaded, **CHAT, verbosity="high") == []
    assert error_of(loaded, **CHAT, chat_template_kwargs={"absent": 1})["param"] == "chat_template_kwargs.absent"


def test_what_the_model_is_not_shown_gets_a_warning(loaded):
    messages = [{"role": "tool", "content": "4", "tool_call_id": "call_1"}]
    assert ["tool_call_id" in line for line in warnings_of(loaded, messages=messages)] == [True]
    assert [line[:22] for line in warnings_of(loaded, **CHAT, verbosity="low")] == ["verbosity does nothing"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}}, "reasoning_effort"),
        ({"chat_template_kwargs": {"add_generation_prompt": 1}}, "chat_template_kwargs.add_generation_prompt"),
        ({"chat_template_kwargs": {"a": ["\ud800"]}}, "chat_template_kwargs"),
        ({"verbosity": "loud"}, "verbosity"),
        ({"messages": [SAID | {"tool_calls": [{"id": "a"}]}]}, "messages[0].tool_calls[0].function"),
        ({"messages": [], "resume_token": "AAAA", "reasoning_effort": "low"}, "reasoning_effort"),
    ],
)
def test_a_conflict_or_a_bad_value_is_refused_by_name(loaded, body, param):
    with pytest.raises(Refusal) as caught:
        chat_of(loaded, **body)
    assert caught.value.field == param
