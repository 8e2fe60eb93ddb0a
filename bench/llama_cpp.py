"""Finds a llama.cpp build's programs, and makes the GGUF files that are kept beside it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.ecosystem.smol import published_smol

BUILT_BY_MAKE = Path(".tools/llama.cpp/llama-server")
CONVERTER = "convert_hf_to_gguf.py"


def parse_with_server_flags(parser):
    """The options that every comparison with llama.cpp has. Words after `--` are flags for `stopline serve`."""
    parser.epilog = "Flags after -- go to `stopline serve`."
    about = "a llama-server that was built for this CPU (default: %(default)s, which `make bench-tools` builds)"
    parser.add_argument("llama_server", nargs="?", type=Path, default=BUILT_BY_MAKE, help=about)
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:split])
    if not options.llama_server.is_file():
        parser.error(f"{options.llama_server} is missing: run `make bench-tools`, or name another llama-server")
    options.server_flags = words[split + 1 :]
    return options


def unwind_on_sigterm():
    """Run clean-up on SIGTERM. Otherwise `timeout` would leave a server running, which slows later timings."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def run(*command, env=None):
    """A program's output and its log. If it fails, so does the benchmark."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", env=env)
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\n{Path(command[0]).name} ended with status {done.returncode}")
    return done.stdout, done.stderr


class LlamaCpp:
    def __init__(self, server):
        self.server = server.absolute()
        beside = self.server.parent
        self._home = beside.parents[1] if beside.parts[-2:] == ("build", "bin") else beside

    def program(self, name):
        path = self.server.resolve().with_name(name)
        if not path.is_file():
            sys.exit(f"{path} is missing: build llama.cpp's target {name}")
        return path

    def smol(self, size, kind):
        """SmolLM2 in one of llama.cpp's types, made by llama.cpp's own tools unless it is there already."""
        path = self._home / f"SmolLM2-{size}-Instruct-{kind}.gguf"
        if not path.is_file():
            print(f"making {path}", flush=True)
            # An interrupted run must not leave half a file under the final name.
            unfinished = path.with_suffix(".part")
            if kind == "F16":
                self._convert(size, unfinished)
            else:
                run(self.program("llama-quantize"), self.smol(size, "F16"), unfinished, kind)
            unfinished.rename(path)
        return path

    def _convert(self, size, path):
        found = [*self._home.glob(CONVERTER), *self._home.glob(f"*/vendor/llama.cpp/{CONVERTER}")]
        if not found:
            sys.exit(f"{self._home} has no {CONVERTER}: put {path.stem}.gguf there, or run `make bench` by itself")
        # The converter imports sentencepiece, which is installed beside it.
        env = os.environ | {"PYTHONPATH": str(self._home / "python")}
        run(sys.executable, found[0], published_smol(size), "--outtype", "f16", "--outfile", path, env=env)
