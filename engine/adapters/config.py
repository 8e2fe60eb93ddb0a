"""Reads adapter_config.json. Each key is either applied, known to matter only in training, or refused."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from engine.backend import CannotServe
from engine.models.adapted import FUSED_EXPERTS, layer_of

MERGE_IT = "merge it with peft's merge_and_unload(), and serve the result"
_NO_BEARING = re.compile(
    r"peft_type|peft_version|task_type|base_model_name_or_path|revision|auto_mapping|inference_mode|init_lora_weights"
    r"|lora_dropout|megatron_core|qalora_group_size|merge_weights|loraplus_\w+|unsloth_\w+|layers_pattern"
    r"|(runtime|eva|corda|astra|loftq|lora_ga)_config"
    # peft ignores this key and goes by each layer's type, and so does the merge.
    r"|fan_in_fan_out"
    # Trained biases are saved as tensors, so this key adds nothing.
    r"|bias"
)
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_NO_MERGE = {
    "alora_invocation_tokens": "an activated LoRA applies only after those tokens, so no merge computes it: use peft",
    "arrow_config": "Arrow chooses among adapters for each token, so no merge computes it: use peft",
    "layer_replication": f"it adds layers to the model: {MERGE_IT}, with num_hidden_layers corrected",
}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_index(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value % 1 == 0


def _is_rank(value: Any) -> bool:
    return _is_index(value) and value > 0


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


Check = Callable[[Any], bool]


def _list_of(check: Check) -> Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _map_of(check: Check) -> Check:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


def _key(default: Any, wanted: str, *checks: Check) -> Any:
    return field(default=default, metadata={"wanted": wanted, "checks": checks})


def _switch() -> Any:
    return _key(False, "true or false", lambda value: isinstance(value, bool))


_names, _indices = _list_of(_is_text), _list_of(_is_index)


@dataclass(frozen=True, slots=True)
class LoraConfig:
    """The settings that affect the merge, with peft's names and defaults. Methods take the adapter's module names."""

    r: int = _key(8, "a positive whole number", _is_rank)
    lora_alpha: float = _key(8, "a number", _is_number)
    rank_pattern: dict[str, int] | None = _key(None, "a rank for each pattern", _map_of(_is_rank))
    alpha_pattern: dict[str, float] | None = _key(None, "a number for each pattern", _map_of(_is_number))
    use_rslora: bool = _switch()
    use_dora: bool = _switch()
    lora_bias: bool = _switch()
    ensure_weight_tying: bool = _switch()
    target_modules: list[str] | str | None = _key(None, "a list of names, or a pattern", _names, _is_text)
    exclude_modules: list[str] | str | None = _key(None, "a list of names, or a pattern", _names, _is_text)
    layers_to_transform: list[int] | int | None = _key(None, "a list of layers", _indices, _is_index)
    target_parameters: list[str] | None = _key(None, "a list of names", _names)
    modules_to_save: list[str] | None = _key(None, "a list of names", _names)
    trainable_token_indices: list[int] | dict[str, list[int]] | None = _key(
        None, "a list of tokens, or one for each module", _indices, _map_of(_indices)
    )

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def lists(self, module: str) -> bool | None:
        """Whether the config targets the module. None for a regex, whose match depends on how the model was wrapped."""
        targets, excluded, layers = self.target_modules, self.exclude_modules, self.layers_to_transform
        if not isinstance(targets, list) or isinstance(excluded, str):
            return None
        if _ends_in(module, excluded):
            return False
        chosen = layers if isinstance(layers, list) else [] if layers is None else [layers]
        return module in targets or (_ends_in(module, targets) and (not chosen or layer_of(module) in chosen))

    def targets_parameter(self, name: str) -> bool:
        return _ends_in(name, self.target_parameters)

    def copies(self, module: str) -> bool:
        """Whether the module is in `modules_to_save`. peft then trains a copy, which a tied module does not share."""
        return module.endswith(tuple(self.modules_to_save or ()))

    def tokens(self, module: str) -> list[int]:
        """The token ids whose rows were trained in this module. A tied head uses the embedding's."""
        given = self.trainable_token_indices or []
        if isinstance(given, dict):
            given = next((each for name, each in given.items() if module.endswith(name)), next(iter(given.values())))
        return list(map(int, given))


def _ends_in(name: str, endings: list[str] | None) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings or ())


def _pattern(key: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({key})")


def _by_pattern(values: dict[str, Any] | None, module: str, default: float) -> float:
    return next((value for key, value in (values or {}).items() if _pattern(key).fullmatch(module)), default)


def read_config(folder: Path) -> LoraConfig:
    """Read and validate the adapter_config.json in `folder`. Raises `CannotServe`."""
    path = folder / "adapter_config.json"
    try:
        given = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CannotServe(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(given, dict):
        raise CannotServe(f"{path} does not hold a JSON object")
    if cause := next(iter(_refusals(given)), None):
        raise CannotServe(f"{path}: {cause}")
    return LoraConfig(**{key.name: given[key.name] for key in fields(LoraConfig) if given.get(key.name) is not None})


def _refusals(given: dict[str, Any]) -> list[str]:
    if (kind := given.get("peft_type")) != "LORA":
        if not kind or re.sub(r"\W", "", str(kind)).upper() == "LORA":
            return [f"peft_type is {kind!r}: give 'LORA', if that is what it is"]
        way_out = "use peft" if str(kind).endswith(("TUNING", "PROMPT", "CPT", "XLORA")) else MERGE_IT
        return [f"peft_type is {kind!r}, and only 'LORA' is merged: {way_out}"]
    if (task := given.get("task_type")) not in (None, "CAUSAL_LM"):
        return [f"task_type is {task!r}, so it was not trained to generate: give an adapter for 'CAUSAL_LM'"]
    if str(init := given.get("init_lora_weights")).lower() not in _PLAIN_INITS:
        convert = "" if init == "loftq" else "save it with peft's path_initial_model_for_weight_conversion, or "
        return [f"init_lora_weights is {init!r}, so it was trained on a changed copy of its base: {convert}{MERGE_IT}"]
    causes, applied = [], {key.name: key.metadata for key in fields(LoraConfig)}
    for key, value in given.items():
        if key in applied:
            is_unset = value is None and key not in ("r", "lora_alpha")
            if not (is_unset or any(check(value) for check in applied[key]["checks"])):
                causes.append(f"{key} is {value!r:.60}: give {applied[key]['wanted']}")
        # peft writes out every option, so only one with a non-empty value is in use.
        elif value and not _NO_BEARING.fullmatch(key):
            why = _NO_MERGE.get(key, f"the merge does not know it: remove it if it changes no answer, or {MERGE_IT}")
            causes.append(f"{key} is set, and {why}")
    if causes:
        return causes
    for key in ("rank_pattern", "alpha_pattern"):
        for pattern in given.get(key) or ():
            try:
                _pattern(pattern)
            except re.error as error:
                causes.append(f"{key} has {pattern!r}, which is no regular expression: {error}")
    others = (n for n in given.get("target_parameters") or () if n.rpartition(".")[2] not in ("weight", *FUSED_EXPERTS))
    return causes + [f"target_parameters has {name!r}, which is no layer's matrix: {MERGE_IT}" for name in others]
