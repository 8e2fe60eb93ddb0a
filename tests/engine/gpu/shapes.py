"""Specs of one layer of each kind, without a checkpoint."""

from engine.models import gemma3, qwen3_moe
from engine.models.decoder import decoder_spec


def _config(heads=4, kv_heads=2, head_size=16, hidden=64, inner=96, vocabulary=300, context=512):
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "moe_intermediate_size": inner,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "num_hidden_layers": 1,
        "rms_norm_eps": 1e-5,
    }


def shape(*sizes, head_norms=False, **named):
    return decoder_spec(_config(*sizes, **named), (), head_norms=head_norms)


def gemma(*sizes, **named):
    return gemma3.read_spec(_config(*sizes, **named) | {"num_hidden_layers": 2, "sliding_window_pattern": 2}, ())


def mixture(*sizes, experts=5, chosen=2, **named):
    return qwen3_moe.read_spec(_config(*sizes, **named) | {"num_experts": experts, "num_experts_per_tok": chosen}, ())


REAL = {
    "Llama-3.1-8B": shape(32, 8, 128, 4096, 14_336, 128_256, 131_072),
    "SmolLM2-135M": shape(9, 3, 64, 576, 1536, 49_152, 8192),
    "SmolLM2-360M": shape(15, 5, 64, 960, 2560, 49_152, 8192),
    "SmolLM2-1.7B": shape(32, 32, 64, 2048, 8192, 49_152, 8192),
    "Qwen3-8B": shape(32, 8, 128, 4096, 12_288, 151_936, 40_960, head_norms=True),
    "Gemma-3-1B": gemma(4, 1, 256, 1152, 6912, 262_144, 32_768),
    "Gemma-3-12B": gemma(16, 8, 256, 3840, 15_360, 262_208, 131_072),
    "Gemma-3-27B": gemma(32, 16, 128, 5376, 21_504, 262_208, 131_072),
    "Qwen3-30B-A3B": mixture(32, 4, 128, 2048, 768, 151_936, 40_960, experts=128, chosen=8),
}
