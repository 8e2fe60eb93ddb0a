"""What holds in every syntax, for any split into tokens and any budget."""

import json
import random
from functools import partial

import jsonschema
import numpy as np
import pytest

from stopping import Format, Reason
from stopping.tools.syntaxes import SYNTAXES, write_calls
from tests.stopping.playing import Played, allowed, drive, ids, split_anywhere
from tests.stopping.tools.calling import HARMONY, THINK, WEATHER, Script, made

# One of each shape. The slow checks take every row.
SHAPES = ("hermes", "json-array", "qwen-xml", "glm", "llama3", "mistral", "deepseek-v3.2", "gemma4", "gpt-oss")
QUICK = [(syntax, 0) for syntax in SHAPES]
SLOW = [pytest.param(syntax, seed, marks=pytest.mark.slow) for syntax in SYNTAXES for seed in range(1, 4)]
every_syntax = pytest.mark.parametrize(("syntax", "seed"), QUICK + SLOW)
CITIES = ("Oslo", "007", ' Zü"rich\\ ', "a\n\n  b\n", "", "null", "</b>, [x]: {y}", "東京")
OTHERS = {"days": 3, "extra": {"a b": [1.5, None, "x"]}, "tags": ["b", "a"], "wind": None}


def output(syntax, rng, prose=True):
    """A model that thinks and then calls, the rules that read it, and its calls and its text."""
    arguments = {"city": rng.choice(CITIES)} | {name: value for name, value in OTHERS.items() if rng.random() < 0.4}
    calls = [("wx", arguments), ("wx_time", {})][: 1 if syntax == "gpt-oss" else 2]
    before, after = ("Wait <b>.", " Done.") if prose and not SYNTAXES[syntax].unmarked else ("", "")
    said, reasoning = f"{'<think>' * prose}Hm.</think>{before}{write_calls(syntax, calls)}{after}", THINK
    if syntax == "gpt-oss":
        said, reasoning = f"{HARMONY.open}Hm.<|end|><|start|>assistant{write_calls(syntax, calls)}", HARMONY
    prompt = "_" if prose or syntax == "gpt-oss" else "<think>"
    script = Script(said, syntax, partial(split_anywhere, rng=rng), prompt)
    return script, {"reasoning": reasoning}, calls, before + after


@every_syntax
def test_a_budget_delivers_a_prefix_of_the_calls_and_a_resume_the_rest(syntax, seed):
    rng = random.Random(f"{syntax} {seed}")
    script, rules, calls, text = output(syntax, rng)
    whole = script.play(**rules)
    assert (made(whole), whole.text, whole.reasoning_text, whole.finish.reason) == (calls, text, "Hm.", Reason.EOS)
    assert whole.finish.tool_calls == whole.calls
    assert len({call.id for call in whole.calls}) == len(calls)
    budgets = range(len(script.pieces) + 1)
    # Each budget plays the whole output again, so only the first slow seed tries them all.
    count = {0: 3, 1: len(budgets)}.get(seed, 10)
    for budget in rng.sample(budgets, min(count, len(budgets))):
        cut = script.play(max_tokens=budget, **rules)
        assert cut.calls == whole.calls[: len(cut.calls)]
        assert cut.finish.reason is Reason.MAX_TOKENS
        assert text.startswith(cut.text) or "<think>".startswith(cut.text)
        first = script.play(max_tokens=budget, resumable=True, **rules)
        assert (first.calls, first.text + first.finish.held_text) == (cut.calls, cut.text) or not first.reasoning_text
        parts = drive(script.begin(first.finish.snapshot, **rules), script.choose, played=Played(first.tokens))
        assert (first.text + parts.text, parts.tokens) == (text, whole.tokens)
        assert [(c.id, c.index, c.arguments) for c in first.calls + parts.calls] == [
            (c.id, c.index, c.arguments) for c in whole.calls
        ]


@every_syntax
@pytest.mark.parametrize("options", [{"choice": "required"}, {"format": Format("json_schema", '{"type": "object"}')}])
def test_a_valid_call_is_never_overruled_with_drafts_or_without(syntax, seed, options):
    script, rules, calls, _ = output(syntax, random.Random(f"{syntax} {seed} valid"), prose=False)
    tokens = ids(script.model, script.pieces)
    played = script.play(enforce=True, **rules, **options)
    assert (made(played), played.text, played.tokens) == (calls, "", (*tokens, 0))
    assert script.play(enforce=True, guess=lambda position: tokens[position:], **rules, **options) == played


@every_syntax
def test_whatever_the_model_wants_a_required_call_fits_its_schema(syntax, seed):
    rng = random.Random(f"{syntax} {seed} wild")
    script, _, _, _ = output(syntax, rng)
    size, own = len(script.model.vocabulary), ids(script.model, script.pieces)
    closers = [t for t, piece in enumerate(script.model.vocabulary.pieces) if set(piece) & set(b'"}<>\n)')]

    def choose(position, constraint):
        bits = allowed(script.model, constraint)
        wishes = [rng.choice(rng.choice([own, closers, closers, range(size)])) for _ in range(20)]
        return next((token for token in wishes if bits[token]), rng.choice(np.flatnonzero(bits).tolist()))

    for _ in range(3 if seed else 1):
        played = drive(script.begin(choice="required", only=["wx"], parallel=False, max_tokens=400), choose)
        assert played.text == ""
        assert played.finish.reason in (Reason.TOOL_CALL, Reason.MAX_TOKENS, Reason.EOS)
        assert played.calls or played.finish.cut_call
        for call in played.calls:
            jsonschema.validate(json.loads(call.arguments), WEATHER)
