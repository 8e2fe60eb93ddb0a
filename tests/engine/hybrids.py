"""Configs of small gated-delta hybrids, for `random_models.build`."""

from tests.random_models import build

# A delta layer follows attention too, so a fault in either reaches both kinds of state.
LAYERS = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
DENSE = LAYERS | HEADS | {"head_dim": 32}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
MIXTURE = DENSE | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
BY_CHANNEL = LAYERS | EXPERTS | LATENT | {"num_local_experts": 4, "n_group": 1, "topk_group": 1}
WITH_WINDOW = ["linear_attention", "sliding_attention", "linear_attention", "full_attention"]
HYBRIDS = {
    "qwen3_5_text": DENSE,
    "qwen3_5_moe_text": MIXTURE,
    "qwen3_next": MIXTURE,
    "olmo_hybrid": LAYERS | HEADS,
    "lara_mini": MIXTURE | {"num_hidden_layers": 4, "layer_types": WITH_WINDOW, "sliding_window": 21},
    "kimi_linear": BY_CHANNEL | {"linear_head_dim": 16, "linear_num_heads": 2},
    "bailing_hybrid": BY_CHANNEL | {"head_dim": 16},
}


def build_hybrid(folder, family="qwen3_5_text", **config):
    return build(folder, family, **HYBRIDS[family] | config)
