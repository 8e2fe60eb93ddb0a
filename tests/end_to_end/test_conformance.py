"""The stopping rules from outside: a real server on a scripted model, held against the cases and the oracle."""

import json
from typing import NamedTuple

import jsonschema
import pytest

from tests.end_to_end.calls import Stream, complete, generate
from tests.end_to_end.web import COMPLETIONS, ask
from tests.running import Server, serving
from tests.scripted import oracle, tape
from tests.scripted.cases import Case, all_cases

TRUNCATED = {"MAX_TOKENS", "CONTEXT", "TIME", "REPETITION", "CANCELLED", "SHUTDOWN"}
BY_ORACLE = ("core", "random")
AHEAD = ("--run-ahead", "on", "--speculation", "on")


class Trial(NamedTuple):
    case: Case
    start: dict
    ids: dict[bytes, int]
    outcome: oracle.Outcome | None


class Stage(NamedTuple):
    server: Server
    trials: list[Trial]
    runs_ahead: bool


def fits(case, family):
    """A SentencePiece token is one raw byte or whole characters, never a mix."""
    return family == "byte-level" or all(len(p) == 1 or p.decode(errors="ignore").encode() == p for p in case.script)


def prepare(folder, cases, family):
    reel = tape.build(folder, [case.script for case in cases], family)
    for index, case in enumerate(cases):
        prompt, rules, outcome = reel.prompt(index, case.prompt_tail), dict(case.rules), None
        if case.group in BY_ORACLE:
            outcome = oracle.play(case.script, rules, reel.length - len(prompt))
            assert (outcome.shown[-1], outcome.reason) == (case.text, case.reason), case.name
        if "stop_tokens" in rules:
            rules["stop_token_ids"] = [reel.ids[piece] for piece in rules.pop("stop_tokens")]
        start = {"tokens": {"ids": prompt}, "sampling": {"temperature": 0}, "stopping": rules} | case.start
        start["sampling"] = {name: float(value) for name, value in start["sampling"].items()}
        yield Trial(case, start, reel.ids, outcome)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("byte-level", 0, 20, ()), id="byte-level"),
        pytest.param(("sentencepiece", 1, 20, AHEAD), id="sentencepiece-ahead", marks=pytest.mark.slow),
        pytest.param(("byte-level", 2, 150, AHEAD), id="byte-level-ahead", marks=pytest.mark.slow),
        pytest.param(("sentencepiece", 3, 150, ()), id="sentencepiece", marks=pytest.mark.slow),
    ],
)
def stage(request, tmp_path_factory):
    family, seed, count, flags = request.param
    folder = tmp_path_factory.mktemp("tape")
    trials = list(prepare(folder, [case for case in all_cases(seed, count, []) if fits(case, family)], family))
    with serving(folder, "--threads", 1, *flags) as server:
        yield Stage(server, trials, bool(flags))


def check_each(stage, groups, check):
    trials = [trial for trial in stage.trials if trial.case.group in groups]
    assert trials
    for trial in trials:
        try:
            check(stage.server, trial)
        except AssertionError as error:
            error.add_note(f"in the case {trial.case.name!r}")
            raise
    stage.server.wait_until_idle()


def check_stream(server, trial):
    case, reply = trial.case, Stream(server, **trial.start)
    for message in case.then:
        reply.send(**message)
    assert reply.end().status == case.status, reply.details
    if case.reason is None:
        return
    assert (reply.reason, reply.reasoning) == (case.reason, case.reasoning)
    assert case.text in (None, reply.text)
    assert reply.text.startswith(case.begins)
    wanted = {"truncated": case.reason in TRUNCATED, **case.finish}
    assert {name: getattr(reply.finish, name) for name in wanted} == wanted
    assert reply.started.prompt_tokens == reply.finish.usage.prompt_tokens == len(trial.start["tokens"]["ids"])
    if case.streams:
        assert any(event.delta.text for event in reply.events[:-2])
    if "max_tokens" in case.rules and not case.then:
        assert len(reply.tokens) <= case.rules["max_tokens"]
    if schema := case.start.get("format", {}).get("json_schema"):
        jsonschema.validate(json.loads(reply.text), json.loads(schema))
    if outcome := trial.outcome:
        assert reply.tokens == [trial.ids[piece] for piece in outcome.pieces]
        assert reply.finish.matched_text == outcome.matched_text
        if case.reason in ("EOS", "STOP_TOKEN"):
            assert reply.finish.matched_token_id == reply.tokens[-1]
        check_promptness(reply, outcome)
        joined = complete(server, **trial.start)
        assert (joined.output.text, joined.finish.reason) == (reply.text, reply.finish.reason)


def check_promptness(reply, outcome):
    """Before the last token, the caller has all the safe text and nothing else."""
    count, text = 0, ""
    for event in reply.events[1:-1]:
        count, text = count + len(event.delta.token_ids), text + event.delta.text
        if count < len(outcome.pieces):
            assert text == outcome.shown[count]


def check_resume(server, trial):
    rules = trial.start["stopping"]
    for cut in range(max(1, rules.get("min_tokens", 0)), len(trial.outcome.pieces)):
        first = generate(server, **trial.start | {"resumable": True, "stopping": rules | {"max_tokens": cut}})
        assert (first.reason, first.text) == ("MAX_TOKENS", trial.outcome.shown[cut])
        rest = {"max_tokens": rules["max_tokens"] - cut} if "max_tokens" in rules else {}
        second = generate(server, resume_token=first.finish.resume_token, stopping=rest)
        assert (second.reason, first.text + second.text) == (trial.case.reason, trial.case.text)


def check_http(server, trial):
    names = {"stop_strings": "stop", "include_stop": "include_stop_str_in_output"}
    body = {names.get(name, name): value for name, value in trial.start["stopping"].items()}
    body |= {"prompt": trial.start["tokens"]["ids"], "temperature": 0, "stream": True}
    *chunks, done = ask(server, COMPLETIONS, body).events
    parts = [chunk["choices"][0] for chunk in chunks]
    assert ("".join(part["text"] for part in parts), done) == (trial.case.text, "[DONE]")
    reasons = [(part["finish_reason"], part["finish"]["reason"]) for part in parts if part["finish_reason"]]
    assert reasons == [("length" if trial.case.reason in TRUNCATED else "stop", f"FINISH_REASON_{trial.case.reason}")]


@pytest.mark.parametrize("group", ["core", "random", "refusals", "rules", "reasoning", "landing"])
def test_each_case_gets_its_answer_and_wastes_nothing(stage, group):
    before = stage.server.metric("stopline_wasted_tokens_total")
    check_each(stage, [group], check_stream)
    cases = [trial.case for trial in stage.trials if trial.case.group == group]
    # An end that is not in the tokens may waste the step in flight.
    from_outside = sum(case.reason in ("TIME", "CANCELLED") for case in cases)
    allowed = 2 * len(cases) if stage.runs_ahead else from_outside
    assert stage.server.metric("stopline_wasted_tokens_total") - before <= allowed


def test_the_same_rules_hold_over_http(stage):
    check_each(stage, BY_ORACLE, check_http)


def test_an_answer_cut_after_any_token_resumes_to_the_uncut_one(stage):
    check_each(stage, BY_ORACLE, check_resume)
