"""OpenVINO GenAI, in a child process. It is a library, so its times include no transport and no detokenizing."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.timing import Timed
from engine.machine import usable_cores

# (compute type, KV cache type). None is OpenVINO's own choice, which is bf16 if the processor has it.
SETTINGS = ((None, "u8"), (None, "f16"), ("f32", "u8"))
QUESTION = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"


class OpenVino:
    name = "openvino-genai"

    def __init__(self, process, log, cache):
        self._process, self._log = process, log
        ready = self._reply()
        self.setting = f"{ready['precision']}, {cache} cache"
        print(f"{self.name} {ready['version']} with {self.setting} answers {ready['answer']!r}", flush=True)
        if "Paris" not in ready["answer"]:
            sys.exit(f"{self.name} does not know the capital of France, so it may have misread the file")

    def _reply(self):
        if line := self._process.stdout.readline():
            return json.loads(line)
        self._log.seek(0)
        sys.exit(f"{self._log.read()[-2000:]}\n{self.name} has exited")

    def run(self, requests):
        """Greedy requests only."""
        began = time.perf_counter()
        asked = [(list(start.tokens.ids), start.stopping.max_tokens) for start in requests]
        print(json.dumps(asked), file=self._process.stdin, flush=True)
        streams = [Timed(stream["began"], stream["arrivals"], len(stream["ids"])) for stream in self._reply()]
        return sum(stream.tokens for stream in streams) / (time.perf_counter() - began), streams


@contextlib.contextmanager
def openvino(python, gguf, cache_tokens, precision, cache):
    settings = {"precision": precision, "cache": cache, "cache_tokens": cache_tokens}
    settings |= {"threads": usable_cores(), "question": QUESTION}
    command = [python, "-I", Path(__file__).with_name("openvino_child.py"), gguf, json.dumps(settings)]
    env = os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stderr=log, env=env, **pipes) as process:
        try:
            yield OpenVino(process, log, cache)
        finally:
            process.kill()
