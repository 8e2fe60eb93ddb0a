"""Each matrix is kept in its own type, and the type never changes a result."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import machine
from engine.backend import CannotServe
from tests.engine.driving import backend_for, in_chunks, random_tokens
from tests.random_models import build

TYPES = [torch.bfloat16, torch.float16, torch.float32]


def rewrite(folder, convert):
    """Convert each tensor, given its index. Returns the bytes that the matrices then take."""
    file = folder / "model.safetensors"
    tensors = {name: convert(index, tensor) for index, (name, tensor) in enumerate(sorted(load_file(file).items()))}
    save_file(tensors, file)
    return sum(tensor.nbytes for tensor in tensors.values() if tensor.ndim == 2)


@pytest.mark.parametrize("run", [1, 2, 7])
def test_mixed_types_give_the_bits_that_they_give_when_all_are_widened(tmp_path, run):
    odd = {"hidden_size": 42, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 22}
    build(tmp_path, dtype="float32", num_hidden_layers=3, intermediate_size=53, attention_bias=True, **odd)
    rewrite(tmp_path, lambda index, tensor: tensor.to(TYPES[index // run % 3]))
    mixed = in_chunks(backend_for(tmp_path, "kernels"), random_tokens(40), (30, 1))
    rewrite(tmp_path, lambda index, tensor: tensor.float())
    assert in_chunks(backend_for(tmp_path, "kernels"), random_tokens(40), (30, 1)).tobytes() == mixed.tobytes()


def test_mixed_types_take_the_memory_that_they_take_on_disk(tmp_path, monkeypatch):
    build(tmp_path, vocab_size=320)
    size = rewrite(tmp_path, lambda index, tensor: tensor.to(TYPES[index % 3]))
    monkeypatch.setattr(machine, "free_memory", lambda: size)
    backend_for(tmp_path, "kernels")
    monkeypatch.setattr(machine, "free_memory", lambda: size - 1)
    with pytest.raises(CannotServe, match="too little memory"):
        backend_for(tmp_path, "kernels")
