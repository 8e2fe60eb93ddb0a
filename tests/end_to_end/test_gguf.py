"""A GGUF file, from the command line to an answer and its fingerprint."""

import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from engine.backend import CPU_CAPABILITIES
from engine.loading import Options, weights_digest
from engine.weights.gguf_shards import read_shards
from tests.end_to_end.calls import CHAT, generate
from tests.gguf_files import convert, write
from tests.running import PATIENCE, STOPLINE, serving
from tests.service.loading import load

Q8_0 = GGMLQuantizationType.Q8_0


def fingerprint(file):
    return load(file, weights_digest(Options(str(file)), SimpleNamespace(capabilities=CPU_CAPABILITIES))).fingerprint


def test_a_split_file_answers_as_its_checkpoint_does(tiny_llama, tmp_path):
    answers = []
    for model in (tiny_llama, convert(tiny_llama, tmp_path / "model.gguf", "BF16", shards=2)):
        with serving(model, "--threads", 1, "--device", "cpu") as server:
            answers.append(generate(server, chat=CHAT, sampling={"temperature": 0}, stopping={"max_tokens": 20}).tokens)
    assert answers[0] == answers[1] != []


@pytest.mark.parametrize("command", [("serve", "--port", "0", "--http-port", "0"), ("doctor", "--static")])
def test_a_damaged_file_is_one_line(tiny_llama, tmp_path, command):
    file = convert(tiny_llama, tmp_path / "model.gguf")
    file.write_bytes(file.read_bytes()[:-100])
    result = subprocess.run([STOPLINE, *command, "--model", file], capture_output=True, text=True, timeout=PATIENCE)
    [line] = (result.stdout + result.stderr).splitlines()
    assert result.returncode
    assert line.endswith(f"{file} is not a whole GGUF file (it is cut short): download it again")


def test_a_files_fingerprint_lasts_and_covers_what_changes_answers(tiny_llama, tmp_path):
    """Stored resume tokens hold it. Every byte of these weights is fixed here, so that no library can move it."""
    header = read_shards(convert(tiny_llama, tmp_path / "shapes.gguf", "Q8_0"), with_tokenizer=True)
    stored = {
        name: (np.full(tensor.read().shape, 1, np.uint8), Q8_0)
        if tensor.in_blocks
        else (np.ones(tensor.shape, "f4"), None)
        for name, tensor in header.tensors.items()
    }
    tokens = header.metadata["tokenizer.ggml.tokens"]

    def of(keys, tensors=stored, shards=1):
        return fingerprint(write(tmp_path / f"model{shards}.gguf", header.metadata | keys, tensors, shards))

    pinned = "a3c0b3f718c40af319646a3c0288bf5f"
    assert of({}) == of({"general.name": "Renamed", "general.alignment": 64}) == of({}, shards=3) == pinned
    assert of({"llama.rope.freq_base": 500.0}) != pinned
    assert of({"tokenizer.ggml.tokens": [*tokens[:50], tokens[51], tokens[50], *tokens[52:]]}) != pinned
    assert of({}, stored | {"output_norm.weight": (np.zeros(64, "f4"), None)}) != pinned
