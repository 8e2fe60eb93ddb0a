"""Stream the same requests through stopline and through llama-server, in turn."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from bench.limit import measure_limit
from bench.peer import llama_server
from bench.timing import fixed_length, fresh_prompt, megabytes, milliseconds, timed, together
from service.model.download import find_model
from tests.running import SMOL, serving

SHORT, LONG, OUTPUT = 128, 2048, 128
NAMES = ("stopline", "llama-server")


def race(title, racers, streams, prompt, rounds, limit, **sampling):
    """Returns each racer's median rate, and the machine's limit."""
    results = []
    for _ in range(rounds):
        requests = [fixed_length(fresh_prompt(prompt), OUTPUT, **sampling) for _ in range(streams)]
        results.append([together(ask, requests) for ask in racers])
    most, rates = limit.tokens_a_second(streams, prompt, OUTPUT), []
    print(f"{title}, {streams} at once: {statistics.median(ours[0] / theirs[0] for ours, theirs in results):.2f}x")
    for name, runs in zip(NAMES, zip(*results, strict=True), strict=True):
        timings = [stream for _, run in runs for stream in run]
        assert {stream.tokens for stream in timings} == {OUTPUT}, f"{name} did not give {OUTPUT} tokens a request"
        first, gaps = [stream.first_token for stream in timings], [gap for stream in timings for gap in stream.gaps]
        rates.append(statistics.median(rate for rate, _ in runs))
        print(
            f"  {name:13}{rates[-1]:6.1f} tokens/s, {rates[-1] / most:4.0%} of the limit;"
            f" first token p50 {milliseconds(first, 50):5.0f} p99 {milliseconds(first, 99):5.0f} ms;"
            f" between tokens p50 {milliseconds(gaps, 50):5.1f} p99 {milliseconds(gaps, 99):5.1f} ms",
            flush=True,
        )
    return (*rates, most)


def interference(racers, rounds):
    """Four streams of 64 tokens, and a long prompt that arrives while they decode."""
    print(f"4 streams while a prompt of {LONG} tokens arrives")
    for name, ask in zip(NAMES, racers, strict=True):
        gaps = []
        for _ in range(rounds):
            with ThreadPoolExecutor(4) as pool:
                streams = [pool.submit(ask, fixed_length(fresh_prompt(8), 64)) for _ in range(4)]
                time.sleep(0.3)
                ask(fixed_length(fresh_prompt(LONG), 1))
            gaps += [gap for stream in streams for gap in stream.result().gaps]
        print(f"  {name:13}between tokens p99 {milliseconds(gaps, 99):5.0f} ms, longest {max(gaps) * 1000:5.0f} ms")


def draw(path, model, rows):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    colours = {"stopline": "#0b6bcb", "llama-server": "#e08a1e", "the machine's limit": "#c9ced6"}
    for index, (name, colour) in enumerate(colours.items()):
        places = [place + (index - 1) * 0.27 for place in range(len(rows))]
        axes.bar_label(
            axes.bar(places, [row[index] for row in rows.values()], 0.25, label=name, color=colour), fmt="%.0f"
        )
    axes.set_xticks(range(len(rows)), [f"{streams} stream{'s' * (streams > 1)}" for streams in rows])
    axes.set(ylabel="output tokens a second", title=f"{Path(model).name}, {SHORT} tokens in and {OUTPUT} out")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.1)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", type=Path, help="a llama-server that was built for this CPU")
    parser.add_argument("--gguf", type=Path, help="the model as F16 GGUF (default: model-f16.gguf beside the program)")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--headline-only", action="store_true", help="leave out sampling and long prompts")
    parser.add_argument("--chart", type=Path, help="where to save a chart")
    flags = parser.parse_args()
    gguf = flags.gguf or flags.llama_server.with_name("model-f16.gguf")
    for path in (flags.llama_server, gguf):
        if not path.is_file():
            parser.error(f"{path} is missing")
    limit = measure_limit(find_model(flags.model, None, False))
    print(f"the machine: {limit.bytes_a_second / 1e9:.1f} GB/s, {limit.operations_a_second / 1e9:.0f} GFLOP/s")
    with serving(flags.model):
        pass  # The next start is a second one.
    began = time.perf_counter()
    with serving(flags.model, "--speculation", "off") as server:
        print(f"stopline is ready in {time.perf_counter() - began:.1f} s")
        ours = partial(timed, server.stub)
        with llama_server(flags.llama_server, gguf, 16, 512, "off") as peer:
            racers = (ours, peer.timed)
            for ask in racers:
                ask(fixed_length(fresh_prompt(SHORT), 16))
            rows = {streams: race("greedy", racers, streams, SHORT, flags.rounds, limit) for streams in (1, 4, 16)}
            for streams in () if flags.headline_only else (1, 4):
                race("top-p 0.9", racers, streams, SHORT, flags.rounds, limit, temperature=0.8, top_p=0.9)
            cache = server.log.partition("KV cache of ")[2].partition("\n")[0]
            own, theirs = megabytes(server.processes()), megabytes([peer.process])
            print(f"memory (PSS): stopline {own:.0f} MB, llama-server {theirs:.0f} MB")
            print(f"  the weights are {limit.weight_bytes / 1e6:.0f} MB; stopline's KV cache is {cache}")
        # Which of the peer's two attentions is faster depends on the length.
        for flash_attention in () if flags.headline_only else ("off", "on"):
            with llama_server(flags.llama_server, gguf, 5, LONG + 256, flash_attention) as peer:
                racers = (ours, peer.timed)
                race(f"{LONG} tokens in, peer with -fa {flash_attention}", racers, 1, LONG, min(flags.rounds, 2), limit)
                interference(racers, 1)
    if flags.chart:
        draw(flags.chart, flags.model, rows)


if __name__ == "__main__":
    main()
