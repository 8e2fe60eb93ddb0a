"""The names that clients see when the operator gives --served-model-name."""

import openai
import pytest

from stopline.v1 import generation_pb2 as pb
from tests.end_to_end.web import CHATS, ask
from tests.running import serving


def test_served_names_take_the_place_of_the_models_own_as_in_vllm(chain_folder):
    with serving(chain_folder, "--served-model-name", "chat", "v2", "--model-aliases", "old", "--threads", 1) as server:
        request = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
        with openai.OpenAI(base_url=f"http://127.0.0.1:{server.http_port}/v1", api_key="none") as client:
            assert [model.id for model in client.models.list()] == ["chat", "v2", "old"]
            assert client.chat.completions.create(model="v2", **request).model == "v2"
            with pytest.raises(openai.NotFoundError):
                client.chat.completions.create(model=str(chain_folder), **request)
        assert ask(server, CHATS, request).json["model"] == server.stub.Describe(pb.DescribeRequest()).model == "chat"
