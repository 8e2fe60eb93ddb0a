"""Tool calls, counting and web pages, on one server that is strict and needs a token."""

import json

import pytest

from tests.end_to_end.web import CHATS, ask, sdk
from tests.running import serving
from tests.scripted import chain
from tests.service.http.openai.test_tools import CITY, function

TOKEN, PAGE = "search-secret", "https://app.example"
KEY = {"x-api-key": TOKEN}
CLOSES_OSLO = '"}}, '
SCRIPT = [
    "<assistant>",
    "<tool_call>",
    '[{"name": "wx", "arguments": {"city": "',
    "Oslo",
    CLOSES_OSLO,
    '{"name": "wx", "arguments": {"city": "Ro',
    "me",
    '"}}]',
    "</tool_call>",
    "<eot>",
]
ASKED = {"messages": [{"role": "user", "content": "Weather?"}], "tools": [function("wx", parameters=CITY)]}
CITIES = [{"city": "Oslo"}, {"city": "Rome"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caller")
    ids = chain.build(folder, ["|".join(SCRIPT)])
    (tokens := folder / "tokens").write_text(TOKEN)
    flags = ["--strict-http", "--token-file", tokens, "--cors-origins", PAGE, "--model-aliases", "model"]
    with serving(folder, "--threads", 1, *flags) as server:
        server.ids = ids
        yield server


def choice(server, **body):
    return ask(server, CHATS, ASKED | body, headers=KEY).json["choices"][0]


def cities(message):
    return [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", ())]


def test_the_sdk_gets_the_same_calls_streamed_or_not_and_can_send_them_back(server):
    with sdk(server, TOKEN) as client:
        whole = client.chat.completions.create(model="model", n=2, seed=1, **ASKED).choices
        with client.chat.completions.stream(model="model", n=2, seed=1, **ASKED) as stream:
            joined = stream.get_final_completion().choices
        for got in (*whole, *joined):
            assert (got.finish_reason, got.message.content, cities(got.message.model_dump())) == (
                "tool_calls",
                None,
                CITIES,
            )
        ids = [[call.id for got in choices for call in got.message.tool_calls] for choices in (whole, joined)]
        assert (ids[0], len(set(ids[0]))) == (ids[1], 4)
        results = [{"role": "tool", "tool_call_id": id, "content": "Rain"} for id in ids[0][:2]]
        messages = [*ASKED["messages"], joined[0].message, *results]
        again = client.chat.completions.create(model="model", seed=1, **ASKED | {"messages": messages})
    assert not {call.id for call in again.choices[0].message.tool_calls} & set(ids[0])


def test_a_named_function_is_called_once(server):
    got = choice(server, tool_choice=function("wx"))
    assert (got["finish_reason"], cities(got["message"])) == ("tool_calls", CITIES[:1])


def test_a_cut_call_is_only_in_finish_and_a_resume_gives_it_whole(server):
    cut = choice(server, max_tokens=6, resumable=True)
    assert (cut["finish_reason"], cut["message"]["content"], cities(cut["message"])) == ("length", None, CITIES[:1])
    assert cut["finish"]["cut_call"]["text"].endswith("Rome")
    rest = choice(server, messages=[], resume_token=cut["finish"]["resume_token"])
    assert (rest["finish_reason"], cities(rest["message"])) == ("tool_calls", CITIES[1:])


def test_a_stream_that_is_cut_in_a_call_is_not_taken_for_a_cut_document(server):
    body = ASKED | {"response_format": {"type": "json_object"}, "max_tokens": 3, "stream": True}
    *_, ending, last = ask(server, CHATS, body, headers=KEY).events
    assert (last, ending["choices"][0]["finish_reason"]) == ("[DONE]", "length")


@pytest.mark.slow
def test_a_stream_is_kept_alive_while_a_call_is_held(server):
    endless = {"logit_bias": {server.ids[CLOSES_OSLO.encode()]: -100}, "max_time_ms": 9000, "stream": True}
    first, *rest = ask(server, CHATS, ASKED | endless, headers=KEY).body.split(b"\n\n")
    assert (first, rest[-2], b'"cut_call"' in rest[-3]) == (b": keep-alive", b"data: [DONE]", True)


def test_counting_needs_the_token_and_agrees_with_usage(server):
    assert [ask(server, path, {}).status for path in ("/tokenize", "/detokenize")] == [401, 401]
    counted = ask(server, "/tokenize", ASKED, headers=KEY).json
    assert counted["count"] == choice(server)["started"]["prompt_tokens"]
    assert "Weather?" in ask(server, "/detokenize", {"tokens": counted["tokens"]}, headers=KEY).json["prompt"]
    refused = ask(server, "/tokenize", ASKED | {"tools": [function("a b")]}, headers=KEY)
    assert (refused.status, refused.json["error"]["param"]) == (400, "tools[0].function.name")


def preflight(server, origin):
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
    return ask(server, CHATS, method="OPTIONS", headers={"origin": origin} | asks)


def test_a_listed_page_needs_no_token_for_a_preflight_and_can_read_streams_and_errors(server):
    allowed, page = preflight(server, PAGE), {"origin": PAGE}
    assert allowed.headers["access-control-allow-headers"] == "authorization, x-stainless-os"
    streamed = ask(server, CHATS, ASKED | {"stream": True}, headers=KEY | page)
    replies = [allowed, streamed, ask(server, CHATS, ASKED, headers=page), ask(server, "/absent", {}, headers=page)]
    assert [reply.status for reply in replies] == [200, 200, 401, 404]
    for reply in replies:
        assert (reply.headers["access-control-allow-origin"], reply.headers["vary"][:6]) == (PAGE, "origin")
        assert {"x-request-id", "retry-after"} <= set(reply.headers["access-control-expose-headers"].split(", "))


def test_no_other_page_can_read_a_reply_and_none_the_metrics(server, talker):
    replies = [
        preflight(server, f"{PAGE}.other"),
        ask(server, "/v1/models", method="GET", headers=KEY | {"origin": f"{PAGE}:8443"}),
        ask(server, "/metrics", method="GET", headers={"origin": PAGE}),
        preflight(talker, PAGE),
    ]
    assert [reply.status for reply in replies] == [403, 200, 200, 405]
    assert [name for reply in replies for name in reply.headers if name.startswith("access-control")] == []
