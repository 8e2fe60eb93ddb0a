"""`python -m bench.gpu.client ADDRESS`: for each line of input, stream its requests at once and count the tokens."""

import asyncio
import json
import sys

import grpc

from bench.timing import fixed_length
from stopline.v1 import generation_pb2 as pb
from stopline.v1.generation_pb2_grpc import GenerationServiceStub


async def stream(stub, start):
    return sum([len(reply.delta.token_ids) async for reply in stub.Generate(iter([pb.GenerateRequest(start=start)]))])


async def ask(address, requests, settings):
    async with grpc.aio.insecure_channel(address) as channel:
        stub = GenerationServiceStub(channel)
        return sum(await asyncio.gather(*(stream(stub, fixed_length(*each, **settings)) for each in requests)))


if __name__ == "__main__":
    for line in sys.stdin:
        print(asyncio.run(ask(sys.argv[1], *json.loads(line))), flush=True)
