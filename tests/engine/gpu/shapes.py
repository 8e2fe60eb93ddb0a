"""Architectures without a checkpoint."""

import numpy as np

from engine.architecture import HEAD, Architecture


def shape(heads=4, kv_heads=2, head_size=16, hidden=64, inner=96, vocabulary=300, context=512, head_norms=False):
    frequencies = (10_000.0 ** -(np.arange(0, head_size, 2) / head_size)).astype(np.float32)
    return Architecture(
        vocabulary,
        hidden,
        inner,
        heads,
        kv_heads,
        head_size,
        context,
        1e-5,
        (context,),
        frequencies,
        1.0,
        head_norms,
        HEAD,
    )


REAL = {
    "Llama-3.1-8B": shape(32, 8, 128, 4096, 14_336, 128_256, 131_072),
    "SmolLM2-135M": shape(9, 3, 64, 576, 1536, 49_152, 8192),
    "SmolLM2-360M": shape(15, 5, 64, 960, 2560, 49_152, 8192),
    "SmolLM2-1.7B": shape(32, 32, 64, 2048, 8192, 49_152, 8192),
    "Qwen3-8B": shape(32, 8, 128, 4096, 12_288, 151_936, 40_960, head_norms=True),
}
