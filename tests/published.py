"""Published checkpoints for the quick checks, fetched by file, since some mirrors of the hub list no folders."""

from pathlib import Path

from huggingface_hub import hf_hub_download

from tests.running import SMOL

WEIGHTS = ("config.json", "tokenizer.json", "model.safetensors")


def folder_of(name, *files):
    [folder] = {Path(hf_hub_download(name, file)).parent for file in files}
    return folder


def smol_folder(name=SMOL):
    return folder_of(name, *WEIGHTS, "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
