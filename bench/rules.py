"""Measure what the largest allowed stop rules cost the front end, to build 128 choices and to replay a long output.

Run it as `PYTHONMALLOC=malloc python -m bench.rules`, on Linux, so that the C library counts Python's memory too.
"""

import argparse
import gc
import inspect
import json
import pickle
import random
import string
import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from service.calls.replay import Replay, catch_up
from service.calls.weights import rule_bytes
from service.heap import allocated_bytes
from stopping import Format, Generation, Model, Reason, Reasoning, Repetition, Rules, Steer, Tool, Tools, Vocabulary
from stopping.request import compile_rules
from tests.running import SMOL

CHOICES, STEPS = 128, 10
LENGTHS = (13_000, 131_000)
RANDOM = random.Random(0)


def held_bytes():
    gc.collect()
    return allocated_bytes()


def words(count, length, letters=string.ascii_lowercase):
    return ["".join(RANDOM.choices(letters, k=length)) for _ in range(count)]


def record(count, required=True):
    names = words(count, 8)
    properties = {name: {"type": "string"} for name in names}
    return json.dumps({"properties": properties, "required": names * required, "type": "object"}, separators=",:")


def schema(value):
    return Rules(format=Format("json_schema", value if isinstance(value, str) else json.dumps(value)))


def tools(count, arguments, name=12, **options):
    return Rules(
        tools=Tools([Tool(each, record(arguments)) for each in words(count, name)], syntax="hermes", **options)
    )


def large_rules():
    ideographs = [chr(code) for code in range(0x20000, 0x2A000)]
    branches = "".join(f'r{number}: "{word}"\n' for number, word in enumerate(words(5000, 16)))
    grammar = f"start: {' | '.join(f'r{number}' for number in range(5000))}\n{branches}"
    return {
        "none": Rules(),
        "10,000 stops": Rules(stop_strings=words(10_000, 13)),
        "10,000 stops in ideographs": Rules(stop_strings=["a" + word for word in words(10_000, 12, ideographs)]),
        "4,096 stop tokens": Rules(stop_token_ids=range(9000, 13_096), min_tokens=100),
        "a wide pattern": Rules(stop_patterns=["[a-m][^;]{1000};"]),
        "a small schema": schema(record(5)),
        "1,000 required names": schema(record(1000)),
        "4,000 optional names": schema(record(4000, required=False)),
        "an enum of 20,000": schema({"enum": words(20_000, 9)}),
        "a grammar of 5,000 rules": Rules(format=Format("grammar", grammar)),
        "3 required tools": tools(3, 4, choice="required"),
        "1,024 tools": tools(1024, 47),
        "1,024 required tools": tools(1024, 47, choice="required"),
        "1,024 long names": tools(1024, 1, name=128, choice="required"),
    }


def wander(generation):
    finish = generation.advance(()).finish
    for _ in range(STEPS):
        if not finish:
            mask = np.frombuffer(generation.constraint().mask or b"\0" * 40 + b"\xff" * 40, np.uint8)
            allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little"))
            finish = generation.advance(generation.forced()[:1] or [RANDOM.choice(allowed)]).finish


def build(model, rules):
    """The CPU seconds to build the choices, the bytes held after some steps, and the server's estimate of those."""
    pickled = pickle.dumps(compile_rules(rules.stop_patterns, rules.format, rules.tools))
    # Flush the caches of what generations share, or the last case's entries would be freed during this measurement.
    for letter in "ab":
        Generation(model, Rules(format=Format("grammar", f'start: "{letter}"')), [1])
    Generation(model, tools(1, 1), [1])
    before, began = held_bytes(), time.process_time()
    compiled = pickle.loads(pickled)
    generations = [Generation(model, rules, [1], compiled=compiled) for _ in range(CHOICES)]
    seconds = time.process_time() - began
    for generation in generations:
        wander(generation)
    shared, each = rule_bytes(rules, compiled)
    return seconds, held_bytes() - before, shared + CHOICES * each


def long_outputs(encode):
    """Rules, the tokens that the output starts with, and those that it repeats."""
    prose, call = (
        encode(inspect.getsource(argparse).replace(";", ",")),
        '<tool_call>\n{"name": "f", "arguments": {"a": "',
    )
    loop = Repetition(max_period=1024, repeats=50)
    return {
        "9,000 stops, 1,000 steers": (Rules(stop_strings=words(9000, 12)), [], prose),
        "a stop that nearly matches": (Rules(stop_strings=["a" * 4000 + "<|im_start|>"]), [], encode("a")),
        "the pattern a[^;]*;": (Rules(stop_patterns=["a[^;]*;"]), [], prose),
        "repetition": (Rules(repetition=loop), [], prose),
        "a trace": (Rules(reasoning=Reasoning(open="<think>", close="</think>")), encode("<think>"), prose),
        "JSON": (schema({}), encode("["), encode('{"a":[1,2]},')),
        "one call": (Rules(tools=Tools([Tool("f")], syntax="hermes")), encode(call), encode(" the quick brown fox")),
    }


def replay(model, rules, tokens):
    """Microseconds and bytes, for each token."""
    added = words(1000 if len(rules.stop_strings) > 1 else 0, 12)
    steers = tuple((number * len(tokens) // 1000, Steer(add_stop_strings=[word])) for number, word in enumerate(added))
    generation = Generation(model, rules, [1])
    before, began = held_bytes(), time.process_time()
    catch_up(generation, Replay(tuple(tokens), 0, 0, steers, Reason.CANCELLED))
    return (time.process_time() - began) / len(tokens) * 1e6, (held_bytes() - before) / len(tokens)


def main():
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    model = Model(Vocabulary.from_tokenizer(tokenizer), frozenset({2}), context=max(LENGTHS) + 100)
    build(model, tools(1, 1, choice="required"))
    print(f"{f'{CHOICES} choices':30}{'CPU s':>8}{'MB held':>10}{'estimate':>10}")
    for name, rules in large_rules().items():
        seconds, held, estimate = build(model, rules)
        print(f"{name:30}{seconds:8.2f}{held / 1e6:10.1f}{estimate / 1e6:10.1f}", flush=True)
    print(f"\n{'Replay, µs and bytes a token':30}" + "".join(f"{length:>16}" for length in LENGTHS))
    for name, (rules, start, rest) in long_outputs(lambda text: tokenizer.encode(text).ids).items():
        tokens = start + rest * (max(LENGTHS) // len(rest) + 1)
        costs = [replay(model, rules, tokens[:length]) for length in LENGTHS]
        print(f"{name:30}" + "".join(f"{cost:10.1f}{held:6.0f}" for cost, held in costs), flush=True)


if __name__ == "__main__":
    main()
