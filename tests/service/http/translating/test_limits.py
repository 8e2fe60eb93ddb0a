"""Lists are refused by their length, and a response repeats only so much of its request."""

import pytest

from service.calls.chats import MAX_CHAT_CALLS
from service.http.errors import Refusal
from service.http.fields import Fields
from service.http.openai import tokens
from service.http.router import PROTOCOLS
from service.settings import Settings

ROUTES = {route.path: route for protocol in PROTOCOLS for route in protocol(Settings(model="model")).routes}
LONG, NAMED = "a" * 70_000, {"type": "function", "name": "f"}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a"}


def refusal(loaded, path, **body):
    with pytest.raises(Refusal) as caught:
        ROUTES[path].read(Fields(body), loaded)
    return str(caught.value)


def test_calls_and_choices_are_counted_before_they_are_read(loaded):
    messages = [{"role": "assistant", "tool_calls": [0] * MAX_CHAT_CALLS}] * 2
    assert "has 20000 tool calls" in refusal(loaded, "/v1/chat/completions", messages=messages)
    assert "has 70000 texts" in refusal(loaded, "/v1/completions", prompt="a", guided_choice=[0] * 70_000)
    assert "280000 characters" in refusal(loaded, "/v1/completions", prompt="a", guided_choice=[LONG * 4])


@pytest.mark.parametrize(("role", "block"), [("assistant", USE), ("user", RESULT)])
def test_blocks_are_read_only_up_to_the_limit(loaded, role, block):
    messages = [{"role": "assistant", "content": [USE]}, {"role": role, "content": [*[block] * 10_001, 0]}]
    assert "more than 10000" in refusal(loaded, "/v1/messages", messages=messages)


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("metadata", {"metadata": {LONG: ""}}),
        ("safety_identifier", {"safety_identifier": LONG}),
        ("reasoning.effort", {"reasoning": {"effort": LONG}}),
        ("text.format.name", {"text": {"format": {"type": "json_schema", "schema": {}, "name": LONG}}}),
        ("tools", {"tools": [NAMED | {"output_schema": [LONG] * 50}]}),
        ("tool_choice", {"tools": [NAMED], "tool_choice": NAMED | {LONG * 4: None}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_response_repeats_has_a_limit(loaded, field, body):
    assert refusal(loaded, "/v1/responses", input="a", **body).startswith(f"{field} has more than")


def test_ids_that_spell_too_much_are_not_decoded(loaded, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_DETOKENIZED", 1000)
    pieces = loaded.model.vocabulary.pieces
    with pytest.raises(Refusal, match="bytes but the limit is 8000"):
        tokens.detokenize(Fields({"tokens": [pieces.index(max(pieces, key=len))] * 1000}), loaded, ())
