"""Small GGUF files, made from the checkpoints of tests/random_models.py as llama.cpp's converter would make them."""

import json
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from engine.weights.safetensors import list_tensors

# Rows of the K types need a multiple of 256 weights.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
# For each type that the gguf package cannot quantize to: where a block has its float16 scales, and a fitting size.
_SCALES = {"Q2_K": ((80, 82), 4e-3), "Q3_K": ((108,), 1e-3), "Q6_K": ((208,), 4e-5), "IQ4_NL": ((0,), 1e-3)}
_SCALES |= {"Q4_K": ((0, 2), 2e-4), "Q5_K": ((0, 2), 1e-4), "IQ4_XS": ((0,), 5e-5)}
_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3", "qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35"}


def convert(folder, file, dtype="F32", shards=1, keys=None, tensors=None):
    """Write the checkpoint in `folder` as `file`, and return the path of its first shard.

    `dtype` is the matrices' type, or a function from a tensor's name to it. A type that the gguf package cannot
    quantize to gets random blocks. `keys` and `tensors` add to the file's own or replace them, and None removes one.
    """
    config = json.loads((folder / "config.json").read_text())
    metadata = _model_keys(config) | _tokenizer_keys(folder, config) | (keys or {})
    arrays = {name: array for name, array in (_arrays(folder, config) | (tensors or {})).items() if array is not None}
    type_of = dtype if callable(dtype) else lambda name: dtype
    stored = {
        name: _encode(array, type_of(name) if _is_matrix(name, array) else "F32") for name, array in arrays.items()
    }
    return write(file, metadata, stored, shards)


def write(file, metadata, stored, shards=1):
    """`stored` has each tensor's bytes and its type. `metadata` holds plain Python."""
    each = -(-len(stored) // shards) if shards > 1 else 0
    writer = gguf.GGUFWriter(file, metadata["general.architecture"], split_max_tensors=each)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None and key != "general.architecture":
            writer.add_key_value(
                key, value, GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            )
    for name, (data, kind) in stored.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file.with_name(f"{file.stem}-00001-of-{shards:05}.gguf") if shards > 1 else file


def _is_matrix(name, array):
    return array.ndim > 1 and not re.search("ffn_gate_inp|ssm_conv1d", name)


def _encode(array, name):
    kind = GGMLQuantizationType[name]
    if name not in _SCALES:
        return gguf.quantize(array, kind), kind
    (places, scale), (weights, size) = _SCALES[name], gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(array.view(np.uint32).flat[:8])
    blocks = random.integers(0, 256, (array.size // weights, size), np.uint8)
    for place in places:
        blocks[:, place : place + 2] = (
            (scale * random.uniform(0.5, 1, (len(blocks), 1))).astype(np.float16).view(np.uint8)
        )
    return blocks.reshape(*array.shape[:-1], -1), kind


def _architecture(config):
    return _ARCHITECTURES.get(config["model_type"], config["model_type"])


def _head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _model_keys(config):
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    own = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.value_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        own["rope.scaling.type"], own["rope.scaling.factor"] = rope["rope_type"], float(rope["factor"])
        own["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
        own |= {f"rope.scaling.yarn_{key}": float(rope[key]) for key in ("beta_fast", "beta_slow") if key in rope}
    architecture = _architecture(config)
    own |= _family_keys(architecture, config)
    return {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in own.items()}


def _family_keys(architecture, config):
    if architecture == "gemma3":
        local = float(config["rope_parameters"]["sliding_attention"]["rope_theta"])
        return {"attention.sliding_window": config["sliding_window"], "rope.freq_base_swa": local}
    if architecture == "qwen3moe":
        return {
            "expert_count": config.get("num_local_experts") or config["num_experts"],
            "expert_used_count": config["num_experts_per_tok"],
            "expert_feed_forward_length": config["moe_intermediate_size"],
        }
    if architecture == "qwen35":
        return {
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "ssm.state_size": config["linear_key_head_dim"],
            "ssm.group_count": config["linear_num_key_heads"],
            "ssm.time_step_rank": config["linear_num_value_heads"],
            "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
            "attention.recurrent_layers": [kind == "linear_attention" for kind in config["layer_types"]],
            "full_attention_interval": 4,
            "rope.dimension_count": int(config["head_dim"] * config["rope_parameters"]["partial_rotary_factor"]),
            "rope.dimension_sections": [11, 11, 10, 0],
        }
    return {}


def _tokenizer_keys(folder, config):
    saved = json.loads((folder / "tokenizer.json").read_text())
    kinds = {
        t["id"]: gguf.TokenType["CONTROL" if t["special"] else "USER_DEFINED"].value for t in saved["added_tokens"]
    }
    tokens = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)
    tokens += [f"[PAD{index}]" for index in range(len(tokens), config["vocab_size"])]
    kinds |= dict.fromkeys(range(len(saved["model"]["vocab"]), len(tokens)), gguf.TokenType.UNUSED.value)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [kinds.get(index, gguf.TokenType.NORMAL.value) for index in range(len(tokens))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in saved["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": json.loads((folder / "tokenizer_config.json").read_text())["chat_template"],
    }


def _arrays(folder, config):
    architecture, head = _architecture(config), _head_size(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"])
    arrays = {}
    for name, array in _stack_experts({name: stored.floats() for name, stored in list_tensors(folder).items()}).items():
        if ".linear_attn." in name:
            name, array = _delta_tensor(name, array, config)
        elif architecture in ("gemma3", "qwen35") and name.endswith("norm.weight"):
            array = array + 1
        if architecture == "llama" and re.search(r"\.[qk]_proj\.", name):
            # Row i of a head is followed by row i + head / 2, with which it rotates.
            rows = np.arange(len(array))
            array = array[rows // head * head + rows % head // 2 + rows % 2 * (head // 2)]
        arrays[names.get_name(name, try_suffixes=(".weight", ".bias"))] = array
    if (rope := config["rope_parameters"]).get("rope_type") == "llama3":
        turns = rope["original_max_position_embeddings"] / (
            2 * np.pi * rope["rope_theta"] ** (np.arange(0, head, 2) / head)
        )
        kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
        arrays["rope_freqs.weight"] = (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)
    return arrays


def _stack_experts(arrays):
    for first in [name for name in arrays if ".experts.0." in name]:
        before, after = first.split(".experts.0.")
        count = len(arrays[f"{before}.gate.weight"])
        experts = [arrays.pop(f"{before}.experts.{index}.{after}") for index in range(count)]
        arrays[f"{before}.experts.{after}"] = np.stack(experts)
    return arrays


def _delta_tensor(name, array, config):
    """The value heads are put in turns: each key head's first, then each one's second, and so on."""
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    heads, size = np.arange(value_heads).reshape(key_heads, -1).T.ravel(), config["linear_value_head_dim"]
    values, keys = (heads[:, None] * size + np.arange(size)).ravel(), 2 * key_heads * config["linear_key_head_dim"]
    match name.split(".linear_attn.")[1].removesuffix(".weight"):
        case "in_proj_qkv" | "conv1d":
            return name, array[[*range(keys), *(keys + values)]].squeeze()
        case "in_proj_z":
            return name, array[values]
        case "in_proj_a" | "in_proj_b":
            return name, array[heads]
        case "out_proj":
            return name, np.ascontiguousarray(array[:, values])
        case "A_log":
            return name, -np.exp(array[heads])
        case "dt_bias":
            return name.replace("dt_bias", "dt_proj.bias"), array[heads]
    return name, array
