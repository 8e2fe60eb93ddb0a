"""Loads a checkpoint into a transformers model, and turns transformers' errors into one-line refusals."""

from __future__ import annotations

import copy
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AutoHfQuantizer

from engine.backend import CannotServe, one_line
from engine.transformers.lazy import LazyTensor
from engine.weights.safetensors import INDEX, list_tensors
from engine.weights.stored import Tensors

MOST_READERS = 4


def knows_quantization(method: str) -> bool:
    """Whether transformers supports the method. It ignores any other, and loads the weights without their scales."""
    return method in AUTO_QUANTIZATION_CONFIG_MAPPING


def load_model(
    folder: Path,
    config: dict[str, Any],
    tensors: Tensors,
    device: str,
    dtype: torch.dtype | None,
    trust_remote_code: bool,
) -> tuple[Any, set[str]]:
    """Returns the model, and the names of the tensors that it did not use. Raises `CannotServe`.

    `config` and `tensors` override the folder's own, and each tensor is read only as the model takes it. A `dtype` of
    None means the checkpoint's.
    """
    settings = {
        "dtype": dtype or "auto",
        "attn_implementation": "eager",
        "ignore_mismatched_sizes": True,
        "output_loading_info": True,
    }
    with _refusing():
        # A quantization method or a model's own code may read the files itself, and so needs the real folder.
        has_own_way = _is_quantized(config) or (trust_remote_code and config.get("auto_map"))
        if (device == "cpu" or has_own_way) and _is_the_folders_own(folder, config, tensors):
            with _in_plain_utf8(folder) as readable:
                model, found = transformers.AutoModelForCausalLM.from_pretrained(
                    readable, use_safetensors=True, trust_remote_code=trust_remote_code, **settings
                )
        elif _is_quantized(config):
            raise ValueError("its quantization method takes only the checkpoint's own files: use a 16-bit checkpoint")
        else:
            model_class, parsed = _model_class(folder, config, trust_remote_code)
            settings["dtype"] = dtype or parsed.dtype or _commonest_dtype(tensors)
            # With the weights on a GPU, transformers would swap in layers that the back end cannot give a cache.
            settings["use_kernels"] = False
            # Otherwise every expert is read before the first layer's are stacked, and their memory may not come back.
            os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
            with ThreadPoolExecutor(min(torch.get_num_threads(), MOST_READERS)) as readers:
                lazy = {name: LazyTensor(each, device, readers) for name, each in tensors.items()}
                model, found = model_class.from_pretrained(None, config=parsed, state_dict=lazy, **settings)
        model = model.to(device).eval()
        # Release the temporary memory from stacking the experts, so that it counts as free.
        torch.cuda.empty_cache()
    if missing := sorted(found["missing_keys"]):
        raise CannotServe(f"the checkpoint lacks {len(missing)} of the model's tensors, among them {missing[0]}")
    # transformers' own error for this only points to a report that is not shown.
    if mismatched := sorted(found["mismatched_keys"]):
        name, stored, wanted = mismatched[0]
        raise CannotServe(f"{name} has the shape {tuple(stored)} but config.json calls for {tuple(wanted)}")
    for module in model.modules():
        # Llama 4 would scale a query by its row in the step, not its position. Within the served context the right
        # scale is always 1.
        if hasattr(module, "attn_temperature_tuning"):
            module.attn_temperature_tuning = False
    return model, set(found["unexpected_keys"])


def empty_model(
    folder: Path, config: dict[str, Any], tensors: Tensors, dtype: torch.dtype | None, trust_remote_code: bool
) -> Any:
    """The modules that `load_model` would make, in the same type, with no memory behind their weights."""
    with _refusing():
        model_class, parsed = _model_class(folder, config, trust_remote_code)
        dtype = dtype or parsed.dtype or _commonest_dtype(tensors)
        with torch.device("meta"):
            return model_class._from_config(parsed, dtype=dtype, attn_implementation="eager")


@contextmanager
def _refusing() -> Iterator[None]:
    """Silence transformers' logging, and turn its errors into one-line `CannotServe`s."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise CannotServe("the model brings its own code: pass --trust-remote-code if you trust it") from error
        if isinstance(error, KeyError):
            raise CannotServe(f"transformers does not know {one_line(error)}: check config.json for it") from error
        raise CannotServe(f"transformers cannot load the model: {one_line(error)}") from error


@contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """The folder, or a symlinked copy with its JSON re-encoded, since transformers cannot read a BOM or UTF-16."""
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


def _is_the_folders_own(folder: Path, config: dict[str, Any], tensors: Tensors) -> bool:
    # With the peft package installed, transformers would apply an adapter that lies beside the weights.
    if (folder / "adapter_config.json").exists():
        return False
    return config == json.loads((folder / "config.json").read_bytes()) and tensors == list_tensors(folder)


def _is_quantized(config: dict[str, Any]) -> bool:
    text = config.get("text_config")
    stated = config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    return isinstance(stated, dict) and bool(AutoHfQuantizer.supports_quant_method(stated))


def _model_class(folder: Path, config: dict[str, Any], trust_remote_code: bool) -> tuple[Any, Any]:
    """The class and the config that transformers would choose if `config` were the folder's."""
    with tempfile.TemporaryDirectory() as stand_in:
        Path(stand_in, "config.json").write_text(json.dumps(config))
        if trust_remote_code:
            for code in folder.glob("*.py"):
                shutil.copy(code, stand_in)
        parsed = transformers.AutoConfig.from_pretrained(stand_in, trust_remote_code=trust_remote_code)
        if type(parsed) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.get("auto_map"):
            # transformers lists Mistral 4's text model only among those that take images.
            if parsed.model_type == "mistral4":
                return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(parsed)], parsed
            raise ValueError(f"its type, {parsed.model_type}, is not that of a causal language model")
        with torch.device("meta"):
            empty = transformers.AutoModelForCausalLM.from_config(
                copy.deepcopy(parsed), trust_remote_code=trust_remote_code, attn_implementation="eager"
            )
    # Some wrappers' causal model is their text model.
    return type(empty), parsed if isinstance(empty.config, type(parsed)) else parsed.get_text_config()


def _commonest_dtype(tensors: Tensors) -> torch.dtype:
    kinds = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
    return kinds[max(kinds, key=lambda kind: sum(each.count for each in tensors.values() if each.dtype == kind))]
