"""Times streams at the client, and builds the requests that the benchmarks share."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from stopline.v1 import generation_pb2 as pb


@dataclass
class Timed:
    began: float
    # When each message with tokens arrived.
    arrivals: list
    tokens: int

    @property
    def first_token(self):
        return self.arrivals[0] - self.began

    @property
    def gaps(self):
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


def timed(stub, start):
    began, arrivals, tokens = time.perf_counter(), [], 0
    for reply in stub.Generate(iter([pb.GenerateRequest(start=start)])):
        if count := len(reply.delta.token_ids):
            arrivals.append(time.perf_counter())
            tokens += count
    return Timed(began, arrivals, tokens)


def together(ask, requests):
    """Output tokens a second, prefill included, and each stream's times."""
    began = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as pool:
        streams = list(pool.map(ask, requests))
    return sum(stream.tokens for stream in streams) / (time.perf_counter() - began), streams


def fixed_length(prompt, tokens, **sampling):
    stopping = {"max_tokens": tokens, "ignore_eos": True}
    return pb.Start(tokens={"ids": prompt}, sampling={"temperature": 0} | sampling, stopping=stopping)


def chat(content, **fields):
    return pb.Start(chat={"messages": [{"role": "user", "content": content}]}, sampling={"temperature": 0}, **fields)


def fresh_prompt(length):
    """Random, so that no cache has seen it."""
    return random.choices(range(300, 30_000), k=length)


def milliseconds(values, percentile):
    return float(np.percentile(values, percentile)) * 1000


def megabytes(processes):
    return sum(process.memory_full_info().pss for process in processes) / 1e6
