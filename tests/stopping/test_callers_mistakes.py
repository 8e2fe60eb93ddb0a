"""Mistakes that protobuf's types spare the server, and that a caller of the library can make."""

import pytest
import torch

from stopping import Format, Generation, InvalidRequest, Model, Reason, Reasoning, Rules, Steer, Vocabulary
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
}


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
