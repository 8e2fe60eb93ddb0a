"""Which of `generate`'s options are accepted. Only the rules may end a row, or its `Finish` would be wrong.

This is an allow list, so an option from a later transformers is refused until it is known to be safe.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stopping.errors import InvalidRequest

_ALLOWED = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "sequence_bias"),
    *("logits_processor", "prefix_allowed_tokens_fn", "stopping_criteria"),
    # Often passed to quiet a warning. No padding is ever returned, so it cannot change an answer.
    "pad_token_id",
    *("use_cache", "cache_implementation", "cache_config", "compile_config", "disable_compile"),
)
# Options that end a row, each with the field of `Rules` to use instead.
_RULES = {
    "max_new_tokens": "max_tokens",
    "max_length": "max_tokens",
    "forced_eos_token_id": "max_tokens",
    "min_new_tokens": "min_tokens",
    "min_length": "min_tokens",
    "eos_token_id": "stop_token_ids or ignore_eos",
    "stop_strings": "stop_strings",
    "exponential_decay_length_penalty": "eos_ramp",
}
_BEAMS = "beam search takes back tokens, so no text would be safe to show"
_ASSISTED = "assisted decoding shows the rules tokens that it may then take back"
_SEARCH = "only greedy search and sampling take one token at a time"
# Unsupported decoding modes, each with the value that switches it off and the reason for refusing it.
_MODES: dict[str, tuple[object, str]] = {
    "num_beams": (1, _BEAMS),
    "constraints": (None, _BEAMS),
    "force_words_ids": (None, _BEAMS),
    "assistant_model": (None, _ASSISTED),
    "assistant_early_exit": (None, _ASSISTED),
    "prompt_lookup_num_tokens": (None, _ASSISTED),
    "use_mtp": (False, _ASSISTED),
    "penalty_alpha": (0, _SEARCH),
    "dola_layers": (None, _SEARCH),
    "guidance_scale": (1, "guidance keeps a sequence of its own, for one row only"),
    "token_healing": (False, "it rewrites the prompt's end"),
    "num_return_sequences": (1, "each row gets one answer, so repeat the row"),
}
_WAYS_OUT = {name: f"set Rules.{field} instead" for name, field in _RULES.items()} | {
    "max_time": "pass stopping_criteria=[MaxTimeCriteria(seconds)] instead, which ends a row with TIME",
    "streamer": "it would show parts of stops, so use on_progress instead",
    "generation_config": "give its options as keywords, or set model.generation_config",
}


def read_options(given: Mapping[str, Any], defaults: Any) -> dict[str, Any]:
    """The keywords to pass to `generate`: the caller's, plus overrides that disable the checkpoint's own stops.

    `defaults` is the model's generation config. Raises `InvalidRequest` for an unsupported option.
    """
    for name in given:
        if name not in _ALLOWED and name not in _MODES:
            way_out = _WAYS_OUT.get(name) or f"the options are {', '.join(_ALLOWED)}"
            raise InvalidRequest(f"{name} cannot be passed to generate: {way_out}")
    for name, (off, cause) in _MODES.items():
        if given.get(name, getattr(defaults, name, None)) not in (None, off):
            where = "" if name in given else " in model.generation_config"
            raise InvalidRequest(f"{name} is set{where}, but {cause}: pass {name}={off}")
    if given.get("cache_implementation") == "paged":
        raise InvalidRequest("cache_implementation is 'paged', which takes no stopping criteria: choose another")
    # As in the server, the lengths and stops of a checkpoint's generation config are not used.
    unused = (*_RULES, "max_time", "forced_bos_token_id", "begin_suppress_tokens")
    return {name: None for name in unused if getattr(defaults, name, None) is not None} | dict(given)
