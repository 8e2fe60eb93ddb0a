"""Models that write headers, messages and footers around their trace and their answer."""

import json
import random
import re

import numpy as np
import pytest

from stopping import Format, InvalidRequest, Reason, Snapshot, Steer
from stopping.segments.families import KNOWN_MARKERS, family_of, markers_shown
from tests.stopping.playing import Played, allowed, drive, ids, scripted, split_anywhere
from tests.stopping.segments.families import ANALYSIS, FINAL, GEMMA, GPT_OSS, GRANITE, KINDS, NEXT, SOLAR, pieces

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
either_token = pytest.mark.parametrize("special", [True, False], ids=["special", "ordinary"])
COMMENTARY = "<|channel|>commentary<|message|>"
DIGITS = Format("regex", "[0-9]+")


def texts(played):
    return played.reasoning_text, played.text


@every_kind
@either_token
@pytest.mark.parametrize("format", [None, DIGITS])
def test_trace_and_answer_are_clean(kind, special, format):
    played = kind.play(kind.saying("Easy sum.", "42"), special, format=format)
    finish = played.finish
    assert texts(played) == ("Easy sum.", "42")
    assert (finish.reason, finish.reasoning_tokens, finish.reasoning_open) == (Reason.EOS, 3, False)
    assert not finish.reasoning_cut


@every_kind
def test_the_texts_are_the_same_under_any_split(kind):
    rng, ends = random.Random(0), pieces(kind.ends)
    for _ in range(20):
        parts = re.split(f"({re.escape(kind.ends or '¦')})", kind.saying("é <| a", "\n\n4 < ▷\nmore"))
        script = [
            p for part in parts if part for p in (ends if part == kind.ends else split_anywhere(part.encode(), rng))
        ]
        assert texts(kind.play(script, special=False, stop_strings=("\n",))) == ("é <| a", "\n\n4 < ▷")


@pytest.mark.parametrize("kind", [kind for kind in KINDS.values() if "|>" in kind.close], ids=lambda kind: kind.open)
@either_token
def test_no_cut_shows_a_header_or_calls_a_trace_answered(kind, special):
    script = pieces(kind.saying("one two", "4 2"))
    for budget in range(1, len(script) + 1):
        played = kind.play(script, special, max_tokens=budget)
        assert "one two".startswith(played.reasoning_text)
        assert "4 2".startswith(played.text)
        assert played.finish.reasoning_open <= (not played.text)


@every_kind
@pytest.mark.parametrize("limit", [{"budget": 2}, {"reserve": 3}])
def test_a_budget_or_a_reserve_feeds_all_that_comes_before_the_answer(kind, limit):
    model = kind.model([b" so"])
    opening = ids(model, pieces(kind.says.partition("{T}")[0]))
    generation = kind.begin(model, max_tokens=40, **limit)
    played = drive(generation, lambda position, _: (*opening, *ids(model, [b" so"]) * 40)[position])
    said = b"".join(model.vocabulary.pieces[token] for token in played.tokens).decode()
    assert said == kind.says.partition("{T}")[0] + played.reasoning_text + kind.close + played.text
    assert (played.reasoning_text if "budget" in limit else played.text) == " so" * max(limit.values())
    assert played.finish.reasoning_cut


@pytest.mark.parametrize(
    ("said", "trace", "answer"),
    [
        (f"{FINAL}4", "", "4"),
        (f"{ANALYSIS}a{NEXT}<|channel|>final <|constrain|>json<|message|>4", "a", "4"),
        (f"{ANALYSIS}a{NEXT}{ANALYSIS}b\n{NEXT}{ANALYSIS}c{NEXT}{FINAL}4", "a\nb\nc", "4"),
        (f"{ANALYSIS}a{NEXT} to=python<|channel|>commentary code<|message|>b{NEXT}{FINAL}4", "a\nb", "4"),
        (f"{ANALYSIS}a{NEXT}<|channel|>commentary to=python<|message|>b{NEXT}{FINAL}4", "a\nb", "4"),
        (f"{ANALYSIS}a<|end|>{FINAL}4", "a", "4"),
        ("4", "", "4"),
    ],
)
@pytest.mark.parametrize("format", [None, DIGITS])
def test_each_of_gpt_osss_messages_goes_where_its_header_says(said, trace, answer, format):
    played = GPT_OSS.play(said, format=format)
    assert (*texts(played), played.finish.reason, played.finish.overruled_tokens) == (trace, answer, Reason.EOS, 0)


def test_commentary_is_for_the_user_but_is_never_the_document():
    said = f"{ANALYSIS}a{NEXT}{COMMENTARY}Adding.{NEXT}{ANALYSIS}b{NEXT}{FINAL}4"
    assert texts(GPT_OSS.play(said, stop_strings=("\n",))) == ("a\nb", "Adding.\n4")
    assert texts(GPT_OSS.play(said, format=DIGITS)) == ("a\nAdding.\nb", "4")


def test_the_budget_counts_every_message_of_the_trace():
    played = GPT_OSS.play(f"{ANALYSIS}a b{NEXT}{ANALYSIS}c??????4", budget=3)
    assert (*texts(played), played.finish.reasoning_tokens, played.finish.reasoning_cut) == ("a b\nc", "4", 3, True)


@pytest.mark.parametrize("rules", [{"reserve": 1}, {"format": DIGITS}])
def test_a_trace_with_no_room_becomes_the_final_message_and_says_so(rules):
    played = GPT_OSS.play(f"{ANALYSIS}4", max_tokens=6, **rules)
    assert (*texts(played), played.finish.reasoning_cut) == ("", "4", True)


def test_a_broken_header_is_text_unless_a_format_must_follow():
    assert GPT_OSS.play(f"{ANALYSIS}a{NEXT} four").text == " four"
    assert GPT_OSS.play(f"{ANALYSIS}a{NEXT} x y z 4", format=DIGITS).text == "4"


@pytest.mark.parametrize("stop", range(1, 6))
def test_an_end_token_between_trace_and_answer_leaves_no_answer_unless_one_is_reserved(stop):
    script = pieces(GPT_OSS.saying("a", "4"))
    script[4 + stop] = b"<|return|>"
    played = GPT_OSS.play(script)
    assert (*texts(played), played.finish.reasoning_open) == ("a", "", True)
    played = GPT_OSS.play(script, reserve=2)
    assert (*texts(played), played.finish.reasoning_open, played.finish.reasoning_cut) == ("a", "4", False, True)


@pytest.mark.parametrize("name", ["granite", "kimi", "cohere"])
@either_token
def test_an_output_that_ends_before_the_answers_header_is_whole_has_no_answer(name, special):
    kind = KINDS[name]
    script, end = pieces(kind.saying("a", "").partition(kind.close)[0]), family_of(kind.open, kind.close).end
    ended = kind.play(script + pieces(end), special)
    assert (*texts(ended), ended.finish.reason, ended.finish.reasoning_open) == ("a", "", Reason.EOS, True)
    for said in range(len(pieces(end)), len(pieces(kind.close))):
        cut = kind.play(kind.saying("a", "4"), special, max_tokens=len(script) + said)
        assert (*texts(cut), cut.finish.reasoning_open) == ("a", "", True)


@pytest.mark.parametrize("name", ["gpt-oss", "granite", "apriel"])
def test_a_snapshot_of_the_first_release_goes_on_with_its_markers_as_a_plain_pair(name):
    """That release has sent the "<" or "[" that a layout would hold for its footer."""
    kind = KINDS[name]
    first, rest = pieces(f"{kind.open}a{kind.close}b<["), pieces("<[")
    model = kind.model(first)
    for cut in (len(first) - 1, len(first)):
        snapshot = Snapshot(
            tokens=ids(model, first[:cut]), stop_strings=(), answer_sent=cut - len(first) + 3, trace_sent=1
        )
        for piece in rest:
            generation = kind.begin(model, resume=snapshot, max_tokens=1, resumable=True)
            played = drive(generation, scripted(model, [piece]))
            snapshot = played.finish.snapshot
            assert played.text == piece.decode()


@every_kind
def test_only_a_layout_is_noted_in_a_snapshot_so_that_the_first_release_reads_all_others(kind):
    snapshot = kind.play(kind.saying("a", "4"), max_tokens=1, resumable=True).finish.snapshot
    assert snapshot.has_layout == (kind is not KINDS["qwen"])


@pytest.mark.parametrize("said", ["<|channel>thought<channel|>4", "<|channel><channel|>4", "4"])
def test_gemma_may_skip_its_thought(said):
    assert texts(GEMMA.play(said)) == ("", "4")


def test_the_end_token_that_closes_solars_trace_is_no_end_for_any_rule():
    script = pieces(SOLAR.saying("a", "4"))
    assert texts(SOLAR.play(script, min_tokens=6)) == ("a", "4")
    model = SOLAR.model(script)
    generation, end = SOLAR.begin(model, eos_bias=-100), ids(model, [b"<|end|>"])[0]
    generation.advance(ids(model, script[:2]))
    assert end not in dict(generation.constraint().bias)
    assert generation.look_ahead([70, 70], 2)[0] == ()
    generation.advance(ids(model, script[2:6]))
    assert end in dict(generation.constraint().bias)
    assert SOLAR.play(script, max_tokens=3, resumable=True).finish.snapshot


def test_granites_tags_are_text_in_an_answer_with_no_trace():
    assert GRANITE.play("<response>4</response>").text == "<response>4</response>"


def test_a_footer_that_fails_is_text_and_stops_see_it():
    assert GRANITE.play("<think></think><response>a</resp b").text == "a</resp b"
    assert GRANITE.play("<think></think><response>a</resp", stop_strings=("/r",)).text == "a<"


def test_a_stop_string_can_still_spell_a_footer():
    played = GPT_OSS.play(f"{COMMENTARY}a{NEXT}{FINAL}b", stop_strings=("<|end|>",))
    assert (played.text, played.finish.reason) == ("a", Reason.STOP_STRING)


def test_every_family_is_told_from_the_others_by_what_it_writes():
    assert len(set(KNOWN_MARKERS)) == len(KNOWN_MARKERS)
    for name, kind in KINDS.items():
        advice = "<think></think><response></response>" if name == "granite" else ""
        assert markers_shown(advice + kind.prompt + kind.says) == (kind.open, kind.close)
    assert markers_shown("<|turn>system\n<|think|>") is None


FORMATS = [None, None, DIGITS, Format("regex", r" ?<[ab]*|\n to"), Format("regex", r"[\s\S]{2,}")]
FORMATS.append(Format("json_schema", json.dumps({"type": "array", "items": {"type": "integer"}, "minItems": 2})))
TROUBLE = [*pieces("a to 1,[]< \n\n b <|constrain|>commentary<eos>\n¦[ \n¦< >¦1 >¦ to"), b"\xe2", b"\x96\xb7", b" \xe2"]


def troubled(seed):
    """A kind, rules, and a model that mostly says what comes next in its family's layout, and now and then anything."""
    rng = random.Random(seed)
    kind = rng.choice(list(KINDS.values()))
    model = kind.model(TROUBLE, special=rng.random() < 0.5)
    layout = ids(model, pieces(kind.saying("a", "1") * 2))
    rules = {"max_tokens": rng.randint(1, 40), "budget": rng.choice([None, None, 0, 3]), "reserve": rng.choice([0, 3])}
    rules |= {"format": format} if (format := rng.choice(FORMATS)) else {"stop_strings": ("\n", "b<")}
    wishes, place, noise = [], 0, rng.choice([0.05, 0.2, 0.5])
    for _ in range(40):
        place = rng.randrange(len(layout)) if rng.random() < noise / 3 else place
        strays = rng.random() < noise
        wishes.append([*([] if strays else [layout[place % len(layout)]]), *ids(model, rng.choices(TROUBLE, k=6))])
        place += not strays

    def choose(position, constraint):
        bits = allowed(model, constraint)
        return next((token for token in wishes[position] if bits[token]), int(np.flatnonzero(bits)[-1]))

    steers = {rng.randrange(12): Steer(wrap_up=True)} if rng.random() < 0.2 else {}
    return kind, model, rules, choose, steers


@pytest.mark.parametrize(
    "seeds", [range(120), pytest.param(range(120, 3000), marks=pytest.mark.slow)], ids=["short", "long"]
)
def test_any_output_gives_a_valid_document_and_resumes_exactly(seeds):
    for seed in seeds:
        kind, model, rules, choose, steers = troubled(seed)
        try:
            generation = kind.begin(model, **rules)
        except InvalidRequest:  # The budget is too small for the format.
            continue
        expected = drive(generation, choose, dict(steers))
        if format := rules.get("format"):
            assert expected.finish.landed == expected.finish.reason.truncated, seed
            assert not expected.finish.reasoning_open, seed
            assert re.fullmatch(format.source if format.kind == "regex" else r"\s*\[[-\d,\s]+\]", expected.text), seed
        rng = random.Random(seed)
        events, played, snapshot = (
            {at: Reason.SHUTDOWN for at in range(40) if rng.random() < 0.3} | steers,
            Played(),
            None,
        )
        while not played.finish or played.finish.reason is Reason.SHUTDOWN:
            left = {"max_tokens": rules["max_tokens"] - len(played.tokens)}
            snapshot = drive(kind.begin(model, resume=snapshot, **rules | left), choose, events, played).finish.snapshot
        for part in (
            lambda p: p.tokens,
            texts,
            lambda p: (p.finish.reason, p.finish.reasoning_cut, p.finish.reasoning_open),
        ):
            assert part(played) == part(expected), seed


def test_wrap_up_closes_a_document_from_anywhere_in_a_header():
    script = pieces(GPT_OSS.saying("a", "4"))
    model = GPT_OSS.model(script)
    for position in range(len(script) - 2):
        generation = GPT_OSS.begin(model, format=DIGITS)
        played = drive(generation, scripted(model, script), {position: Steer(wrap_up=True)})
        assert (played.text.isdigit(), played.finish.landed) == (True, True)
