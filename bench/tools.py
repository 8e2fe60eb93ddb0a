"""Measure tool calling on a real model: throughput, set-up time, and tokens computed after a final call."""

import argparse
import json
import statistics
import time
from functools import partial

from bench.options import add_server_options, serving_as_asked
from bench.timing import chat, fixed_length, fresh_prompt, timed, together
from stopline.v1 import generation_pb2 as pb

STREAMS, ROUNDS = 16, 7


def tool(number, salt=""):
    """About 800 characters, as a typical agent's are."""
    about = f"{salt}Which record of store {number} to use, as its full path from the root of the project."
    properties = {
        "path": {"type": "string", "description": about},
        "limit": {"type": "integer", "minimum": 1, "maximum": 100 + number, "description": about},
        "order": {"enum": ["newest", "oldest", "largest"], "description": about},
        "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 8, "description": about},
        "dry_run": {"type": "boolean", "description": about},
    }
    schema = {"type": "object", "properties": properties, "required": ["path"], "additionalProperties": False}
    return pb.Tool(name=f"search_store_{number}", description="Search a store.", parameters=json.dumps(schema))


def long_call():
    """Its call cannot close within the budget, so every token is chosen under a mask."""
    row = json.loads(tool(0).parameters)
    row["properties"]["path"]["maxLength"] = 12
    schema = {"properties": {"rows": {"type": "array", "items": row, "minItems": 40}}, "required": ["rows"]}
    return pb.Tool(name="save", parameters=json.dumps(schema))


def throughput(server):
    """Prompts are random tokens, so that they have the same length with tools and without."""
    twenty = [*map(tool, range(19)), long_call()]
    kinds = {
        "none": None,
        "declared": pb.Tools(definitions=twenty),
        "being called": pb.Tools(definitions=twenty, choice="TOOL_CHOICE_REQUIRED", only=["save"]),
    }
    rates = {name: [] for name in kinds}
    for _ in range(ROUNDS):
        for name, tools in kinds.items():
            starts = [fixed_length(fresh_prompt(128), 128) for _ in range(STREAMS)]
            for start in starts if tools else ():
                start.tools.CopyFrom(tools)
            rates[name].append(together(partial(timed, server.stub), starts)[0])
    for name in ("declared", "being called"):
        ratio = statistics.median(rate / plain for rate, plain in zip(rates[name], rates["none"], strict=True))
        print(f"throughput at {STREAMS} streams with 20 tools {name}, against none: {ratio:.2f}x", flush=True)


def waste(server):
    tools = pb.Tools(definitions=[tool(0)], choice="TOOL_CHOICE_REQUIRED", parallel=False)
    starts = [chat(f"Search for /logs/{n}.txt", tools=tools, stopping={"max_tokens": 200}) for n in range(STREAMS)]
    before = server.metric("stopline_wasted_tokens_total")
    futures = [server.stub.Complete.future(pb.CompleteRequest(start=start)) for start in starts]
    finishes = [future.result().finish for future in futures]
    final = sum(finish.reason == pb.FINISH_REASON_TOOL_CALL for finish in finishes)
    wasted = server.metric("stopline_wasted_tokens_total") - before
    print(f"tokens computed after {final} final calls: {wasted:.0f}", flush=True)


def setting_up(server):
    for choice in ("TOOL_CHOICE_AUTO", "TOOL_CHOICE_REQUIRED"):
        start = fixed_length([100], 0)
        start.tools.CopyFrom(pb.Tools(definitions=[tool(n, choice) for n in range(128)], choice=choice))
        took = []
        for _ in range(6):
            began = time.perf_counter()
            server.stub.Complete(pb.CompleteRequest(start=start))
            took.append((time.perf_counter() - began) * 1000)
        size, again = start.tools.ByteSize() / 1000, statistics.median(took[1:])
        print(f"128 tools ({size:.0f} kB), {choice}: {took[0]:.0f} ms at first, and then {again:.0f} ms", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_options(parser)
    with serving_as_asked(parser.parse_args(), "--speculation", "off") as server:
        for part in (throughput, waste, setting_up):
            part(server)


if __name__ == "__main__":
    main()
