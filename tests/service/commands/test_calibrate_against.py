"""`stopline calibrate --against`, on scripted models whose endings differ by a known amount."""

import json
import math
import socket

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from service.commands import main
from service.commands.calibrate.comparing import paired
from tests.running import serving
from tests.scripted import chain

# Raw prompts, by what the changed model does with them.
SAME, HESITANT, HASTY, ENDLESS, BROKEN = "A", "B", "C", "D", "N"
TALK = [
    "A|Yes|.|<eot>",
    "<assistant>|Yes",
    "B|One|, two|!|<eot>",
    "C|Red|, green|, blue|;|<eot>",
    "D|\x1b[2J|:|<eot>",
    "F|so| on|<eot>",
    "N|fine|<eot>",
    "?|<think>|Hm|</think>|Yes",
]
# After a piece, the probabilities of what follows.
CHANGES = {
    "!": {"<eot>": 0.5, "<eos>": 0.25, "x": 0.25},
    "Red": {"<eot>": 0.6, ", green": 0.4},
    ", green": {"<eot>": 0.5, ", blue": 0.5},
    ":": {":": 0.9, "<eot>": 0.1},
    "fine": {"POISON": 1},
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    chain.build(folder := tmp_path_factory.mktemp("reference"), TALK)
    with serving(folder, "--threads", 1, "--fail-on-truncation") as server:
        yield server.address


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    """Its own default is to sample at random, its template has a word more, and a word is an end token."""
    folder = tmp_path_factory.mktemp("changed")
    ids = chain.build(folder, TALK, "Hello" + chain.CHAT_TEMPLATE, do_sample=True, temperature=50.0)
    weights = load_file(folder / "model.safetensors")
    head = weights["lm_head.weight"]
    for piece, following in CHANGES.items():
        head[:, ids[piece.encode()]] = -2
        for token, probability in following.items():
            # The norm scales a one-hot embedding by the root of the width.
            head[ids[token.encode()], ids[piece.encode()]] = math.log(probability) / math.sqrt(chain.WIDTH)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    with serving(folder, "--threads", 1, "--add-end-tokens", ids[b" on"]) as server:
        yield server.address


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """As many tokens as the reference, but other ones, and one end token fewer."""
    talk = ["A|Y|es|.|<eot>", "<assistant>|Y", "B|p1|p2|p3|p4|p5|p6|p7|p8|p9|p10"]
    ids = chain.build(folder := tmp_path_factory.mktemp("foreign"), talk)
    assert len(ids) == len(chain.build(tmp_path_factory.mktemp("sized"), TALK))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["merges"].append(["e", "s"])
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with serving(folder, "--threads", 1, "--remove-end-tokens", ids[b"<eom>"]) as server:
        yield server.address


@pytest.fixture
def run(reference, tmp_path, capsys):
    def run(other, prompts, *words, raw=True):
        (path := tmp_path / "prompts.txt").write_text("\n".join(prompts))
        words = ["--server", reference, "--against", other, "--max-tokens", 12, *["--raw"] * raw, *words]
        status = main(["calibrate", str(path), *map(str, words)])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in words else out + err

    return run


def both(figure):
    return pytest.approx((figure["reference"], figure["other"]), abs=2e-3)


def test_a_model_against_itself_shows_exactly_no_difference(run, reference):
    prompts = [SAME, HESITANT, HASTY] * 4
    status, result = run(reference, prompts, "--temperature", 3, "--json")
    assert (status, result["version"], result["differences"], result["most_different"]) == (0, 1, [], [])
    assert result["identical"]["estimate"] == 1
    assert result["identical"]["low"] < 0.8
    for figure in (result["length"]["mean"], result["at_end"]["mean"], result["before_end"]["mean"]):
        assert (figure["difference"], figure["interval"]) == (0, [0, 0])
    assert result["truncation"]["interval"][0] < 0 < result["truncation"]["interval"][1]
    shown = run(reference, prompts)[1]
    assert "Verdict: no difference shown" in shown
    assert "the same fingerprint" in shown


def test_a_weaker_ending_is_seen_even_when_the_answers_are_the_same(run, changed):
    _, result = run(changed, [HESITANT] * 8, "--json")
    assert (result["identical"]["estimate"], result["differences"]) == (1, ["at_end"])
    assert both(result["at_end"]["mean"]) == (1, 0.75)
    assert both(result["before_end"]["mean"]) == (0, 0)


def test_early_stops_are_measured_past_the_place_where_the_other_model_ended(run, changed):
    _, result = run(changed, [HASTY] * 8, "--json")
    assert result["differences"] == ["length", "before_end"]
    assert both(result["length"]["median"]) == (5, 2)
    assert both(result["before_end"]["mean"]) == (0, 1 - 0.4 * 0.5)
    shown = run(changed, [HASTY] * 8)[1]
    assert "its answers are shorter\n  it is more likely to end before the reference did" in shown
    assert "To do: find the other model's own budget" in shown


def test_truncation_is_counted_and_the_prompts_that_differ_most_come_first(run, changed):
    status, result = run(changed, [SAME] * 9 + [HESITANT] + [ENDLESS] * 10, "--json")
    assert (status, result["differences"]) == (0, ["length", "truncation", "at_end"])
    assert both(result["truncation"]) == both(result["finish_reasons"]["MAX_TOKENS"]).expected == (0, 0.5)
    assert result["length"]["mean"]["difference"] == (12 - 3) / 2
    assert [example["line"] for example in result["most_different"]] == [11, 12, 13, 14, 15]


def test_a_word_that_only_the_other_model_ends_at_is_an_early_stop(run, changed):
    _, result = run(changed, ["F"], "--json")
    assert both(result["before_end"]["mean"]) == (0, 1)
    assert "the end tokens differ" in result["notes"][-1]


def test_what_cut_answers_hide_is_named(run, changed):
    _, result = run(changed, [HESITANT] * 8, "--max-tokens", 2, "--json")
    assert (result["at_end"], result["differences"]) == (None, [])
    assert "only 0 scored answers have an end token" in result["notes"][0]
    assert "both models were cut on 8 of 8" in result["notes"][1]


def test_both_models_get_the_references_sampling(run, changed):
    _, result = run(changed, [SAME] * 8, "--top-k", 40, "--json")
    assert (result["identical"]["estimate"], result["sampling"]["temperature"], result["sampling"]["top_k"]) == (
        1,
        0,
        40,
    )
    assert result["notes"][0].startswith("the default sampling differs")


def test_too_few_prompts_show_no_difference_however_large(run, changed):
    status, shown = run(changed, [ENDLESS] * 7)
    assert status == 3
    assert "Verdict: no difference shown\n  too few prompts: a difference needs at least 8" in shown
    assert "\x1b" not in shown
    assert r"'\x1b[2J:'" in shown


def test_failed_calls_are_named_beside_the_figures_of_the_rest(run, changed):
    status, result = run(changed, [SAME, BROKEN, SAME], "--json")
    assert (status, result["prompts"], result["pairs"]) == (1, 3, 2)
    assert [(one["line"], one["model"], one["stage"]) for one in result["failures"]] == [(2, "other", "answering")]
    assert "line 2, the other model, answering: INTERNAL" in run(changed, [SAME, BROKEN])[1]
    status, shown = run(changed, [BROKEN])
    assert status == 1
    assert "none of the 1 prompts; the other model, on line 1: INTERNAL" in shown


def test_another_template_is_named_and_each_model_reads_its_own(run, changed):
    _, result = run(changed, ["Well?"], "--json", raw=False)
    assert "1 prompts have other tokens" in result["notes"][-1]
    assert both(result["at_end"]["mean"]) == (1, 1)
    assert both(result["before_end"]["mean"]) == (0, 0)


@pytest.mark.parametrize("raw", [True, False])
def test_models_with_other_tokens_are_compared_by_their_text(run, foreign, raw):
    _, result = run(foreign, [SAME], "--json", raw=raw)
    assert (result["length"]["unit"], result["identical"]["estimate"]) == ("characters", 1)
    assert both(result["length"]["mean"]) == (4, 4)
    assert both(result["at_end"]["mean"]) == (1, 1)
    assert [note.split(" differ")[0] for note in result["notes"]] == ["the end tokens", "the tokenizers"]


def test_a_trace_is_scored_only_by_a_model_with_the_same_tokens(run, changed, foreign):
    words = ["--reasoning-open", "<think>", "--reasoning-close", "</think>", "--json"]
    assert run(changed, ["?"], *words)[1]["at_end"]["answers"] == 1
    _, result = run(foreign, ["?", SAME], *words)
    assert result["at_end"]["answers"] == 1
    assert "1 answers were not scored" in result["notes"][-1]


def test_a_missing_server_is_named_by_its_flag(run):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        status, shown = run(f"127.0.0.1:{unheard.getsockname()[1]}", [SAME])
    assert status == 1
    assert "--against: no server answers" in shown


@pytest.mark.parametrize(
    "words",
    [
        ["--target-truncation", "0.05"],
        ["--target-length", 5],
        ["--try-stop", "x"],
        ["--max-time-ms", 100],
        ["--land-on-time"],
        ["--against", ""],
        ["--against", "model.gguf"],
        ["--against", "model.GGUF"],
    ],
)
def test_flags_that_make_no_sense_in_a_comparison_are_refused(run, reference, words):
    with pytest.raises(SystemExit, match="2"):
        run(reference, [SAME], *words)


def test_pairing_finds_a_small_shift_among_lengths_that_vary_widely():
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(4, 1, 60)
    shifted = lengths + generator.normal(2, 1, 60)
    assert paired.differs(lengths, shifted, 0.01)
    for figure in (paired.compare_means(lengths, shifted, 0.95), paired.compare_quantiles(lengths, shifted, 0.5, 0.95)):
        assert 0 < figure.interval[0] < 2 < figure.interval[1] < 5
    assert paired.compare_quantiles(lengths[:35], shifted[:35], 0.9, 0.95).interval is None


@pytest.mark.slow
def test_intervals_hold_the_truth_and_false_alarms_are_as_rare_as_claimed():
    generator, trials = np.random.default_rng(0), 300
    held, alarms = np.zeros(4), 0
    for _ in range(trials):
        first, second = np.minimum(
            256, np.exp(generator.normal(4, 0.7, 60) + generator.normal(0, 0.4, (2, 60))).round()
        )
        figures = [
            paired.compare_means(first, second, 0.95),
            *(paired.compare_quantiles(first, second, share, 0.95) for share in (0.5, 0.9)),
            paired.compare_rates(first == 256, second == 256, 0.95),
        ]
        held += [low <= 0 <= high for low, high in (figure.interval for figure in figures)]
        alarms += paired.differs(first, second, 0.05)
    print(f"held {held / trials}, false alarms {alarms / trials}")
    assert min(held) / trials > 0.92
    assert alarms / trials < 0.08


def test_a_comparison_of_cut_answers_asks_for_a_higher_cap(run, reference):
    assert "To do: run again with --max-tokens 2," in run(reference, [SAME] * 8, "--max-tokens", 1)[1]
