"""Tiny models with a long context. Their attention has a short window, so a long prompt costs the engine little."""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file

from tests.published import smol_folder
from tests.scripted import chain

CONTEXT, WIDTH = chain.CONTEXT, 64
WINDOWED = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 16}


def build_chain(folder):
    """Its vocabulary is small, so that scoring a long prompt is quick. After "@" it talks for ever."""
    chain.build(folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | WINDOWED))


def build_text(folder):
    """SmolLM2's tokenizer and chat template, with random weights."""
    source = smol_folder()
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copy(source / name, folder)
    config = json.loads((source / "config.json").read_text()) | WINDOWED
    config |= dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "max_position_embeddings": CONTEXT}
    (folder / "config.json").write_text(json.dumps(config))
    products = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes = {f"layers.0.{name}": (WIDTH, WIDTH) for name in products} | {"embed_tokens": (config["vocab_size"], WIDTH)}
    shapes |= dict.fromkeys(("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"), WIDTH)
    rng = np.random.default_rng(0)
    tensors = {f"model.{name}.weight": rng.normal(0, 0.2, shape).astype(np.float16) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


BUILDERS = {"text": build_text, "chain": build_chain}
