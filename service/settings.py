"""The server's settings. Each is a flag of `stopline serve`, and an environment variable of the same name."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from service.errors import CannotStart

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_PORT = 50051
PREFIX = "STOPLINE_"
_ORIGIN = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>[a-z0-9_.-]+|\[[0-9a-f:]+\])(:(?P<port>[1-9][0-9]{0,4}))?/?"
)


def whole_number(least: int, most: int = 2**32 - 1) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.strip().isascii() and text.strip().isdigit() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return read


def seconds(text: str, above_zero: bool = False) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf or (above_zero and not value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds{' above 0' if above_zero else ''}")
    return value


def some_seconds(text: str) -> float:
    return seconds(text, above_zero=True)


def _switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return word in ("1", "true", "yes", "on")


def _one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.strip() not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text.strip()

    return read


def _any_case(*choices: str) -> Callable[[str], str]:
    return lambda text: _one_of(*choices)(text.lower())


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]{0,2}))?", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not one of auto, cpu, cuda, or a GPU's index like cuda:1")
    return text.strip()


def _path(text: str) -> Path:
    if not text.strip():
        raise argparse.ArgumentTypeError("the file's name is empty")
    return Path(text).expanduser()


def adapter_name(text: str) -> str:
    """An unset shell variable must not get the base served in place of its fine-tune."""
    if not text.strip():
        raise argparse.ArgumentTypeError("the name is empty: give a folder or a hub name, or drop the flag")
    return text


def _url(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/]+/?", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not like http://collector:4317")
    return text.strip()


def _words(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(",") if word.strip())


def _origins(text: str) -> tuple[str, ...]:
    return tuple(map(_origin, _words(text)))


def _origin(word: str) -> str:
    """As a browser spells it: in lower case, and with no port that is its scheme's default."""
    if word == "*":
        return word
    found = _ORIGIN.fullmatch(word.lower())
    if not found or int(found["port"] or 0) > 65535:
        way_out = "give an exact scheme, host and port, like https://app.example or http://localhost:3000, or * for any"
        raise argparse.ArgumentTypeError(f"{word!r} is not an origin: {way_out}")
    is_default = found["port"] in (None, {"http": "80", "https": "443"}.get(found["scheme"]))
    return f"{found['scheme']}://{found['host']}" + ("" if is_default else f":{found['port']}")


def _sampling(text: str) -> tuple[tuple[str, float], ...]:
    # Imported here because it is slow, and --help does not need it.
    from engine.interface import Sampling

    hints = get_type_hints(Sampling, include_extras=True)
    known = {name: get_args(hint) for name, hint in hints.items() if get_origin(hint) is Annotated}
    options: dict[str, float] = {}
    for word in _words(text) or [text]:
        spelled, equals, number = (part.strip() for part in word.partition("="))
        if not equals:
            raise argparse.ArgumentTypeError(f"{word!r} is not like temperature=0.2,top_p=0.9")
        if (name := spelled.replace("-", "_")) not in known:
            raise argparse.ArgumentTypeError(f"{spelled!r} is not one of {', '.join(known)}")
        if name in options:
            raise argparse.ArgumentTypeError(f"{name} is given twice: keep one")
        kind, (least, most) = known[name]
        try:
            # vLLM and model cards switch top_k off with -1.
            options[name] = 0 if (name, number) == ("top_k", "-1") else kind(number)
        except ValueError:
            options[name] = math.nan
        if not least <= options[name] <= most:
            what = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"{name} is {number!r} but must be {what} from {least} to {most:.10g}")
    return tuple(options.items())


def _setting(default: Any, read: Callable[[str], Any], metavar: str, help: str) -> Any:
    return field(default=default, metadata={"read": read, "metavar": metavar, "help": help})


_port, _count = whole_number(0, 65535), whole_number(1)


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str = _setting(DEFAULT_MODEL, str, "NAME", "a hub name, NAME:Q4_K_M, a folder, a GGUF file or a LoRA")
    model_aliases: tuple[str, ...] = _setting((), _words, "LIST", "more names that an HTTP request's model may have")
    revision: str | None = _setting(None, str, "REV", "the hub model's branch, tag or commit")
    adapter: str | None = _setting(None, adapter_name, "NAME", "a PEFT LoRA folder or hub name, to merge and serve")
    trust_remote_code: bool = _setting(False, _switch, "", "run Python code that comes with the model")
    chat_template: str | None = _setting(None, str, "FILE|TEXT", "a Jinja chat template, in place of the model's own")
    tool_syntax: str | None = _setting(None, str, "NAME", "how the model writes a tool call (default: its template's)")
    host: str = _setting("127.0.0.1", str, "ADDRESS", "where to listen; 0.0.0.0 or :: for all interfaces")
    port: int = _setting(DEFAULT_PORT, _port, "PORT", "the gRPC port; 0 takes a free one")
    http_port: int = _setting(8000, _port, "PORT", "the HTTP port; 0 takes a free one")
    probe_port: int | None = _setting(
        None, whole_number(1, 65535), "PORT", "a port for probes and metrics, never with TLS"
    )

    backend: str = _setting(
        "auto", _one_of("auto", "kernels", "triton", "torch"), "auto|kernels|triton|torch", "auto: the fastest that can"
    )
    device: str = _setting("auto", _device, "auto|cpu|cuda", "or cuda:N for one GPU of several; auto: a GPU if any")
    dtype: str = _setting(
        "auto",
        _one_of("auto", "bfloat16", "float16", "float32"),
        "auto|bfloat16|float16|float32",
        "the type that the model computes in; auto: float32 on a CPU",
    )
    tensor_parallel: int = _setting(1, whole_number(1, 1024), "N", "split the model between N GPUs or processes")
    quantize: str | None = _setting(
        None, _any_case("q8_0", "q4_0"), "q8_0|q4_0", "quantize the weights as they load, for the CPU kernels"
    )
    kv_cache_dtype: str = _setting(
        "auto",
        _one_of("auto", "float16", "float32"),
        "auto|float16|float32",
        "the KV cache's type on a CPU; auto: float16 with quantized weights",
    )
    threads: int | None = _setting(None, whole_number(1, 1024), "N", "CPU threads (default: the usable cores)")
    max_context: int | None = _setting(
        None, whole_number(2), "TOKENS", "prompt and output together (default: the model's)"
    )
    max_tokens: int | None = _setting(None, _count, "TOKENS", "the cap on a request's budget (default: the context)")
    kv_cache_tokens: int | None = _setting(
        None, whole_number(2), "TOKENS", "default: 16384 on a CPU, free memory on a GPU, and at least one context"
    )
    step_tokens: int | None = _setting(
        None, _count, "TOKENS", "tokens in one step (default: up to 256, or 2048 on a GPU)"
    )
    max_running: int = _setting(256, _count, "N", "requests in one batch")
    prefix_caching: bool = _setting(True, _switch, "", "reuse the KV cache of a prompt's start (default: on)")
    speculation: str = _setting(
        "auto",
        _one_of("auto", "on", "off"),
        "auto|on|off",
        "draft tokens from the text so far; auto: on the CPU kernels",
    )
    run_ahead: str = _setting(
        "auto", _one_of("auto", "on", "off"), "auto|on|off", "start a step before the last is judged; auto: on a GPU"
    )

    sampling_defaults: tuple[tuple[str, float], ...] = _setting(
        (), _sampling, "LIST", "like temperature=0.2,top_p=0.9: wins over the model's defaults, and loses to a request"
    )
    add_end_tokens: tuple[str, ...] = _setting((), _words, "LIST", "more end tokens: ids or spellings, with commas")
    remove_end_tokens: tuple[str, ...] = _setting((), _words, "LIST", "tokens that are not to be end tokens")
    fail_on_truncation: bool = _setting(False, _switch, "", "the default for stopping.fail_on_truncation")
    strict_http: bool = _setting(
        False, _switch, "", "keep cut output from passing with clients that skip finish_reason"
    )
    strict_tools: bool = _setting(False, _switch, "", "the default for tools.enforce: hold every call to its schema")

    max_requests: int = _setting(2048, _count, "N", "calls that may be open at once")
    max_waiting_tokens: int = _setting(32_768, _count, "TOKENS", "prompt tokens that may wait for their first token")
    max_wait: float | None = _setting(
        None, some_seconds, "SECONDS", "refuse a call whose first token is expected to take longer"
    )
    request_memory: int | None = _setting(
        None, _count, "MB", "what requests may hold (default: 1024, and 1 for each 1024 tokens of KV cache)"
    )
    idle_timeout: float = _setting(
        30, some_seconds, "SECONDS", "the wait for a request, also on a kept HTTP connection"
    )
    stall_timeout: float = _setting(120, some_seconds, "SECONDS", "how long a stream may go unread")
    max_connection_age: float | None = _setting(None, some_seconds, "SECONDS", "ask clients to reconnect after this")
    step_timeout: float = _setting(120, some_seconds, "SECONDS", "a step that takes longer ends the server")
    drain_delay: float = _setting(2, seconds, "SECONDS", "after SIGTERM, how long new calls are still taken")
    drain_grace: float = _setting(20, seconds, "SECONDS", "and then, how long running calls may go on")

    tls_cert: Path | None = _setting(None, _path, "FILE", "a PEM certificate chain, for both the gRPC and HTTP ports")
    tls_key: Path | None = _setting(None, _path, "FILE", "its private key")
    tls_client_ca: Path | None = _setting(None, _path, "FILE", "require client certificates that these have signed")
    token_file: Path | None = _setting(None, _path, "FILE", "require a bearer token from these lines of `name token`")
    cors_origins: tuple[str, ...] = _setting((), _origins, "LIST", "web pages' origins that may call over HTTP, or *")

    log_format: str = _setting("text", _one_of("text", "json"), "text|json", "the form of the log on standard error")
    log_level: str = _setting(
        "info", _one_of("debug", "info", "warning"), "debug|info|warning", "info has a line a call"
    )
    log_prompts: bool = _setting(False, _switch, "", "put prompts in the log, the request log and spans")
    request_log: Path | None = _setting(None, _path, "FILE", "append a line of JSON for each finished request")
    otlp_endpoint: str | None = _setting(None, _url, "URL", "send a span for each call here, over OTLP/gRPC")


def flag_of(setting: Field[Any]) -> str:
    return "--" + setting.name.replace("_", "-")


def variable_of(setting: Field[Any]) -> str:
    return PREFIX + setting.name.upper()


def add_flags(parser: argparse.ArgumentParser) -> None:
    for setting in fields(Settings):
        read, help = setting.metadata["read"], setting.metadata["help"]
        if read is _switch:
            parser.add_argument(flag_of(setting), action=argparse.BooleanOptionalAction, help=help)
            continue
        shown = "" if setting.default in (None, (), MISSING) else f" (default: {setting.default})"
        action = "extend" if read in (_words, _origins, _sampling) else "store"
        parser.add_argument(
            flag_of(setting), type=read, action=action, metavar=setting.metadata["metavar"], help=help + shown
        )


def read_settings(flags: argparse.Namespace, environment: Mapping[str, str]) -> Settings:
    """A flag wins over its variable."""
    values: dict[str, Any] = {}
    for setting in fields(Settings):
        value, text = getattr(flags, setting.name), environment.get(variable_of(setting), "")
        # Kubernetes sets STOPLINE_PORT=tcp://... in every pod that can see a Service named stopline.
        if value is None and text.strip() and not text.startswith("tcp://"):
            try:
                value = setting.metadata["read"](text)
            except argparse.ArgumentTypeError as error:
                raise CannotStart(f"{variable_of(setting)}: {error}") from None
        if value is not None:
            values[setting.name] = tuple(value) if isinstance(value, list) else value
    return Settings(**values)
