"""The estimate of what rules hold. Only Python's own memory is traced here: bench/rules.py counts llguidance's too."""

import json
import pickle
import random
import tracemalloc

import pytest

from service.calls.weights import rule_bytes
from stopping import Format, Generation, Repetition, Rules, Tool, Tools
from stopping.request import compile_rules
from tests.stopping.playing import ids, model_with

MODEL = model_with([b"z%d" % number for number in range(4096)])
TEXT = ids(MODEL, random.Random(0).choices([b"a", b"b"], k=300))
SCHEMA = json.dumps({"properties": {f"name{number}": {"type": "string"} for number in range(100)}})


@pytest.mark.parametrize(
    "rules",
    [
        Rules(),
        Rules(stop_strings=["a" + chr(0x20000 + number) * 12 for number in range(2000)]),
        Rules(stop_token_ids=range(300, 4300), min_tokens=5),
        Rules(stop_patterns=["a[ab]{20}c"], repetition=Repetition(max_period=1024, repeats=20)),
        Rules(format=Format("json_schema", SCHEMA)),
        Rules(tools=Tools([Tool(f"f{number}", SCHEMA, strict=True) for number in range(8)], syntax="hermes")),
    ],
)
def test_choices_hold_no_more_than_is_charged_for_them(rules):
    pickled = pickle.dumps(compile_rules(rules.stop_patterns, rules.format, rules.tools))
    Generation(MODEL, Rules(format=Format("regex", "a"), tools=Tools([Tool("f")], syntax="hermes")), [9])
    tracemalloc.start()
    try:
        compiled = pickle.loads(pickled)
        generations = [Generation(MODEL, rules, [9], compiled=compiled) for _ in range(4)]
        for generation in generations:
            generation.advance(TEXT if rules.stop_patterns else ())
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    shared, each = rule_bytes(rules, compiled)
    assert held <= shared + 4 * each
