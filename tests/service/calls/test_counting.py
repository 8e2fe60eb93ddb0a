"""A prompt's tokens without a generation."""

import pytest

from service.calls.counting import MAX_COUNTED_BYTES, count_tokens
from service.calls.validation import read_request
from stopline.v1 import generation_pb2 as pb
from stopping.errors import InvalidRequest, rename_fields
from tests.end_to_end.calls import CHAT
from tests.service.calls.test_resume import cut
from tests.service.loading import CONTEXT


def count(loaded, **start):
    return count_tokens(pb.Start(**start), loaded)


def test_every_input_counts_as_it_would_when_generating(loaded):
    for start in ({"prompt": "a<eos>"}, {"tokens": {"ids": [3, 9]}}, {"chat": CHAT}, {"resume_token": cut(loaded)}):
        assert count(loaded, **start).tokens == list(read_request(pb.Start(**start), loaded).tokens)


def test_a_prompt_may_be_empty_or_far_past_the_context(loaded):
    assert count(loaded, prompt="").tokens == []
    text = "a" * 100 * CONTEXT
    assert len(count(loaded, prompt=text).tokens) == len(text)
    assert len(count(loaded, chat={"messages": [{"role": "user", "content": text}]}).tokens) == len(text) + 3


def test_a_chat_shows_its_tools_and_a_prompt_does_not(loaded):
    tools = {"definitions": [{"name": "wx", "description": "Tells the weather."}]}
    assert "Tells the weather." in loaded.tokenizer.decode(count(loaded, chat=CHAT, tools=tools).tokens)
    assert count(loaded, prompt="a", tools=tools) == count(loaded, prompt="a")


def test_warnings_know_their_fields(loaded):
    (warning,) = count(loaded, chat=CHAT | {"reasoning_effort": "low"}).warnings
    assert "CHAT.REASONING_EFFORT" in rename_fields(warning, str.upper)


@pytest.mark.parametrize(
    ("start", "field"),
    [
        ({}, "start"),
        ({"prompt": "a" * MAX_COUNTED_BYTES}, "prompt"),
        ({"chat": {"messages": [{"role": "user", "content": "語" * (MAX_COUNTED_BYTES // 3)}]}}, "chat.messages"),
        ({"chat": {"messages": [{"role": "nobody"}]}}, "chat.messages[0].role"),
        ({"tokens": {"ids": [1, 9999]}}, "tokens.ids[1]"),
        ({"prompt": "a", "tools": {"definitions": [{"name": "a b"}]}}, "tools.definitions[0].name"),
    ],
)
def test_bad_input_is_refused_by_field(loaded, start, field):
    with pytest.raises(InvalidRequest) as caught:
        count(loaded, **start)
    assert caught.value.field == field
