"""A request's tools in the validator and in resume tokens."""

import json
from dataclasses import replace

import pytest

from service.calls.replies import describe
from service.calls.resume import MAX_TOKEN_BYTES, write_resume_token
from service.calls.tools import MAX_SCHEMA_BYTES
from service.calls.validation import read_request
from stopline.v1 import generation_pb2 as pb
from stopping import InvalidRequest, Snapshot, Tool, Tools
from stopping.tools.definitions import MAX_TOOLS

SCHEMA = json.dumps({"type": "object", "properties": {"city": {"type": "string"}}})
WX = {"name": "wx", "description": "Tells the weather.", "parameters": SCHEMA}
LS = {"name": "ls"}


def tools_of(loaded, tools=None, **start):
    start = start if {"chat", "resume_token"} & set(start) else {"prompt": "go"} | start
    return read_request(pb.Start(tools=tools, **start), loaded).rules.tools


def refusal(loaded, tools=None, **start):
    with pytest.raises(InvalidRequest) as caught:
        tools_of(loaded, tools, **start)
    return caught.value


def token_for(loaded, **start):
    request = read_request(pb.Start(**start), loaded)
    snapshot = request.resume or Snapshot(tokens=(), stop_strings=(), answer_sent=0, trace_sent=0)
    return write_resume_token(request.carried, snapshot, loaded.fingerprint)


def without_syntax(loaded):
    return replace(loaded, model=replace(loaded.model, tool_syntax=""), tool_note="its template drops calls")


def test_every_field_reaches_the_library(loaded):
    fields = {"only": ("wx",), "parallel": False, "enforce": True, "syntax": "hermes", "id_seed": "s"}
    given = {"definitions": [WX | {"strict": True}, LS], "choice": "TOOL_CHOICE_REQUIRED"} | fields
    assert set(given) == set(pb.Tools.DESCRIPTOR.fields_by_name)
    assert tools_of(loaded, given) == Tools((Tool(**WX, strict=True), Tool("ls")), choice="required", **fields)


def test_what_is_unset_is_the_servers_choice(loaded):
    tools = tools_of(loaded, {"definitions": [WX]})
    assert (tools.choice, tools.parallel, tools.enforce, tools.syntax) == ("auto", True, False, "json-array")
    strict = replace(loaded, strict_tools=True)
    assert tools_of(strict, {"definitions": [WX]}).enforce
    assert not tools_of(strict, {"definitions": [WX], "enforce": False}).enforce


def test_a_model_with_no_syntax_takes_tools_only_with_one_named(loaded):
    bare = without_syntax(loaded)
    error = refusal(bare, {"definitions": [WX]})
    assert (error.field, "its template drops calls" in str(error)) == ("tools", True)
    assert tools_of(bare, {"definitions": [WX], "syntax": "hermes"}).syntax == "hermes"
    described = describe(bare)
    assert (described.tool_syntax, described.tool_note) == ("", bare.tool_note)
    assert (describe(loaded).tool_syntax, described.limits.max_tools) == ("json-array", MAX_TOOLS)


@pytest.mark.parametrize(
    ("tools", "field"),
    [
        ({}, "tools.definitions"),
        ({"definitions": [WX, LS, WX]}, "tools.definitions[2].name"),
        ({"definitions": [WX], "only": ["ls"]}, "tools.only[0]"),
        ({"definitions": [WX], "only": ["wx"] * (MAX_TOOLS + 1)}, "tools.only"),
        ({"definitions": [{}] * (MAX_TOOLS + 1)}, "tools.definitions"),
        ({"definitions": [WX], "choice": 9}, "tools.choice"),
        ({"definitions": [WX], "syntax": "morse"}, "tools.syntax"),
        ({"definitions": [WX, LS | {"parameters": "{"}]}, "tools.definitions[1].parameters"),
        ({"definitions": [LS | {"parameters": "語" * (MAX_SCHEMA_BYTES // 3 + 1)}]}, "tools.definitions"),
    ],
)
def test_bad_tools_are_refused_by_field_before_the_chat_is_rendered(loaded, tools, field):
    assert refusal(loaded, tools, chat={"messages": [{"role": "nobody"}]}).field == field


def test_ids_are_seeded_apart_for_each_choice_and_turn_and_alike_for_a_replay(loaded):
    def id_seed(seed, earlier):
        call = {"role": "assistant", "tool_calls": [{"id": earlier, "name": "ls", "arguments": "{}"}]}
        messages = [{"role": "user", "content": "a"}, call, {"role": "tool", "tool_call_id": earlier, "content": "b"}]
        roomy = replace(loaded, model=replace(loaded.model, context=4096))
        return tools_of(roomy, {"definitions": [LS]}, chat={"messages": messages}, sampling={"seed": seed}).id_seed

    assert id_seed(1, "a") == id_seed(1, "a")
    assert len({id_seed(1, "a"), id_seed(2, "a"), id_seed(1, "b")}) == 3


def test_a_resume_keeps_the_first_servers_defaults_and_no_description(loaded):
    first = {"prompt": "go", "tools": {"definitions": [WX, LS], "only": ["wx"]}, "sampling": {"seed": 1}}
    token = token_for(strict := replace(loaded, strict_tools=True), **first)
    assert WX["description"].encode() not in token
    began = tools_of(strict, **first)
    for repeated in (None, first["tools"], first["tools"] | {"choice": "TOOL_CHOICE_AUTO", "parallel": True}):
        resumed = tools_of(without_syntax(loaded), repeated, resume_token=token)
        assert replace(resumed, definitions=began.definitions) == began
        assert [(tool.name, tool.parameters) for tool in resumed.definitions] == [("wx", SCHEMA), ("ls", "")]
        assert token_for(loaded, resume_token=token, tools=repeated) == token


@pytest.mark.parametrize(
    "change",
    [
        {"definitions": [WX, LS]},
        {"definitions": [WX | {"description": "Tells the time."}]},
        {"definitions": [WX | {"parameters": "{}"}]},
        {"definitions": [WX | {"strict": True}]},
        {"choice": "TOOL_CHOICE_NONE"},
        {"only": ["wx"]},
        {"parallel": False},
        {"enforce": True},
        {"syntax": "hermes"},
        {"id_seed": "other"},
    ],
)
def test_a_resume_cannot_change_the_tools(loaded, change):
    token = token_for(loaded, prompt="go", tools={"definitions": [WX]})
    assert refusal(loaded, change, resume_token=token).field == f"tools.{next(iter(change))}"


def test_a_resume_cannot_add_tools(loaded):
    assert refusal(loaded, {"definitions": [WX]}, resume_token=token_for(loaded, prompt="go")).field == "tools"


def test_the_largest_tools_leave_room_in_a_resume_token(loaded):
    schema = json.dumps({"description": "語" * (MAX_SCHEMA_BYTES // MAX_TOOLS // 3 - 7)}, ensure_ascii=False)
    tools = [{"name": f"{n:語>128}", "description": "語" * 1000, "parameters": schema} for n in range(MAX_TOOLS)]
    token = token_for(loaded, prompt="go", tools={"definitions": tools, "only": [tool["name"] for tool in tools]})
    assert len(token) < MAX_TOKEN_BYTES - (1 << 20)
