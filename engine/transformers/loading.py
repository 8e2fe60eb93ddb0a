"""From a checkpoint to a model of transformers."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from engine.backend import (
    CannotServe,
)
from engine.weights.safetensors import INDEX, list_tensors
from engine.weights.stored import Tensors, TensorSource


def knows_quantization(method: str) -> bool:
    """transformers passes over any other method, and takes the weights without their scales."""
    return method in AUTO_QUANTIZATION_CONFIG_MAPPING


def load_model(
    folder: Path,
    config: dict[str, Any],
    tensors: Tensors,
    device: str,
    dtype: torch.dtype | None,
    trust_remote_code: bool,
) -> tuple[Any, set[str]]:
    """The model, and the names of the tensors that it has no place for. A `dtype` of None is the checkpoint's.

    `config` and `tensors` stand in for the folder's own. Each tensor is read only as the model takes it.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    settings = {
        "dtype": dtype or "auto",
        "attn_implementation": "eager",
        "ignore_mismatched_sizes": True,
        "output_loading_info": True,
    }
    try:
        if _is_the_folders_own(folder, config, tensors):
            with _in_plain_utf8(folder) as readable:
                model, found = transformers.AutoModelForCausalLM.from_pretrained(
                    readable, use_safetensors=True, trust_remote_code=trust_remote_code, **settings
                )
        else:
            parsed = transformers.AutoConfig.for_model(**config)
            model, found = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(parsed)].from_pretrained(
                None, config=parsed, state_dict={name: _Lazy(each) for name, each in tensors.items()}, **settings
            )
        model = model.to(device).eval()
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise CannotServe("the model brings its own code: pass --trust-remote-code if you trust it") from error
        raise CannotServe(f"transformers cannot load the model: {one_line(error)}") from error
    if missing := sorted(found["missing_keys"]):
        raise CannotServe(f"the checkpoint lacks {len(missing)} of the model's tensors, among them {missing[0]}")
    # Left to transformers, this error would only point to a report that is not shown.
    if mismatched := sorted(found["mismatched_keys"]):
        name, stored, wanted = mismatched[0]
        raise CannotServe(f"{name} has the shape {tuple(stored)} but config.json calls for {tuple(wanted)}")
    for module in model.modules():
        # Llama 4 scales a query by its row in the step, not by its position. Within the context served, the scale is 1.
        if hasattr(module, "attn_temperature_tuning"):
            module.attn_temperature_tuning = False
    return model, set(found["unexpected_keys"])


@contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """transformers cannot read JSON with a byte order mark or in UTF-16, so such a folder gets a stand-in of links."""
    configs = [folder / name for name in ("config.json", "generation_config.json", INDEX)]
    odd = [path for path in configs if path.is_file() and json.detect_encoding(path.read_bytes()) != "utf-8"]
    if not odd:
        yield folder
        return
    with tempfile.TemporaryDirectory() as stand_in:
        for path in folder.iterdir():
            if path in odd:
                Path(stand_in, path.name).write_text(json.dumps(json.loads(path.read_bytes())))
            else:
                Path(stand_in, path.name).symlink_to(path.absolute())
        yield Path(stand_in)


def one_line(error: Exception) -> str:
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    return (f"{first} {rest[0].strip()}" if rest and first.endswith(":") else first)[:300]


def _is_the_folders_own(folder: Path, config: dict[str, Any], tensors: Tensors) -> bool:
    return config == json.loads((folder / "config.json").read_bytes()) and tensors == list_tensors(folder)


class _Lazy:
    """transformers takes a tensor's values with `[...]`, as it does from a safetensors file."""

    def __init__(self, source: TensorSource) -> None:
        self._source = source

    def __getitem__(self, index: Any) -> torch.Tensor:
        tensor = torch.from_numpy(self._source.read())
        return (tensor.view(torch.bfloat16) if self._source.dtype == "BF16" else tensor)[index]
