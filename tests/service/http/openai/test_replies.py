"""From `Delta`s and `Finish`es to OpenAI's JSON."""

import json

import openai
import pytest

from engine.interface import Score
from service.calls.group import PromptScores
from service.http.protocol import AcceptedChoice
from stopline.v1 import generation_pb2 as pb
from tests.end_to_end.calls import CHAT
from tests.service.http.openai.test_requests import read
from tests.service.loading import begin


def writer(loaded, rows=(), **body):
    request = read(loaded, **body)
    started = pb.Started(request_id="id", seed=2**60)
    return request.writer(
        [AcceptedChoice(begin(loaded, start)[0], started, ["careful"], PromptScores(rows)) for start in request.starts],
        loaded,
    )


def finish(reason="EOS", truncated=False, **usage):
    return pb.Finish(reason=f"FINISH_REASON_{reason}", truncated=truncated, usage=usage)


def events(data):
    return [
        part if part == "[DONE]" else json.loads(part)
        for part in data.decode().replace("data: ", "").split("\n\n")[:-1]
    ]


def test_a_whole_chat_says_which_choice_was_cut_and_counts_its_prompt_once(loaded):
    deltas = [pb.Delta(text="a", reasoning_text="hm"), pb.Delta(text="b")]
    usage = {"prompt_tokens": 5, "completion_tokens": 3, "cached_prompt_tokens": 4, "reasoning_tokens": 1}
    reply = writer(loaded, **CHAT, n=2).whole(deltas, [finish(**usage), finish("TIME", True, **usage)])
    openai.types.chat.ChatCompletion.model_validate(reply)
    first, second = reply["choices"]
    assert first["message"] == {"role": "assistant", "content": "a", "reasoning_content": "hm", "refusal": None}
    assert (first["started"]["seed"], first["started"]["warnings"]) == (2**60, ["careful"])
    assert (first["finish_reason"], second["finish_reason"]) == ("stop", "length")
    assert second["finish"]["reason"] == "FINISH_REASON_TIME"
    assert reply["usage"] == {
        "prompt_tokens": 5,
        "completion_tokens": 6,
        "total_tokens": 11,
        "prompt_tokens_details": {"cached_tokens": 4},
        "completion_tokens_details": {"reasoning_tokens": 2},
    }


def test_a_stream_sends_the_role_alone_nothing_for_held_text_and_its_usage_last(loaded):
    stream = writer(loaded, **CHAT, stream=True, stream_options={"include_usage": True})
    assert stream.chunk(0, pb.Delta(token_ids=[9]), None) == b""
    data = stream.chunk(0, pb.Delta(text="a\u2028"), None) + stream.chunk(0, pb.Delta(), finish(completion_tokens=2))
    assert data.isascii()
    parts = [(event["choices"][0]["delta"], event["choices"][0]["finish_reason"]) for event in events(data)]
    assert parts == [
        ({"role": "assistant", "content": ""}, None),
        ({"content": "a\u2028"}, None),
        ({"content": ""}, "stop"),
    ]
    usage, done = events(stream.last_chunks())
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 2, "[DONE]")


@pytest.mark.parametrize("as_tokens", [False, True])
def test_an_echo_comes_first_with_an_offset_for_each_token(loaded, as_tokens):
    prompt, answer = loaded.tokenizer.encode("aé").ids, loaded.tokenizer.encode("z").ids
    delta = pb.Delta(text="z", token_ids=answer, logprobs=[{"token_id": answer[0], "logprob": float("-inf")}])
    rows = (Score(-1, (), 0).pack(),) * (len(prompt) - 1)
    reply = writer(loaded, rows, prompt=prompt if as_tokens else "aé", echo=True, logprobs=0).whole([delta], [finish()])
    [choice] = reply["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("aéz", ["a", "bytes:\\xc3", "bytes:\\xa9", "z"])
    assert choice["logprobs"]["token_logprobs"] == [None, -1, -1, -9999]
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 2]


@pytest.mark.parametrize(("strict", "reason"), [(False, "stop"), (True, "length")])
def test_a_trace_with_no_answer_is_length_only_under_strict(loaded, strict, reason):
    ending = pb.Finish(reason="FINISH_REASON_EOS", reasoning_open=True)
    whole = writer(loaded, **CHAT, strict=strict).whole([pb.Delta()], [ending])
    streamed = events(writer(loaded, **CHAT, strict=strict, stream=True).chunk(0, pb.Delta(), ending))[-1]
    assert [reply["choices"][0]["finish_reason"] for reply in (whole, streamed)] == [reason] * 2
