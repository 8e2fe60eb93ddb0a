"""Specs of one layer, without a checkpoint."""

from engine.models.decoder import decoder_spec


def shape(heads=4, kv_heads=2, head_size=16, hidden=64, inner=96, vocabulary=300, context=512, head_norms=False):
    config = {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "num_hidden_layers": 1,
        "rms_norm_eps": 1e-5,
    }
    return decoder_spec(config, (), head_norms=head_norms)


REAL = {
    "Llama-3.1-8B": shape(32, 8, 128, 4096, 14_336, 128_256, 131_072),
    "SmolLM2-135M": shape(9, 3, 64, 576, 1536, 49_152, 8192),
    "SmolLM2-360M": shape(15, 5, 64, 960, 2560, 49_152, 8192),
    "SmolLM2-1.7B": shape(32, 32, 64, 2048, 8192, 49_152, 8192),
    "Qwen3-8B": shape(32, 8, 128, 4096, 12_288, 151_936, 40_960, head_norms=True),
}
