"""Logs, the request log, spans and metric labels."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from stopline import Start
from stopline.v1 import generation_pb2 as pb
from tests.running import eventually, serving

PRIVATE = 'my private words\n"level": "ERROR" %s {0}'
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [span for group in request.resource_spans for scope in group.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@contextlib.contextmanager
def collecting():
    server, spans = grpc.server(ThreadPoolExecutor(1)), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(spans, server)
    spans.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield spans
    server.stop(None)


@pytest.fixture
def collector():
    with collecting() as spans:
        yield spans


def complete(server, metadata=(), **fields):
    start = Start(**{"prompt": PRIVATE, "stopping": {"max_tokens": 3, "ignore_eos": True}} | fields)
    return server.stub.Complete.future(pb.CompleteRequest(start=start), metadata=metadata)


def attributes(span):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in span.attributes}


def test_a_call_is_recorded_everywhere_and_its_text_nowhere(tiny_llama, tmp_path, collector):
    requests = tmp_path / "requests.jsonl"
    flags = ("--log-format", "json", "--request-log", requests, "--otlp-endpoint", collector.url, "--drain-delay", 0)
    with serving(tiny_llama, *flags) as server:
        headers = [("stopline-caller", "search"), ("traceparent", f"00-{TRACE}-{PARENT}-01")]
        answer = complete(server, headers).result()
        assert complete(server, stopping={"stop_patterns": ["(private"]}).code().name == "INVALID_ARGUMENT"
        server.process.terminate()
        assert server.process.wait() == 0
        log = server.log

    (line,) = map(json.loads, requests.read_text().splitlines())
    assert line.pop("time").endswith("Z")
    assert 0 < line.pop("first_token_seconds") <= line.pop("seconds")
    # Version 1 of the format: a field may be added, but none of these may go or change its meaning.
    assert line == {
        "version": 1,
        "model": str(tiny_llama),
        "request_id": answer.started.request_id,
        "caller": "search",
        "status": "OK",
        "max_tokens": 3,
        "token_limit": 3,
        "prompt_tokens": len(PRIVATE),
        "completion_tokens": 3,
        "reasoning_tokens": 0,
        "cached_prompt_tokens": 0,
        "overruled_tokens": 0,
        "reason": "MAX_TOKENS",
        "truncated": True,
        "landed": False,
        "reasoning_cut": False,
        "reasoning_open": False,
    }
    calls = [entry for entry in map(json.loads, log.splitlines()) if "request_id" in entry]
    assert [entry["status"] for entry in calls] == ["OK", "INVALID_ARGUMENT"]
    assert calls[0]["request_id"] == answer.started.request_id

    finished, refused = collector.spans
    assert (finished.trace_id.hex(), finished.parent_span_id.hex()) == (TRACE, PARENT)
    found = attributes(finished)
    assert found["gen_ai.operation.name"] == "text_completion"
    assert (found["gen_ai.usage.input_tokens"], found["gen_ai.usage.output_tokens"]) == (len(PRIVATE), 3)
    assert found["gen_ai.usage.reasoning.output_tokens"] == found["stopline.reasoning_tokens"] == 0
    assert found["gen_ai.response.id"] == answer.started.request_id
    assert [value.string_value for value in found["gen_ai.response.finish_reasons"].values] == ["max_tokens"]
    assert attributes(refused)["error.type"] == "INVALID_ARGUMENT"
    assert "private" not in log + requests.read_text() + str(collector.spans)


def test_prompts_are_logged_on_request_and_stay_on_one_line(tiny_llama, tmp_path):
    requests = tmp_path / "requests.jsonl"
    with serving(tiny_llama, "--log-prompts", "--request-log", requests) as server:
        complete(server).result()
        assert json.loads(eventually(requests.read_text))["prompt"] == PRIVATE
        assert f"prompt={json.dumps(PRIVATE)}" in server.log
        requests.rename(tmp_path / "rotated")
        complete(server).result()
        assert eventually(lambda: requests.exists() and len(requests.read_text().splitlines())) == 1


def test_caller_labels_are_bounded_and_the_log_stays_json(tiny_llama):
    name = "stopline_finished_by_caller_total"
    # The log must stay JSON with a full disk, and with a batcher that writes to standard error.
    with serving(tiny_llama, "--log-format", "json", "--request-log", "/dev/full") as server:
        with open(f"/proc/{server.batcher().pid}/fd/2", "w") as output:
            output.write("a library's warning\n")
        complete(
            server,
            [("stopline-caller", 'a"} 1')],
            stopping={"max_tokens": 3},
            format={"regex": "a+"},
            sampling={"logit_bias": {0: -100, 2: -100}},
        ).result()
        for number in range(110):
            complete(server, [("stopline-caller", f"caller-{number}")]).result()
        assert eventually(lambda: server.metric(name) == 111)
        assert server.metric(name, caller="anonymous", reason="max_tokens", landed="true") == 1
        assert server.metric(name, caller="other", landed="false") == 11
        messages = [json.loads(line)["message"] for line in server.log.splitlines()]
        assert "a library's warning" in messages
        assert sum("losing lines" in message for message in messages) == 1
