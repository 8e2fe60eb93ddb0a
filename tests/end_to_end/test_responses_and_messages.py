"""The Responses and Messages routes of a server that has no `--strict-http`, and their pages' examples."""

import json

import openai
import pytest

from tests.end_to_end.calls import CHAT, COUNT
from tests.end_to_end.web import ask, sdk
from tests.manual import examples, run_python, run_shell
from tests.published import smol_folder
from tests.running import serving
from tests.service.http.single import events

FORMAT = {"type": "json_schema", "name": "x", "schema": {"type": "object", "required": ["city"]}}


def test_the_sdk_joins_a_streamed_response_whose_prompt_was_counted(talker):
    with sdk(talker) as client:
        with client.responses.stream(model="", input="Count") as stream:
            response = stream.get_final_response()
        counted = client.responses.input_tokens.count(input="Count")
    assert (response.output_text, response.usage.input_tokens) == (COUNT, counted.input_tokens)


def test_a_message_has_its_id_in_anthropics_header_and_the_prompt_that_was_counted(talker):
    reply, counted = (ask(talker, path, CHAT) for path in ("/v1/messages?beta=true", "/v1/messages/count_tokens"))
    assert (reply.json["content"][0]["text"], reply.json["id"]) == (COUNT, f"msg_{reply.headers['request-id']}")
    usage = reply.json["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == counted.json["input_tokens"]


def test_json_that_is_cut_open_fails_a_stream_of_either_protocol(talker):
    with sdk(talker) as client, pytest.raises(openai.APIError, match="could be taken for a whole answer"):
        list(client.responses.create(model="", input="x", text={"format": FORMAT}, max_output_tokens=3, stream=True))
    body = CHAT | {"output_config": {"format": FORMAT}, "max_tokens": 3, "stream": True}
    *_, ending, error = events(ask(talker, "/v1/messages", body).body)
    assert (ending["delta"]["stop_reason"], error["error"]["code"]) == ("max_tokens", "out_of_range")


@pytest.mark.slow
def test_the_examples_on_their_pages(tmp_path):
    with serving(smol_folder(), "--max-context", 1024, "--kv-cache-tokens", 1024, "--threads", 1) as server:
        names = run_python(examples("docs/responses-and-messages.md", "python")["Responses"], server)
        names["client"].close()
        status, output = run_shell(examples("docs/responses-and-messages.md", "sh")["Messages"], server, tmp_path)
    assert json.loads(names["call"].arguments) == {"city": "Oslo"}
    assert [item.type for item in names["answer"].output] == ["message"]
    message = json.loads(output)
    assert (status, message["content"][0]["text"], message["stop_sequence"]) == (0, " four, five,", " six")
