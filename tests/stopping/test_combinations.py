"""The rules together, under a model that makes trouble. Each case is a function of its seed."""

import json
import random
import re
from dataclasses import dataclass, field, replace
from functools import cache

import jsonschema
import numpy as np
import pytest

from stopping import Format, Generation, InvalidRequest, Model, Reason, Reasoning, Repetition, Rules, Steer
from stopping.request import compile_rules
from tests.stopping.playing import Played, allowed, drive, ids, model_with, split

PIECES = split(
    'a|b|ab|#|##|a#| |\n|\n\n|.|. |so.| It|1|12|,|[|]|{|}|"|":|{"|"}|name|true|<user>|<eos>|<think>|</think>'
    "|<|</|<th|ink>|think|>|>\n|>[|>1|>a|></|<think>a|a</think>|</think>{|t"
) + split(b"\xe2|\x96|\xb7|\xe2\x96|\xb7a|\xb7[|\xff")
MODELS = [model_with(PIECES), model_with(PIECES, special=[b"<think>", b"</think>"])]
MODELS.append(model_with([piece for piece in PIECES if b"think>" not in piece]))
CLOSES = ["</think>", "</think>", "</think>", "##", "t▷", "</think>\n"]
SCHEMAS = [
    {"type": "array", "items": {"type": "integer"}, "minItems": 2},
    {
        "type": "object",
        "properties": {"name": {"type": "string"}, "ok": {"type": "boolean"}},
        "required": ["name", "ok"],
    },
    {"type": "integer"},
]
FORMATS = [Format("json_schema", json.dumps(schema)) for schema in SCHEMAS]
FORMATS += [Format("regex", source) for source in ("[ab]*", "hello [ab]{2,9}!", "[^#]{3,}")]
SWEEPS = [pytest.param(range(300), id="short"), pytest.param(range(300, 6000), marks=pytest.mark.slow, id="long")]

compiled = cache(compile_rules)


@dataclass
class Case:
    seed: int
    model: Model = field(repr=False)
    rules: Rules
    prompt: tuple[int, ...]
    steers: dict[int, Steer]

    def begin(self, resume=None, **changes):
        rules = replace(self.rules, **changes)
        ready = compiled(rules.stop_patterns, rules.format)
        return Generation(self.model, rules, self.prompt, resume=resume, compiled=ready)

    def choose(self, position, constraint):
        rng, bits = random.Random(self.seed * 1000 + position), allowed(self.model, constraint)
        vocabulary = self.model.vocabulary
        wishes = rng.choices(PIECES, k=8)
        if position == 0 and rng.random() < 0.6:
            wishes.insert(0, rng.choice([b"<think>", b"<think>", b"<th", b"\n"]))
        for piece in wishes:
            token = vocabulary.plain_by_piece.get(piece, vocabulary.special_by_spelling.get(piece.decode("latin-1")))
            if token is not None and bits[token]:
                return token
        return int(rng.choice(np.flatnonzero(bits)))


def cases(seeds, formats=0.4, reasons=0.6, steers=0.3):
    """Those whose budget is accepted."""
    for seed in seeds:
        rng = random.Random(seed)
        model, rules, steered = rng.choice(MODELS), {"max_tokens": rng.randint(1, 32)}, [Steer(wrap_up=True)]
        if rng.random() < reasons:
            budget, reserve = rng.choice([None, None, 0, 2, 6]), rng.choice([0, 0, 4])
            close = rng.choice(CLOSES)
            rules["reasoning"] = Reasoning(open="<think>", close=close, max_tokens=budget, answer_reserve=reserve)
        if rng.random() < formats:
            rules["format"] = rng.choice(FORMATS)
        else:
            rules["stop_strings"] = tuple(rng.sample(["\n", "a#", "ab.", "<user>a", "▷", "<t", " It is"], 2))
            rules["stop_patterns"] = rng.choice([(), (r"\[[^#]*\]",)])
            rules["include_stop"], rules["land_within"] = rng.random() < 0.2, rng.choice([0, 12])
            rules["repetition"] = rng.choice([None, Repetition(max_period=2, repeats=3)])
            steered.append(Steer(add_stop_strings=("b ", "1,")))
        rules["min_tokens"] = rng.choice([0, 0, rng.randint(0, rules["max_tokens"])])
        tail = rng.choice([b"_", b"_", b"<think>", b"</think>"])
        prompt = model.vocabulary.spell(tail) if model is not MODELS[1] else ids(model, [tail])
        events = {rng.randrange(8): rng.choice(steered)} if rng.random() < steers else {}
        case = Case(seed, model, Rules(**rules), prompt, events)
        try:
            case.begin()
        except InvalidRequest:
            continue
        yield case


def whole(played):
    """All that does not depend on where the parts were cut."""
    finish = replace(played.finish, completion_tokens=0, reasoning_tokens=0, overruled_tokens=0)
    return played.tokens, played.text, played.reasoning_text, finish


@pytest.mark.parametrize("seeds", [*SWEEPS, pytest.param([2233], id="white space has taken a header's room")])
def test_resuming_after_every_shutdown_gives_the_undisturbed_answer(seeds):
    for case in cases(seeds):
        rng, expected = random.Random(case.seed), drive(case.begin(), case.choose, dict(case.steers))
        cuts = {at: Reason.SHUTDOWN for at in range(32) if rng.random() < 0.4}
        played, events, snapshot, spent = Played(), cuts | case.steers, None, 0
        while not played.finish or played.finish.reason is Reason.SHUTDOWN:
            drive(case.begin(snapshot, max_tokens=case.rules.max_tokens - spent), case.choose, events, played)
            snapshot, spent = played.finish.snapshot, spent + played.finish.completion_tokens
        assert (whole(played), spent) == (whole(expected), len(expected.tokens)), case


@pytest.mark.parametrize("seeds", SWEEPS)
def test_resumable_parts_joined_are_the_uncut_answer(seeds):
    for case in cases(seeds):
        rng, total = random.Random(case.seed), case.rules.max_tokens
        steers = {at: steer for at, steer in case.steers.items() if not steer.wrap_up}
        expected = drive(case.begin(resumable=True), case.choose, dict(steers))
        played, snapshot = Played(), None
        while not played.finish or (played.finish.reason is Reason.MAX_TOKENS and len(played.tokens) < total):
            least = 0 if snapshot else case.rules.min_tokens
            budget = min(max(rng.randint(1, 4), least), total - len(played.tokens))
            generation = case.begin(snapshot, resumable=True, max_tokens=budget)
            snapshot = drive(generation, case.choose, steers, played).finish.snapshot
        assert whole(played) == whole(expected), case


@pytest.mark.parametrize("seeds", SWEEPS)
def test_any_accepted_budget_gives_a_valid_document_after_any_reasoning(seeds):
    for case in cases(seeds, formats=1, reasons=0.9):
        played, format = drive(case.begin(), case.choose, dict(case.steers)), case.rules.format
        finish = played.finish
        assert len(played.tokens) <= case.rules.max_tokens
        assert finish.landed == finish.reason.truncated, case
        assert not finish.reasoning_open, case
        if format.kind == "regex":
            assert re.fullmatch(format.source, played.text), (case, played)
        else:
            jsonschema.validate(json.loads(played.text), json.loads(format.source), jsonschema.Draft202012Validator)


@pytest.mark.parametrize("seeds", SWEEPS)
def test_drafts_change_no_output(seeds):
    drafted = {True: 0, False: 0}
    for case in cases(seeds, steers=0):
        expected = drive(case.begin(), case.choose)
        guesses = [token if (case.seed + at) % 5 else 70 for at, token in enumerate(expected.tokens)] + [70] * 4
        played = drive(case.begin(), case.choose, guess=lambda position, guesses=guesses: guesses[position:])
        assert played == expected, case
        drafted[bool(case.rules.format)] += played.drafted
    assert min(drafted.values()) > 50
