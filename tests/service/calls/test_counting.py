"""A prompt's tokens without a generation."""

import threading

import pytest
import trio
import trio.testing

from service.calls import counting
from service.calls.counting import MAX_COUNTED_BYTES, Counter
from service.calls.validation import read_request
from service.errors import CallError, Status
from stopline.v1 import generation_pb2 as pb
from stopping.errors import rename_fields
from tests.end_to_end.calls import CHAT
from tests.service.calls.test_resume import cut
from tests.service.loading import CONTEXT


async def count(loaded, **start):
    return await Counter().count(pb.Start(**start), loaded)


async def test_every_input_counts_as_it_would_when_generating(loaded):
    for start in ({"prompt": "a<eos>"}, {"tokens": {"ids": [3, 9]}}, {"chat": CHAT}, {"resume_token": cut(loaded)}):
        assert (await count(loaded, **start)).tokens == list(read_request(pb.Start(**start), loaded).tokens)


async def test_a_prompt_may_be_empty_or_far_past_the_context(loaded):
    assert (await count(loaded, prompt="")).tokens == []
    text = "a" * 100 * CONTEXT
    assert len((await count(loaded, prompt=text)).tokens) == len(text)
    assert len((await count(loaded, chat={"messages": [{"role": "user", "content": text}]})).tokens) == len(text) + 3


async def test_a_chat_shows_its_tools_and_a_prompt_does_not(loaded):
    tools = {"definitions": [{"name": "wx", "description": "Tells the weather."}]}
    assert "Tells the weather." in loaded.tokenizer.decode((await count(loaded, chat=CHAT, tools=tools)).tokens)
    assert await count(loaded, prompt="a", tools=tools) == await count(loaded, prompt="a")


async def test_warnings_know_their_fields(loaded):
    (warning,) = (await count(loaded, chat=CHAT | {"reasoning_effort": "low"})).warnings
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
async def test_bad_input_is_refused_by_field(loaded, start, field):
    with pytest.raises(CallError) as caught:
        await count(loaded, **start)
    assert (caught.value.status, caught.value.field) == (Status.INVALID_ARGUMENT, field)


async def test_large_prompts_wait_in_a_bounded_line_and_hold_up_no_small_one(loaded, monkeypatch):
    go_on, running, count_tokens = threading.Event(), [], counting.count_tokens

    def slowly(start, loaded):
        if start is not large:
            return count_tokens(start, loaded)
        running.append(start)
        return go_on.wait()

    monkeypatch.setattr(counting, "count_tokens", slowly)
    counter, large = Counter(), pb.Start(prompt="a" * counting.LARGE_BYTES)
    async with trio.open_nursery() as nursery:
        try:
            for _ in range(counting.LARGE_THREADS + counting.MOST_LARGE_WAITING):
                nursery.start_soon(counter.count, large, loaded)
                await trio.testing.wait_all_tasks_blocked()
            with pytest.raises(CallError) as caught:
                await counter.count(large, loaded)
            assert (caught.value.status, caught.value.retry_after) == (Status.RESOURCE_EXHAUSTED, 1)
            assert len((await counter.count(pb.Start(prompt="ab"), loaded)).tokens) == 2
            assert len(running) <= counting.LARGE_THREADS
        finally:
            go_on.set()
