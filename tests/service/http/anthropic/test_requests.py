"""From a Messages request to its `Start`, and from that `Start`'s errors back to the caller's names."""

import json
from dataclasses import replace

import pytest

from service.errors import CallError, Status
from service.http.anthropic import Anthropic
from stopline.v1 import generation_pb2 as pb
from tests.scripted import chain
from tests.service.http.single import SCHEMA, Caller, turns, with_template

WX = {"name": "wx", "input_schema": SCHEMA}
USER = {"role": "user", "content": "Hi"}
CALL = {"type": "tool_use", "id": "c1", "name": "wx", "input": {"city": "Å"}}
RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": "rain"}
CACHED = {"cache_control": {"type": "ephemeral"}}
FORMAT = {"format": {"type": "json_schema", "schema": SCHEMA}}


def text(words):
    return {"type": "text", "text": words}


def thought(words):
    return {"type": "thinking", "thinking": words, "signature": "another server's"}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def test_a_coding_agents_request_becomes_one_message_a_turn(caller):
    failure = RESULT | {
        "tool_use_id": "c2",
        "is_error": True,
        "content": [text("no"), {"type": "tool_reference", "tool_name": "such"}],
    }
    start = caller.start(
        system=[text("x-anthropic-billing-header: cch=1;"), text("Be brief.") | CACHED],
        messages=[
            user(text("a"), text("b") | CACHED),
            USER,
            assistant(thought("hm"), text("So."), CALL, CALL | {"id": "c2"}),
            user(RESULT | CACHED, text("Go on."), failure),
            {"role": "system", "content": "Be quick."},
        ],
        tools=[WX | CACHED | {"description": "Weather.", "input_examples": [{"city": "Oslo"}]}],
        metadata={"user_id": "u"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    assert turns(start) == [
        ("system", "Be brief."),
        ("user", "a\nb\n\nHi"),
        ("assistant", "So.", "hm", ("c1", "wx", '{"city": "Å"}'), ("c2", "wx", '{"city": "Å"}')),
        ("tool", "rain", "c1"),
        ("tool", "Error: no\nsuch", "c2"),
        ("user", "Go on."),
        ("system", "Be quick."),
    ]
    assert start.tools.definitions[0].description == 'Weather.\n\nExample inputs: [{"city": "Oslo"}]'
    assert (start.chat.reasoning_effort, start.chat.continue_final_message) == ("high", False)


def test_a_last_message_of_the_assistants_is_a_prefill_unless_it_is_empty(caller):
    start = caller.start(messages=[USER, assistant(text("Once"))])
    assert (turns(start)[-1], start.chat.continue_final_message) == (("assistant", "Once"), True)
    assert caller.start(messages=[USER, {"role": "assistant", "content": ""}]) == caller.start()
    opened = caller.start(messages=[USER, assistant(text("Once"))], add_generation_prompt=True)
    assert not opened.chat.continue_final_message


@pytest.mark.parametrize(
    ("choice", "mode", "only", "parallel"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, "AUTO", [], False),
        ({"type": "any"}, "REQUIRED", [], True),
        ({"type": "tool", "name": "wx"}, "REQUIRED", ["wx"], True),
        ({"type": "none"}, "NONE", [], True),
    ],
)
def test_the_choice_says_what_is_called_and_how_often(caller, choice, mode, only, parallel):
    tools = caller.start(tools=[WX], tool_choice=choice).tools
    assert (pb.ToolChoice.Name(tools.choice), tools.only, tools.parallel) == (f"TOOL_CHOICE_{mode}", only, parallel)


def test_a_format_lands_only_on_request_under_either_name(caller):
    format = caller.start(output_config=FORMAT).format
    assert (json.loads(format.json_schema), format.no_landing) == (SCHEMA, True)
    assert caller.start(output_format=FORMAT["format"]).format == format
    assert not caller.start(output_config=FORMAT, land=True).format.no_landing


def test_stoplines_rules_are_extra_fields(caller):
    start = caller.start(stop_sequences=["x"], land_within=5, top_k=3)
    assert (start.stopping, start.sampling.top_k) == (pb.Stopping(max_tokens=9, stop_strings=["x"], land_within=5), 3)
    assert caller.start(messages=[], resume_token="YQ==") == pb.Start(resume_token=b"a", stopping={"max_tokens": 9})


def test_thinking_works_the_templates_switch_or_else_the_budget(tmp_path):
    switched, always = (
        Caller(Anthropic, with_template(tmp_path / name, template), messages=[USER])
        for name, template in (("a", chain.QWEN3_TEMPLATE), ("b", chain.R1_TEMPLATE))
    )
    on, off = {"type": "enabled", "budget_tokens": 5}, {"type": "disabled"}

    def told(caller, thinking):
        start = caller.start(thinking=thinking)
        switch = start.chat.enable_thinking if start.chat.HasField("enable_thinking") else None
        return switch, start.reasoning.max_tokens if start.reasoning.HasField("max_tokens") else None

    assert [told(switched, thinking) for thinking in (on, {"type": "adaptive"}, off, None)] == [
        (True, 5),
        (True, None),
        (False, None),
        (None, None),
    ]
    assert [told(always, thinking) for thinking in (on, off)] == [(None, 5), (None, 0)]
    assert switched.error(thinking=on, chat_template_kwargs={"enable_thinking": False}).field == "thinking"
    assert switched.error(thinking=on, thinking_token_budget=6).field == "thinking.budget_tokens"


def test_thinking_gets_a_warning_from_a_model_that_cannot(loaded):
    plain = Caller(Anthropic, replace(loaded, markers=None), messages=[USER])
    body = {"thinking": {"type": "enabled", "budget_tokens": 5}}
    assert plain.start(**body) == plain.start() == plain.start(thinking={"type": "disabled"})
    assert plain.warnings(**body) == ["thinking does nothing, since this model has no known reasoning markers"]


def test_clearing_keeps_the_traces_of_whole_turns(caller):
    messages = [USER, assistant(thought("a")), USER, assistant(thought("b"), CALL), user(RESULT)]
    messages += [assistant(thought("c")), USER]
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    start = caller.start(messages=messages, context_management={"edits": [edit]})
    assert "".join(message.reasoning for message in start.chat.messages) == "bc"


def test_what_does_nothing_gets_a_warning(caller):
    redacted, effort = assistant({"type": "redacted_thinking", "data": "x"}), {"output_config": {"effort": "low"}}
    messages = [USER, redacted, redacted, USER, {"role": "system", **effort}]
    body = {"messages": messages, "tools": [WX | {"defer_loading": True}], "thinking": {"type": "disabled"}, **effort}
    assert [warning.split()[0] for warning in caller.warnings(**body)] == [
        "tools[0].defer_loading",
        "messages[1].content[0]",
        "messages[4].output_config",
        "output_config.effort",
    ]
    assert [role for role, *_ in turns(caller.start(**body))] == ["user", "assistant", "user"]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 4}]}, "messages[0].content"),
        ({"messages": [user({"type": "image"})]}, "messages[0].content[0].type"),
        ({"messages": [user(CALL)]}, "messages[0].content[0].type"),
        ({"messages": [user(RESULT | {"content": [{"type": "document"}]})]}, "messages[0].content[0].content[0].type"),
        ({"system": "x", "messages": [USER, user(text("a"), RESULT)]}, "messages[1].content[1].tool_use_id"),
        ({"messages": [USER, assistant(text("a"), CALL | {"name": "a b"})]}, "messages[1].content[1].name"),
        ({"messages": [USER, assistant(CALL | {"input": "{}"})]}, "messages[1].content[0].input"),
        ({"messages": [assistant(thought("") | {"signature": "stopline.!"})]}, "messages[0].content[0].signature"),
        ({"messages": [USER, assistant(text("{"))], "output_config": FORMAT}, "messages[1]"),
        ({"stop_sequences": ["a", ""]}, "stop_sequences[1]"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": [WX, WX]}, "tools[1].name"),
        ({"tools": [WX], "tool_choice": {"type": "tool", "name": "b"}}, "tool_choice.name"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "no"}}}}, "output_config.format"),
        ({"output_config": {"task_budget": {}}}, "output_config.task_budget"),
        ({"thinking": {"type": "on"}}, "thinking.type"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0].type"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"messages": [], "resume_token": "YQ==", "system": "x"}, "system"),
    ],
)
def test_an_error_has_the_callers_name_for_its_field(caller, body, field):
    reply = caller.protocol.error_body(caller.error(**body))
    assert (reply["type"], reply["error"]["type"], reply["error"]["param"]) == ("error", "invalid_request_error", field)
    assert field in reply["error"]["message"]


def test_errors_have_the_types_and_words_that_clients_act_on(caller):
    statuses = (Status.UNAUTHENTICATED, Status.RESOURCE_EXHAUSTED, Status.UNAVAILABLE)
    errors = [caller.error(model="other"), *(CallError(status, "no") for status in statuses)]
    kinds = [caller.protocol.error_body(error)["error"]["type"] for error in errors]
    assert kinds == ["not_found_error", "authentication_error", "rate_limit_error", "overloaded_error"]
    too_long = caller.protocol.error_body(caller.error(system="x" * 300))
    assert too_long["error"]["message"].startswith("prompt is too long: messages")


def test_counting_reads_the_same_request(caller):
    counting = caller.read(1, tools=[WX], max_tokens=None)
    assert (counting.start.chat, counting.start.tools) == (caller.start().chat, caller.start(tools=[WX]).tools)
    assert counting.reply([4, 5], ["careful"]) == {"input_tokens": 2, "warnings": ["careful"]}
