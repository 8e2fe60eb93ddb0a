"""Many requests at once.

Costly ones must stay within docs/operating.md's memory formula, and ordinary ones be served.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from bench.sweep.limits import BYTES, TOKENS, ids, prose, schema, wide_json, words
from bench.sweep.sending import encode
from bench.sweep.watching import REQUEST_MB
from service.grpc.listening import MOST_UNCOUNTED
from service.grpc.parsing import MAX_NUMBERS
from service.json_text import MAX_PARTS

# The formula's terms other than --request-memory: the fixed one, and the one for each open request.
FIXED_MB, MB_A_REQUEST = MOST_UNCOUNTED >> 20, 0.1
# For an ordinary load, how far the growth may exceed the server's own count, beside the term for open requests.
UNCOUNTED_MB = 64
QUEUE_IS_FULL = "prompt tokens are waiting"
COMPLETIONS, CHATS = "/v1/completions", "/v1/chat/completions"


class Flood(NamedTuple):
    name: str
    route: str
    count: int
    # Takes the request's number, and returns its body.
    body: Callable
    # How many caller names the requests are spread over. 0 marks an ordinary load, which must all be served.
    callers: int = 0
    model: str = "text"


def _agent_chat(number):
    tools = [
        {"type": "function", "function": {"name": name, "description": prose(60), "parameters": schema(300)}}
        for name in words(30)
    ]
    turns = [{"role": ("user", "assistant")[at % 2], "content": f"{number}{prose(480 + at)}"} for at in range(41)]
    return {"messages": turns, "tools": tools, "max_tokens": 16, "stream": True}


def _costly():
    long, held = {"max_tokens": 50, "ignore_eos": True}, {"stopping": {"max_tokens": 50, "ignore_eos": True}}
    scored = {"prompt": ids(20_000), "echo": True, "logprobs": 20, "max_tokens": 1}
    steered = {"prompt": "hi", "stopping": {"ignore_eos": True}, "steers": [{"add_stop_strings": ["a" * 15_000_000]}]}
    yield "large bodies", COMPLETIONS, 60, lambda _: {"prompt": "hi", "user": wide_json(BYTES)} | long
    yield "many values", COMPLETIONS, 30, lambda _: {"prompt": "hi", "metadata": [{}] * (MAX_PARTS - 100)} | long
    yield "large messages", "Complete", 60, lambda _: {"prompt": "a" * 15_000_000}
    yield "large streams", "Generate", 60, lambda _: {"tokens": {"ids": [2**31] * (MAX_NUMBERS - 10)}}
    yield "large steers", "Generate", 200, lambda _: steered
    yield "long chats", CHATS, 12, lambda _: {"messages": [{"role": "user", "content": prose(TOKENS)}], "max_tokens": 1}
    yield "counts", "/tokenize", 8, lambda _: {"prompt": prose(400_000), "return_token_strs": True}
    yield (
        "stops",
        "Complete",
        60,
        lambda at: {"prompt": "hi", "stopping": held["stopping"] | {"stop_strings": words(10_000 - at)}},
    )
    yield "choices", COMPLETIONS, 16, lambda _: {"prompt": ids(30_000), "n": 128, "max_tokens": 1}
    yield (
        "formats",
        COMPLETIONS,
        16,
        lambda _: {"prompt": "hi", "n": 128, "guided_json": schema(20_000), "max_tokens": 4},
    )
    yield "scores", COMPLETIONS, 12, lambda _: scored


def floods():
    small = {"prompt": "@", "stopping": {"max_tokens": 16}}
    formatted = {"prompt": "hi", "format": {"json_schema": json.dumps(schema(500))}, "stopping": {"max_tokens": 32}}
    batch = {"prompt": [[100 + at, *ids(1000)] for at in range(32)], "echo": True, "logprobs": 10, "max_tokens": 1}
    prompts = {"prompt": [[100 + at, *ids(8000)] for at in range(128)], "max_tokens": 1}
    scored = {"prompt": "@", "n": 16, "max_tokens": 1000, "logprobs": 20}
    return [
        *(
            Flood(f"{name} from {callers}", route, count, body, callers, "chain" if name == "scores" else "text")
            for name, route, count, body in _costly()
            for callers in (1, count)
        ),
        Flood("small calls", "Generate", 2048, lambda _: small, model="chain"),
        Flood("small requests", COMPLETIONS, 900, lambda _: {"prompt": "@", "max_tokens": 16}, model="chain"),
        Flood("JSON formats", "Generate", 256, lambda _: formatted),
        Flood("agents' chats", CHATS, 64, _agent_chat),
        Flood("an evaluation's batches", COMPLETIONS, 4, lambda _: batch, model="chain"),
        Flood("128 prompts", COMPLETIONS, 1, lambda _: prompts, model="chain"),
        Flood(
            "128 long answers", COMPLETIONS, 1, lambda _: {"prompt": "@", "n": 128, "max_tokens": 4000}, model="chain"
        ),
        Flood("scored answers", COMPLETIONS, 1, lambda _: scored, model="chain"),
    ]


def run_flood(subject, flood):
    """The cost's result has the outcomes of the flood, and those of a bystander's small requests."""
    # Equal bodies share their bytes.
    encoded, requests = {}, []
    for number in range(flood.count):
        request = encoded[True] if number > 1 and len(encoded) == 1 else encode(flood.route, flood.body(number))
        encoded.setdefault(not requests or request.data == requests[0].data, request)
        requests.append(request.by(f"flood-{number % (flood.callers or 1)}"))
    small = [
        encode(COMPLETIONS, {"prompt": "hi", "max_tokens": 1}),
        encode("Complete", {"prompt": "hi", "stopping": {"max_tokens": 1}}),
    ]

    async def patiently(send, request):
        """Retry while the queue is full, as an ordinary caller would. A refusal for memory is a fault."""
        while True:
            if QUEUE_IS_FULL not in (outcome := await send(request)).words:
                return outcome
            await asyncio.sleep(1)

    async def load(send):
        sending = asyncio.gather(*(send(each) if flood.callers else patiently(send, each) for each in requests))
        beside = []
        while flood.callers and not sending.done():
            beside += [await send(request.by("bystander")) for request in small]
            await asyncio.sleep(0.2)
        return await sending, beside

    # A fresh process, so that no free memory hides the growth.
    subject.close()
    return subject.measure(flood.model, load, counted=True)


def faults_of(flood, cost):
    yield from cost.faults
    outcomes, beside = cost.result or ((), ())
    if flood.callers > 1:
        # Many caller names can fill the queue itself, which only authentication can prevent.
        beside = [outcome for outcome in beside if QUEUE_IS_FULL not in outcome.words]
    allowed = ("served", "refused", "turned away") if flood.callers else ("served",)
    for whose, wrong in (
        ("its requests", [outcome for outcome in outcomes if outcome.kind not in allowed]),
        ("the bystander's", [outcome for outcome in beside if outcome.kind != "served"]),
    ):
        if wrong:
            yield f"{len(wrong)} of {whose} were {wrong[0].kind}: {wrong[0].status} {wrong[0].words[:300]}"
    most = REQUEST_MB + FIXED_MB if flood.callers else cost.counted_megabytes + UNCOUNTED_MB
    if cost.megabytes > (most := most + MB_A_REQUEST * flood.count):
        yield f"grew by {cost.megabytes:.0f} MB, past {most:.0f}"


def summary(cost):
    outcomes, beside = cost.result or ((), ())
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(outcome.kind for outcome in outcomes).items())
    return f"{kinds}; {len(beside)} beside it; {cost.counted_megabytes:.0f} MB counted"
