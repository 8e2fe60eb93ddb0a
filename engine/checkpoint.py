"""Opens a model's files, and presents them as the config and the tensors that a back end loads.

`python -m engine.checkpoint CONFIG_JSON` says whether a model would be refused, before its weights are downloaded.
"""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from engine.backend import CannotServe, Report
from engine.models import experts, quantized, refusals, widening, wrappers
from engine.models.decoder import Config
from engine.models.families import FAMILIES, read_config, read_spec
from engine.models.gguf import read_gguf
from engine.models.spec import ModelSpec
from engine.weights.gguf_shards import digest_shards
from engine.weights.safetensors import list_tensors
from engine.weights.stored import StoredTensor, Tensors, digest


@dataclass(frozen=True, slots=True)
class Checkpoint:
    # A folder of safetensors files, or a GGUF file.
    path: Path
    # The tensors exactly as the files store them.
    stored: dict[str, StoredTensor]
    # What a back end loads: only the text model, with quantized safetensors weights wrapped to read as floats. A GGUF
    # file has `gguf_spec` in place of a config.
    tensors: Tensors
    config: Config
    gguf_spec: ModelSpec | None = None

    @property
    def block_types(self) -> list[str]:
        return sorted({stored.dtype for stored in self.stored.values() if stored.in_blocks})

    def spec(self, trust_remote_code: bool) -> ModelSpec:
        """The model's description for the CPU and Triton kernels. Raises `Unsupported` if it has none."""
        return self.gguf_spec or read_spec(self.config, self.tensors, trust_remote_code)

    def digest(self) -> bytes:
        return digest_shards(self.stored) if self.gguf_spec else digest(self.stored)


def open_checkpoint(path: Path, report: Report = lambda news: None) -> Checkpoint:
    """Open a safetensors folder or a GGUF file, without loading the weights. Raises `CannotServe`."""
    if path.is_file():
        gguf = read_gguf(path)
        return Checkpoint(path, gguf.tensors, gguf.tensors, {}, gguf.spec)
    stored = list_tensors(path)
    config, tensors = _plain_text_model(quantized.with_method(read_config(path), path), stored, report)
    return Checkpoint(path, stored, tensors, config)


def refuse_config(config: Config, trust_remote_code: bool) -> None:
    """Raises `CannotServe` if config.json alone shows that no back end will serve the model."""
    refusals.refuse_unheeded(wrappers.text_config(config))
    method = quantized.read_method(config)
    if method or not quantized.stated(config):
        config = quantized.without_method(wrappers.text_config(config))
    if quantized.stated(config) or str(config.get("model_type")) not in FAMILIES:
        refusals.ask_transformers(config, trust_remote_code)


def _plain_text_model(config: Config, stored: dict[str, StoredTensor], report: Report) -> tuple[Config, Tensors]:
    """Unwrap a multimodal model and dequantize its weights. Unknown quantizations are left for transformers."""
    text, named = wrappers.unwrap(config, stored)
    refusals.refuse_unheeded(text)
    tensors: Tensors = named
    if quantized.stated(config):
        method = quantized.read_method(config)
        if not method or not (widened := widening.widen(method, named, text, report)):
            return config, stored
        text, tensors = quantized.without_method(text), widened
    return wrappers.with_rows_for_every_token(text, experts.as_the_family_stores_them(text, tensors))


def main() -> None:
    parser = argparse.ArgumentParser(description="Print why a model cannot be served and exit with 1, or exit with 0.")
    parser.add_argument("config", type=Path, help="the model's config.json")
    parser.add_argument("--trust-remote-code", action="store_true")
    arguments = parser.parse_args()
    try:
        config = json.loads(arguments.config.read_bytes())
    except (OSError, ValueError) as error:
        parser.error(f"{arguments.config} cannot be read as JSON: {error}")
    if not isinstance(config, dict):
        parser.error(f"{arguments.config} does not hold a JSON object")
    try:
        # Only the refusal may go to stdout.
        with redirect_stdout(sys.stderr):
            refuse_config(config, arguments.trust_remote_code)
    except CannotServe as refusal:
        sys.stdout.write(f"{refusal}\n")
        sys.exit(1)


if __name__ == "__main__":
    main()
