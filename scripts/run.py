"""What `make run` runs: `stopline serve` with the given flags, and with settings that suit a first try."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from service.errors import CannotStart
from service.network.ports import address
from service.settings import DEFAULT_PORT, Settings, add_flags, read_settings

# SmolLM2's model cards sample with these, but their generation configs do not say so. At the resulting temperature of
# 1, models this small mostly write nonsense.
SMOLLM2 = re.compile(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", re.IGNORECASE)
SMOLLM2_CARD = "temperature=0.2,top_p=0.9"
EXAMPLE = r'stopline generate "List the planets in order" --stop "\n4."'


def main(flags: list[str]) -> None:
    try:
        settings = first_try_settings(flags, os.environ)
    except CannotStart as error:
        print(f"stopline serve: error: {error}", file=sys.stderr)
        sys.exit(2)
    stopline = Path(sys.executable).with_name("stopline")
    activate = shlex.quote(str(stopline.with_name("activate")))
    print(f"In another terminal:  source {activate} && {example(settings)}", flush=True)
    os.execv(stopline, [str(stopline), "serve", *first_try_flags(settings), *flags])


def first_try_settings(flags: list[str], environment: Mapping[str, str]) -> Settings:
    """HTTP is strict unless a flag, a variable or the config file says otherwise. Raises `CannotStart`."""
    add_flags(parser := argparse.ArgumentParser("stopline serve", allow_abbrev=False))
    return read_settings(parser.parse_args(flags), environment, defaults={"strict_http": True})


def first_try_flags(settings: Settings) -> list[str]:
    """The card's sampling is for its own model, so another model, a fine-tune or the user's own defaults go without."""
    is_smollm2 = SMOLLM2.fullmatch(settings.model) and not settings.adapter
    card = ["--sampling-defaults", SMOLLM2_CARD] if is_smollm2 and not settings.sampling_defaults else []
    return ["--strict-http", *card] if settings.strict_http else card


def example(settings: Settings) -> str:
    """A command that reaches this server. Words in capitals stand for what only the user knows."""
    host = "127.0.0.1" if settings.host in ("", "0.0.0.0", "::") else settings.host
    words = ["STOPLINE_TOKEN=TOKEN"] * bool(settings.token_file) + [EXAMPLE]
    if (host, settings.port) != ("127.0.0.1", DEFAULT_PORT):
        where = address(host, settings.port)
        words += ["--server", shlex.quote(where if settings.port else where.removesuffix("0") + "PORT")]
    words += ["--tls-ca CA_FILE"] * bool(settings.tls_cert)
    words += ["--tls-cert CERT_FILE --tls-key KEY_FILE"] * bool(settings.tls_client_ca)
    return " ".join(words)


if __name__ == "__main__":
    main(sys.argv[1:])
