"""How long a new user waits: from `make run` in a fresh clone to the answer of the README's first example.

    python -m bench.first_answer [--download]

The caches of pip, uv and the compiled kernels start empty. The model's does too with --download.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

from scripts.run import EXAMPLE
from tests.ecosystem.programs import ROOT, run
from tests.running import eventually, started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--download", action="store_true", help="also fetch the model")
    download = parser.parse_args().download
    with tempfile.TemporaryDirectory() as scratch:
        clone, cache = Path(scratch, "clone"), Path(scratch, "cache")
        run("git", "clone", ROOT, clone)
        models = cache / "huggingface" if download else os.environ.get("HF_HOME", Path.home() / ".cache/huggingface")
        variables = {"XDG_CACHE_HOME": str(cache), "HF_HOME": str(models), "PYTHONPATH": ""}
        began = time.monotonic()
        with started(["make", "-C", clone, "run", "ARGS=--port 0 --http-port 0"], variables, wait=False) as server:
            for stage, line in [("installed", "In another terminal"), ("fetched", "loading weights")]:
                eventually(lambda line=line: line in server.log or server.process.poll() is not None, stage)
                print(f"{time.monotonic() - began:5.1f} s  {stage}", flush=True)
            server.wait_until_ready()
            print(f"{time.monotonic() - began:5.1f} s  ready", flush=True)
            command = f".venv/bin/{EXAMPLE} --server {server.address}"
            answer = subprocess.run(command, shell=True, cwd=clone, env=os.environ | variables, capture_output=True)
            print(f"{time.monotonic() - began:5.1f} s  answered {answer.stdout.decode()!r}")
            answer.check_returncode()
            eventually((clone / ".venv/.server-installed").exists, "torch")
            size = run("du", "-sh", clone / ".venv").split()[0]
            print(f"{time.monotonic() - began:5.1f} s  torch is installed too, and .venv takes {size}")


if __name__ == "__main__":
    main()
