"""An input that is too long or too costly is refused before much is spent on it."""

import json
import re

import pytest
import trio

from service.calls import chats, lengths
from service.calls.counting import count_tokens
from service.calls.validation import read_request
from service.model.chat import listing
from service.model.chat.marks import Marks, any_of
from service.model.windows import WINDOW_BYTES
from stopline.v1 import generation_pb2 as pb
from tests.scripted import chain
from tests.service.calls.test_validation import refusal
from tests.service.loading import load
from tests.service.model.chat.chats import Chats, tools_of, turns_template

CONTEXT = 40_000
# With one of these variables, it never ends or writes without end.
COSTLY = (
    "{% set ns = namespace(text='a') %}{% for _ in range(doubled or 0) %}{% set ns.text = ns.text ~ ns.text %}"
    "{% endfor %}{% for _ in range(written or 0) %}{{ 'a' * 1000000 }}{% endfor %}"
    "{% for _ in range(looped or 0) %}{% for _ in range(looped) if false %}{% endfor %}{% endfor %}"
) + turns_template()


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    chain.build(folder := tmp_path_factory.mktemp("lengths"))
    return load(folder, context=CONTEXT, chat_template=COSTLY)


def chat(content="Hi", **kwargs):
    return {"chat": {"messages": [{"role": "user", "content": content}], "template_kwargs": json.dumps(kwargs)}}


@pytest.mark.parametrize("form", [chat, lambda text: {"prompt": text}], ids=["chat", "prompt"])
def test_a_text_far_past_the_context_is_not_read_to_its_end_and_one_just_past_it_is_counted(roomy, form):
    error = refusal(roomy, **form("a" * 7 * CONTEXT))
    assert error.code == "context_length_exceeded"
    assert CONTEXT < int(re.search(r"at least (\d+) tokens", str(error))[1]) < CONTEXT + WINDOW_BYTES
    near = form("a" * (CONTEXT * 3 // 2))
    assert f" has {len(count_tokens(pb.Start(**near), roomy).tokens)} tokens" in str(refusal(roomy, **near))


@pytest.mark.parametrize("form", [chat, lambda text: {"prompt": text}], ids=["chat", "prompt"])
def test_too_many_characters_are_called_too_many_tokens_if_they_are_that_too(roomy, form, monkeypatch):
    monkeypatch.setattr(lengths, "MAX_CHARACTERS", 1000)
    assert "characters but the limit is 1000" in str(refusal(roomy, **form("a" * 2000)))
    assert refusal(roomy, **form("a" * 2 * CONTEXT)).code == "context_length_exceeded"


@pytest.mark.parametrize("variable", ["doubled", "written"])
def test_a_template_may_write_only_so_much(roomy, variable):
    error = refusal(roomy, **chat(**{variable: 25}))
    assert error.field == "chat.messages"
    assert f"over {lengths.MAX_MARKED_CHARACTERS} characters" in str(error)


def test_a_template_may_run_only_so_long(roomy, monkeypatch):
    monkeypatch.setattr(lengths, "MAX_TEMPLATE_SECONDS", 0.02)
    assert "needs over 0.02 s of CPU time" in str(refusal(roomy, **chat(looped=3000)))


@pytest.mark.parametrize("given", [chat(looped=3000), {"prompt": "a" * (CONTEXT - 1)}], ids=["template", "tokenizer"])
def test_the_work_stops_when_its_caller_has_left(roomy, given):
    async def leave():
        def work():
            trio.from_thread.run_sync(scope.cancel)
            with pytest.raises(trio.Cancelled):
                read_request(pb.Start(**given), roomy)

        with trio.CancelScope() as scope:
            await trio.to_thread.run_sync(work)

    trio.run(leave)


def test_the_values_of_all_calls_count_together(roomy, monkeypatch):
    monkeypatch.setattr(chats, "MAX_CHAT_VALUES", 25)
    calls = [{"name": "f", "arguments": json.dumps({"a": [[]] * 10})}] * 3
    error = refusal(roomy, chat={"messages": [{"role": "assistant", "tool_calls": calls}]})
    assert error.field == "chat.messages[0].tool_calls[2].arguments"


def test_tools_are_kept_by_the_size_of_their_marked_text(monkeypatch):
    monkeypatch.setattr(listing, "_BYTES_KEPT", 40_000)
    listings = listing.Listings(Chats(turns_template()).template, Marks(["<s>"]))
    plain, marked = (tools_of("f", description=character * 1000).definitions for character in "a<")
    first = listings.of(plain)
    assert listings.of(plain) is first
    assert listings.of(marked) is not listings.of(marked)
    for number in range(15):
        listings.of(tools_of(f"f{number}", description="a" * 1000).definitions)
    assert listings.of(plain) is not first


def test_the_longest_spelling_at_a_place_is_found():
    found = any_of(["<", "<a", "<ab>", "<ac>", "[.]", "b"], after_single="(?!!)").findall("<ab><ac<a! <! < [.][x] b!b")
    assert found == ["<ab>", "<a", "<a", "<", "[.]", "b"]
