"""Every setting, with its default, the reader of its text, and its line in `stopline serve --help`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any

from service.settings import values
from service.settings.values import adapter_name, any_case, one_of, seconds, some_seconds, switch, whole_number, words

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_PORT = 50051
PREFIX = "STOPLINE_"
# The headings of --help, each under the name of its group's first setting.
GROUPS = {
    "model": "model",
    "host": "listening",
    "backend": "hardware and speed",
    "sampling_defaults": "sampling, endings and tools",
    "max_requests": "load limits and timeouts",
    "tls_cert": "security",
    "log_format": "logs and traces",
}


def _setting(default: Any, read: Callable[[str], Any], metavar: str, help: str) -> Any:
    return field(default=default, metadata={"read": read, "metavar": metavar, "help": help})


_port, _count = whole_number(0, 65535), whole_number(1)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the operator chose. None leaves a choice to the server."""

    model: str = _setting(DEFAULT_MODEL, str, "NAME", "a hub name, NAME:Q4_K_M, a folder, a GGUF file or a LoRA")
    served_model_name: tuple[str, ...] = _setting(
        (), words, "NAME ...", "serve it under these names in place of its own; logs use the first"
    )
    model_aliases: tuple[str, ...] = _setting((), words, "LIST", "other names that HTTP requests may give as model")
    revision: str | None = _setting(None, str, "REV", "the hub model's branch, tag or commit")
    adapter: str | None = _setting(None, adapter_name, "NAME", "a PEFT LoRA folder or hub name, to merge and serve")
    trust_remote_code: bool = _setting(False, switch, "", "run Python code that comes with the model")
    chat_template: str | None = _setting(None, str, "FILE|TEXT", "a Jinja chat template, in place of the model's own")
    tool_syntax: str | None = _setting(None, str, "NAME", "how the model writes a tool call (default: its template's)")
    host: str = _setting("127.0.0.1", str, "ADDRESS", "where to listen; 0.0.0.0 or :: for all interfaces")
    port: int = _setting(DEFAULT_PORT, _port, "PORT", "the gRPC port, not the HTTP one; 0 takes a free one")
    http_port: int = _setting(8000, _port, "PORT", "the port of the OpenAI and Anthropic APIs; 0 takes a free one")
    probe_port: int | None = _setting(
        None, whole_number(1, 65535), "PORT", "a port for probes and metrics, never with TLS"
    )

    backend: str = _setting(
        "auto",
        one_of("auto", "kernels", "triton", "torch"),
        "auto|kernels|triton|torch",
        "auto: the fastest for the model",
    )
    device: str = _setting(
        "auto", values.device, "auto|cpu|cuda", "or cuda:N for one GPU of several; auto: a GPU if any"
    )
    dtype: str = _setting(
        "auto",
        values.dtype,
        "auto|bfloat16|float16|float32",
        "the type that the model computes in; auto: float32 on a CPU",
    )
    tensor_parallel: int = _setting(1, whole_number(1, 1024), "N", "split the model between N GPUs or processes")
    quantize: str | None = _setting(
        None, any_case("q8_0", "q4_0"), "q8_0|q4_0", "quantize the weights as they load, for the CPU kernels"
    )
    kv_cache_dtype: str = _setting(
        "auto",
        one_of("auto", "float16", "float32"),
        "auto|float16|float32",
        "the KV cache's type on a CPU; auto: float16 with quantized weights",
    )
    threads: int | None = _setting(None, whole_number(1, 1024), "N", "CPU threads (default: the usable cores)")
    max_context: int | None = _setting(
        None, whole_number(2), "TOKENS", "prompt and output together (default: the model's)"
    )
    max_tokens: int | None = _setting(
        None, _count, "TOKENS", "the most that a request may generate (default: the context)"
    )
    kv_cache_tokens: int | None = _setting(
        None, whole_number(2), "TOKENS", "default: 16384 on a CPU, free memory on a GPU, and at least one context"
    )
    step_tokens: int | None = _setting(
        None, _count, "TOKENS", "tokens in one step (default: up to 256, or 2048 on a GPU)"
    )
    max_running: int = _setting(256, _count, "N", "requests in one batch")
    prefix_caching: bool = _setting(True, switch, "", "reuse the KV cache of a prompt's start (default: on)")
    speculation: str = _setting(
        "auto",
        one_of("auto", "on", "off"),
        "auto|on|off",
        "n-gram speculative decoding; auto: only on the CPU kernels",
    )
    run_ahead: str = _setting(
        "auto",
        one_of("auto", "on", "off"),
        "auto|on|off",
        "start a step while the last one's stops are checked; auto: only on a GPU",
    )

    sampling_defaults: tuple[tuple[str, float], ...] = _setting(
        (),
        values.sampling,
        "LIST",
        "like temperature=0.2,top_p=0.9: wins over the model's defaults, and loses to a request",
    )
    add_end_tokens: tuple[str, ...] = _setting((), words, "LIST", "more end tokens: ids or spellings, with commas")
    remove_end_tokens: tuple[str, ...] = _setting((), words, "LIST", "tokens that are not to be end tokens")
    fail_on_truncation: bool = _setting(False, switch, "", "the default for stopping.fail_on_truncation")
    strict_http: bool = _setting(False, switch, "", "make cut output fail in HTTP clients that ignore finish_reason")
    strict_tools: bool = _setting(False, switch, "", "the default for tools.enforce: hold every call to its schema")

    max_requests: int = _setting(2048, _count, "N", "calls that may be open at once")
    max_waiting_tokens: int = _setting(32_768, _count, "TOKENS", "prompt tokens that may wait for their first token")
    max_wait: float | None = _setting(
        None, some_seconds, "SECONDS", "refuse a call whose first token is expected to take longer"
    )
    request_memory: int | None = _setting(
        None, _count, "MB", "the memory that requests may hold (default: 1024, and 1 for each 1024 tokens of KV cache)"
    )
    idle_timeout: float = _setting(
        30, some_seconds, "SECONDS", "how long a request may take to arrive, or an HTTP connection stay idle"
    )
    stall_timeout: float = _setting(120, some_seconds, "SECONDS", "how long a stream may go unread")
    max_connection_age: float | None = _setting(None, some_seconds, "SECONDS", "ask clients to reconnect after this")
    step_timeout: float = _setting(120, some_seconds, "SECONDS", "a step that takes longer ends the server")
    drain_delay: float = _setting(2, seconds, "SECONDS", "after SIGTERM, how long new calls are still taken")
    drain_grace: float = _setting(20, seconds, "SECONDS", "after --drain-delay, how long running calls may go on")

    tls_cert: Path | None = _setting(
        None, values.path, "FILE", "a PEM certificate chain, for both the gRPC and HTTP ports"
    )
    tls_key: Path | None = _setting(None, values.path, "FILE", "the certificate's private key")
    tls_client_ca: Path | None = _setting(None, values.path, "FILE", "require client certificates signed by these CAs")
    token_file: Path | None = _setting(None, values.path, "FILE", "require a bearer token; each line is `name token`")
    cors_origins: tuple[str, ...] = _setting(
        (), values.origins, "LIST", "web pages' origins that may call over HTTP, or *"
    )

    log_format: str = _setting("text", one_of("text", "json"), "text|json", "the form of the log on standard error")
    log_level: str = _setting(
        "info", any_case("debug", "info", "warning"), "debug|info|warning", "info logs one line for each call"
    )
    log_prompts: bool = _setting(False, switch, "", "put prompts in the log, the request log and spans")
    request_log: Path | None = _setting(None, values.path, "FILE", "append a line of JSON for each finished request")
    otlp_endpoint: str | None = _setting(None, values.url, "URL", "send a span for each call here, over OTLP/gRPC")


def flag_of(setting: Field[Any]) -> str:
    return "--" + setting.name.replace("_", "-")


def variable_of(setting: Field[Any]) -> str:
    return PREFIX + setting.name.upper()


SETTINGS = {setting.name: setting for setting in fields(Settings)}
SWITCHES = {name for name, setting in SETTINGS.items() if setting.metadata["read"] is switch}
# Their values are tuples, and a repeated flag adds to the list.
LISTS = {name for name, setting in SETTINGS.items() if setting.default == ()}
