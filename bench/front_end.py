"""The front end's CPU time for each token, with a model so small that it is never waited for."""

import asyncio
import tempfile
from pathlib import Path

import grpc

from stopline.v1 import generation_pb2 as pb
from stopline.v1.generation_pb2_grpc import GenerationServiceStub
from tests import random_models
from tests.running import serving

STREAMS, TOKENS = 256, 400
START = pb.Start(
    prompt="go",
    sampling={"temperature": 0},
    stopping={"max_tokens": TOKENS, "ignore_eos": True, "stop_strings": ["END"]},
)


async def streamed(stub):
    return sum([reply.HasField("delta") async for reply in stub.Generate(iter([pb.GenerateRequest(start=START)]))])


async def joined(stub):
    await stub.Complete(pb.CompleteRequest(start=START))
    return 1


async def messages(address, ask):
    async with grpc.aio.insecure_channel(address) as channel:
        stub = GenerationServiceStub(channel)
        return sum(await asyncio.gather(*(ask(stub) for _ in range(STREAMS))))


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = random_models.build(Path(folder))
        with serving(
            model, "--threads", 1, "--speculation", "off", "--kv-cache-tokens", 2 * STREAMS * TOKENS
        ) as server:
            front = server.processes()[0]
            for ask in (joined, streamed, joined):
                before, counted = sum(front.cpu_times()[:2]), server.metric("stopline_completion_tokens_total")
                count = asyncio.run(messages(server.address, ask))
                spent, tokens = (
                    sum(front.cpu_times()[:2]) - before,
                    server.metric("stopline_completion_tokens_total") - counted,
                )
                if counted:
                    print(
                        f"{ask.__name__}: {spent / tokens * 1e6:.1f} µs a token, {tokens / count:.1f} tokens a message"
                    )


if __name__ == "__main__":
    main()
