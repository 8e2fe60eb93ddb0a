"""Tools in a chat: from OpenAI's JSON to a `Start`, and from calls back to JSON."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk, ParsedChatCompletionMessage

from service.http.errors import Refusal
from stopline.v1 import generation_pb2 as pb
from tests.end_to_end.calls import CHAT
from tests.scripted import chain
from tests.service.http.openai.test_replies import events, finish, writer
from tests.service.http.openai.test_requests import error_of, read
from tests.service.loading import load

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}


def function(name, **more):
    return {"type": "function", "function": {"name": name} | more}


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(function, names))}}


def called(id="a", name="wx", arguments="{}"):
    return {"id": id} | function(name, arguments=arguments)


def history(*calls, answers="a"):
    turns = [{"role": "assistant", "content": None, "tool_calls": list(calls)}]
    return {"messages": [*CHAT["messages"], *turns, {"role": "tool", "tool_call_id": answers, "content": "4"}]}


ASKED = CHAT | {"tools": [function("wx", parameters=CITY, description="Weather", strict=True), function("now")]}
CALLS = [
    pb.ToolCall(id="a", name="wx", arguments='{"city": "Ås"}', index=5),
    pb.ToolCall(id="b", name="now", arguments="{}"),
]


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """With room for a prompt that shows tools."""
    chain.build(folder := tmp_path_factory.mktemp("roomy"))
    return load(folder, context=4096)


def ended(calls, reason="EOS", truncated=False):
    ending = finish(reason, truncated)
    ending.tool_calls = calls
    return ending


def test_a_tool_is_declared_as_it_was_given(loaded):
    assert list(read(loaded, **ASKED).starts[0].tools.definitions) == [
        pb.Tool(name="wx", description="Weather", parameters=json.dumps(CITY), strict=True),
        pb.Tool(name="now"),
    ]


@pytest.mark.parametrize(
    ("given", "parallel", "choice", "more"),
    [
        (None, None, "AUTO", {}),
        ("none", None, "NONE", {}),
        ("required", False, "REQUIRED", {"parallel": False}),
        (function("now"), None, "REQUIRED", {"only": ["now"], "parallel": False}),
        (function("now"), True, "REQUIRED", {"only": ["now"], "parallel": True}),
        (allowed("auto", "now", "wx"), None, "AUTO", {"only": ["now", "wx"]}),
        (allowed("required", "wx"), None, "REQUIRED", {"only": ["wx"]}),
        (allowed("auto"), None, "NONE", {}),
    ],
)
def test_every_choice_of_a_request_has_its_tool_choice(loaded, given, parallel, choice, more):
    for start in read(loaded, **ASKED, n=2, tool_choice=given, parallel_tool_calls=parallel).starts:
        start.tools.ClearField("definitions")
        assert start.tools == pb.Tools(choice=f"TOOL_CHOICE_{choice}", **more)


@pytest.mark.parametrize("choice", [None, "auto", "none"])
def test_no_tools_is_the_same_as_leaving_them_out(loaded, choice):
    idle = {"tools": [], "tool_choice": choice, "parallel_tool_calls": False, "functions": []}
    assert read(loaded, **CHAT, **idle).starts == read(loaded, **CHAT).starts


def test_calls_are_taken_back_as_the_sdks_dump_them(loaded):
    parsed = called() | {"index": 0, "provider_specific_fields": {"a": 1}}
    parsed["function"]["parsed_arguments"] = {}
    calls = [parsed, called("b", arguments={"city": "Ås"}), called("c", arguments="")]
    said = ParsedChatCompletionMessage(role="assistant", annotations=[], reasoning="hm").model_dump()
    result = {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "4"}]}
    chat = read(loaded, messages=[said | {"tool_calls": calls}, result]).starts[0].chat
    kept = [("a", "{}"), ("b", '{"city": "Ås"}'), ("c", "{}")]
    kept = [pb.ToolCall(id=id, name="wx", arguments=arguments) for id, arguments in kept]
    assert list(chat.messages) == [
        pb.ChatMessage(role="assistant", reasoning="hm", tool_calls=kept),
        pb.ChatMessage(role="tool", content="4", tool_call_id="a"),
    ]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tools": [function("a"), {"type": "custom", "custom": {"name": "b"}}]}, "tools[1].type"),
        ({"tools": [{"type": "function", "name": "a"}]}, "tools[0].function"),
        ({"tools": [function("a", input_schema=CITY)]}, "tools[0].function.input_schema"),
        ({"tools": [function("a", parameters="{}")]}, "tools[0].function.parameters"),
        ({"tools": [{}] * 1025}, "tools"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
        ({"tools": None, "tool_choice": function("wx")}, "tool_choice"),
        ({"tool_choice": "wx"}, "tool_choice"),
        ({"tool_choice": {"type": "custom", "custom": {"name": "wx"}}}, "tool_choice.type"),
        ({"tool_choice": allowed("none", "wx")}, "tool_choice.allowed_tools.mode"),
        ({"tool_choice": allowed("required")}, "tool_choice.allowed_tools.tools"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls"),
        ({"functions": [{"name": "wx"}]}, "functions"),
        ({"function_call": {"name": "wx"}}, "function_call"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "wx"}}]}, "messages[0].function_call"),
        (history(called(arguments=0)), "messages[1].tool_calls[0].function.arguments"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(loaded, body, param):
    with pytest.raises(Refusal) as caught:
        read(loaded, **ASKED | body)
    assert caught.value.field == param


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tools": [function("a"), function("a")]}, "tools[1].function.name"),
        ({"tools": [function("a"), function("b", parameters={"type": "string"})]}, "tools[1].function.parameters"),
        ({"tool_choice": function("other")}, "tool_choice.function.name"),
        ({"tool_choice": allowed("auto", "wx", "other")}, "tool_choice.allowed_tools.tools[1].function.name"),
        (history(called(), answers="b"), "messages[2].tool_call_id"),
        (history(called(arguments="{")), "messages[1].tool_calls[0].function.arguments"),
        (history(called(name="a b")), "messages[1].tool_calls[0].function.name"),
    ],
)
def test_the_validators_errors_have_the_callers_names(loaded, body, param):
    error = error_of(loaded, **ASKED | body)
    assert (error["param"], error["message"].startswith(param)) == (param, True)
    assert "definitions" not in error["message"]


def test_a_message_of_only_calls_has_no_content_and_each_choice_its_own_ending(loaded):
    deltas = [pb.Delta(tool_calls=CALLS), pb.Delta(text="So", tool_calls=CALLS[:1]), pb.Delta(text="No")]
    cut = ended(1, "MAX_TOKENS", truncated=True)
    cut.cut_call.name, cut.cut_call.text = "now", '{"name": "now"'
    reply = writer(loaded, **ASKED, n=3).whole(deltas, [ended(2), cut, ended(0)])
    ChatCompletion.model_validate(reply)
    first, second = called("a", "wx", '{"city": "Ås"}'), called("b", "now")
    assert [(choice["finish_reason"], choice["message"]) for choice in reply["choices"]] == [
        ("tool_calls", {"role": "assistant", "refusal": None, "content": None, "tool_calls": [first, second]}),
        ("length", {"role": "assistant", "refusal": None, "content": "So", "tool_calls": [first]}),
        ("stop", {"role": "assistant", "refusal": None, "content": "No"}),
    ]
    assert reply["choices"][1]["finish"]["cut_call"] == {"name": "now", "text": '{"name": "now"'}


@pytest.mark.parametrize("text", ["", "So"])
def test_each_call_is_whole_in_a_chunk_of_its_own_and_the_sdk_joins_them(loaded, text):
    streaming, state = writer(loaded, **ASKED, stream=True), ChatCompletionStreamState()
    chunks = events(streaming.chunk(0, pb.Delta(text=text, tool_calls=CALLS), ended(2)))
    for chunk in chunks:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    parts = [chunk["choices"][0] for chunk in chunks[-3:]]
    assert [(part["delta"].get("tool_calls"), part["finish_reason"]) for part in parts] == [
        ([{"index": 0} | called("a", "wx", '{"city": "Ås"}')], None),
        ([{"index": 1} | called("b", "now")], None),
        (None, "tool_calls"),
    ]
    message = state.get_final_completion().choices[0].message
    assert (message.content, [call.id for call in message.tool_calls]) == (text or None, ["a", "b"])


def test_a_completion_that_resumes_a_chat_loses_no_call(loaded):
    [choice] = writer(loaded, prompt="a").whole([pb.Delta(tool_calls=CALLS[1:])], [ended(1)])["choices"]
    assert (choice["tool_calls"], choice["finish_reason"]) == ([called("b", "now")], "stop")


def test_only_a_stream_with_tools_has_keep_alives(loaded):
    assert [writer(loaded, **body).keep_alive() for body in (ASKED, CHAT)] == [b": keep-alive\n\n", b""]
