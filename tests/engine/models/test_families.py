"""Small models of each family give transformers' logits, or the kernels say why they cannot run them."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engine.backend import CannotServe
from engine.models.families import FAMILIES
from tests.engine.driving import (
    BACKENDS,
    TOLERANCE,
    assert_matches_transformers,
    backend_for,
    edit_config,
    error,
    in_chunks,
    logits_of,
    random_tokens,
    reference,
)
from tests.random_models import DELTA, EXPERTS, GEMMA3, build

TRAINED = {"original_max_position_embeddings": 64, "factor": 8.0}
ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": TRAINED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": TRAINED,
}
ODD = {"hidden_size": 42, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 22, "intermediate_size": 53}
SLIDING = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
CASES = {
    "bfloat16": ("llama", {}),
    "float16": ("llama", {"dtype": "float16"}),
    "float32": ("llama", {"dtype": "float32"}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "odd-sizes": ("llama", ODD | {"vocab_size": 301, "attention_bias": True, "mlp_bias": True}),
    "ungrouped": ("llama", {"num_key_value_heads": 4}),
    "one-wide-group": ("llama", {"num_attention_heads": 32, "num_key_value_heads": 1, "head_dim": 8}),
    "mistral": ("mistral", {"sliding_window": 21}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2-sliding": ("qwen2", SLIDING),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "qwen3-sliding": ("qwen3", SLIDING | {"head_dim": 24, "attention_bias": True}),
    "gemma3": ("gemma3_text", GEMMA3),
    "experts": ("qwen3_moe", EXPERTS),
    "some-experts": ("qwen3_moe", EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [0], "head_dim": 24}),
    "delta": ("qwen3_5_text", DELTA),
}
on_each_backend = pytest.mark.parametrize("backend", BACKENDS)


def test_every_family_has_a_case():
    assert {family for family, _ in CASES.values()} == set(FAMILIES)


@on_each_backend
@pytest.mark.parametrize("case", CASES)
def test_each_family_gives_transformers_logits(tmp_path, case, backend):
    family, config = CASES[case]
    assert_matches_transformers(build(tmp_path, family, **config), backend)


@on_each_backend
@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_type", "type"])
@pytest.mark.parametrize("kind", ROPES)
def test_scaled_rope_gives_transformers_logits_in_every_spelling(tmp_path, kind, spelling, backend):
    build(tmp_path, rope_parameters=ROPES[kind] | {"rope_type": kind, "rope_theta": 500.0})
    if spelling != "rope_parameters":
        edit_config(tmp_path, ["rope_parameters"], rope_theta=500.0, rope_scaling=ROPES[kind] | {spelling: kind})
    assert_matches_transformers(tmp_path, backend)


@pytest.mark.parametrize("kind", ["llama3", "yarn"])
def test_the_kernels_do_not_drift_over_a_long_context(tmp_path, kind):
    rope = ROPES[kind] | {"rope_type": kind, "rope_theta": 1e5}
    build(tmp_path, head_dim=48, max_position_embeddings=2048, rope_parameters=rope)
    tokens = random_tokens(2048)
    got = in_chunks(backend_for(tmp_path, "kernels", blocks=260), tokens, [256] * 7)
    assert error(got, logits_of(reference(tmp_path), tokens)) < TOLERANCE


@on_each_backend
def test_an_old_config_gets_transformers_defaults(tmp_path, backend):
    build(tmp_path, "qwen2", **SLIDING)
    edit_config(tmp_path, ["layer_types", "rope_parameters", "rms_norm_eps", "hidden_act", "tie_word_embeddings"])
    assert_matches_transformers(tmp_path, backend)


@on_each_backend
def test_sharded_weights_give_transformers_logits(tiny_llama, tmp_path, backend):
    transformers.AutoModelForCausalLM.from_pretrained(tiny_llama).save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches_transformers(tmp_path, backend)


@on_each_backend
@pytest.mark.slow
def test_weights_of_mixed_types_give_transformers_logits(tmp_path, backend):
    file = build(tmp_path, dtype="float32") / "model.safetensors"
    types = [torch.bfloat16, torch.float16, torch.float32]
    save_file({name: tensor.to(types[i % 3]) for i, (name, tensor) in enumerate(load_file(file).items())}, file)
    assert_matches_transformers(tmp_path, backend)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hidden_act": "gelu"}, "activation"),
        ({"partial_rotary_factor": 0.5}, "part of each head"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "layer to layer"),
        ({"num_attention_heads": 0}, "makes no sense"),
        ({"num_key_value_heads": 3}, "makes no sense"),
        ({"max_position_embeddings": None}, "makes no sense"),
        ({"attention_bias": True}, "no tensor .*bias"),
    ],
)
def test_the_kernels_say_why_they_cannot_run_a_model(tmp_path, change, reason):
    edit_config(build(tmp_path), **change)
    with pytest.raises(CannotServe, match=reason):
        backend_for(tmp_path, "kernels")
