"""Extracts the text model from a multimodal checkpoint (a *wrapper*), as the config and tensors of a text-only one."""

from __future__ import annotations

from collections.abc import Mapping

from engine.models.decoder import Config
from engine.weights.derived import lengthened
from engine.weights.stored import StoredTensor, Tensors

# The wrappers that pass text to their text model unchanged, keyed by that model's default type. PaliGemma is left out
# because its prompt has bidirectional attention.
_BY_TEXT_TYPE = {
    "aria_text": "aria",
    "cohere2": "aya_vision cohere2_vision",
    "deepseek_v3": "kimi_k25",
    "exaone4": "exaone4_5",
    "gemma3_text": "gemma3",
    "gemma3n_text": "gemma3n",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4_unified",
    "granite": "granite_speech granite_speech_plus",
    "hyperclovax": "hyperclovax_vision_v2",
    "llama": "deepseek_vl deepseek_vl_hybrid glmasr idefics3 janus llava llava_next llava_next_video perception_lm"
    " smolvlm video_llava vipllava voxtral",
    "llama4_text": "llama4",
    "mistral": "idefics2 mistral3",
    "qwen2": "fast_vlm got_ocr2 internvl llava_onevision ovis2 pp_chart2table qwen2_audio video_llama_3",
    "qwen2_vl_text": "qwen2_vl qwen2_5_vl",
    "qwen3": "lighton_ocr llava_onevision1_5 ovis2_5 qwen3_asr",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen3_5_text": "minicpm_ocr minicpmv4_6 minicpmv4_7 qwen3_5",
    "qwen3_vl_moe_text": "qwen3_vl_moe",
    "qwen3_vl_text": "qwen3_vl",
}
WRAPPERS = {wrapper: text for text, wrappers in _BY_TEXT_TYPE.items() for wrapper in wrappers.split()}
# The wrappers whose head is tied to the embedding unless config.json says otherwise.
_TIED = """aya_vision cohere2_vision deepseek_vl deepseek_vl_hybrid gemma3 gemma3n gemma4 gemma4_unified glmasr
    granite_speech granite_speech_plus hyperclovax_vision_v2 internvl janus kimi_k25 lighton_ocr minicpm_ocr mistral3
    got_ocr2 ovis2 pp_chart2table qwen3_asr"""
# These types differ from a text-only family only by M-RoPE, which for text equals plain RoPE. Each maps to that family,
# its default RoPE base, and transformers' other defaults for it.
_MROPE: dict[str, tuple[str, float, Config]] = {
    "qwen2_vl_text": ("qwen2", 1e6, {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "max_window_layers": 80}),
    "qwen3_vl_text": ("qwen3", 5e5, {"max_position_embeddings": 128_000}),
    "qwen3_vl_moe_text": (
        "qwen3_moe",
        5e5,
        {
            "max_position_embeddings": 128_000,
            "num_key_value_heads": 16,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
        },
    ),
}
# Overrides for settings that the text model applies on its own, but not inside these wrappers.
_UNHEEDED: dict[str, Config] = {"cohere2_vision": {"logit_scale": 1.0}, "gemma3": {"final_logit_softcapping": None}}
# The prefixes under which versions of transformers store the text model and its head. Longer prefixes come first.
_BODIES = (
    *("model.language_model.model.", "language_model.model.", "model.language_model.", "model.text_model."),
    *("language_model.", "llm.model.", "model."),
)
_HEADS = ("lm_head.", "language_model.lm_head.", "model.language_model.lm_head.", "llm.lm_head.")
# transformers' default sizes for a Llama, which LLaVA's configs omit.
_LLAMA = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_SIZES = {"llama": _LLAMA, "mistral": _LLAMA | {"intermediate_size": 14_336}}
_SIZES["qwen2"] = _SIZES["qwen3"] = _LLAMA | {"vocab_size": 151_936, "intermediate_size": 22_016}


def text_config(config: Config) -> Config:
    """The config of a known wrapper's text model. For any other type, returns `config` itself."""
    wrapper, given, own_code = str(config.get("model_type")), config.get("text_config"), config.get("auto_map")
    if wrapper not in WRAPPERS or (isinstance(own_code, dict) and "AutoModelForCausalLM" in own_code):
        return config
    if given is None and WRAPPERS[wrapper] == "qwen2_vl_text":
        given = {key: value for key, value in config.items() if key not in ("vision_config", "text_config")}
    if not isinstance(given, dict):
        return config
    default = WRAPPERS[wrapper]
    is_fixed = default.endswith("_text") and default.startswith(wrapper.replace("2_5", "2"))
    kind = default if is_fixed else str(given.get("model_type") or default)
    text = {key: value for key, value in given.items() if key not in ("architectures", "auto_map")}
    text = _without_mrope(kind, text) if kind in _MROPE else text | {"model_type": kind}
    text = _SIZES.get(text["model_type"], {}) | text | _UNHEEDED.get(wrapper, {})
    if kind == "mistral":
        # transformers applies `layer_types` only to a Mistral that is not inside a wrapper.
        text.pop("layer_types", None)
    if dtype := config.get("dtype") or config.get("torch_dtype"):
        text = {key: value for key, value in text.items() if key != "torch_dtype"} | {"dtype": dtype}
    if config.get("tie_word_embeddings", wrapper in _TIED.split()):
        text["tie_word_embeddings"] = True
    return text


def unwrap(config: Config, stored: dict[str, StoredTensor]) -> tuple[Config, dict[str, StoredTensor]]:
    """The text model's config and tensors, without the image and audio encoders."""
    text = text_config(config)
    if text is config:
        return config, stored
    body = _body(stored)
    tensors = {new: each for name, each in stored.items() if (new := _text_name(name, body))}
    # A head that is stored is read, as transformers does.
    return text | ({"tie_word_embeddings": False} if "lm_head.weight" in tensors else {}), tensors


def with_rows_for_every_token(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """Extend Gemma 3n's per-layer embedding to the image and audio tokens, with copies of its first row.

    The wrapper maps those tokens to that row, but not every version of transformers does so for the text model alone.
    """
    name = "model.embed_tokens_per_layer.weight"
    table, embedding = tensors.get(name), tensors.get("model.embed_tokens.weight")
    if config.get("model_type") != "gemma3n_text" or not (table and embedding) or table.shape[0] >= embedding.shape[0]:
        return config, tensors
    count = embedding.shape[0]
    return config | {"vocab_size_per_layer_input": count}, {**tensors, name: lengthened(table, count)}


def _body(stored: Mapping[str, object]) -> str:
    return next((body for body in _BODIES if any(name.startswith(f"{body}layers.") for name in stored)), "model.")


def _text_name(name: str, body: str) -> str | None:
    for old, new in (*((head, "lm_head.") for head in _HEADS), (body, "model.")):
        if name.startswith(old):
            return new + name.removeprefix(old)
    return None


def _without_mrope(kind: str, text: Config) -> Config:
    family, theta, defaults = _MROPE[kind]
    given = text.get("rope_scaling") or text.get("rope_parameters")
    given = given if isinstance(given, dict) else {}
    scheme = given.get("rope_type") or given.get("type") or "default"
    rope = {"rope_theta": text.get("rope_theta") or theta}
    rope |= {key: value for key, value in given.items() if not key.startswith("mrope") and key != "type"}
    rope["rope_type"] = "default" if scheme == "mrope" else scheme
    plain = {key: value for key, value in text.items() if key not in ("rope_scaling", "rope_theta")}
    # Qwen3-VL has no windows, and always scales its experts' shares to a sum of one.
    fixed = {} if family == "qwen2" else {"use_sliding_window": False, "layer_types": None, "norm_topk_prob": True}
    plain = defaults | plain | fixed | {"model_type": family, "rope_parameters": rope}
    return {key: value for key, value in plain.items() if value is not None or key not in ("head_dim", "layer_types")}
