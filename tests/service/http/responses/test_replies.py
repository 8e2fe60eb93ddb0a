"""From `Delta`s and a `Finish` to a response and its events."""

import openai.types.responses
import pydantic
import pytest

from service.errors import CallError, Status
from service.http.errors import Unfinished
from stopline.v1 import generation_pb2 as pb
from tests.service.http.responses.test_requests import SPACE, WX
from tests.service.http.single import call, events, finish, turns

MIXED = pb.Delta(reasoning_text="hm", text="So: \n then", tool_calls=[call("a", 3), call("b", 5)])
CUT = {"cut_call": {"name": "rm", "text": '<tool_call>{"name": "rm"'}}


def outline(response):
    return [
        (item["type"], item.get("name") or item["content"][0]["text"], item["status"]) for item in response["output"]
    ]


def both(caller, delta, ending, **body):
    """The response, which is the same whether or not it is streamed."""
    whole, last = caller.whole(delta, ending, **body), caller.stream(delta, ending, **body)[-1]
    times = dict.fromkeys(("created_at", "completed_at"))
    assert (last["type"], last["response"] | times) == (f"response.{whole['status']}", whole | times)
    return whole


def test_items_keep_the_models_order_with_no_blank_message_between_calls(caller):
    response = both(caller, MIXED, finish(tool_calls=2))
    assert [item[:2] for item in outline(response)] == [
        ("reasoning", "hm"),
        ("message", "So:"),
        ("function_call", "a"),
        ("function_call", "b"),
        ("message", " then"),
    ]
    assert {response["status"], *(item["status"] for item in response["output"])} == {"completed"}
    assert len({item["id"] for item in response["output"]}) == 5


def test_the_sdk_reads_every_event_and_each_names_its_item(caller):
    stream = caller.stream(MIXED, finish(tool_calls=2), tools=[WX])
    pydantic.TypeAdapter(openai.types.responses.Response).validate_python(stream[-1]["response"])
    assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
    steps = [[] for _ in stream[-1]["response"]["output"]]
    for event in stream[2:-1]:
        item = stream[-1]["response"]["output"][event["output_index"]]
        assert (event.get("item_id") or event["item"]["id"]) == item["id"]
        steps[event["output_index"]].append(event.get("delta", event["type"].removeprefix("response.")))
    text = ["output_item.added", "content_part.added", *"So:", "output_text.done", "content_part.done"]
    assert steps[0][2:5] == ["h", "m", "reasoning_text.done"]
    assert steps[1] == [*text, "output_item.done"]
    assert steps[2] == ["output_item.added", '{"city": "Oslo"}', "function_call_arguments.done", "output_item.done"]


@pytest.mark.parametrize("reason", ["MAX_TOKENS", "CONTEXT", "TIME", "REPETITION"])
def test_every_truncation_is_incomplete_and_so_is_its_item(caller, reason):
    response = both(caller, pb.Delta(reasoning_text="hm", text="ab"), finish(reason, landed=True))
    assert outline(response) == [("reasoning", "hm", "completed"), ("message", "ab", "incomplete")]
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert response["finish"]["reason"] == f"FINISH_REASON_{reason}"


def test_a_trace_with_no_answer_is_incomplete_and_an_empty_answer_is_a_message(caller):
    response = both(caller, pb.Delta(reasoning_text="hm"), finish(reasoning_open=True))
    assert (response["status"], outline(response)) == ("incomplete", [("reasoning", "hm", "incomplete")])
    assert outline(both(caller, pb.Delta(reasoning_text="\n\n"), finish())) == [("message", "", "completed")]
    assert outline(both(caller, pb.Delta(text="\n"), finish())) == [("message", "\n", "completed")]


def test_a_cut_call_is_only_in_finish_and_earlier_calls_stay(caller):
    delta, ending = pb.Delta(text="\n\n", tool_calls=[call(at=1)]), finish("MAX_TOKENS", tool_calls=1, **CUT)
    response = both(caller, delta, ending)
    assert (response["status"], outline(response)) == ("incomplete", [("function_call", "wx", "completed")])
    assert response["finish"]["cut_call"]["name"] == "rm"
    assert both(caller, pb.Delta(text="\n"), finish("MAX_TOKENS", **CUT))["output"] == []


def test_a_response_can_be_sent_back_and_a_call_keeps_its_namespace(caller):
    delta = pb.Delta(reasoning_text="hm", text="So", tool_calls=[call("geo.sun", 2)])
    output = both(caller, delta, finish(tool_calls=1), tools=[SPACE])["output"]
    assert (output[2]["namespace"], output[2]["name"]) == ("geo", "sun")
    assert turns(caller.start(input=output)) == [
        ("assistant", "So", "hm", ("idgeo.sun", "geo.sun", '{"city": "Oslo"}'))
    ]


def test_a_response_repeats_its_request_and_counts_cached_tokens_within_the_input(caller):
    response = caller.whole(pb.Delta(), finish(), temperature=0.7, metadata={"a": "b"}, model="model", store=True)
    assert [response[key] for key in ("temperature", "metadata", "model", "store")] == [0.7, {"a": "b"}, "model", False]
    assert response["started"]["warnings"][0].startswith("store does nothing")
    assert response["usage"] == {
        "input_tokens": 20,
        "input_tokens_details": {"cached_tokens": 16, "cache_write_tokens": 0},
        "output_tokens": 7,
        "output_tokens_details": {"reasoning_tokens": 2},
        "total_tokens": 27,
    }


def test_a_stream_that_fails_never_closes_its_open_item(caller):
    writer = caller.writer()
    data = writer.chunk(0, pb.Delta(text="a"), None) + writer.keep_alive()
    *_, delta, alive, error, failed = events(data + writer.error_event(CallError(Status.UNAVAILABLE, "gone")))
    assert (delta["delta"], alive["type"]) == ("a", "response.in_progress")
    assert (error["message"], error["error"]["message"], failed["response"]["error"]["message"]) == ("gone",) * 3
    assert (failed["type"], failed["response"]["status"], failed["response"]["output"]) == (
        "response.failed",
        "failed",
        [],
    )


def test_an_error_for_cut_json_follows_the_incomplete_response_and_holds_its_output(caller):
    delta, ending, writer = pb.Delta(text='{"a'), finish("MAX_TOKENS"), caller.writer()
    unfinished = Unfinished(Status.OUT_OF_RANGE, "cut")
    unfinished.reply = caller.whole(delta, ending)
    *_, incomplete, error = events(writer.chunk(0, delta, ending) + writer.error_event(unfinished))
    assert (incomplete["type"], error["type"]) == ("response.incomplete", "error")
    assert outline(error["error"]) == [("message", '{"a', "incomplete")]
