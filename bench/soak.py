"""Many requests on a tiny model, with random cancels, deadlines, stalls and steers. Fails on a leak or a fault."""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import grpc

from bench.timing import megabytes
from stopline.v1 import generation_pb2 as pb
from stopline.v1.generation_pb2_grpc import GenerationServiceStub
from tests import random_models
from tests.running import serving

# What may come of each way to behave. A Finish must always be the only one, and the last message.
ALLOWED = {
    "plain": {"OK"},
    "steer": {"OK"},
    "cancel": {"OK"},
    "stall": {"OK"},
    "drop": {"CANCELLED", "OK"},
    "deadline": {"DEADLINE_EXCEEDED", "OK"},
    "invalid": {"INVALID_ARGUMENT"},
}
WEIGHTS = (50, 12, 10, 5, 10, 10, 3)


async def one(stub, rng):
    (way,) = rng.choices(list(ALLOWED), WEIGHTS)
    # Now and then a stall is long enough for the server to stop giving that request credit.
    length = 400 if way == "stall" and rng.random() < 0.05 else rng.randint(0, 12)
    stopping = {"max_tokens": length, "stop_strings": [""] if way == "invalid" else ["ab", "\n"]}
    start = pb.Start(tokens={"ids": rng.choices(range(7, 12), k=rng.randint(1, 40))}, stopping=stopping)
    messages = [pb.GenerateRequest(start=start)]
    if way == "steer":
        messages.append(
            pb.GenerateRequest(steer=rng.choice([{"max_tokens": 5}, {"add_stop_strings": ["q"]}, {"wrap_up": True}]))
        )
    elif way == "cancel":
        messages.append(pb.GenerateRequest(cancel={}))
    call = stub.Generate(timeout=rng.uniform(0.001, 2) if way == "deadline" else None)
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
        kinds = [reply.WhichOneof("kind") for reply in replies]
        assert kinds == ["started", *["delta"] * (len(kinds) - 2), "finish"], kinds
        assert sum(len(reply.delta.token_ids) for reply in replies) == replies[-1].finish.usage.completion_tokens
    assert status in ALLOWED[way], (way, status, await call.details())
    return way, status


async def soak(server, requests, streams, seed):
    numbers, outcomes, memory = iter(range(requests)), Counter(), []

    async def caller(stub):
        for number in numbers:
            outcomes[await one(stub, random.Random(f"{seed}/{number}"))] += 1
            if (number + 1) % (requests // 10) == 0:
                memory.append(megabytes(server.processes()))

    async with grpc.aio.insecure_channel(server.address) as channel:
        await asyncio.gather(*(caller(GenerationServiceStub(channel)) for _ in range(streams)))
    return outcomes, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--streams", type=int, default=1000, help="how many are open at once")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        model = random_models.build(Path(folder))
        with serving(model, "--threads", 1, "--kv-cache-tokens", 1024, "--max-waiting-tokens", 100_000) as server:
            outcomes, memory = asyncio.run(soak(server, flags.requests, flags.streams, flags.seed))
            server.wait_until_idle()
            recorded = server.metric("stopline_finished_total") + server.metric("stopline_failed_total")
            assert not server.metric("stopline_waiting_tokens"), "admission has leaked"
            assert "Traceback" not in server.log, server.log[server.log.index("Traceback") - 300 :][:3000]
            preemptions = server.metric("stopline_preemptions_total")
    for (way, status), count in sorted(outcomes.items()):
        print(f"{way:9}{status:18}{count:7}")
    # A deadline can pass before its call has reached the server.
    assert flags.requests - outcomes["deadline", "DEADLINE_EXCEEDED"] <= recorded <= flags.requests, recorded
    print(f"{outcomes.total()} in {time.perf_counter() - began:.0f} s; {preemptions:.0f} preemptions; no block held")
    growth = max(memory[1:]) / memory[1] - 1
    print(f"PSS in MB by tenths: {' '.join(f'{size:.0f}' for size in memory)}; growth after the second {growth:.1%}")
    return int(growth > 0.05)


if __name__ == "__main__":
    sys.exit(main())
