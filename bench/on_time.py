"""Landing on time on a real model: how many answers are well formed and on time, and how much of the time they use.

    python -m bench.on_time                  about three minutes
    python -m bench.on_time --answers 16     a quick look

Every time is the client's, from before the call to the arrival of its Finish. Each stream starts its next call as soon
as the last has ended, so other callers' prompts keep interrupting the steps.
"""

import argparse
import json
import random
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial

import grpc

from bench.formats import is_valid
from bench.options import add_server_options, serving_as_asked
from bench.schemas import SCHEMAS
from stopline.v1 import generation_pb2 as pb

SUBJECTS = (
    *("how tides work", "the history of printing", "why leaves change colour", "how vaccines work"),
    *("the causes of inflation", "how a compiler works", "the life of a star", "why the Roman Empire fell"),
)
# The client's own test, independent of the server's code. "1." in a list does not end a sentence, but a year may.
SENTENCE_END = re.compile(r"""[^\d\s][.!?]["')]*\s*\Z|\d{2}[.!?]\Z""")


@dataclass
class Case:
    start: pb.Start
    allowed: float
    schema: dict | None


@dataclass
class Outcome:
    # The share of the time allowed.
    used: float
    text: str
    schema: dict | None
    # Whether the time limit ended the answer.
    overran: bool
    tokens: int

    @cached_property
    def well_formed(self):
        """Judged after the run, since validating would hold up the threads that are timing other streams."""
        return is_valid(self.text, self.schema) if self.schema else bool(SENTENCE_END.search(self.text))


def documents(count, seconds):
    """Each case asks for a long list under one of the realistic schemas, too long for the time allowed."""
    rng, cases = random.Random(0), []
    for index in range(count):
        prompt, item = list(SCHEMAS.items())[index % len(SCHEMAS)]
        item = dict(item)
        schema = {"$defs": item.pop("$defs", {}), "type": "array", "items": item, "minItems": 12}
        cases.append(_case(rng, f"{prompt} Give a list of 12.", seconds, schema))
    return cases


def prose(count, seconds):
    rng = random.Random(0)
    prompts = (f"Explain {SUBJECTS[index % len(SUBJECTS)]}, in several long paragraphs." for index in range(count))
    return [_case(rng, prompt, seconds, None) for prompt in prompts]


def _case(rng, prompt, seconds, schema):
    """Time limits vary, or the streams would stay in lockstep and all their prompts would arrive at once."""
    start = pb.Start(
        # The number keeps the prompt out of the prefix cache.
        chat={"messages": [{"role": "user", "content": f"Request {rng.randrange(10**6)}. {prompt}"}]},
        sampling={"temperature": 0.7, "seed": rng.getrandbits(32)},
        format=schema and {"json_schema": json.dumps(schema)},
    )
    return Case(start, round(seconds * rng.uniform(0.5, 1.5), 3), schema)


def ask(stub, lands, by_deadline, case):
    start = pb.Start()
    start.CopyFrom(case.start)
    start.stopping.land_on_time = lands
    if not by_deadline:
        start.stopping.max_time_ms = round(case.allowed * 1000)
    text, began, timeout = "", time.perf_counter(), case.allowed if by_deadline else None
    try:
        for reply in stub.Generate(iter([pb.GenerateRequest(start=start)]), timeout=timeout):
            text, finish, took = text + reply.delta.text, reply.finish, time.perf_counter() - began
    except grpc.RpcError as error:
        if error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED:
            raise
        return Outcome(used=float("inf"), text="", schema=case.schema, overran=True, tokens=0)
    overran = finish.reason == pb.FINISH_REASON_TIME
    return Outcome(took / case.allowed, text, case.schema, overran, finish.usage.completion_tokens)


def report(name, outcomes):
    """Answers that ended by themselves are left out, since they would inflate the shares of good answers."""
    overran = [outcome for outcome in outcomes if outcome.overran]
    if not overran:
        print(f"{name}: every answer ended in time by itself: lower --seconds")
        return
    formed, on_time = sum(o.well_formed for o in overran), sum(o.used <= 1 for o in overran)
    both = sum(o.well_formed and o.used <= 1 for o in overran)
    used = [min(outcome.used, 1) for outcome in overran]
    print(
        f"{name:32}{len(overran):4} of {len(outcomes):<4}{formed / len(overran):12.1%}{on_time / len(overran):9.1%}"
        f"{both / len(overran):8.1%}{statistics.mean(used):11.1%}{min(used):8.1%}"
        f"{statistics.median(o.tokens for o in overran):8.0f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--answers", type=int, default=300, help="JSON answers that land; other rows have a quarter")
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=1.5, help="the mean time allowed; prose gets twice that")
    add_server_options(parser)
    flags = parser.parse_args()
    many, few = flags.answers, max(flags.streams, flags.answers // 4)
    rows = [
        ("JSON, landing", documents(many, flags.seconds), True, False),
        ("JSON, landing, by deadline", documents(few, flags.seconds), True, True),
        ("JSON, without", documents(few, flags.seconds), False, False),
        ("prose, landing", prose(few, 2 * flags.seconds), True, False),
        ("prose, without", prose(few, 2 * flags.seconds), False, False),
    ]
    with serving_as_asked(flags) as server, ThreadPoolExecutor(flags.streams) as pool:
        # Compile the schemas first: a time limit cannot interrupt compiling, and in production they would be cached.
        for case in documents(len(SCHEMAS), 0.01):
            ask(server.stub, True, False, case)
        print(
            f"{'':32}{'overran':>11} {'well formed':>12}{'on time':>9}{'both':>8}{'time used':>11}{'least':>8}  tokens"
        )
        for name, cases, lands, by_deadline in rows:
            # No row finds another's prompts in the cache.
            for case in cases:
                case.start.cache_salt = name
            report(name, list(pool.map(partial(ask, server.stub, lands, by_deadline), cases)))


if __name__ == "__main__":
    main()
