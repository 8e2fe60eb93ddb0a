"""Two ranks of the Triton back end give the tokens of the whole model."""

import json
import socket
import subprocess
import sys

import pytest

from tests.engine.driving import logits_of, reference
from tests.random_models import EXPERTS, GEMMA3, build

pytest.importorskip("triton")

SMALL = {"max_position_embeddings": 32}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "gemma3_text": GEMMA3 | {"num_key_value_heads": 1},
    "qwen3_moe": EXPERTS,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_two_ranks_on_gloo_give_the_tokens_of_transformers(tmp_path, kind):
    folder = build(tmp_path, kind, **SMALL | MODELS[kind])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command, port = (
            [sys.executable, "-m", "tests.engine.parallel.triton_rank", folder],
            str(listener.getsockname()[1]),
        )
        with subprocess.Popen([*command, "1", port]) as follower:
            try:
                file = listener.fileno()
                said = subprocess.check_output([*command, "0", port, str(file)], pass_fds=[file], timeout=900)
            finally:
                follower.kill()
    result, model = json.loads(said), reference(folder)
    assert result["backend"] == "triton"
    assert [line for line in result["news"] if line.startswith("warning")] == []
    for prompt, tokens in zip(result["prompts"], result["tokens"], strict=True):
        assert tokens == logits_of(model, prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist() != []
