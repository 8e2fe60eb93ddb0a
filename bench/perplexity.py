"""Compare stopline's perplexity with llama-perplexity's on the same tokens. Exits with 1 if they differ by over 1%.

llama-perplexity cuts the text's tokens into chunks, and reads each with an empty cache. If the vocabulary adds a BOS
token, that replaces each chunk's first. It scores the predictions made from the second half of a chunk.
"""

import argparse
import hashlib
import json
import math
import platform
import re
import statistics
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from bench.llama_cpp import LlamaCpp, parse_with_server_flags, run, unwind_on_sigterm
from bench.timing import fixed_length
from engine.machine import usable_cores
from stopline.v1 import generation_pb2 as pb
from tests.running import serving

CHUNK, TOLERANCE = 512, 0.01


def reference_text():
    """Parts of Python's language reference, which every Python has. They change between its versions."""
    # llama-perplexity drops a final line break, and llama-tokenize does not.
    return "\n\n".join(topics[name] for name in sorted(topics))[:100_000].strip()


def cut_into_chunks(tokens, bos, count):
    """`bos` is a list of one token, or of none."""
    return [bos + tokens[start + len(bos) : start + CHUNK] for start in range(0, count * CHUNK, CHUNK)]


def scored(stub, chunk):
    """The log probabilities of the tokens that llama-perplexity scores."""
    start = fixed_length(chunk, 1)
    start.logprobs.prompt = True
    replies = stub.Generate(iter([pb.GenerateRequest(start=start)]))
    entries = [entry for reply in replies for entry in reply.delta.prompt_logprobs]
    assert [entry.token_id for entry in entries] == chunk[1:]
    # The entry at an index is the prediction made from that position.
    return [entry.logprob for entry in entries[CHUNK // 2 :]]


def their_side(build, gguf, text, count):
    """llama.cpp's chunks of tokens, and its perplexity."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        reading = ("--model", gguf, "--file", file.name, "--no-escape")
        tokenize = (build.program("llama-tokenize"), *reading, "--ids", "--no-parse-special")
        tokens, bare = (json.loads(run(*tokenize, *flags)[0]) for flags in ((), ("--no-bos",)))
        if not 2 <= count <= len(tokens) // CHUNK:
            sys.exit(
                f"--chunks is {count} but must be from 2 to {len(tokens) // CHUNK}, which is all that the text has"
            )
        sizes = ("--ctx-size", CHUNK, "--batch-size", CHUNK, "--chunks", count, "--threads", usable_cores())
        printed = "".join(run(build.program("llama-perplexity"), *reading, *sizes))
    if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", printed)):
        sys.exit(f"{printed[-2000:]}\nllama-perplexity gave no estimate")
    return cut_into_chunks(tokens, tokens[: len(tokens) - len(bare)], count), float(found[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gguf", type=Path, required=True, help="the file that llama.cpp reads")
    parser.add_argument("--model", help="what stopline serves (default: the same file)")
    parser.add_argument("--chunks", type=int, default=16, help=f"how many, of {CHUNK} tokens each (default: 16)")
    options = parse_with_server_flags(parser)
    if not options.gguf.is_file():
        parser.error(f"{options.gguf} is missing")
    unwind_on_sigterm()
    text = reference_text()
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    print(f"text: Python {platform.python_version()}'s pydoc topics, SHA-256 {digest}", flush=True)
    chunks, theirs = their_side(LlamaCpp(options.llama_server), options.gguf, text, options.chunks)
    print(f"llama.cpp {theirs:.4f} on {options.gguf}", flush=True)
    model = options.model or options.gguf
    with serving(model, *options.server_flags) as server:
        logprobs = [logprob for chunk in chunks for logprob in scored(server.stub, chunk)]
    ours = math.exp(-statistics.fmean(logprobs))
    print(f"stopline  {ours:.4f} on", model, *options.server_flags)
    print(f"difference: {ours / theirs - 1:+.3%}, over {len(logprobs):,} scored tokens of {len(chunks) * CHUNK:,}")
    return int(not abs(ours / theirs - 1) <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
