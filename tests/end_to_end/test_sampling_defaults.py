"""The operator's sampling defaults: over the model's, and under a request's."""

import json

import pytest

from engine.interface import Sampling
from service.calls.resume import write_resume_token
from stopline.v1 import generation_pb2 as pb
from tests.end_to_end.calls import ENDLESS
from tests.end_to_end.web import ask
from tests.running import serving
from tests.scripted import chain
from tests.service.loading import begin, load

CHOSEN = (("temperature", 0.5), ("top_k", 0))


@pytest.fixture
def folder(tmp_path):
    chain.build(tmp_path)
    config = {"do_sample": False, "top_k": "broken", "top_p": 0.75}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    return tmp_path


def test_they_win_over_the_models_and_lose_to_a_request(folder):
    loaded = load(folder, sampling_defaults=CHOSEN)
    assert loaded.default_sampling == Sampling(temperature=0.5, top_p=0.75)
    assert begin(loaded, prompt="go", sampling={"temperature": 0, "seed": 0})[0].sampling == Sampling(0, top_p=0.75)


def test_a_resumed_answer_keeps_its_sampling_on_a_server_with_other_defaults(folder):
    first = load(folder, sampling_defaults=CHOSEN)
    other = load(folder, sampling_defaults=(("top_k", 3), ("presence_penalty", 1.0)))
    request, generation = begin(first, prompt="go", resumable=True, stopping={"max_tokens": 0})
    token = write_resume_token(request.carried, generation.advance(()).finish.snapshot, first.fingerprint)
    assert begin(other, resume_token=token)[0].sampling == request.sampling


def test_they_hold_in_every_protocol_and_are_shown(chain_folder):
    # The penalty outweighs the script, so the text shows whether it was applied.
    chosen = {"STOPLINE_SAMPLING_DEFAULTS": "temperature=0, presence-penalty=1000"}
    with serving(chain_folder, "--threads", 1, env=chosen) as server:
        assert "temperature=0 (from --sampling-defaults), presence_penalty=1000 (from --sampling" in server.log
        assert server.stub.Describe(pb.DescribeRequest()).default_sampling.presence_penalty == 1000
        messages = [{"role": "user", "content": "Hello"}]
        for path, body in {
            "/v1/completions": {"prompt": ENDLESS, "max_tokens": 12},
            "/v1/chat/completions": {"messages": messages, "max_tokens": 12},
            "/v1/responses": {"input": messages, "max_output_tokens": 16},
            "/v1/messages": {"messages": messages, "max_tokens": 12},
        }.items():

            def answer(path=path, body=body, **options):
                reply = ask(server, path, body | {"ignore_eos": True} | options).json
                if "output" in reply:
                    return reply["output"][0]["content"]
                return reply.get("content") or [choice.get("text") or choice["message"] for choice in reply["choices"]]

            assert answer() == answer(presence_penalty=1000) != answer(presence_penalty=0), path
