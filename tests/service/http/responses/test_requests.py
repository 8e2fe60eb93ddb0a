"""From a Responses request to its `Start`, and from that `Start`'s errors back to the caller's names."""

import json

import pytest

from service.http.responses import Responses
from stopline.v1 import generation_pb2 as pb
from tests.service.http.single import ONE_SYSTEM_TEMPLATE, SCHEMA, Caller, finish, turns, with_template

WX = {"type": "function", "name": "wx", "parameters": SCHEMA}
SPACE = {"type": "namespace", "name": "geo", "description": "Maps.", "tools": [WX, WX | {"name": "sun"}]}
USER = {"role": "user", "content": "Hi"}
CALL = {"type": "function_call", "call_id": "c1", "name": "wx", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "c1", "output": "rain"}


def parts(kind, *texts, **more):
    return [{"type": kind, "text": text, **more} for text in texts]


def test_a_coding_agents_request_becomes_one_message_a_turn(caller):
    start = caller.start(
        instructions="Be brief.",
        input=[
            {"type": "message", "role": "developer", "content": parts("input_text", "a", "b")},
            USER | {"internal_chat_message_metadata_passthrough": {"turn_id": "1"}},
            {"role": "user", "content": parts("input_text", "Oslo?")},
            {"type": "reasoning", "id": "rs", "summary": [], "content": parts("reasoning_text", "hm")},
            {"role": "assistant", "phase": "commentary", "content": parts("output_text", "So.", annotations=[])},
            CALL | {"id": "fc", "status": "completed", "parsed_arguments": {}},
            CALL | {"call_id": "c2", "namespace": "geo"},
            RESULT,
            RESULT | {"call_id": "c2", "output": parts("input_text", "x", "y")},
        ],
        tools=[WX | {"strict": False}, SPACE],
        tool_choice="auto",
        parallel_tool_calls=False,
        store=False,
        stream=True,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="k",
        client_metadata={"a": "b"},
        reasoning={"effort": "low"},
    )
    assert turns(start) == [
        ("system", "Be brief."),
        ("developer", "a\nb"),
        ("user", "Hi\n\nOslo?"),
        ("assistant", "So.", "hm", ("c1", "wx", "{}"), ("c2", "geo.wx", "{}")),
        ("tool", "rain", "c1"),
        ("tool", "x\ny", "c2"),
    ]
    declared = [(tool.name, tool.description) for tool in start.tools.definitions]
    assert declared == [("wx", ""), ("geo.wx", "Maps."), ("geo.sun", "")]
    assert (start.chat.reasoning_effort, start.HasField("reasoning")) == ("low", False)


def test_a_summary_stands_in_for_a_trace_and_a_cipher_gets_a_warning(caller):
    summary = {"type": "reasoning", "summary": parts("summary_text", "gist"), "encrypted_content": "x"}
    given = [USER, summary, CALL, RESULT, summary | {"summary": []}, USER]
    assert turns(caller.start(input=given))[1] == ("assistant", "", "gist", ("c1", "wx", "{}"))
    [warning] = caller.warnings(input=given)
    assert warning.startswith("input[4].encrypted_content is not shown")


def test_late_instructions_are_moved_only_for_a_template_that_has_no_place_for_them(caller, tmp_path):
    given = [USER, {"role": "developer", "content": "Be brief."}]
    assert (turns(caller.start(input=given))[1], caller.warnings(input=given)) == (("developer", "Be brief."), [])
    strict = Caller(Responses, with_template(tmp_path, ONE_SYSTEM_TEMPLATE), input=given)
    assert turns(strict.start()) == [("user", "Hi\n\nBe brief.")]
    assert strict.warnings()[0].startswith("input[1] is shown as text of the user or of a tool")
    assert turns(strict.start(input=[USER, CALL, RESULT, given[1]]))[2:] == [("tool", "rain\n\nBe brief.", "c1")]


@pytest.mark.parametrize(
    ("body", "choice", "only", "parallel"),
    [
        ({}, "AUTO", [], True),
        ({"tool_choice": "required"}, "REQUIRED", [], True),
        ({"tool_choice": "none", "parallel_tool_calls": False}, "NONE", [], False),
        ({"tool_choice": {"type": "function", "name": "wx"}}, "REQUIRED", ["wx"], False),
        ({"tool_choice": {"type": "function", "name": "wx"}, "parallel_tool_calls": True}, "REQUIRED", ["wx"], True),
        (
            {"tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "wx"}]}},
            "AUTO",
            ["wx"],
            True,
        ),
    ],
)
def test_a_named_function_is_called_once_unless_more_is_asked_for(caller, body, choice, only, parallel):
    tools = caller.start(tools=[WX], **body).tools
    assert (pb.ToolChoice.Name(tools.choice), list(tools.only)) == (f"TOOL_CHOICE_{choice}", only)
    assert (tools.parallel or not tools.HasField("parallel")) is parallel


def test_a_function_is_strict_only_if_it_says_so(caller):
    tools = caller.start(tools=[WX, WX | {"name": "b", "strict": True}]).tools
    assert [tool.strict for tool in tools.definitions] == [False, True]


def test_a_format_lands_only_on_request(caller):
    text = {"format": {"type": "json_schema", "name": "x", "strict": True, "schema": SCHEMA}}
    format = caller.start(text=text).format
    assert (json.loads(format.json_schema), format.no_landing) == (SCHEMA, True)
    assert not caller.start(text=text, land=True).format.no_landing


def test_stoplines_rules_are_extra_fields_and_share_the_reasoning_object(caller):
    reasoning = {"effort": "high", "open": "<a>", "close": "</a>", "max_tokens": 4}
    start = caller.start(max_output_tokens=0, reasoning=reasoning, stop="x", land_within=5, seed=3)
    assert start.stopping == pb.Stopping(max_tokens=0, stop_strings=["x"], land_within=5)
    assert (start.reasoning, start.sampling.seed) == (pb.Reasoning(open="<a>", close="</a>", max_tokens=4), 3)
    assert caller.start(input=[], resume_token="YQ==") == pb.Start(resume_token=b"a")


def test_what_does_nothing_gets_a_warning(caller):
    warnings = caller.warnings(store=True, reasoning={"summary": "auto"}, text={"verbosity": "low"})
    assert sorted(warning.split()[0] for warning in warnings) == ["reasoning.summary", "store", "text.verbosity"]


def test_a_response_repeats_the_summary_that_was_asked_for(caller):
    reply = caller.whole(pb.Delta(text="a"), finish(), reasoning={"generate_summary": "concise"})
    assert reply["reasoning"] == {"effort": None, "summary": "concise"}
    assert caller.error(reasoning={"summary": "brief"}).field == "reasoning.summary"


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"previous_response_id": "r", "input": None}, "previous_response_id"),
        ({"conversation": "c"}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"model": "other"}, "model"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]"),
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [USER] * 10_001}, "input"),
        ({"input": "x" * 300}, "input"),
        ({"input": [{"role": "tool", "content": "x"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"input": [USER, CALL, RESULT | {"output": [{"type": "input_file"}]}]}, "input[2].output[0].type"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ({"input": [{"id": "msg_1"}]}, "input[0]"),
        ({"instructions": "x", "input": [USER, USER, RESULT]}, "input[2].call_id"),
        ({"input": [USER, USER, CALL, RESULT | {"call_id": "c2"}]}, "input[3].call_id"),
        ({"input": [USER, CALL, CALL]}, "input[2].call_id"),
        ({"input": [USER, CALL | {"arguments": '{"a'}]}, "input[1].arguments"),
        ({"input": [USER, CALL, CALL | {"call_id": "c2", "name": "a b"}]}, "input[2].name"),
        ({"tools": [WX, {"type": "web_search"}]}, "tools[1].type"),
        ({"tools": [{"type": "function", "function": WX}]}, "tools[0].function"),
        ({"tools": [SPACE, WX, WX]}, "tools[2].name"),
        ({"tools": [WX, SPACE | {"tools": [WX | {"name": "a b"}]}]}, "tools[1].tools[0].name"),
        ({"tools": [WX], "tool_choice": {"type": "function", "name": "b"}}, "tool_choice.name"),
        ({"tools": [WX], "tool_choice": {"type": "mcp"}}, "tool_choice.type"),
        ({"tools": [WX], "tool_choice": {"type": "allowed_tools", "tools": []}}, "tool_choice.tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "no"}}}}, "text.format"),
        ({"reasoning": {"effort": "a b"}}, "reasoning.effort"),
        ({"reasoning": {"effort": "low"}, "reasoning_effort": "high"}, "reasoning.effort"),
        ({"input": [], "resume_token": "YQ==", "instructions": "x"}, "instructions"),
    ],
)
def test_an_error_has_the_callers_name_for_its_field(caller, body, field):
    error = caller.protocol.error_body(caller.error(**body))["error"]
    assert (error["param"], error["type"]) == (field, "invalid_request_error")
    assert field in error["message"]


def test_counting_reads_the_same_request(caller):
    counting = caller.read(1, tools=[WX])
    assert counting.start == caller.start(tools=[WX])
    assert counting.reply([4, 5], []) == {"object": "response.input_tokens", "input_tokens": 2}
