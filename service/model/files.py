"""Works out the base model and the LoRA adapter from `--model`, which may name either, and `--adapter`."""

from __future__ import annotations

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from service.errors import CannotStart
from service.model.asking import ask_engine
from service.model.checkpoint import read_json
from service.model.download import ADAPTER_CONFIG, find_adapter, find_model, has_weights, is_hub_name, names_gguf
from service.settings import Settings

log = logging.getLogger("stopline")

_BITSANDBYTES = re.compile(r"(-unsloth)?-bnb-[48]bit$", re.IGNORECASE)
_IN_A_CACHE = re.compile(r"models--(.+?)--([^/\\]+)[/\\]snapshots")


@dataclass(frozen=True)
class ModelFiles:
    # A folder or a GGUF file.
    model: Path
    adapter: Path | None = None
    # Ways in which these may not be the files that the operator meant.
    warnings: tuple[str, ...] = ()


def find_files(settings: Settings) -> ModelFiles:
    """Find or download the files. An adapter is checked before its base is fetched. Raises `CannotStart`."""
    if settings.adapter:
        return _beside(settings, settings.adapter)
    found = find_model(settings.model, settings.revision, settings.trust_remote_code)
    if _is_adapter(found):
        return _on_its_own_base(settings, found)
    if not (found / ADAPTER_CONFIG).is_file():
        return ModelFiles(found)
    # The weights may have the adapter merged in already, and nothing in the files says.
    both = (
        f"{settings.model} holds both a whole model and an adapter, and the adapter is NOT applied: unless it is "
        f"merged into those weights already, add --adapter {settings.model}"
    )
    return ModelFiles(found, warnings=(both,))


def _is_adapter(path: Path) -> bool:
    """Go by the weights, since some trainers leave the base's config.json beside an adapter."""
    return (path / ADAPTER_CONFIG).is_file() and not has_weights(path)


def _checked_config(adapter: Path) -> dict[str, Any]:
    config = read_json(adapter / ADAPTER_CONFIG)
    ask_engine("engine.adapters", adapter)
    return config


def _text(config: dict[str, Any], key: str) -> str:
    return value.strip() if isinstance(value := config.get(key), str) else ""


def _revision(config: dict[str, Any], base: str) -> str | None:
    return None if os.path.exists(os.path.expanduser(base)) else _text(config, "revision") or None


def _on_its_own_base(settings: Settings, adapter: Path) -> ModelFiles:
    config = _checked_config(adapter)
    base = _text(config, "base_model_name_or_path")

    def refusal(cause: str, meant: str = "BASE") -> CannotStart:
        return CannotStart(f"{settings.model} is an adapter {cause}: give --model {meant} --adapter {settings.model}")

    if not base:
        raise refusal("that does not name its base")
    if _BITSANDBYTES.search(base):
        raise refusal(f"for {base}, a bitsandbytes copy, which is not served", _BITSANDBYTES.sub("", base))
    if not os.path.exists(os.path.expanduser(base)) and not is_hub_name(base):
        cached = _IN_A_CACHE.search(base)
        raise refusal(f"for {base}, a path that this machine lacks", "/".join(cached.groups()) if cached else "BASE")
    log.info("%s is an adapter for %s", settings.model, base)
    try:
        model = find_model(base, _revision(config, base), settings.trust_remote_code)
    except CannotStart as error:
        raise refusal(f"for {base}, which cannot be used ({str(error).removeprefix('--model ')})") from None
    if _is_adapter(model):
        raise refusal(f"for {base}, which is an adapter too")
    return ModelFiles(model, adapter)


def _beside(settings: Settings, given: str) -> ModelFiles:
    if names_gguf(settings.model):
        raise CannotStart("--adapter cannot be merged into a GGUF file: give the model's safetensors checkpoint")
    adapter = find_adapter(given, settings.revision if given == settings.model else None)
    config = _checked_config(adapter)
    base = _text(config, "base_model_name_or_path")
    revision = settings.revision or (_revision(config, base) if base == settings.model else None)
    model = find_model(settings.model, revision, settings.trust_remote_code)
    if _is_adapter(model):
        raise CannotStart(f"--model {settings.model} is an adapter, and only one is merged: drop --adapter")
    # Folders are named freely, so only two names on the hub can be told apart.
    names = {_BITSANDBYTES.sub("", name).rpartition("/")[2].lower() for name in (base, settings.model)}
    if len(names) > 1 and is_hub_name(base) and not os.path.exists(os.path.expanduser(settings.model)):
        return ModelFiles(model, adapter, (f"the adapter was trained on {base}, but --model is {settings.model}",))
    return ModelFiles(model, adapter)
