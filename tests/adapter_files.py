"""Adapters in the layout that peft saves, written without it. The slow tests hold that layout to the real one."""

import json

import numpy as np
from safetensors.numpy import save_file

QUERY = "model.layers.0.self_attn.q_proj"


def factors(module=QUERY, outputs=64, inputs=64, rank=4, seed=0, size=0.1):
    rng = np.random.default_rng(seed)
    a, b = (size * rng.standard_normal(shape, np.float32) for shape in ((rank, inputs), (outputs, rank)))
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}


def write_adapter(folder, base=None, tensors=None, **config):
    folder.mkdir(exist_ok=True)
    tensors = factors() if tensors is None else tensors
    save_file(
        {f"base_model.model.{name}": each for name, each in tensors.items()}, folder / "adapter_model.safetensors"
    )
    usual = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "target_modules": ".*"}
    usual["base_model_name_or_path"] = base and str(base)
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    return folder
