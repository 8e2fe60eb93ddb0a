"""Models that have no family here give transformers' logits on the torch back end, or are refused."""

from math import nan

import pytest

from engine.backend import CannotServe
from tests.engine.driving import (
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


@pytest.mark.parametrize("family", TORCH_ONLY)
def test_other_families_give_transformers_logits_on_torch(tmp_path, family):
    assert_matches_transformers(build(tmp_path, family, **TORCH_ONLY[family]), "torch")


@pytest.mark.parametrize("family", REFUSED)
def test_a_model_that_cannot_be_paged_is_refused_in_one_line(tmp_path, family):
    with pytest.raises(CannotServe, match=r"\A.*(cannot be served|cannot hold).*\Z"):
        backend_for(build(tmp_path, family, **REFUSED[family]), "auto")


def test_a_value_that_transformers_does_not_know_is_named(tmp_path):
    edit_config(build(tmp_path), hidden_act="SILU")
    with pytest.raises(CannotServe, match="does not know 'SILU': check config"):
        backend_for(tmp_path, "auto")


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


def test_attention_that_turns_finite_logits_into_nan_is_refused(tiny_llama, monkeypatch):
    monkeypatch.setattr("engine.transformers.attention.scaled_dot_product_attention", lambda q, *_, **__: q * nan)
    with pytest.raises(CannotServe, match="its logits differ from its own"):
        backend_for(tiny_llama, "torch")
