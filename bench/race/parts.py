"""The parts of the benchmark, for one model. Each yields its results as they come."""

import contextlib
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.race.llama_server import llama_server
from bench.race.machine import limit_for
from bench.race.memory import touched_cache, watch_start
from bench.race.openvino_peer import SETTINGS, openvino
from bench.race.rounds import Stopline, fresh_requests, interrupt, race
from bench.timing import megabytes
from tests.running import serving

# In the order that they run. Memory comes before the long prompts, which fill the KV cache.
PARTS = ("table", "memory", "sampling", "long", "interference", "openvino")


@dataclass
class Row:
    title: str
    # The model that stopline serves, and the file that the peers serve.
    model: Path
    gguf: Path


def run_parts(row, options, rates):
    flags = ("--speculation", "off", *options.server_flags)
    if "memory" in options.parts:
        with serving(row.model, *flags):
            pass  # The next start is a second one.
    limit, began = limit_for(row.gguf, rates), time.perf_counter()
    with serving(row.model, *flags, wait=False) as server:
        parts = Parts(row, options, limit, server, watch_start(server, began))
        for part in options.parts:
            for result in getattr(parts, part)():
                yield {"part": part, "row": row.title} | result


class Parts:
    def __init__(self, row, options, limit, server, start):
        self._row, self._options, self._limit = row, options, limit
        self._server, self._ours, self._start = server, Stopline(server), start

    def table(self):
        for streams in self._options.streams:
            yield self._against_llama_server(streams, self._options.prompt_tokens, self._options.rounds)

    def sampling(self):
        prompt, rounds = self._options.prompt_tokens, self._options.rounds
        for streams in self._options.streams:
            yield self._against_llama_server(streams, prompt, rounds, temperature=0.8, top_p=0.9)

    def long(self):
        yield self._against_llama_server(1, self._options.long_tokens, self._options.rounds)

    def interference(self):
        prompt, trials = self._options.long_tokens, {}
        for attention in self._options.attention:
            with self._llama_server(5, prompt, attention) as peer:
                trials[peer.setting] = interrupt(peer, prompt)
        setting = min(trials, key=trials.get)
        yield {"prompt": prompt, "setting": setting, "ours": interrupt(self._ours, prompt), "theirs": trials[setting]}

    def memory(self):
        streams, prompt = max(self._options.streams), self._options.prompt_tokens
        requests = fresh_requests(streams, prompt, self._options.output_tokens)
        if "table" not in self._options.parts:
            self._ours.run(requests)
        # No peer is running, so none shares the file's pages or a library's.
        held = {"after_mb": megabytes(self._server.processes()), "cache_mb": touched_cache(self._server)}
        # llama-server zeroes its whole KV cache at start-up, so one short answer shows all the memory that it holds.
        with self._llama_server(streams, prompt, self._options.attention[0]) as peer:
            peer.run(fresh_requests(1, prompt, 2))
            held["peer_mb"] = megabytes([peer.process])
        files = [self._row.model] if self._row.model.is_file() else self._row.model.glob("*.safetensors")
        yield self._start | held | {"file_mb": sum(file.stat().st_size for file in files) / 1e6}

    def openvino(self):
        options = self._options
        cache_tokens = max(options.streams) * (options.prompt_tokens + options.output_tokens + 128)
        with contextlib.ExitStack() as stack:
            start = partial(openvino, options.openvino, self._row.gguf, cache_tokens)
            peers = [stack.enter_context(start(*setting)) for setting in SETTINGS]
            for streams in options.streams:
                # Warm up, because OpenVINO compiles kernels for each new shape.
                for peer in peers:
                    peer.run(fresh_requests(streams, options.prompt_tokens, 4))
                yield self._race(peers, streams, options.prompt_tokens, options.rounds)

    def _llama_server(self, slots, prompt, attention):
        slot_tokens = -(-(prompt + max(self._options.output_tokens, 64) + 1) // 256) * 256
        return llama_server(self._options.llama_server, self._row.gguf, slots, slot_tokens, attention)

    def _against_llama_server(self, streams, prompt, rounds, **sampling):
        """llama-server gets exactly one slot for each stream, since it splits a batch whose slots are not adjacent."""
        with contextlib.ExitStack() as stack:
            peers = [stack.enter_context(self._llama_server(streams, prompt, each)) for each in self._options.attention]
            return self._race(peers, streams, prompt, rounds, **sampling)

    def _race(self, peers, streams, prompt, rounds, **sampling):
        output = self._options.output_tokens
        result = {"streams": streams, "prompt": prompt, "output": output}
        # The limit is worked out from the peer's file.
        as_stored = not any(flag.startswith("--quantize") for flag in self._options.server_flags)
        result["limit"] = self._limit.tokens_a_second(streams, prompt, output) if as_stored else None
        result["reading_ms"] = self._limit.reading_seconds(streams) * 1000 if as_stored else None
        return result | race(self._ours, peers, partial(fresh_requests, streams, prompt, output, **sampling), rounds)
