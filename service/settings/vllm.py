"""The flags of `vllm serve`: those that mean the same as one of our settings, and what to do about the others.

docs/migrating.md lists the common ones, and a test holds that page to these tables.
"""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

SHORT = {
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-dcp": "decode-context-parallel-size",
    "-ep": "enable-expert-parallel",
    "-q": "quantization",
    "-n": "nnodes",
    "-r": "node-rank",
    "-cc": "compilation-config",
    "-sc": "speculative-config",
    "-O": "optimization-level",
}
# The flags that work, each with its setting.
SAME = {
    "max-model-len": "max_context",
    "max-num-seqs": "max_running",
    "max-num-batched-tokens": "step_tokens",
    "tensor-parallel-size": "tensor_parallel",
    "enable-prefix-caching": "prefix_caching",
    "override-generation-config": "sampling_defaults",
    "allowed-origins": "cors_origins",
    "ssl-certfile": "tls_cert",
    "ssl-keyfile": "tls_key",
}
SECRET = ("api-key", "hf-token")
PORT_ADVICE = "vLLM's --port is the HTTP port, but stopline's is the gRPC port: use --http-port for HTTP"

_ADVICE = {
    "api-key": "put the key in a file, where `ps` cannot show it, and use --token-file FILE",
    "hf-token": "set the variable HF_TOKEN instead",
    "download-dir": "set the variable HF_HUB_CACHE instead",
    "gpu-memory-utilization device-memory-utilization kv-cache-memory-bytes num-gpu-blocks-override": (
        "drop it, and on a GPU the KV cache takes the free memory; or size the cache with --kv-cache-tokens N"
    ),
    "enable-auto-tool-choice": "drop it: tool calls are always on",
    "tool-call-parser tool-parser-plugin": (
        "drop it: the syntax of tool calls is found in the chat template, and --tool-syntax NAME overrides that"
    ),
    "reasoning-parser reasoning-parser-plugin enable-reasoning": (
        "drop it: the reasoning markers are found in the chat template"
    ),
    "default-chat-template-kwargs": "send chat_template_kwargs in each request, or set them in a --chat-template",
    "chat-template-content-format": "drop it: the form of a message's content follows the chat template",
    "generation-config": "drop it: the model's generation config is always read, and --sampling-defaults overrides it",
    "seed": "drop it, and send a seed in each request: the server has no seed of its own",
    "quantization": (
        "drop it: a quantized checkpoint's config names its method. To quantize at load, on a CPU, use --quantize"
    ),
    "enable-lora lora-modules max-loras max-lora-rank max-cpu-loras": (
        "a server merges one adapter at load: use --adapter PATH, and --model-aliases NAME for its name"
    ),
    "speculative-config speculative-model num-speculative-tokens spec-method spec-model spec-tokens": (
        "there are no draft models or MTP: drop it, or use --speculation on for n-gram drafts"
    ),
    "async-scheduling": "drop it, or use --run-ahead on or off: by default steps overlap on a GPU only",
    "enable-chunked-prefill": "drop it: prefill is always chunked, and --step-tokens bounds a chunk",
    "scheduling-policy": "drop it: callers get equal shares, and a request's priority always applies within its caller",
    "max-num-queued-reqs": "use --max-requests N, which refuses with 429 where vLLM gives 503",
    "max-num-queued-tokens": "use --max-waiting-tokens N, which refuses with 429 where vLLM gives 503",
    "block-size": "drop it: the KV cache's block size is not a setting",
    "swap-space cpu-offload-gb kv-offloading-size kv-transfer-config": (
        "drop it: weights and the KV cache are never offloaded or transferred, so they must fit on the device"
    ),
    "enforce-eager compilation-config optimization-level max-cudagraph-capture-size cudagraph-capture-sizes "
    "max-seq-len-to-capture attention-backend attention-config moe-backend linear-backend kernel-config model-impl "
    "mamba-backend mamba-cache-mode mamba-ssm-cache-dtype "
    "enable-flashinfer-autotune disable-cascade-attn disable-custom-all-reduce disable-hybrid-kv-cache-manager": (
        "drop it: it tunes vLLM's own kernels. Here --backend chooses the kernels"
    ),
    "guided-decoding-backend structured-outputs-config": "drop it: structured output is always on, with one back end",
    "language-model-only limit-mm-per-prompt allowed-local-media-path allowed-media-domains media-io-kwargs "
    "mm-encoder-tp-mode mm-encoder-attn-backend mm-processor-cache-gb mm-processor-cache-type mm-processor-kwargs "
    "disable-chunked-mm-input": "drop it: only a checkpoint's text model is loaded, and input is text only",
    "task runner convert": "drop it: stopline only generates text, and has no embeddings or scoring",
    "load-format config-format tokenizer-mode": (
        "drop it: the model's files are read as safetensors in Hugging Face's layout, or as GGUF"
    ),
    "tokenizer tokenizer-revision code-revision hf-config-path": (
        "drop it: the tokenizer, the config and any code come from the model's own files, at --revision"
    ),
    "hf-overrides rope-scaling rope-theta": "make the change in the config.json of a local copy, and serve that folder",
    "max-logprobs": "drop it: a request may ask for up to 20 log probabilities a token",
    "data-parallel-size data-parallel-size-local data-parallel-address data-parallel-rpc-port data-parallel-rank": (
        "drop it, and run a server for each replica, with --device cuda:N"
    ),
    "pipeline-parallel-size enable-expert-parallel decode-context-parallel-size all2all-backend": (
        "drop it: the only way to split a model is --tensor-parallel N"
    ),
    "nnodes node-rank master-addr master-port headless distributed-executor-backend": (
        "drop it: --tensor-parallel spans hosts through the variables RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
    ),
    "ssl-ca-certs ssl-cert-reqs": "use --tls-client-ca FILE, which always requires a client certificate",
    "allow-credentials allowed-methods allowed-headers": "drop it: CORS has one setting, --cors-origins",
    "otlp-traces-endpoint": "use --otlp-endpoint http://HOST:4317, which always speaks OTLP over gRPC",
    "disable-log-requests disable-uvicorn-access-log uvicorn-log-level": (
        "drop it: prompts are not logged by default, and --log-level warning drops the line for each call"
    ),
    "enable-log-requests max-log-len": "each call is logged by default, and --log-prompts adds its whole prompt",
    "disable-log-stats": "drop it: no statistics are logged",
    "enable-prompt-tokens-details": "drop it: usage always has the cached tokens",
    "shutdown-timeout": "use --drain-grace SECONDS, which starts after --drain-delay",
    # TGI's launcher.
    "model-id": "use --model NAME",
    "hostname": "use --host ADDRESS",
    "num-shard": "use --tensor-parallel N",
    "max-total-tokens": "use --max-context N",
    "max-batch-size": "use --max-running N",
    "max-batch-prefill-tokens": "use --step-tokens N",
    "max-batch-total-tokens cuda-memory-fraction": "use --kv-cache-tokens N",
    "max-concurrent-requests": "use --max-requests N",
    "lora-adapters": "a server merges one adapter at load: use --adapter PATH",
    "speculate": "use --speculation on",
    "cors-allow-origin": "use --cors-origins LIST",
}
# The flags that are refused, each with the way out.
REFUSED = {name: advice for names, advice in _ADVICE.items() for name in names.split()}


def translate(name: str, text: str) -> list[tuple[str, str]]:
    """The settings that a flag in `SAME` gives, each with its text. Raises `argparse.ArgumentTypeError`."""
    if name == "override-generation-config":
        return _generation_config(text)
    return [(SAME[name], _VALUES.get(name, str)(text))]


def _tokens(text: str) -> str:
    """In vLLM, 32k is 32,000 and 32K is 32,768."""
    if text.strip().lower() in ("auto", "-1"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens: give one, or drop it for the default")
    if not (found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([kKmM])", text.strip())):
        return text
    return str(int(Decimal(found[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[found[2]]))


def _json(text: str, kind: type, example: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON like {example}")
    return value


def _origins(text: str) -> str:
    is_json = text.lstrip().startswith("[")
    return ",".join(map(str, _json(text, list, '["https://app.example"]'))) if is_json else text


def _generation_config(text: str) -> list[tuple[str, str]]:
    config = {key: value for key, value in _json(text, dict, '{"temperature": 0.2}').items() if value is not None}
    # In vLLM this key is a cap on every request.
    cap = [("max_tokens", str(config.pop("max_new_tokens")))] if "max_new_tokens" in config else []
    options = ",".join(f"{key}={value}" for key, value in config.items())
    return [*cap, ("sampling_defaults", options)] if options else cap


_VALUES: dict[str, Callable[[str], str]] = {
    "max-model-len": _tokens,
    "max-num-batched-tokens": _tokens,
    "allowed-origins": _origins,
}
