"""Refuses models from config.json alone, before their weights are downloaded. Doubtful cases are left to loading."""

from __future__ import annotations

import sys
from typing import Any

from engine.backend import CannotServe
from engine.models import quantized
from engine.models.decoder import Config

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# transformers ignores a quantization method that it does not know, and would then fail on these methods' weights.
_FOREIGN_METHODS = ("exl2", "exl3", "modelopt")
_GATED_DELTA = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")


def refuse_unheeded(text: Config) -> None:
    """Raise `CannotServe` for a key that changes what the model computes, but that every back end would ignore."""
    gate = text.get("output_gate_type") or "silu"
    if text.get("model_type") in _GATED_DELTA and gate not in ("silu", "swish"):
        raise CannotServe(f"the model's output_gate_type is {gate}, but the back ends compute silu: use another model")


def ask_transformers(config: Config, trust_remote_code: bool) -> None:
    """Raise `CannotServe` if transformers cannot load this config as a usable causal LM.

    Runs none of the model's code.
    """
    import transformers

    transformers.logging.set_verbosity_error()
    if given := quantized.stated(config):
        _refuse_method(given)
    kind, own = config.get("model_type"), config.get("auto_map")
    has_own_code = isinstance(own, dict) and "AutoModelForCausalLM" in own
    if has_own_code and trust_remote_code:
        return
    # transformers does not list Mistral 4 as a causal LM, but `load_model` finds its class.
    if kind == "mistral4" and kind in transformers.CONFIG_MAPPING:
        return
    known = isinstance(kind, str) and kind in transformers.CONFIG_MAPPING
    if not (known and transformers.CONFIG_MAPPING[str(kind)] in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if has_own_code:
            raise CannotServe("the model brings its own code: pass --trust-remote-code if you trust it")
        if known:
            raise CannotServe(f"a model of type {kind} cannot be served: use a causal language model")
        if not kind:
            raise CannotServe("config.json has no model_type: use a checkpoint in transformers' format")
        raise CannotServe(f"transformers {transformers.__version__} does not know the model type {kind}: upgrade it")
    try:
        parsed = transformers.CONFIG_MAPPING[str(kind)].from_dict(quantized.without_method(config))
        model, text = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(parsed)], parsed.get_text_config()
    except Exception:
        return
    _refuse_layers(model, set(getattr(text, "layer_types", None) or ()))


def _refuse_layers(model: Any, kinds: set[str]) -> None:
    """Raise `CannotServe` for the layers that the torch back end would refuse after loading."""
    names = vars(sys.modules[model.__module__])
    has_delta = any(name.endswith(("_delta_rule", "_delta_attention")) for name in names)
    if unknown := kinds - _ATTENTION_LAYERS - ({"linear_attention"} if has_delta else set()):
        raise CannotServe(f"the model has {min(unknown)} layers, whose state a paged KV cache cannot hold")
    if not (has_delta or model.is_backend_compatible()):
        raise CannotServe(f"{model.__name__} cannot be served: it does not take a custom attention function")


def _refuse_method(given: Config) -> None:
    from transformers.quantizers.auto import AutoHfQuantizer

    method = given.get("quant_method")
    if method in _FOREIGN_METHODS or not (method or given.get("load_in_4bit") or given.get("load_in_8bit")):
        what = " ".join(str(part) for part in (method, given.get("quant_algo")) if part) or "an unnamed method"
        raise CannotServe(f"the checkpoint is quantized with {what}, which no back end reads: use a 16-bit checkpoint")
    try:
        AutoHfQuantizer.from_config(given, pre_quantized=True).validate_environment(device_map=None, weights_only=True)
    except ImportError as error:
        need = " ".join(str(error).split())[:300]
        raise CannotServe(
            f"this {method or 'quantized'} checkpoint is left to transformers, which says: {need}"
        ) from None
    except Exception:
        return
