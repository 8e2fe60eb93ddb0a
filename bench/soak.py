"""A soak test: many requests of every kind on a tiny model, some abandoned and some costly.

Fails on a leak or a fault.
"""

import argparse
import asyncio
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import grpc

from bench.sweep.limits import words
from bench.sweep.sending import encode, open_channel, send
from stopline.v1 import generation_pb2 as pb
from stopline.v1.generation_pb2_grpc import GenerationServiceStub
from tests import random_models
from tests.running import serving

# Each client behaviour: its weight in the random mix, and the outcomes that it may have.
WAYS = {
    "plain": (36, {"OK"}),
    "long": (1, {"OK"}),
    "format": (4, {"OK"}),
    "tools": (2, {"OK"}),
    "steer": (12, {"OK"}),
    "cancel": (10, {"OK"}),
    "stall": (5, {"OK"}),
    "drop": (10, {"CANCELLED", "OK"}),
    "deadline": (10, {"DEADLINE_EXCEEDED", "OK"}),
    "invalid": (3, {"INVALID_ARGUMENT"}),
    "http": (5, {"served"}),
    "http-drop": (2, {"served", "left"}),
}
CALLERS, PRIORITIES = ("ada", "ben", "cy", "dee", "anonymous"), (0, 0, 0, -10, 10, 100)
ROUNDS = 10
# One request in so many is costly, and every round has each kind, both waited for and abandoned.
COSTLY_EVERY = 250
# With fewer, the costly ones crowd out the rest, and memory has not settled by the end.
FEWEST_REQUESTS = 5000
MOST_GROWTH = 0.05
# Pools of threads and of compilers' pipes settle at a size that varies a little.
SPARE_THREADS = SPARE_FILES = 8
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}
COMPLETIONS, CHATS = "/v1/completions", "/v1/chat/completions"
# The cache is small, so that a long answer among short ones runs out of blocks.
FLAGS = ("--threads", 1, "--kv-cache-tokens", 1024, "--max-waiting-tokens", 200_000, "--max-requests", 4096)


class Result(NamedTuple):
    way: str
    status: str
    # The least and the most records that the server may have of it: one a choice, or one for a refusal.
    records: tuple[int, int] = (1, 1)
    request_id: str = ""


def costly_requests(fingerprint):
    """(name, expected outcome when the server has room, request, number of choices) for each costly request."""
    short, stops = {"prompt": "hi", "max_tokens": 4}, words(10_000)
    replay = {"fingerprint": fingerprint, "interventions": [{"steer": {"add_stop_strings": [s]}} for s in stops[:1000]]}
    replayed = {"prompt": "hi", "sampling": {"seed": 1}, "stopping": {"max_tokens": 1, "stop_strings": stops[1000:]}}
    scored = {"prompt": [9] * 200, "echo": True, "logprobs": 20, "max_tokens": 1}
    table = [
        ("long-chat", "refused", CHATS, {"messages": [{"role": "user", "content": "12,3\n" * 600_000}]}),
        ("many-ids", "refused", COMPLETIONS, {"prompt": [1] * 4_000_000}),
        ("many-biases", "refused", COMPLETIONS, short | {"logit_bias": dict.fromkeys(range(200_000), 1)}),
        ("many-values", "refused", COMPLETIONS, short | {"metadata": {"a": [[]] * 3_000_000}}),
        ("many-messages", "refused", "Complete", {"chat": {"messages": [{}] * 1_000_000}}),
        ("large-body", "served", COMPLETIONS, short | {"user": "u" * 15_000_000}),
        ("many-stops", "served", COMPLETIONS, short | {"n": 32, "stop": stops}),
        ("many-scores", "served", COMPLETIONS, scored | {"n": 16}),
        ("many-steers", "served", "Complete", replayed | {"replay": replay}),
    ]
    return [(name, outcome, encode(route, body), body.get("n", 1)) for name, outcome, route, body in table]


def start_for(way, rng):
    # Now and then a stall is long enough for the server to stop giving that request credit.
    is_long = way == "long" or (way == "stall" and rng.random() < 0.05)
    stopping = {"max_tokens": rng.randint(0, 12), "stop_strings": [""] if way == "invalid" else ["ab", "\n"]}
    more = {"stopping": {"max_tokens": rng.randint(260, 400), "ignore_eos": True} if is_long else stopping}
    if way == "format":
        more = {"format": {"json_schema": json.dumps(SCHEMA)}, "stopping": {"max_tokens": 24}}
    elif way == "tools":
        definitions = [{"name": name, "parameters": json.dumps(SCHEMA)} for name in ("wx", "ls")]
        tools = {"definitions": definitions, "syntax": "hermes", "choice": "TOOL_CHOICE_REQUIRED", "parallel": False}
        more = {"tools": tools, "stopping": {"max_tokens": rng.choice([20, 120])}}
    prompt = rng.choices(range(7, 12), k=rng.randint(1, 40))
    return pb.Start(tokens={"ids": prompt}, priority=rng.choice(PRIORITIES), **more)


def check_replies(way, replies):
    kinds, deltas = [reply.WhichOneof("kind") for reply in replies], [reply.delta for reply in replies]
    assert kinds == ["started", *["delta"] * (len(kinds) - 2), "finish"], kinds
    finish, calls = replies[-1].finish, [call for delta in deltas for call in delta.tool_calls]
    assert sum(len(delta.token_ids) for delta in deltas) == finish.usage.completion_tokens
    assert len(calls) == finish.tool_calls
    documents = ["".join(delta.text for delta in deltas)] if way == "format" else [call.arguments for call in calls]
    assert all(json.loads(document) in ({"a": True}, {"a": False}) for document in documents), documents


async def generate(stub, way, rng):
    messages = [pb.GenerateRequest(start=start_for(way, rng))]
    if way == "steer":
        messages.append(
            pb.GenerateRequest(steer=rng.choice([{"max_tokens": 5}, {"add_stop_strings": ["q"]}, {"wrap_up": True}]))
        )
    elif way == "cancel":
        messages.append(pb.GenerateRequest(cancel={}))
    timeout = rng.uniform(0.001, 2) if way == "deadline" else None
    call = stub.Generate(timeout=timeout, metadata=[("stopline-caller", rng.choice(CALLERS))])
    replies = []
    try:
        for message in messages:
            await call.write(message)
    except (grpc.RpcError, asyncio.InvalidStateError):
        pass  # It has ended already, and its status says how.
    try:
        async for reply in call:
            replies.append(reply)
            if way == "stall" and len(replies) == 1:
                await asyncio.sleep(rng.uniform(0, 2))
            elif way == "drop" and call.cancel():
                break
    except grpc.RpcError:
        pass
    status = (await call.code()).name
    if way == "deadline" and status == "INTERNAL" and "stopline-status" not in await call.trailing_metadata():
        # grpc.aio makes this up when a deadline passes during a write.
        status = "DEADLINE_EXCEEDED"
    if status == "OK" and way != "drop":
        check_replies(way, replies)
    assert status in WAYS[way][1], (way, status, await call.details())
    # A deadline can pass before its call has reached the server.
    records = (int(bool(replies)), 1) if way == "deadline" else (1, 1)
    return Result(way, status, records, replies[0].started.request_id if replies else "")


async def ask(server, channel, way, request, choices, allowed, patience):
    try:
        outcome = await asyncio.wait_for(send(server, channel, request), patience)
    except TimeoutError:
        assert patience, f"{way} got no answer"
        return Result(way, "left", (0, choices))
    assert outcome.kind in allowed, (way, outcome.status, outcome.words[:300])
    if way.startswith("http"):
        assert len(re.findall('"finish_reason":"', outcome.words)) == choices, outcome
    return Result(way, outcome.kind, (choices if outcome.kind == "served" else 1, choices))


async def one(server, channel, rng):
    (way,) = rng.choices(list(WAYS), [weight for weight, _ in WAYS.values()])
    if not way.startswith("http"):
        return await generate(GenerationServiceStub(channel), way, rng)
    route, body = rng.choice(
        [(COMPLETIONS, {"prompt": "hi"}), (CHATS, {"messages": [{"role": "user", "content": "hi"}]})]
    )
    body |= {"n": rng.randint(1, 4), "max_tokens": rng.randint(0, 12), "stream": rng.random() < 0.5}
    request = encode(route, body | {"priority": rng.choice(PRIORITIES)}).by(rng.choice(CALLERS))
    patience = rng.uniform(0.001, 2) if way == "http-drop" else None
    return await ask(server, channel, way, request, body["n"], WAYS[way][1], patience)


async def one_round(server, numbers, costly, flags):
    every, results = max(1, min(COSTLY_EVERY, len(numbers) // (2 * len(costly)))), []
    waiting = iter(numbers)

    async def caller(channel):
        for number in waiting:
            rng = random.Random(f"{flags.seed}/{number}")
            if number % every:
                results.append(await one(server, channel, rng))
                continue
            leaves, kind = divmod(number // every % (2 * len(costly)), len(costly))
            name, outcome, request, choices = costly[kind]
            patience, allowed = rng.uniform(0.01, 1) if leaves else None, {outcome, "turned away"}
            results.append(await ask(server, channel, name, request.by("greedy"), choices, allowed, patience))

    async with open_channel(server) as channel:
        await asyncio.gather(*(caller(channel) for _ in range(flags.streams)))
    return results


def megabytes(process):
    """Without its libraries, whose share would depend on what else the machine runs."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def threads_and_files(server):
    front = server.processes()[0]
    return front.num_threads(), front.num_fds()


def soak(server, flags):
    """Run rounds, after each of which the server must be idle. Returns the results, and its memory and handles."""
    costly = costly_requests(server.stub.Describe(pb.DescribeRequest()).fingerprint)
    results, sizes, handles = [], [], []
    for index in range(ROUNDS):
        numbers = range(flags.requests * index // ROUNDS, flags.requests * (index + 1) // ROUNDS)
        results += asyncio.run(one_round(server, numbers, costly, flags))
        # This waits for blocks and for the memory of requests too.
        server.wait_until_idle()
        assert not server.metric("stopline_waiting_tokens"), "admission has leaked"
        sizes.append(sum(map(megabytes, server.processes())))
        handles.append(threads_and_files(server))
    return results, sizes, handles


def find_faults(server, results, sizes, handles):
    log = server.log
    if "Traceback" in log:
        yield log[log.index("Traceback") - 300 :][:3000]
    recorded = server.metric("stopline_finished_total") + server.metric("stopline_failed_total")
    least, most = map(sum, zip(*(result.records for result in results), strict=True))
    if not least <= recorded <= most:
        yield f"the server recorded {recorded:.0f} outcomes, where there were {least} to {most}"
    lines = Counter(re.findall(r"\b[0-9a-f]{32}\b", log))
    if wrong := [result for result in results if result.request_id and lines[result.request_id] != 1]:
        yield f"{len(wrong)} calls do not have one line in the log, such as {wrong[0]}"
    for name in ("preemptions", "tool_calls"):
        if not server.metric(f"stopline_{name}_total"):
            yield f"there were no {name}: send more requests"
    for name, counts, spare in zip(
        ("threads", "files"), zip(*handles, strict=True), (SPARE_THREADS, SPARE_FILES), strict=True
    ):
        if min(counts[-3:]) > max(counts[:3]) + spare:
            yield f"{name} have leaked: {counts}"
    if growth(sizes) > MOST_GROWTH:
        yield f"memory has grown by more than {MOST_GROWTH:.0%}"


def growth(sizes):
    """Compare the smallest early and late sizes: uncollected garbage comes and goes, but a leak raises the minimum."""
    return min(sizes[-3:]) / min(sizes[2:5]) - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--streams", type=int, default=1000, help="how many are open at once")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    if flags.requests < FEWEST_REQUESTS:
        parser.error(f"--requests is {flags.requests}, too few to tell a leak: give at least {FEWEST_REQUESTS}")
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, serving(random_models.build(Path(folder)), *FLAGS) as server:
        results, sizes, handles = soak(server, flags)
        faults = list(find_faults(server, results, sizes, handles))
        preemptions, calls = (server.metric(f"stopline_{name}_total") for name in ("preemptions", "tool_calls"))
    for (way, status), count in sorted(Counter(result[:2] for result in results).items()):
        print(f"{way:15}{status:18}{count:7}")
    print(
        f"{len(results)} in {time.perf_counter() - began:.0f} s; {preemptions:.0f} preemptions; {calls:.0f} tool calls"
    )
    print(f"threads/files by tenths: {' '.join(f'{threads}/{files}' for threads, files in handles)}")
    print(f"memory in MB by tenths: {' '.join(f'{size:.0f}' for size in sizes)}; growth {growth(sizes):.1%}")
    return "\n".join(faults) or 0


if __name__ == "__main__":
    sys.exit(main())
