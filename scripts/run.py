"""What `make run` runs: `stopline serve` with the given flags, and with settings that suit a first try."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import sys
from pathlib import Path

from service.errors import CannotStart
from service.settings import Settings, add_flags, read_settings

# SmolLM2's model cards sample with these, but their generation configs do not say so. At the resulting temperature of
# 1, models this small mostly write nonsense.
SMOLLM2 = re.compile(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", re.IGNORECASE)
SMOLLM2_CARD = "temperature=0.2,top_p=0.9"
EXAMPLE = r'stopline generate "List the planets in order" --stop "\n4."'


def main(flags: list[str]) -> None:
    parser = argparse.ArgumentParser("stopline serve", allow_abbrev=False)
    add_flags(parser)
    try:
        settings = read_settings(parser.parse_args(flags), os.environ)
    except CannotStart as error:
        parser.exit(2, f"stopline serve: error: {error}\n")
    stopline = Path(sys.executable).with_name("stopline")
    activate = shlex.quote(str(stopline.with_name("activate")))
    server = "" if settings.port == Settings().port else f" --server 127.0.0.1:{settings.port or 'PORT'}"
    print(f"In another terminal:  source {activate} && {EXAMPLE}{server}", flush=True)
    os.execv(stopline, [str(stopline), "serve", *first_try_flags(settings), *flags])


def first_try_flags(settings: Settings) -> list[str]:
    """The card's sampling is for its own model, so another model, a fine-tune or the user's own defaults go without."""
    is_smollm2 = SMOLLM2.fullmatch(settings.model) and not settings.adapter
    card = ["--sampling-defaults", SMOLLM2_CARD] if is_smollm2 and not settings.sampling_defaults else []
    return ["--strict-http", *card]


if __name__ == "__main__":
    main(sys.argv[1:])
