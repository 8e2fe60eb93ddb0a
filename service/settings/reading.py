"""The settings in effect: a flag wins over its variable, and the variable over the config file."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from service.errors import CannotStart
from service.settings import names, vllm
from service.settings.table import DEFAULT_PORT, PREFIX, SETTINGS, Settings, variable_of

if TYPE_CHECKING:
    from service.settings.config_file import ConfigFile


def read_settings(
    flags: argparse.Namespace,
    environment: Mapping[str, str],
    *,
    flags_only: Collection[str] = (),
    defaults: Mapping[str, Any] | None = None,
    warn: Callable[[str], None] = lambda warning: None,
) -> Settings:
    """`flags` are from a parser that `add_flags` set up. Raises `CannotStart`.

    The settings in `flags_only` are not taken from variables or the file. A list is never merged from two sources.
    `defaults` take the place of the table's own.
    """
    config = _read_config(flags, environment)
    values = dict(defaults or {})
    for name, setting in SETTINGS.items():
        value = getattr(flags, name)
        if value is None and name not in flags_only:
            value = _read_variable(variable_of(setting), setting.metadata["read"], environment)
            if value is None and config:
                value = config.take(name)
        if value is not None:
            values[name] = tuple(value) if isinstance(value, list) else value
    if len(flags.served_model_name or ()) > 1 and "model" not in values:
        raise CannotStart("--served-model-name takes every word up to the next flag: put the model's name before it")
    settings = Settings(**values)
    is_vllms = any(map(names.is_vllms, [*flags.spellings, *(config.spellings if config else ())]))
    _check_port(settings, "http_port" in values, is_vllms, warn)
    return settings


def _read_config(flags: argparse.Namespace, environment: Mapping[str, str]) -> ConfigFile | None:
    if not (path := flags.config or _read_variable(f"{PREFIX}CONFIG", Path, environment)):
        return None
    from service.settings.config_file import read_config

    return read_config(path.expanduser())


def _read_variable(name: str, read: Callable[[str], Any], environment: Mapping[str, str]) -> Any:
    text = environment.get(name, "")
    # Kubernetes sets STOPLINE_PORT=tcp://... in every pod that can see a Service named stopline.
    if not text.strip() or text.startswith("tcp://"):
        return None
    try:
        return read(text)
    except argparse.ArgumentTypeError as error:
        raise CannotStart(f"{name}: {error}") from None


def _check_port(settings: Settings, has_http_port: bool, is_vllms: bool, warn: Callable[[str], None]) -> None:
    """Refuse a --port that is meant for HTTP, as vLLM's is. Where it may be meant for gRPC, only warn."""
    port = settings.port
    if port and port == settings.http_port:
        if has_http_port:
            raise CannotStart(f"--port and --http-port are both {port}: give gRPC another --port, or move HTTP")
        raise CannotStart(f"--port {port}: {vllm.PORT_ADVICE}, or just drop --port, since HTTP is on {port} by default")
    if has_http_port or port in (0, DEFAULT_PORT):
        return
    if is_vllms:
        raise CannotStart(f"--port {port}: {vllm.PORT_ADVICE}. If you do mean gRPC, give --http-port as well")
    warn(f"--port {port} is the gRPC port, and HTTP stays on {settings.http_port}: to move HTTP, use --http-port")
