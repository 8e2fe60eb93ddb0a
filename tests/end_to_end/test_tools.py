"""Tool calls and token counting over gRPC, from a model that says the same calls however it is cut."""

import json
import re

import grpc
import pytest

from stopline.v1 import generation_pb2 as pb
from tests.end_to_end.calls import CHAT, Stream, complete, describe, generate
from tests.end_to_end.test_production_records import attributes, collecting
from tests.running import PATIENCE, eventually, serving
from tests.scripted import chain

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "wx", "description": "Tells the weather.", "parameters": json.dumps(CITY)}
TOOLS = {"definitions": [WEATHER, {"name": "ls"}], "syntax": "hermes"}
# No marker is a token of its own, and one token both closes a call and opens the next.
CHAINS = [
    'T|Let me| look 語.|<tool|_call>\n|{"name": |"wx", |"arguments": {|"city": "Os|lo"}|}\n</tool_call|>\n<tool_call>'
    '|\n{"name": "|ls", "argu|ments": {}}|\n</tool_call>|<eos>',
    '<assistant>|<tool_call>[|{"name": "wx", "arguments": {"city": "Bern"}}|]</tool_call>|<eot>',
    # Its first token opens a call and breaks it. Its second choice leads to a tool that does not exist, and the one
    # that it is left with, spelled byte by byte, ends in x.
    "R|<tool_call>!",
    '~|<tool_call>\n{"name": "|nope',
    'x|", "arguments": {"city": "Rome"}}\n</tool_call>|<eos>',
    '@|<tool_call>\n{"name": "wx", "arguments": {"city": "|Tick| tock| tack| tock',
]
TWO_CALLS = {"prompt": "T", "tools": TOOLS, "sampling": {"seed": 1}}
CORRECTED = TWO_CALLS | {"prompt": "R", "tools": TOOLS | {"only": ["wx"]}}
ENDLESS_CALL = TWO_CALLS | {"prompt": "@"}
# After each number of TWO_CALLS' tokens: how many calls have closed, and whether one is open.
STATES = [(0, False)] * 3 + [(0, True)] * 8 + [(1, True)] * 4 + [(2, False)]
EVERY_CUT = range(len(STATES))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    chain.build(folder := tmp_path_factory.mktemp("calling"), CHAINS)
    requests = folder / "requests.jsonl"
    flags = ("--threads", 1, "--request-log", requests, "--drain-delay", 0, "--drain-grace", 0)
    with (
        collecting() as collector,
        serving(folder, *flags, "--otlp-endpoint", collector.url, env={"OTEL_BSP_SCHEDULE_DELAY": "50"}) as server,
    ):
        server.requests, server.collector = requests, collector
        yield server


@pytest.fixture(scope="module")
def whole(server):
    return generate(server, **TWO_CALLS)


def calls_of(*replies):
    calls = [call for reply in replies for call in reply.joined("tool_calls")]
    return [(call.index, call.id, call.name, call.arguments) for call in calls]


def said(calls):
    return [(call.name, json.loads(call.arguments)) for call in calls]


def cut(server, start, budget, **more):
    return generate(server, **start, stopping={"max_tokens": budget}, **more)


def test_calls_come_whole_and_once_and_leave_nothing_in_the_text(server, whole):
    calls = whole.joined("tool_calls")
    assert said(calls) == [("wx", {"city": "Oslo"}), ("ls", {})]
    assert (whole.text, whole.reason, whole.finish.tool_calls) == ("Let me look 語.", "EOS", 2)
    assert not whole.finish.HasField("cut_call")
    assert [(call.index, call.text_offset) for call in calls] == [(0, len(whole.text)), (1, len(whole.text))]
    assert list(complete(server, **TWO_CALLS).output.tool_calls) == calls


def test_a_conversation_goes_on_from_its_calls_with_new_ids(server):
    assert describe(server).tool_syntax == "json-array"
    messages, ids = list(CHAT["messages"]), set()
    for _ in range(3):
        reply = complete(server, chat={"messages": messages}, tools={"definitions": [WEATHER]}, sampling={"seed": 1})
        (call,) = reply.output.tool_calls
        assert said([call]) == [("wx", {"city": "Bern"})]
        assert re.fullmatch("[A-Za-z0-9]{9}", call.id)
        ids.add(call.id)
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call.id}]
    assert len(ids) == 3
    assert reply.finish.usage.cached_prompt_tokens > 0


@pytest.mark.parametrize("budgets", [(8, 11), pytest.param(EVERY_CUT, marks=pytest.mark.slow)])
def test_at_any_budget_the_calls_are_a_prefix_and_a_resume_gives_exactly_the_rest(server, whole, budgets):
    assert len(whole.tokens) == len(STATES)
    for budget in budgets:
        first = cut(server, TWO_CALLS, budget, resumable=True)
        rest = generate(server, resume_token=first.finish.resume_token, **({"tools": TOOLS} if budget % 2 else {}))
        assert (first.reason, rest.reason) == ("MAX_TOKENS", "EOS")
        assert (calls_of(first, rest), first.text + rest.text) == (calls_of(whole), whole.text)
        assert [part.finish.tool_calls for part in (first, rest)] == [len(calls_of(first)), len(calls_of(rest))]
        lost = cut(server, TWO_CALLS, budget)
        assert (calls_of(lost), whole.text.startswith(lost.text)) == (calls_of(first), True)
        assert (lost.finish.tool_calls, lost.finish.HasField("cut_call")) == STATES[budget]


def test_the_cut_call_is_in_the_finish_also_when_truncation_fails_the_call(server):
    reply = generate(server, **TWO_CALLS, stopping={"max_tokens": 8, "fail_on_truncation": True})
    text = '<tool_call>\n{"name": "wx", "arguments": {"city": "Os'
    assert (reply.status, reply.finish.cut_call) == ("OUT_OF_RANGE", pb.CutCall(name="wx", text=text))
    assert generate(server, **TWO_CALLS, stopping={"fail_on_truncation": True}).status == "OK"


@pytest.mark.parametrize(
    ("start", "lengths"),
    [
        (TWO_CALLS, (10, 11)),
        (CORRECTED, (2,)),
        *(pytest.param(start, None, marks=pytest.mark.slow) for start in (TWO_CALLS, CORRECTED)),
    ],
)
def test_a_replay_from_any_token_doubles_no_call_and_changes_none(server, start, lengths):
    uncut = generate(server, **start)
    for length in lengths or range(len(uncut.tokens)):
        # What a stream had held back, a resumable call also holds back.
        had = cut(server, start, length, resumable=True)
        replay = {"token_ids": had.tokens, "text_length": len(had.text), "interventions": had.joined("interventions")}
        rest = complete(server, **start, replay=replay | {"fingerprint": had.started.fingerprint})
        assert had.joined("tool_calls") + list(rest.output.tool_calls) == uncut.joined("tool_calls")
        assert (had.text + rest.output.text, rest.finish.tool_calls) == (uncut.text, uncut.finish.tool_calls)


def test_a_broken_call_and_an_undeclared_name_cannot_be_said_and_every_kept_token_has_its_score(server):
    reply = generate(server, **CORRECTED, logprobs={})
    assert said(reply.joined("tool_calls")) == [("wx", {"city": "Rome"})]
    assert (reply.text, [item.WhichOneof("kind") for item in reply.joined("interventions")]) == (
        "~",
        ["refused_token_id"],
    )
    assert [score.token_id for score in reply.joined("logprobs")] == reply.tokens


def test_no_token_is_computed_after_a_final_call(server, whole):
    server.wait_until_idle()
    wasted = server.metric("stopline_wasted_tokens_total")
    reply = generate(server, **TWO_CALLS | {"tools": TOOLS | {"parallel": False}})
    assert (reply.reason, reply.finish.truncated, reply.tokens) == ("TOOL_CALL", False, whole.tokens[:11])
    assert calls_of(reply) == calls_of(whole)[:1]
    server.wait_until_idle()
    assert server.metric("stopline_wasted_tokens_total") == wasted


@pytest.mark.slow
def test_a_steer_a_cancel_a_time_limit_and_a_deadline_leave_a_call_cut(server):
    steered = Stream(server, **ENDLESS_CALL).read(3).send(steer={"add_stop_strings": ["tock"]})
    steered.read(len(steered.tokens) + 20).send(steer={"max_tokens": 1})
    cancelled = Stream(server, **ENDLESS_CALL).read(3).send(cancel={})
    replies = [steered.end(), cancelled.end()]
    replies += [generate(server, **ENDLESS_CALL, stopping={"max_time_ms": 300, "land_on_time": on}) for on in (0, 1)]
    replies.append(generate(server, timeout=2.5, **ENDLESS_CALL))
    assert [reply.reason for reply in replies] == ["MAX_TOKENS", "CANCELLED", "TIME", "TIME", "TIME"]
    for reply in replies:
        assert (reply.text, calls_of(reply), reply.finish.landed) == ("", [], False)
        assert reply.finish.cut_call.name == ("wx" if reply.tokens else "")


def test_calls_are_counted_in_every_record_and_named_in_none(server):
    names = ("stopline_tool_calls_total", "stopline_cut_calls_total")
    before = list(map(server.metric, names))
    replies = [cut(server, TWO_CALLS, 13), cut(server, TWO_CALLS, 99), generate(server, prompt="T")]
    ids = [reply.started.request_id for reply in replies]

    def spans():
        found = {span.get("gen_ai.response.id"): span for span in map(attributes, server.collector.spans)}
        return set(ids) <= set(found) and [found[id] for id in ids]

    reasons = [span["gen_ai.response.finish_reasons"].values[0].string_value for span in eventually(spans)]
    assert reasons == ["max_tokens", "tool_call", "eos"]
    assert [server.metric(name) - count for name, count in zip(names, before, strict=True)] == [3, 1]
    lines = {line["request_id"]: line for line in map(json.loads, server.requests.read_text().splitlines())}
    logged = [
        {name: lines[id][name] for name in ("tools", "tool_calls", "call_cut") if name in lines[id]} for id in ids
    ]
    assert logged == [
        {"tools": 2, "tool_calls": 1, "call_cut": True},
        {"tools": 2, "tool_calls": 2, "call_cut": False},
        {},
    ]
    everything = server.log + server.requests.read_text() + server.get("/metrics") + str(server.collector.spans)
    assert not re.search("Oslo|weather|city", everything)


def test_tokenize_counts_what_generate_would_and_goes_on_past_the_context(server):
    def tokenize(**start):
        return server.stub.Tokenize(pb.TokenizeRequest(start=start), timeout=PATIENCE)

    start = {"chat": CHAT, "tools": {"definitions": [WEATHER]}}
    counted, started = tokenize(**start), complete(server, **start).started
    assert (len(counted.token_ids), counted.warnings) == (started.prompt_tokens, started.warnings)
    long = tokenize(prompt="ab" * 66_000)
    assert (long.context_tokens, long.token_ids) == (chain.CONTEXT, list(tokenize(prompt="ab").token_ids) * 66_000)
    with pytest.raises(grpc.RpcError) as caught:
        tokenize(chat=CHAT, tools={"definitions": [WEATHER, WEATHER]})
    assert caught.value.code().name == "INVALID_ARGUMENT"
    assert ("stopline-field", "tools.definitions[1].name") in caught.value.trailing_metadata()


def test_a_shutdown_leaves_a_call_cut_with_a_token_to_finish_it(server):
    """The last, since it ends the server."""
    reply = Stream(server, **ENDLESS_CALL).read(3)
    server.process.terminate()
    assert (reply.end().reason, reply.finish.cut_call.name, reply.text) == ("SHUTDOWN", "wx", "")
    assert WEATHER["parameters"].encode() in reply.finish.resume_token
