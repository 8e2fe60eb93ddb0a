"""SmolLM2, for clients that send neither a temperature nor a seed."""

import json

from tests.published import WEIGHTS, folder_of


def published_smol(size):
    files = (*WEIGHTS, "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
    return folder_of(f"HuggingFaceTB/SmolLM2-{size}-Instruct", *files)


def greedy_smol(size, folder):
    """The checkpoint with sampling off by default, so that a test gets the same answers each time."""
    for file in published_smol(size).iterdir():
        if file.name == "generation_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"do_sample": False}))
        else:
            (folder / file.name).symlink_to(file)
    return folder
