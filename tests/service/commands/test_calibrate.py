"""`stopline calibrate` against a scripted model, whose lengths and odds are known."""

import json
import math

import numpy as np
import pytest
from scipy import stats

from service.commands import main
from service.commands.calibrate.answers import weigh_empty_answer
from service.commands.calibrate.bias import LengthForecast
from service.commands.calibrate.trials import TrialAnswer
from tests.running import serving
from tests.scripted import chain

# Raw prompts. Their answers have 3 tokens, 7 tokens and no end.
SHORT, LONG, ENDLESS = "A", "B", "@"
TALK = ["A|Yes|.|<eot>", "B|One|, two|, three|\n|four|.|<eot>", "@|Tick| tock| Tick| tock"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    chain.build(folder, TALK)
    with serving(folder, "--threads", 1, "--fail-on-truncation") as server:
        yield server


@pytest.fixture
def run(server, tmp_path, capsys):
    def run(prompts, *words, name="prompts.txt"):
        (tmp_path / name).write_text("\n".join(prompts))
        status = main(["calibrate", str(tmp_path / name), "--server", server.address, "--raw", *map(str, words)])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in words else out + err

    return run


def test_the_budget_is_the_least_that_is_known_to_meet_the_target(run):
    prompts = [SHORT] * 20 + [LONG] * 19 + [ENDLESS]
    status, result = run(prompts, "--target-truncation", "20%", "--max-tokens", 12, "--json")
    assert (status, result["version"], result["truncated"], result["budget"]["max_tokens"]) == (0, 1, 1, 7)
    assert result["budget"]["truncation"]["estimate"] == pytest.approx(1 / 40)
    shown = run(prompts, "--target-truncation", 0.2, "--max-tokens", 12)[1]
    assert 'To do: pass --max-tokens 7, or send "max_tokens": 7' in shown


def test_every_section_says_what_to_do(run):
    shown = run([SHORT, LONG], "--target-length", 5, "--try-stop", r"\n", "--try-stop", "Q:")[1]
    _, *sections = shown.split("\n\n")
    assert ["To do: " in section for section in sections] == [True] * 5
    assert r"""pass --stop='\n', or send "stop": ["\n"]""" in shown


def test_the_looser_target_that_is_offered_to_few_prompts_gets_a_budget(run):
    assert "add at least 62 prompts, or settle for --target-truncation 31%" in run([SHORT] * 10)[1]
    assert [run([SHORT] * 10, "--target-truncation", target)[0] for target in ("31%", "30%")] == [0, 3]


def test_too_few_prompts_and_too_low_a_cap_are_both_named(run):
    status, shown = run([SHORT, LONG], "--max-tokens", 5)
    assert status == 3
    assert "needs at least 72, and there are 2" in shown
    assert "the cap is too low: 1 of 2" in shown


def test_an_answer_that_loops_is_one_that_no_budget_would_fit(run):
    prompts = [LONG] * 10 + [ENDLESS] * 10
    _, result = run(prompts, "--repetition", "2:2", "--target-truncation", 0.3, "--json")
    assert result["budget"]["estimate"] is None


def test_proposed_stops_are_counted_and_not_applied(run):
    _, result = run(
        [SHORT, LONG], "--try-stop", r"\n", "--try-stop", "Q:", "--try-stop", ".<eot>", "--try-stop", "eot", "--json"
    )
    assert [count["answers"] for count in result["stop_strings"]] == [1, 0, 2, 0]
    assert result["stop_strings"][0]["text_lost"] == pytest.approx(len("\nfour.") / len("Yes.One, two, three\nfour."))
    assert result["mean_length"] == 5


@pytest.mark.parametrize(("prompt", "sign"), [(ENDLESS, 1), (SHORT, -1)])
def test_the_bias_that_is_found_gives_the_target_length(run, prompt, sign):
    flags = ["--temperature", 1, "--max-tokens", 24, "--target-truncation", 0.9, "--json"]
    bias = run([prompt] * 30, *flags, "--target-length", 6)[1]["bias"]
    assert bias["eos_bias"] * sign > 0
    assert bias["interval"][0] < 6 < bias["interval"][1]
    assert run([prompt] * 30, *flags, f"--eos-bias={bias['eos_bias']}")[1]["mean_length"] == bias["mean_length"]


def test_a_bias_that_empties_answers_is_not_advised_and_the_floor_that_is_advised_forbids_them(run):
    flags = ["--temperature", 1, "--max-tokens", 24, "--target-length", 3]
    shown = run([ENDLESS] * 30, *flags)[1]
    assert ("run again with --min-tokens 1 " in shown, "pass --eos-bias" in shown) == (True, False)
    assert "pass --eos-bias" in run([ENDLESS] * 30, *flags, "--min-tokens", 1)[1]


def test_the_floor_that_is_advised_against_empty_answers_leaves_an_answer_of_one_token_alone(run):
    assert "pass --min-tokens 1," in run([LONG], "--eos-bias", 100)[1]
    assert run([LONG], "--eos-bias", 100, "--min-tokens", 1, "--json")[1]["mean_length"] == 2


def test_a_length_that_no_bias_gives_is_not_claimed(run):
    status, shown = run([LONG] * 3, "--stop", "two", "--target-length", 9, "--max-tokens", 12)
    assert status == 3
    assert "with end tokens forbidden the mean is still 2.0" in shown
    # This model's odds of ending are the same at every token, so greedy answers are either whole or empty.
    assert "no bias was found" in run([LONG] * 3, "--target-length", 4, "--max-tokens", 12)[1]


def test_bad_rows_are_named_and_nothing_is_run(run):
    status, shown = run(['{"prompt": "A"}', "{oops"], name="prompts.jsonl")
    assert status == 1
    assert "prompts.jsonl:2" in shown


def test_a_refused_request_is_named_by_its_line(run):
    status, shown = run([SHORT], "--min-tokens", 9, "--max-tokens", 5)
    assert status == 1
    assert "line 1: INVALID_ARGUMENT" in shown


@pytest.mark.parametrize(
    "words",
    [
        ["--target-truncation", "5"],
        ["--confidence", "nan"],
        ["--max-tokens", 0],
        ["--ignore-eos"],
        ["--fail-on-truncation"],
        ["--no-landing"],
        ["--target-length", 2000],
        ["--try-stop", ""],
        ["--try-stop", "Q: ", "--stop", "Q:"],
    ],
)
def test_flags_that_make_no_sense_are_refused(run, words):
    with pytest.raises(SystemExit, match="2"):
        run([SHORT], *words)


def answer(length, logprob, ending, cut=False):
    return TrialAnswer("x", length, cut, None if cut else 0, logprob, np.full(length, ending), np.zeros((length, 1)))


def test_the_empty_answer_is_weighed_against_whole_answers_and_cut_ones_stay_open():
    answers = [answer(5, -9, -4), answer(5, -3, -4), answer(5, -9, -4, cut=True), answer(5, -3, -4, cut=True)]
    empty = weigh_empty_answer([*answers, answer(1, -1, -1)], 0.95)
    assert (empty.likelier, empty.undecided, empty.chosen, empty.rate.estimate) == (2, 1, 1, 0.6)


@pytest.mark.parametrize("temperature", [0, 0.5, 1])
def test_one_traced_run_predicts_the_bias_for_a_length(temperature):
    generator = np.random.default_rng(0)
    odds = generator.normal(-9, 3.5, (500, 100))
    noise = temperature * generator.logistic(size=odds.shape)

    def run(bias):
        ends = odds + bias > noise
        lengths = np.where(ends.any(axis=1), ends.argmax(axis=1) + 1, 100)
        return [
            TrialAnswer("x", n, False, 0, -math.inf, row[:n], np.zeros((n, 1)))
            for n, row in zip(lengths, odds, strict=True)
        ]

    bias = LengthForecast(run(0), 0, temperature).bias_for(20, 0, 100)
    lengths = [answer.length for answer in run(bias)]
    # Greedy lengths are foreseen exactly, and sampled ones to within their own noise.
    assert np.mean(lengths) == pytest.approx(20, abs=2 * stats.sem(lengths) if temperature else 0.2)
