"""Which of a checkpoint's tensors are safe to ignore. Ignoring any other would silently change the logits."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from engine.backend import CannotServe
from engine.models.decoder import Config
from engine.weights.stored import DTYPES, Tensors, TensorSource, widen

# Buffers that are computed from the config, but that older libraries saved.
_BUFFER = re.compile(
    r"(^|\.)((original_)?inv_freq|(cos|sin)_cached|freqs_cis|rope\.freqs|position_ids|embed_positions\.weights"
    r"|_float_tensor|_extra_state|decoder\.version|masked_bias|causal_mask|(attn|self_attn|attention)\.bias)$"
)
# Scales for an 8-bit KV cache, which no back end has.
_CACHE_SCALE = re.compile(r"\.(k|v|kv)_(scale|zero_point)$")
_OTHER_PART = re.compile(
    # Image and audio encoders.
    r"(^|\.)((vision|visual|image|audio|speech|video|mm|multi_modal)(_\w+)?|embed_(vision|audio)|embed_tokens_extend"
    r"|(perceiver_)?resampler|connector|talker|token2wav"
    # Draft heads, and reward or classification heads.
    r"|mtp(_\w+)?|nextn|medusa_head|(v|value|reward|multiple_choice)_head)(\.|$)"
    r"|^(score|classifier|qa_outputs)\."
)
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_QUANTIZERS_OWN = re.compile(r"(\.(weight_scale\w*|scale_weight|input_scale|qweight|qzeros|SCB)|_scale_inv)$")
# Matches a weight's scale, but not a scale for the layer's inputs, outputs or KV cache.
_WEIGHT_SCALE = re.compile(r"(.*)\.(?!(?:input|output|activation|q|k|v|kv)_scale$)[^.]*scale[^.]*")


def needed(names: Iterable[str], tensors: Tensors, config: Config) -> list[str]:
    """Those of `names` that may affect the logits of a text prompt, sorted."""
    text = _text_config(config)
    # DeepSeek's and GLM's draft heads are numbered as further layers.
    depth, drafts = text.get("num_hidden_layers"), text.get("num_nextn_predict_layers")
    draft_layers = range(depth, depth + drafts) if isinstance(depth, int) and isinstance(drafts, int) else ()

    def is_harmless(name: str) -> bool:
        if _BUFFER.search(name) or _CACHE_SCALE.search(name) or _OTHER_PART.search(name):
            return True
        if (layer := _LAYER.search(name)) and int(layer[1]) in draft_layers:
            return True
        stored = tensors.get(name) if name.endswith(".bias") else None
        return stored is not None and stored.dtype in DTYPES and not widen(stored.read()).any()

    return sorted(name for name in names if not is_harmless(name))


def describe(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


def quantized(tensors: Tensors, config: Config) -> list[str]:
    """The tensors that show a checkpoint to be quantized: first its scales, and then its low-bit weights."""
    scales = (name for name in tensors if _QUANTIZERS_OWN.search(name))
    narrow = (
        name
        for name, stored in tensors.items()
        if _is_small_float(stored) or (stored.dtype in ("I8", "U8") and name.endswith("weight"))
    )
    return needed(scales, tensors, config) + needed(narrow, tensors, config)


def refuse_unscaled(tensors: Tensors, config: Config, knows: Callable[[str], bool]) -> None:
    """Raise `CannotServe` if quantized weights lack their scales, or have no method that the back end `knows`."""
    way_out = "use a 16-bit checkpoint"
    scaled = {found[1] for name in tensors if (found := _WEIGHT_SCALE.fullmatch(name))}
    bare = (n for n, stored in tensors.items() if _is_small_float(stored) and n.rpartition(".")[0] not in scaled)
    if names := needed(bare, tensors, config):
        raise CannotServe(f"{names[0]} is stored as {tensors[names[0]].dtype} and has no scale: {way_out}")
    if not (names := quantized(tensors, config)):
        return
    stated = config.get("quantization_config") or _text_config(config).get("quantization_config")
    if not (stated and isinstance(stated, dict)):
        cause = "config.json has no quantization_config"
    elif (method := stated.get("quant_method")) and not knows(str(method)):
        cause = f"no back end knows its quant_method, {method}"
    else:
        return
    raise CannotServe(f"the checkpoint is quantized, as {names[0]} shows, but {cause}: {way_out}")


def _text_config(config: Config) -> Config:
    return text if isinstance(text := config.get("text_config"), dict) else config


def _is_small_float(stored: TensorSource) -> bool:
    return stored.dtype.startswith(("F8", "F6", "F4"))
