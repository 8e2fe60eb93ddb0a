"""A GGUF file gives its checkpoint's logits, or is refused for whatever the kernels would leave out."""

import gguf
import numpy as np
import pytest

from engine.backend import CannotServe
from engine.models.gguf import ARCHITECTURES, read_gguf
from engine.weights.gguf_shards import read_shards
from tests.engine.driving import TOLERANCE, backend_for, error, in_chunks, logits_of, random_tokens, reference
from tests.engine.models.test_families import ODD, ROPES
from tests.engine.models.test_gguf_families import FAMILIES
from tests.gguf_files import convert, write
from tests.random_models import build


def rope(kind, **more):
    return {"rope_parameters": ROPES[kind] | {"rope_type": kind, "rope_theta": 500.0} | more}


# The family, its config, and keys beside the converter's.
CASES = {
    "tied": ("llama", {"tie_word_embeddings": True}, {}),
    "biases": ("llama", ODD | {"vocab_size": 301, "attention_bias": True, "mlp_bias": True}, {}),
    "window": ("mistral", {"sliding_window": 21}, {"llama.attention.sliding_window": 21}),
    "linear": ("llama", rope("linear"), {}),
    "older-linear": (
        "llama",
        rope("linear"),
        {"llama.rope.scaling.type": None, "llama.rope.scaling.factor": None, "llama.rope.scale_linear": 4.0},
    ),
    "scaling-off": ("llama", {}, {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0}),
    "llama3": ("llama", rope("llama3"), {}),
    "yarn": ("qwen2", rope("yarn", beta_fast=8, beta_slow=2), {}),
    "longer-pairs": (
        "qwen2",
        rope("yarn", attention_factor=1.25 * (1 + 0.1 * np.log(8))),
        {"qwen2.rope.scaling.attn_factor": 1.25},
    ),
    "qwen3": ("qwen3", {"head_dim": 24}, {"qwen3.attention.head_count": [4, 4], "qwen3.expert_count": 0}),
}


def assert_same_logits(file, folder):
    tokens = random_tokens(100)
    assert (
        error(in_chunks(backend_for(file, "auto"), tokens, (50, 1)), logits_of(reference(folder), tokens)) < TOLERANCE
    )


def test_every_architecture_has_a_case():
    assert {family for family, *_ in CASES.values()} | FAMILIES.keys() >= ARCHITECTURES.keys()


@pytest.mark.parametrize("case", CASES)
def test_each_architecture_gives_transformers_logits(tmp_path, case):
    family, config, keys = CASES[case]
    assert_same_logits(convert(build(tmp_path, family, **config), tmp_path / "model.gguf", keys=keys), tmp_path)


def test_queries_keys_and_values_may_be_one_tensor(tmp_path):
    stored = read_shards(convert(build(tmp_path, attention_bias=True), tmp_path / "apart.gguf")).tensors
    changes = {}
    for kind in ("weight", "bias"):
        names = [f"blk.1.attn_{part}.{kind}" for part in "qkv"]
        changes |= dict.fromkeys(names) | {
            f"blk.1.attn_qkv.{kind}": np.concatenate([stored[n].floats() for n in names])
        }
    assert_same_logits(convert(tmp_path, tmp_path / "fused.gguf", tensors=changes), tmp_path)


def test_a_quantized_heads_rows_are_put_back_in_order(tiny_llama, tmp_path):
    name, kind = "blk.0.attn_k.weight", gguf.GGMLQuantizationType.Q8_0
    plain, packed = (read_gguf(convert(tiny_llama, tmp_path / f"{t}.gguf", t)).tensors[name] for t in ("F32", "Q8_0"))
    assert np.array_equal(packed.read(), gguf.quantize(plain.floats(), kind))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "mamba"}, "its architecture is 'mamba', not one of llama"),
        ({"general.architecture": "clip"}, "mmproj"),
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"llama.expert_count": 8}, "mixture of experts"),
        ({"llama.rope.dimension_count": 8}, "only part of each head"),
        ({"llama.attention.value_length": 8}, "keys and values differ"),
        ({"llama.rope.scaling.type": "longrope"}, "its RoPE scaling is 'longrope'"),
        ({"llama.rope.scaling.yarn_attn_factor": 0.9}, "yarn_attn_factor"),
        ({"llama.final_logit_softcapping": 30.0}, "would ignore llama.final_logit_softcapping"),
        ({"llama.attention.causal": False}, "would ignore llama.attention.causal"),
        ({"llama.block_count": None}, "no key llama.block_count"),
        ({"llama.block_count": 1}, "leave blk.1.attn_k.weight and 8 more unread"),
        ({"llama.block_count": 3}, "no tensor blk.2"),
        ({"llama.block_count": 2**32 - 1}, "sizes do not fit"),
        ({"llama.feed_forward_length": [96, 64]}, r"feed_forward_length is \[96, 64\]"),
        ({"llama.attention.head_count": "4"}, "head_count is '4'"),
        ({"llama.attention.head_count_kv": 3}, "cannot share"),
        ({"llama.rope.freq_base": float("nan")}, "freq_base is nan"),
    ],
)
def test_a_key_that_the_kernels_would_not_honour_is_refused(tiny_llama, tmp_path, keys, cause):
    with pytest.raises(CannotServe, match=cause):
        read_gguf(convert(tiny_llama, tmp_path / "model.gguf", keys=keys))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"token_embd.weight": None}, "no tensor token_embd.weight"),
        ({"output.bias": np.ones(5, np.float32)}, "leave output.bias unread"),
        ({"blk.1.attn_q.bias": np.ones(64, np.float32)}, "no tensor blk.0.attn_q.bias"),
        ({"rope_freqs.weight": np.ones(4, np.float32)}, r"no tensor rope_freqs.weight of shape \(8,\)"),
        ({"rope_freqs.weight": np.zeros(8, np.float32)}, "does not hold positive numbers"),
    ],
)
def test_a_missing_or_unread_tensor_is_refused(tiny_llama, tmp_path, tensors, cause):
    with pytest.raises(CannotServe, match=cause):
        read_gguf(convert(tiny_llama, tmp_path / "model.gguf", tensors=tensors))


def test_a_window_on_unknown_layers_is_refused(tmp_path):
    with pytest.raises(CannotServe, match="which layers"):
        read_gguf(
            convert(build(tmp_path, "qwen2"), tmp_path / "model.gguf", keys={"qwen2.attention.sliding_window": 9})
        )


def test_a_type_that_cannot_be_widened_or_a_file_without_weights_is_refused(tiny_llama, tmp_path):
    header = read_shards(convert(tiny_llama, tmp_path / "model.gguf"))
    with pytest.raises(CannotServe, match="only a vocabulary"):
        read_gguf(write(tmp_path / "vocabulary.gguf", header.metadata, {}))
    stored = {name: (tensor.floats(), None) for name, tensor in header.tensors.items()}
    kind = gguf.GGMLQuantizationType.Q8_1
    stored["blk.0.ffn_up.weight"] = np.zeros((96, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind
    with pytest.raises(CannotServe, match=r"stores blk\.0\.ffn_up\.weight as Q8_1"):
        read_gguf(write(tmp_path / "odd.gguf", header.metadata, stored))
