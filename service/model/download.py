"""From the operator's name for a model to a folder on disk."""

from __future__ import annotations

import logging
import re
from pathlib import Path

from service.errors import CannotStart

log = logging.getLogger("stopline")

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILES = ["*.json", "*.jinja", "model*.safetensors", "merges.txt", "vocab.txt", "*.model"]
# Of what is in folders, only chat templates are wanted.
_IN_FOLDERS = [f"*/*.{ending}" for ending in ("json", "safetensors", "txt", "model", "py")]


def find_model(model: str, revision: str | None, trust_remote_code: bool) -> Path:
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise CannotStart(f"--revision is for hub models, but {model} is a folder: drop it")
        return folder.absolute()
    if folder.exists():
        raise CannotStart(f"--model {model} is a file: give the folder that holds config.json and the safetensors")
    if not _HUB_NAME.fullmatch(model):
        raise CannotStart(f"--model {model}: there is no such folder")

    import huggingface_hub

    log.info("fetching %s", model)
    try:
        patterns = [*_FILES, "*.py"] if trust_remote_code else _FILES
        found = huggingface_hub.snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns=_IN_FOLDERS
        )
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise CannotStart(f"--model {model} is not a folder, and the hub did not give it: {cause}") from None
    return Path(str(found))
