"""Small models of many kinds give transformers' logits, or are refused."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engine.backend import CannotServe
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
from tests.random_models import SMALL, build

TRAINED = {"original_max_position_embeddings": 64, "factor": 8.0}
ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": TRAINED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": TRAINED,
}
ODD = {"hidden_size": 42, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 22, "intermediate_size": 53}
SLIDING = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
LLAMA_FAMILY = {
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
}
GEMMA = {"head_dim": 16, "sliding_window": 21}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 12}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
TORCH_ONLY = {
    "gemma": {"head_dim": 16},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "phi": {},
    "phi3": {"sliding_window": 40},
    "mixtral": {"num_local_experts": 4, "sliding_window": 40},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "gpt_oss": GEMMA | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": LATENT
    | EXPERTS
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
}
REFUSED = {
    "bloom": {},
    "mpt": {},
    "mamba": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "roberta": {"is_decoder": True, "pad_token_id": 1},
}
on_each_backend = pytest.mark.parametrize("backend", BACKENDS)


@on_each_backend
@pytest.mark.parametrize("case", LLAMA_FAMILY)
def test_the_llama_family_gives_transformers_logits(tmp_path, case, backend):
    family, config = LLAMA_FAMILY[case]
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
def test_weights_of_mixed_types_give_transformers_logits(tmp_path, backend):
    file = build(tmp_path, dtype="float32") / "model.safetensors"
    types = [torch.bfloat16, torch.float16, torch.float32]
    save_file({name: tensor.to(types[i % 3]) for i, (name, tensor) in enumerate(load_file(file).items())}, file)
    assert_matches_transformers(tmp_path, backend)


@pytest.mark.parametrize("family", TORCH_ONLY)
def test_other_families_give_transformers_logits_on_torch(tmp_path, family):
    assert_matches_transformers(build(tmp_path, family, **TORCH_ONLY[family]), "auto")


@pytest.mark.parametrize("family", REFUSED)
def test_a_model_that_cannot_be_paged_is_refused_in_one_line(tmp_path, family):
    with pytest.raises(CannotServe, match=r"\A.*(cannot be served|cannot hold).*\Z"):
        backend_for(build(tmp_path, family, **REFUSED[family]), "auto")


def test_the_text_half_of_a_multimodal_gemma_is_served(tmp_path):
    text = SMALL | TORCH_ONLY["gemma3_text"] | {"vocab_size": 300}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    assert_matches_transformers(build(tmp_path, "gemma3", text_config=text, vision_config=vision), "auto")


def test_the_context_ends_before_llama4_scales_its_queries(tmp_path):
    config = {"head_dim": 16, "intermediate_size_mlp": 96, "num_local_experts": 2, "no_rope_layers": [1, 0]}
    backend = backend_for(build(tmp_path, "llama4_text", floor_scale=41, **config), "torch")
    assert backend.context == 40
    tokens = random_tokens(40)
    assert error(in_chunks(backend, tokens, (25,)), logits_of(reference(tmp_path), tokens)) < TOLERANCE


def test_the_context_ends_where_long_rope_would_change_earlier_tokens(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    build(tmp_path, "phi3", original_max_position_embeddings=140, rope_parameters=rope)
    assert backend_for(tmp_path, "torch").context == 140
    assert_matches_transformers(tmp_path, "torch")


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
