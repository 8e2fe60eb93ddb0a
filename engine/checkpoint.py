"""A model's files, as the config and the tensors that a back end loads."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from engine.backend import Report
from engine.models.decoder import Config
from engine.models.families import read_config, read_spec
from engine.models.gguf import read_gguf
from engine.models.spec import ModelSpec
from engine.weights.gguf_shards import digest_shards
from engine.weights.safetensors import list_tensors
from engine.weights.stored import StoredTensor, Tensors, digest


@dataclass(frozen=True, slots=True)
class Checkpoint:
    # A folder of safetensors files, or a GGUF file.
    path: Path
    # As the files hold them.
    stored: dict[str, StoredTensor]
    # What a back end loads: the text model alone, with plain weights. A GGUF file has a spec in place of a config.
    tensors: Tensors
    config: Config
    gguf_spec: ModelSpec | None = None

    @property
    def block_types(self) -> list[str]:
        return sorted({stored.dtype for stored in self.stored.values() if stored.in_blocks})

    def spec(self, trust_remote_code: bool) -> ModelSpec:
        """Raises `Unsupported`."""
        return self.gguf_spec or read_spec(self.config, self.tensors, trust_remote_code)

    def digest(self) -> bytes:
        return digest_shards(self.stored) if self.gguf_spec else digest(self.stored)


def open_checkpoint(path: Path, report: Report = lambda news: None) -> Checkpoint:
    """Reads only headers. Raises `CannotServe`."""
    if path.is_file():
        gguf = read_gguf(path)
        return Checkpoint(path, gguf.tensors, gguf.tensors, {}, gguf.spec)
    stored = list_tensors(path)
    return Checkpoint(path, stored, stored, read_config(path))
