"""A mask may be too generous, since the reader has the last word. It must never bar what the reader would take."""

import itertools
from dataclasses import replace

import pytest

from stopping.tools.syntaxes import write_calls
from tests.stopping.playing import allowed, ids, model_with
from tests.stopping.tools.calling import SPECIAL, Script

# As in real vocabularies, far more tokens fit between values than a mask has the time to judge.
CROWD = [bytes(run) for length in (2, 3) for run in itertools.product(b' \n,]}"1<t', repeat=length)]


@pytest.mark.parametrize("syntax", ["qwen-xml", "gemma4", "llama4"])
def test_a_mask_that_is_cut_short_keeps_every_token_that_fits_and_bars_most_others(syntax):
    text = write_calls(syntax, [("wx", {"city": "x", "extra": {"a": [1, True]}})])
    script = Script(text, syntax)
    crowded = model_with([*script.pieces, *CROWD], [marker.encode() for marker in SPECIAL.findall(text)])
    script.model = model = replace(crowded, tool_syntax=syntax)
    generation, crowd = script.begin(choice="required"), ids(model, CROWD)
    calls, wrong, barred = generation._segments.calls, 0, 0
    generation.advance(())
    for token in ids(model, script.pieces):
        bits = allowed(model, generation.constraint())
        fitting = {each for each in crowd if calls.after(calls.here(), each)}
        assert [model.vocabulary.pieces[each] for each in fitting if not bits[each]] == []
        wrong, barred = wrong + len(crowd) - len(fitting), barred + sum(not bits[each] for each in crowd)
        generation.advance([token])
    assert barred > 0.7 * wrong
