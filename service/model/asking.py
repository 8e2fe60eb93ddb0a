"""Runs one of the engine's checks in a short-lived process, since the front end imports no model code."""

from __future__ import annotations

import os
import subprocess
import sys

from service.errors import CannotStart


def ask_engine(module: str, *words: object) -> str | None:
    """Run `python -m module`. Returns its output, or None if it crashed. Raises `CannotStart` if it refuses."""
    command = [sys.executable, "-P", "-m", module, *map(str, words)]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "utf-8"}
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, env=environment, check=False)
    said = done.stdout.decode(errors="replace").strip()
    # A traceback has the same status, but goes to stderr.
    if done.returncode == 1 and said:
        raise CannotStart(said.splitlines()[-1])
    return None if done.returncode else said
