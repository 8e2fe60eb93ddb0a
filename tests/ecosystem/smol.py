"""SmolLM2, for clients that send neither a temperature nor a seed."""

import json

from tests.published import smol_folder


def published_smol(size):
    return smol_folder(f"HuggingFaceTB/SmolLM2-{size}-Instruct")


def greedy_smol(size, folder):
    """The checkpoint with sampling off by default, so that a test gets the same answers each time."""
    for file in published_smol(size).iterdir():
        if file.name == "generation_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"do_sample": False}))
        else:
            (folder / file.name).symlink_to(file)
    return folder
