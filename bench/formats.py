"""Measure structured output on a real model: validity on tight budgets, accuracy, throughput, and costly schemas."""

import argparse
import itertools
import json
import random
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import jsonschema

from bench.options import add_server_options, serving_as_asked
from bench.schemas import SCHEMAS, Person
from bench.timing import Timed, chat, fixed_length, fresh_prompt, milliseconds, timed, together
from stopline.v1 import generation_pb2 as pb

COSTLY = {
    "400 optional properties": {
        "format": {"json_schema": json.dumps({"type": "object", "properties": {f"p{n}": {} for n in range(400)}})}
    },
    "an enum of 9,000": {"format": {"json_schema": json.dumps({"enum": [f"value {n}" for n in range(9000)]})}},
    "minItems 2,000": {"format": {"json_schema": '{"type": "array", "items": {"type": "integer"}, "minItems": 2000}'}},
    "a regex with 2^30 states": {"format": {"regex": "[ab]*a[ab]{30}"}},
    "a regex of 500 letters": {"format": {"regex": r"\p{L}{500}"}},
    "a schema past the size limit": {"format": {"json_schema": json.dumps({"description": "x" * 300_000})}},
    "the largest stop pattern": {"stopping": {"stop_patterns": ["(?s)[a-m].{0,590}\0"]}},
    "10,000 stop strings": {"stopping": {"stop_strings": [f"{n * 7919:012}" for n in range(10_000)]}},
}


def complete_all(stub, starts):
    return [call.result() for call in [stub.Complete.future(pb.CompleteRequest(start=start)) for start in starts]]


def is_valid(text, schema):
    try:
        jsonschema.validate(json.loads(text), schema)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def asking(prompt, schema, budget, no_landing=False):
    return chat(
        prompt, stopping={"max_tokens": budget}, format={"json_schema": json.dumps(schema), "no_landing": no_landing}
    )


def validity(stub):
    """Each schema gets the fewest tokens that it allows, and then 5 and 15 more."""
    cases = []
    for prompt, schema in SCHEMAS.items():
        refusal = stub.Complete.future(pb.CompleteRequest(start=asking(prompt, schema, 0))).details()
        least = int(re.search(r"needs (\d+) tokens", refusal)[1])
        cases += [(prompt, schema, least + extra) for extra in (0, 5, 15)]
    for name, no_landing in (("with landing", False), ("without", True)):
        answers = complete_all(stub, [asking(*case, no_landing) for case in cases])
        valid = sum(is_valid(answer.output.text, case[1]) for answer, case in zip(answers, cases, strict=True))
        landed = sum(answer.finish.landed for answer in answers)
        print(f"valid, {name}: {valid} of {len(cases)} over {len(SCHEMAS)} schemas; {landed} landed", flush=True)


def accuracy(stub):
    """Made-up sentences from templates, so the right answer is known. Without a schema, the first {...} is taken."""
    rng = random.Random(0)
    names = ["Amara", "Ben", "Chen", "Dara", "Elif", "Femi", "Greta", "Hugo", "Ines", "Jonas"]
    forms = [
        "{name} is {age} and lives in {city}.",
        "At {age}, {name} has settled in {city}.",
        "{city} is home to {name}, aged {age}.",
    ]
    cities = ["Oslo", "Lagos", "Lima", "Kyoto", "Porto", "Leeds"]
    people = [{"name": name, "age": rng.randint(18, 90), "city": rng.choice(cities)} for name in names * len(forms)]
    prompts = [
        f'{forms[index // len(names)].format(**person)}\n\nExtract this as a JSON object with "name", "age" and "city".'
        for index, person in enumerate(people)
    ]
    for name, schema in (("with a schema", Person.model_json_schema()), ("without", None)):
        starts = [
            asking(prompt, schema, 64) if schema else chat(prompt, stopping={"max_tokens": 64}) for prompt in prompts
        ]
        answers = complete_all(stub, starts)
        found = [re.search(r"\{.*?\}", answer.output.text, re.DOTALL) for answer in answers]
        right = sum(
            bool(text) and is_valid(text[0], {"const": person}) for text, person in zip(found, people, strict=True)
        )
        overruled = sum(answer.finish.usage.overruled_tokens for answer in answers) / len(answers)
        print(
            f"exactly right, {name}: {right} of {len(people)}; {overruled:.1f} tokens overruled an answer", flush=True
        )


def throughput(stub):
    """The budget is too large for landing to force a token, and the client cancels at 128, so all are sampled."""
    schema = json.dumps({"type": "array", "items": Person.model_json_schema(), "minItems": 12})

    def until_128(start):
        began, tokens = time.perf_counter(), 0
        call = stub.Generate(iter([pb.GenerateRequest(start=start)]))
        while tokens < 128:
            tokens += len(next(call).delta.token_ids)
        call.cancel()
        return Timed(began, [], tokens)

    ratios = []
    for _ in range(7):
        plain, formatted = ([fixed_length(fresh_prompt(128), 4000) for _ in range(16)] for _ in range(2))
        for start in formatted:
            start.format.json_schema = schema
        ratios.append(together(until_128, formatted)[0] / together(until_128, plain)[0])
    print(f"throughput at 16 streams, with a schema against without: {statistics.median(ratios):.2f}x", flush=True)


def delays(stub):
    ask = partial(timed, stub)
    usual = ask(fixed_length([100], 100)).gaps
    print(f"a lone stream's gap: median {milliseconds(usual, 50):.0f} ms, longest {max(usual) * 1000:.0f} ms")
    for name, fields in COSTLY.items():
        start = pb.Start(tokens={"ids": [100]}, **fields)
        bystander, arrivals = stub.Generate(iter([pb.GenerateRequest(start=fixed_length([100], 4000))])), []
        with ThreadPoolExecutor(1) as pool:
            costly = pool.submit(_first_tokens, stub, start)
            while not costly.done() or len(arrivals) < 10:
                if next(bystander).delta.token_ids:
                    arrivals.append(time.perf_counter())
        bystander.cancel()
        longest = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
        print(
            f"  {name:30} {costly.result():32} delays it by at most {longest * 1000 - milliseconds(usual, 50):3.0f} ms"
        )


def _first_tokens(stub, start):
    began, call = time.perf_counter(), stub.Generate(iter([pb.GenerateRequest(start=start)]))
    try:
        next(call)
    except grpc.RpcError:
        return f"refused in {(time.perf_counter() - began) * 1000:.0f} ms"
    outcome = f"started in {(time.perf_counter() - began) * 1000:.0f} ms"
    list(itertools.islice(call, 40))
    call.cancel()
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_options(parser)
    with serving_as_asked(parser.parse_args(), "--speculation", "off") as server:
        for part in (validity, accuracy, throughput, delays):
            part(server.stub)


if __name__ == "__main__":
    main()
