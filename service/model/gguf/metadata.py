"""Reads a GGUF file's metadata, by running the engine's reader in a short-lived process.

The front end imports no part of the engine. This way the format still has only one reader, and commands that start no
batcher refuse a bad file with the same message.
"""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from typing import Any

import msgpack

from service.errors import CannotStart


def read_metadata(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """All the keys, and the model's config. Raises `CannotStart`."""
    command = [sys.executable, "-P", "-m", "engine.models.gguf", str(file)]
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    if result.returncode:
        cause = " ".join(result.stderr.decode(errors="replace").strip().splitlines()[-1:])
        raise CannotStart(f"{file} could not be read: {cause[:200] or f'its reader had status {result.returncode}'}")
    reply = msgpack.unpackb(result.stdout)
    if "refusal" in reply:
        raise CannotStart(reply["refusal"])
    metadata = reply["metadata"]
    architecture = metadata["general.architecture"]
    # The fingerprint covers the config, so it gets only the architecture's keys. Renaming or splitting a file then
    # keeps its fingerprint.
    own = {key: value for key, value in metadata.items() if key.startswith(f"{architecture}.")}
    return metadata, own | {"model_type": architecture, "vocab_size": reply["vocabulary_size"]}
