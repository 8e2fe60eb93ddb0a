"""A GGUF file's keys and values, from the engine's reader.

The reader runs as a short process, since the front end loads no part of the engine. So the format has one reader, and
a model that the batcher would refuse is refused in the same words by commands that start none.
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
    # The fingerprint covers the config, so it has the file's own keys, and none that names or splits the file.
    own = {key: value for key, value in metadata.items() if key.startswith(f"{architecture}.")}
    return metadata, own | {"model_type": architecture, "vocab_size": reply["vocabulary_size"]}
