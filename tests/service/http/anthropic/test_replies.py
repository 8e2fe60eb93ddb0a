"""From `Delta`s and a `Finish` to a message and its events."""

import json

import pytest

from service.errors import Status
from service.http.errors import Unfinished
from stopline.v1 import generation_pb2 as pb
from tests.service.http.anthropic.test_requests import USER
from tests.service.http.single import call, events, finish, turns


def joined(stream):
    """The message that a client builds from its events."""
    start, *middle, end, stop = stream
    assert (start["type"], end["type"], stop["type"]) == ("message_start", "message_delta", "message_stop")
    message, block = start["message"], None
    for event in middle:
        assert event["index"] == len(message["content"])
        match event:
            case {"type": "content_block_start"}:
                assert block is None
                block = event["content_block"]
            case {"type": "content_block_stop"}:
                message["content"].append(block)
                block = None
            case {"delta": {"partial_json": arguments}}:
                block["input"] = json.loads(arguments)
            case {"delta": {"type": kind}}:
                block[kind.removesuffix("_delta")] += event["delta"][kind.removesuffix("_delta")]
    return message | end["delta"] | {"usage": end["usage"], "finish": end["finish"]}


def both(caller, delta, ending, **body):
    whole = caller.whole(delta, ending, **body)
    assert joined(caller.stream(delta, ending, **body)) == whole
    return whole


def outline(message):
    return [(block["type"], block.get("input", block.get(block["type"]))) for block in message["content"]]


def test_blocks_keep_the_models_order_with_no_blank_text_beside_calls(caller):
    delta = pb.Delta(reasoning_text="hm", text="\n\nSo:\n", tool_calls=[call("a", 2, "{}"), call("b", 5)])
    message = both(caller, delta, finish(tool_calls=2))
    assert outline(message) == [("thinking", "hm"), ("tool_use", {}), ("text", "So:"), ("tool_use", {"city": "Oslo"})]
    assert (message["content"][1]["id"], message["stop_reason"]) == ("ida", "tool_use")


@pytest.mark.parametrize(
    ("ending", "reason", "sequence"),
    [
        (finish(), "end_turn", None),
        (finish("FORMAT_COMPLETE"), "end_turn", None),
        (finish("STOP_STRING", matched_text="END"), "stop_sequence", "END"),
        (finish("STOP_PATTERN", matched_text="12"), "stop_sequence", "12"),
        (finish("STOP_STRING", matched_text="END", tool_calls=1), "tool_use", None),
        (finish("TOOL_CALL", tool_calls=1), "tool_use", None),
        (finish("MAX_TOKENS", tool_calls=1), "max_tokens", None),
        (finish("CONTEXT"), "model_context_window_exceeded", None),
        (finish("TIME", landed=True), "max_tokens", None),
        (finish("REPETITION"), "max_tokens", None),
        (finish(reasoning_open=True), "max_tokens", None),
    ],
)
def test_only_a_whole_answer_has_a_stop_reason_that_says_so(caller, ending, reason, sequence):
    message = both(caller, pb.Delta(text="a"), ending)
    assert (message["stop_reason"], message["stop_sequence"]) == (reason, sequence)


def test_a_cut_call_is_only_in_finish(caller):
    message = both(caller, pb.Delta(text="\n"), finish("MAX_TOKENS", cut_call={"name": "rm", "text": "<tool_call>"}))
    assert (message["content"], message["finish"]["cut_call"]["name"]) == ([], "rm")


def test_input_tokens_leave_out_what_the_cache_had(caller):
    usage = both(caller, pb.Delta(), finish())["usage"]
    assert [usage[key] for key in ("input_tokens", "cache_read_input_tokens", "output_tokens")] == [4, 16, 7]
    assert caller.stream(pb.Delta(), finish())[0]["message"]["usage"]["input_tokens"] == 20


@pytest.mark.parametrize(("display", "shown"), [("summarized", "hmå"), ("omitted", "")])
def test_a_trace_comes_back_with_its_message_whether_or_not_it_is_shown(caller, display, shown):
    delta = pb.Delta(reasoning_text="hmå", text="So", tool_calls=[call(at=2)])
    content = both(caller, delta, finish(tool_calls=1), thinking={"type": "adaptive", "display": display})["content"]
    assert (content[0]["thinking"], bool(content[0]["signature"])) == (shown, True)
    start = caller.start(messages=[USER, {"role": "assistant", "content": content}])
    assert turns(start)[1] == ("assistant", "So", "hmå", ("idwx", "wx", '{"city": "Oslo"}'))


def test_a_number_that_no_float_holds_leaves_the_reply_valid_json(caller):
    delta = pb.Delta(tool_calls=[call(arguments=f'{{"a": 1e999, "b": {"9" * 5000}, "c": {2**70}, "d": 0.5}}')])
    [block] = caller.whole(delta, finish(tool_calls=1))["content"]
    assert block["input"] == {"a": "1e999", "b": "9" * 5000, "c": 2**70, "d": 0.5}


def test_a_shutdown_is_an_error_event_that_holds_the_text_and_the_token(caller):
    delta, writer = pb.Delta(text="a"), caller.writer()
    unfinished = Unfinished(Status.UNAVAILABLE, "gone", b"a")
    unfinished.reply = caller.whole(delta, finish("SHUTDOWN"))
    *_, text, ping, last = events(writer.chunk(0, delta, None) + writer.keep_alive() + writer.error_event(unfinished))
    assert (text["type"], ping["type"], last["type"]) == ("content_block_delta", "ping", "error")
    error = last["error"]
    assert (error["type"], error["resume_token"], outline(error)) == ("overloaded_error", "YQ==", [("text", "a")])
