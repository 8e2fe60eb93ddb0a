"""The machine's transitions, with no `Generation` around it."""

import pytest

from stopping import Constraint, Format, InvalidRequest, Reasoning, Rules, Snapshot
from stopping.output import Output
from stopping.request import compile_rules
from stopping.segments.machine import Phase, Segments
from tests.stopping.playing import allowed, ids, model_with, split

LEAD, TRACE, ANSWER = Phase.LEAD, Phase.TRACE, Phase.ANSWER
MARKERS = Reasoning(open="<t>", close="</t>")
MODEL = model_with(split("<t>|</t>|<t|<t>a|</t>1|<t>a</t>b"))


def tokens(text):
    return ids(MODEL, split(text))


def machine(prompt="_", regex=None, reasoning=MARKERS, resume=None, **rules):
    rules, prompt = Rules(reasoning=reasoning, **rules), tokens(prompt)
    output = Output(MODEL, rules, len(prompt), len(resume.tokens) if resume else 0)
    segments = Segments(output, MODEL, rules, prompt, compile_rules((), regex and Format("regex", regex)))
    if resume:
        segments.replay(resume, segments.check)
    segments.keep_room()
    return segments, output


def phases(segments, said):
    """The phase at first, and after each token."""
    seen = [segments.phase]
    for token in tokens(said):
        segments.take(token)
        seen.append(segments.phase)
    return seen


def texts(segments, output):
    progress = segments.release((), output.answer.length, final=True)
    return progress.reasoning_text, progress.text


def choices(segments):
    """Those that are more than white space."""
    pieces = (MODEL.vocabulary.pieces[token] for token in allowed(MODEL, segments.constrain(Constraint())).nonzero()[0])
    return {piece for piece in pieces if piece.strip()}


@pytest.mark.parametrize(
    ("prompt", "said", "expected", "trace", "answer"),
    [
        ("_", "<t>|a|</t>|b", [LEAD, TRACE, TRACE, ANSWER, ANSWER], "a", "b"),
        ("_", "\n|<t|>|<|/|t|>", [LEAD, LEAD, LEAD, TRACE, TRACE, TRACE, TRACE, ANSWER], "", ""),
        ("_", "<t>a|</t>1", [LEAD, TRACE, ANSWER], "a", "1"),
        ("_", "<t>a</t>b", [LEAD, ANSWER], "a", "b"),
        ("_", " |<t|x|<t>", [LEAD, LEAD, LEAD, ANSWER, ANSWER], "", " <tx<t>"),
        ("_", "<user>|<t>|a", [LEAD, LEAD, TRACE, TRACE], "a", ""),
        ("_", "</t>", [LEAD, ANSWER], "", "</t>"),
        ("<t>|\n", "<t>|</t>|</t>", [TRACE, TRACE, ANSWER, ANSWER], "<t>", "</t>"),
        ("<t>|</t>|\n", "<t>", [ANSWER, ANSWER], "", "<t>"),
    ],
)
def test_markers_move_the_phase_and_each_segment_gets_its_own_text(prompt, said, expected, trace, answer):
    segments, output = machine(prompt)
    assert phases(segments, said) == expected
    assert texts(segments, output) == (trace, answer)


def test_an_output_without_markers_is_all_answer_and_steady():
    segments, _ = machine("<t>", reasoning=None)
    assert phases(segments, "<t>") == [ANSWER, ANSWER]
    assert segments.steady
    assert not machine(reasoning=None, regex="1")[0].steady


@pytest.mark.parametrize(("said", "phase", "trace", "answer"), [(" |<t", ANSWER, "", " <t"), ("<t>|a", TRACE, "a", "")])
def test_giving_up_on_a_marker_ends_the_lead_and_no_other_segment(said, phase, trace, answer):
    segments, output = machine()
    phases(segments, said)
    assert segments.held_text() == answer
    segments.stop_waiting(truncated=False)
    assert (segments.phase, texts(segments, output)) == (phase, (trace, answer))


def test_a_first_token_that_begins_the_document_rules_the_trace_out():
    assert phases(machine(regex="<a")[0], "<") == [LEAD, ANSWER]
    assert phases(machine(regex="a")[0], "<") == [LEAD, LEAD]


def test_a_format_guides_its_own_segment_and_is_given_only_its_tokens():
    segments, _ = machine(regex="12")
    assert choices(segments) == {b"1", b"<t>", b"<t", b"<", b"<t>a"}
    phases(segments, "<t>|1|x")
    assert b"x" in choices(segments)
    phases(segments, "</t>1")
    assert choices(segments) == {b"2"}


def test_the_trace_is_closed_at_the_last_moment_that_leaves_the_format_its_room():
    segments, _ = machine("<t>", regex="123", max_tokens=6)
    phases(segments, "a")
    assert segments.force() == ()
    phases(segments, "b")
    assert segments.force() == tokens("</t>")


@pytest.mark.parametrize(("budget", "phase", "first"), [(5, LEAD, {b"1", b"<t>", b"<t>a"}), (4, ANSWER, {b"1"})])
def test_a_trace_opens_only_in_ways_that_leave_the_format_its_room(budget, phase, first):
    segments, _ = machine(regex="123", max_tokens=budget)
    assert (segments.phase, choices(segments)) == (phase, first)


def test_a_trace_that_is_already_open_must_have_room_to_close_too():
    with pytest.raises(InvalidRequest, match="needs 4 tokens to close but the token limit is 3"):
        machine("<t>", regex="123", max_tokens=3)


def test_a_trace_that_was_barred_stays_barred_when_a_resume_brings_more_room():
    barred, _ = machine(regex="123", max_tokens=4)
    snapshot = Snapshot(tokens=(), stop_strings=(), **barred.snapshot_fields())
    assert machine(regex="123", resume=snapshot)[0].phase is ANSWER
