"""Mistakes that protobuf's types spare the server, and that a caller of the library can make."""

import math
import re

import numpy as np
import pytest
import torch

from stopping import (
    EosRamp,
    Format,
    Generation,
    InvalidRequest,
    Model,
    Reason,
    Reasoning,
    Repetition,
    Rules,
    Steer,
    Vocabulary,
)
from tests.stopping.playing import play

TINY = Model(Vocabulary([b"a", b"b"]), frozenset({1}), 9)
MISTAKES = {
    "stopping.stop_strings is the string 'END'": lambda: Rules(stop_strings="END"),
    "stopping.stop_patterns is the string": lambda: Rules(stop_patterns="a+"),
    "steer.add_stop_strings is the string": lambda: Steer(add_stop_strings="END"),
    "stopping.max_tokens is -1 but must be 0 or more": lambda: play("a", max_tokens=-1),
    "reasoning.answer_reserve is -1": lambda: play("a", reasoning=Reasoning(open="<", close=">", answer_reserve=-1)),
    "stopping.stop_token_ids is 2: give a list": lambda: Rules(stop_token_ids=2),
    "stopping.max_tokens is 2.5": lambda: play("a", max_tokens=2.5),
    "format is a str": lambda: Rules(format="{}"),
    "advance was given -1": lambda: Generation(TINY, Rules(), [0]).advance([0, -1]),
    "resume is a str": lambda: Generation(TINY, Rules(), [0], resume="token"),
    "format.kind is 'json'": lambda: Format("json", "{}"),
    "format.json_schema is a dict": lambda: Format("json_schema", {"type": "string"}),
    "only the tokens can give Reason.EOS": lambda: play("a|b", events={1: Reason.EOS}),
    "steer.wrap_up is 'no'": lambda: Steer(wrap_up="no"),
    r"steer.add_stop_strings\[1\] is 7": lambda: Steer(add_stop_strings=["a", 7]),
    r"stopping.stop_strings\[0\] is b'a'": lambda: play("a", stop_strings=[b"a"]),
    r"stopping.stop_patterns\[0\] is re.compile": lambda: play("a", stop_patterns=[re.compile("a")]),
    "stopping.ignore_eos is 'false'": lambda: play("a", ignore_eos="false"),
    "format.no_landing is 'no'": lambda: play("a", format=Format("regex", "a", no_landing="no")),
    "stopping.eos_bias is True": lambda: play("a", eos_bias=True),
    "stopping.eos_ramp.bias is '1'": lambda: play("a", eos_ramp=EosRamp(target_tokens=5, bias="1")),
    "stopping.min_tokens is None": lambda: play("a", min_tokens=None),
    "stopping.repetition is .* of type Repetition": lambda: play("a", repetition={"max_period": 1, "repeats": 2}),
    "reasoning is True": lambda: play("a", reasoning=True),
    "reasoning.open is None": lambda: play("a", reasoning=Reasoning(open=None, close=">")),
}
COUNTS = {
    "steer.max_tokens": lambda n: play("a|b", events={1: Steer(max_tokens=n)}),
    "stopping.max_tokens": lambda n: play("a", max_tokens=n),
    "stopping.min_tokens": lambda n: play("a", min_tokens=n),
    "stopping.land_within": lambda n: play("a", land_within=n),
    "stopping.stop_token_ids[0]": lambda n: play("a", stop_token_ids=[n]),
    "stopping.repetition.max_period": lambda n: play("a", repetition=Repetition(max_period=n, repeats=2)),
    "stopping.repetition.repeats": lambda n: play("a", repetition=Repetition(max_period=1, repeats=n)),
    "stopping.eos_ramp.start_tokens": lambda n: play("a", eos_ramp=EosRamp(start_tokens=n, target_tokens=9, bias=1)),
    "stopping.eos_ramp.target_tokens": lambda n: play("a", eos_ramp=EosRamp(target_tokens=n, bias=1)),
    "reasoning.max_tokens": lambda n: play("a", reasoning=Reasoning(open="<", close=">", max_tokens=n)),
    "reasoning.answer_reserve": lambda n: play("a", reasoning=Reasoning(open="<", close=">", answer_reserve=n)),
}


@pytest.mark.parametrize("field", COUNTS)
def test_every_count_must_be_whole_and_not_negative(field):
    for wrong in (-5, 2.5, True, math.nan, math.inf, "3", [3], np.int64(-1), np.float32(2.5)):
        with pytest.raises(InvalidRequest, match="must be 0 or more, and whole") as caught:
            COUNTS[field](wrong)
        assert caught.value.field == field
    for three in (3.0, np.int64(3), torch.tensor(3)):
        assert COUNTS[field](three) == COUNTS[field](3)


def test_stop_tokens_in_a_tensor_stop():
    generation = Generation(TINY, Rules(stop_token_ids=torch.tensor([0])), [0])
    assert generation.advance([0]).finish.reason is Reason.STOP_TOKEN


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_refused_with_its_cause(cause):
    with pytest.raises(InvalidRequest, match=cause):
        MISTAKES[cause]()


def test_a_snapshot_is_not_resumed_under_other_stops():
    model = Model(Vocabulary([b"a", b"b"]), frozenset(), 9)
    cut = Generation(model, Rules(max_tokens=1, resumable=True), [0]).advance([0]).finish
    with pytest.raises(InvalidRequest, match="stop_strings differs"):
        Generation(model, Rules(stop_strings=["b"]), [0], resume=cut.snapshot)


def test_the_token_limit_follows_a_steer():
    generation = Generation(Model(Vocabulary([b"a"]), frozenset(), 9), Rules(max_tokens=7), [0])
    generation.steer(Steer(max_tokens=5))
    assert generation.token_limit == 5


def test_tensors_do_as_well_as_numbers():
    progress = Generation(TINY, Rules(), torch.tensor([0, 0])).advance(torch.tensor([0, 1, 0]))
    assert (progress.tokens, progress.text, progress.finish.reason) == ((0, 1), "a", Reason.EOS)


def test_lists_do_as_well_as_tuples():
    played = play("a|b|c|d", stop_strings=["x"], stop_patterns=["y+"], events={1: Steer(add_stop_strings=["c"])})
    assert (played.text, played.finish.reason) == ("ab", Reason.STOP_STRING)
