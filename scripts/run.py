"""What `make run` runs: `stopline serve` with the given flags, and with settings that suit a first try.

torch may not be installed yet. It is installed first if the model could need it, and otherwise while the server starts.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from scripts.install import has_gpu_driver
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
    if subprocess.run(["make", "--question", "--no-print-directory", "install-server"]).returncode:
        install_torch(settings)
    stopline = Path(sys.executable).with_name("stopline")
    activate = shlex.quote(str(stopline.with_name("activate")))
    print(f"In another terminal:  source {activate} && {example(settings)}", flush=True)
    os.execv(stopline, [str(stopline), "serve", *first_try_flags(settings), *flags])


def install_torch(settings: Settings) -> None:
    if has_gpu_driver() or not runs_without_torch(settings):
        if status := subprocess.run(["make", "--no-print-directory", "install-server"]).returncode:
            sys.exit(status)
        return
    log = shlex.quote(str(Path(sys.prefix, "torch-install.log")))
    print("Other models need torch, which is being installed in the background", flush=True)
    # It stays in this process group, so Ctrl-C ends it too. The next `make run` then starts it again.
    script = f"nice make install-server >{log} 2>&1 && echo torch is installed || echo torch did not install: see {log}"
    subprocess.Popen(script, shell=True, stdin=subprocess.DEVNULL)


def runs_without_torch(settings: Settings) -> bool:
    """Whether the CPU kernels are sure to run this model, on a machine with no GPU."""
    choices = ("backend", "device", "dtype", "tensor_parallel", "trust_remote_code")
    return is_smollm2(settings) and all(getattr(settings, name) == getattr(Settings(), name) for name in choices)


def is_smollm2(settings: Settings) -> bool:
    return bool(SMOLLM2.fullmatch(settings.model)) and not settings.adapter


def first_try_settings(flags: list[str], environment: Mapping[str, str]) -> Settings:
    """HTTP is strict unless a flag, a variable or the config file says otherwise. Raises `CannotStart`."""
    add_flags(parser := argparse.ArgumentParser("stopline serve", allow_abbrev=False))
    return read_settings(parser.parse_args(flags), environment, defaults={"strict_http": True})


def first_try_flags(settings: Settings) -> list[str]:
    """The card's sampling is for its own model, so another model, a fine-tune or the user's own defaults go without."""
    card = ["--sampling-defaults", SMOLLM2_CARD] if is_smollm2(settings) and not settings.sampling_defaults else []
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
