"""What the model says, what the caller asked for, and the right answer."""

from __future__ import annotations

import json
import random
from dataclasses import dataclass, field
from typing import Any

from tests.scripted import oracle


@dataclass
class Case:
    group: str
    name: str
    script: list[bytes]
    # Fields of Stopping, with "stop_tokens" given as pieces instead of ids.
    rules: dict[str, Any]
    text: str | None
    reason: str | None
    prompt_tail: list[bytes] = field(default_factory=list)
    # Further fields of Start, messages sent after it, and fields wanted in Finish.
    start: dict[str, Any] = field(default_factory=dict)
    then: list[dict[str, Any]] = field(default_factory=list)
    finish: dict[str, Any] = field(default_factory=dict)
    reasoning: str = ""
    status: str = "OK"
    # What the text must start with, and whether some of it must come before the last Delta.
    begins: str = ""
    streams: bool = False


def split(text: str | bytes) -> list[bytes]:
    """Token pieces, written with | between them."""
    return (text.encode() if isinstance(text, str) else text).split(b"|")


def bytewise(text: str) -> list[bytes]:
    return [bytes([value]) for value in text.encode()]


def core(name: str, script: str | bytes, text: str, reason: str, tail: str = "", **rules: Any) -> Case:
    return Case("core", name, split(script), rules, text, reason, bytewise(tail))


STOP, LENGTH = "STOP_STRING", "MAX_TOKENS"

CORE = [
    core("plain end", "All| done|<eos>|junk", "All done", "EOS"),
    core("end at once", "<eos>|junk", "", "EOS"),
    core("end token from generation_config", "hi|<eom>|junk", "hi", "EOS"),
    core("end token from the chat template", "hi|<eot>|junk", "hi", "EOS"),
    core("budget", "a|b|c", "ab", LENGTH, max_tokens=2),
    core("budget of zero", "a|b", "", LENGTH, max_tokens=0),
    core("end token on the last budgeted step", "a|b|<eos>", "ab", "EOS", max_tokens=3),
    core("stop on the last budgeted step", "a|#|b", "a", STOP, stop_strings=["#"], max_tokens=2),
    core("stop over four tokens", "It is 42.|\n#|## |Us|er:| more", "It is 42.\n", STOP, stop_strings=["### User:"]),
    core("stop inside one token", "red| panda| naps", "red p", STOP, stop_strings=["an"]),
    core("stop from mid-token to mid-token", "red| panda| naps", "red pan", STOP, stop_strings=["da n"]),
    core("text sharing a token with the stop", "Yes|!\n|No", "Yes!", STOP, stop_strings=["\n"]),
    core("blank line as two tokens", "one|.\n|\n|two", "one.", STOP, stop_strings=["\n\n"]),
    core("blank line as one token", "one|.|\n\n|two", "one.", STOP, stop_strings=["\n\n"]),
    core("stop as the first thing said", "END|x", "", STOP, stop_strings=["END"]),
    core("false start, then the stop", "a|a|a|b|c", "a", STOP, stop_strings=["aab"]),
    core("false start that stays text", "x|[|EN|TER]|y|<eos>", "x[ENTER]y", "EOS", stop_strings=["[END]"]),
    core("a long stop delays nothing", "a|b|c|d|<eos>", "abcd", "EOS", stop_strings=["Z" * 40]),
    core("list order does not matter", "planet|s", "p", STOP, stop_strings=["net", "la"]),
    core("first to end wins, one token", "abcd|e", "a", STOP, stop_strings=["abcd", "bc"]),
    core("first to end wins, four tokens", "a|b|c|d|e", "a", STOP, stop_strings=["abcd", "bc"]),
    core("same end: the longer wins", "ok|\n|User:|x", "ok", STOP, stop_strings=["User:", "\nUser:"]),
    core("held text returns at the end token", "go| home|<eos>", "go home", "EOS", stop_strings=["home!"]),
    core("held text returns at the budget", "x| <|end>", "x <", LENGTH, stop_strings=["<end>"], max_tokens=2),
    core("stop in the prompt", " yo|\n|Q:|x", " yo\n", STOP, tail="Q: hi\nA:", stop_strings=["Q:"]),
    core("stop across the prompt's end", ":| yo|<eos>", ": yo", "EOS", tail="Q", stop_strings=["Q:"]),
    core("stop kept on request", "a|<e|nd>tail|b", "a<end>", STOP, stop_strings=["<end>"], include_stop=True),
    core("leading spaces survive", " big| cat|<eos>", " big cat", "EOS"),
    core("stop that is a space", "big| cat", "big", STOP, stop_strings=[" "]),
    core("regex characters are plain", "axb| a.b|c", "axb ", STOP, stop_strings=["a.b"]),
    core("case matters", "end|END|x", "end", STOP, stop_strings=["END"]),
    core("character over four tokens", b"a|\xf0|\x9f|\x8c|\x8d|b|<eos>", "a\U0001f30db", "EOS"),
    core("stop character over three tokens", b"a|\xe7|\xb5|\x82|b", "a", STOP, stop_strings=["\u7d42"]),
    core("same first bytes as the stop", b"\xe7|\xb5|\x84|b|<eos>", "\u7d44b", "EOS", stop_strings=["\u7d42"]),
    core("budget inside a character", b"ok|\xf0|\x9f|\x8c|\x8d", "ok", LENGTH, max_tokens=3),
    core("invalid byte", b"a|\xff|b|<eos>", "a\ufffdb", "EOS"),
    core("end token inside a character", b"a|\xe7|<eos>", "a\ufffd", "EOS"),
    core("a real U+FFFD before the end", "a|\ufffd|<eos>", "a\ufffd", "EOS"),
    core("stop, then half a character", b"a|#\xe7|\xb5|\x82|b", "a", STOP, stop_strings=["#"], max_tokens=2),
    core("special tokens stay hidden", "a|<user>|b|<eos>", "ab", "EOS"),
    core("stop that is a special token", "hi|<user>|more", "hi", STOP, stop_strings=["<user>"]),
    core("stop around a special token", "hi|\n|<user>|:|x", "hi", STOP, stop_strings=["\n<user>:"]),
    core("stop across a hidden token", "x|a|<user>|b|y", "x", STOP, stop_strings=["ab"]),
    core("stop inside a hidden token's name", "a|<user>|b|<eos>", "ab", "EOS", stop_strings=["user"]),
    core("end marker spelled in plain pieces", "done|.<|eos|>|junk", "done.", STOP, stop_strings=["<eos>"]),
    core("stop token", "a|HALT|b", "a", "STOP_TOKEN", stop_tokens=[b"HALT"]),
    core("stop token kept on request", "a|HALT|b", "aHALT", "STOP_TOKEN", stop_tokens=[b"HALT"], include_stop=True),
    core(
        "a special stop token stays hidden", "a|<user>|b", "a", "STOP_TOKEN", stop_tokens=[b"<user>"], include_stop=True
    ),
    core("ignore_eos covers every end token", "a|<eos>|<eom>|<eot>|b|c", "ab", LENGTH, ignore_eos=True, max_tokens=5),
    core("ignore_eos keeps stop tokens", "a|<eos>|HALT|b", "a", "STOP_TOKEN", ignore_eos=True, stop_tokens=[b"HALT"]),
    core("min_tokens masks end tokens", "a|<eos>|<eom>|b|<eos>", "a~~b", "EOS", min_tokens=3),
    core("min_tokens defers stops", "a|\n|b|c|\n|d", "a\nbc", STOP, stop_strings=["\n"], min_tokens=3),
    core("a thousand stops", "a|<9|99>|b", "a", STOP, stop_strings=[f"<{n}>" for n in range(1000)]),
]

# Must be the tape's last script.
CONTEXT = core("context runs out", "a|b| <", "ab <", "CONTEXT", stop_strings=["<end>"], max_tokens=100)


def refused(name: str, start: dict[str, Any] | None = None, **rules: Any) -> Case:
    return Case("refusals", name, split("a"), rules, None, None, start=start or {}, status="INVALID_ARGUMENT")


REFUSALS = [
    refused("empty stop", stop_strings=[""]),
    refused("min_tokens above max_tokens", min_tokens=5, max_tokens=2),
    refused("stop token outside the vocabulary", stop_token_ids=[10**6]),
    refused("negative temperature", {"sampling": {"temperature": -1}}),
    refused("temperature that is no number", {"sampling": {"temperature": "NaN"}}),
    refused("prompt token outside the vocabulary", {"tokens": {"ids": [10**6]}}),
    refused("prompt longer than the context", {"tokens": {"ids": [40] * 50_000}}),
    refused("no prompt", {"tokens": {"ids": []}}),
]

PATTERN = "STOP_PATTERN"
LONG = ["w|"] * 600

RULES = [
    Case(
        "rules",
        "pattern over tokens",
        split("n=|4|2|;|x"),
        {"stop_patterns": ["=[0-9]+;"]},
        "n",
        PATTERN,
        finish={"matched_text": "=42;"},
    ),
    Case("rules", "pattern that falls through", split("n=|4|x|<eos>"), {"stop_patterns": ["=[0-9]+;"]}, "n=4x", "EOS"),
    Case(
        "rules",
        "pattern ends as early as it can",
        split("a|123|b"),
        {"stop_patterns": ["[0-9]+"]},
        "a",
        PATTERN,
        finish={"matched_text": "1"},
    ),
    Case(
        "rules",
        "pattern before string",
        split("x|a1b2|y"),
        {"stop_patterns": ["a[0-9]"], "stop_strings": ["b2"]},
        "x",
        PATTERN,
    ),
    Case(
        "rules",
        "pattern that would backtrack",
        split("a" * 64 + "|c|<eos>"),
        {"stop_patterns": ["(a+)+b"]},
        "a" * 64 + "c",
        "EOS",
    ),
    Case("rules", "broken pattern", split("a"), {"stop_patterns": ["(a"]}, None, None, status="INVALID_ARGUMENT"),
    Case(
        "rules",
        "pattern that matches nothing at all",
        split("a"),
        {"stop_patterns": ["a*"]},
        None,
        None,
        status="INVALID_ARGUMENT",
    ),
    Case(
        "rules",
        "loop",
        split("x|a|b|a|b|a|b|a|b"),
        {"repetition": {"max_period": 4, "repeats": 3}},
        "xababab",
        "REPETITION",
    ),
    Case("rules", "loops are allowed by default", split("-|" * 50 + "<eos>"), {}, "-" * 50, "EOS"),
    Case(
        "rules",
        "truncation as an error",
        split("a|b|c"),
        {"max_tokens": 2, "fail_on_truncation": True},
        "ab",
        LENGTH,
        status="OUT_OF_RANGE",
    ),
    Case(
        "rules",
        "no error for a whole answer",
        split("a|<eos>"),
        {"max_tokens": 2, "fail_on_truncation": True},
        "a",
        "EOS",
    ),
    Case("rules", "bias against ending", split("a|<eos>|b"), {"max_tokens": 3, "eos_bias": -100}, "a~b", LENGTH),
    Case(
        "rules",
        "stop added mid-stream",
        split("".join(LONG) + "#|x"),
        {},
        "w" * 600,
        STOP,
        then=[{"steer": {"add_stop_strings": ["#"]}}],
    ),
    Case(
        "rules",
        "budget raised mid-stream",
        split("".join(LONG) + "<eos>"),
        {"max_tokens": 590},
        "w" * 600,
        "EOS",
        then=[{"steer": {"max_tokens": 700}}],
    ),
    Case("rules", "text is streamed", split("".join(LONG) + "<eos>"), {}, "w" * 600, "EOS", streams=True),
    Case(
        "rules",
        "a pattern delays nothing",
        split("".join(LONG) + "<eos>"),
        {"stop_patterns": ["=[0-9]+;"]},
        "w" * 600,
        "EOS",
        streams=True,
    ),
    Case("rules", "time limit", split("".join(LONG) + "<eos>"), {"max_time_ms": 1}, None, "TIME"),
    Case("rules", "cancel", split("".join(LONG) + "<eos>"), {}, None, "CANCELLED", then=[{"cancel": {}}]),
]

MARKED = {"open": "<think>", "close": "</think>"}


def thinking(
    name: str,
    script: str,
    reasoning: str,
    text: str,
    reason: str,
    limits: dict[str, int],
    finish: dict[str, Any],
    tail: list[bytes] | None = None,
    **rules: Any,
) -> Case:
    return Case(
        "reasoning",
        name,
        split(script),
        rules,
        text,
        reason,
        tail or [],
        {"reasoning": MARKED | limits},
        finish=finish,
        reasoning=reasoning,
    )


REASONING = [
    thinking("trace and answer apart", "<think>|hm|</think>|7|<eos>", "hm", "7", "EOS", {}, {"reasoning_cut": False}),
    thinking("markers in plain pieces", "<th|ink>|hm</|think>7|<eos>", "hm", "7", "EOS", {}, {}),
    thinking(
        "stops wait for the answer",
        "Q:| hm|</think>|7|Q:",
        "Q: hm",
        "7",
        STOP,
        {},
        {},
        [b"<think>"],
        stop_strings=["Q:"],
    ),
    thinking(
        "thinking budget", "<think>|a|b|c|d|e|f|<eos>", "abc", "ef", "EOS", {"max_tokens": 3}, {"reasoning_cut": True}
    ),
    thinking(
        "answer reserve",
        "<think>|a|b|c|d|e|f|<eos>",
        "abc",
        "ef",
        "EOS",
        {"answer_reserve": 3},
        {"reasoning_cut": True},
        max_tokens=8,
    ),
    thinking("budget ends the thinking", "<think>|a|b|c", "ab", "", LENGTH, {}, {"reasoning_open": True}, max_tokens=3),
    thinking("model ends while thinking", "7|<eos>", "7", "", "EOS", {}, {"reasoning_open": True}, [b"<think>"]),
]

SCHEMA = {
    "type": "object",
    "properties": {"items": {"type": "array", "items": {"type": "string"}}, "n": {"type": "integer"}},
    "required": ["items", "n"],
    "additionalProperties": False,
}
AS_JSON = {"format": {"json_schema": json.dumps(SCHEMA)}}
WANDERING = bytewise('{"items":["ab","c\\"d","\u00e9\\n",' + '"x",' * 8)
WHOLE = '{"items":["a"],"n":12}'

LANDING = [
    Case(
        "landing",
        "sentence",
        split("One.| Two| is| here.| Three| goes| on| and"),
        {"max_tokens": 7, "land_within": 4},
        "One. Two is here.",
        LENGTH,
        finish={"landed": True},
    ),
    Case(
        "landing",
        "a decimal point ends nothing",
        split("Pi| is| 3|.|14| or| so"),
        {"max_tokens": 6, "land_within": 4},
        "Pi is 3.14 or",
        LENGTH,
        finish={"landed": False},
    ),
    Case(
        "landing",
        "a format that fits is left alone",
        bytewise(WHOLE + "junk"),
        {"max_tokens": len(WHOLE)},
        WHOLE,
        "FORMAT_COMPLETE",
        start=AS_JSON,
        finish={"landed": False},
    ),
    Case(
        "landing",
        "every end token is masked in a format",
        [*bytewise('{"items":["'), b"<eos>", b"<eom>", b"<eot>", *bytewise('"],"n":1}')],
        {},
        '{"items":["~~~"],"n":1}',
        "FORMAT_COMPLETE",
        start=AS_JSON,
    ),
    Case(
        "landing",
        "a format takes no stop strings",
        WANDERING,
        {"stop_strings": ["x"]},
        None,
        None,
        start=AS_JSON,
        status="INVALID_ARGUMENT",
    ),
    Case(
        "landing",
        "budget too small to close in",
        WANDERING,
        {"max_tokens": 1},
        None,
        None,
        start=AS_JSON,
        status="INVALID_ARGUMENT",
    ),
    *(
        Case(
            "landing",
            f"JSON closes within {budget}",
            WANDERING,
            {"max_tokens": budget},
            None,
            LENGTH,
            start=AS_JSON,
            finish={"landed": True},
            begins=b"".join(WANDERING[: budget - 13]).decode(errors="ignore"),
        )
        for budget in range(20, 50)
    ),
]


def random_cases(seed: int, count: int) -> list[Case]:
    """Short texts over a small alphabet, so that stops overlap and nearly match often."""
    rng = random.Random(seed)
    alphabet = "aab#\n \u00e9\u7d42\U0001f30d"
    cases = []
    for number in range(count):
        text = "".join(rng.choices(alphabet, k=rng.randint(4, 14)))
        script: list[bytes] = []
        while len(b"".join(script)) < len(text.encode()):
            rest = text.encode()[len(b"".join(script)) :].decode()
            piece = rest[: rng.randint(1, 3)]
            script += bytewise(piece) if rng.random() < 0.3 else [piece.encode()]
        stops = []
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            stops.append(text[at : at + rng.randint(1, 4)] + rng.choice(["", "", *alphabet]))
        rules: dict[str, Any] = {"stop_strings": stops}
        if rng.random() < 0.3:
            rules["max_tokens"] = rng.randint(1, len(script))
        elif rng.random() < 0.2:
            rules["min_tokens"] = rng.randint(1, len(script))
        if rng.random() < 0.15:
            rules["include_stop"] = True
        outcome = oracle.play(script, rules, room=10**9)
        cases.append(Case("random", f"{seed}/{number}", script, rules, outcome.shown[-1], outcome.reason))
    return cases


def all_cases(seed: int, count: int, extra: list[Case]) -> list[Case]:
    """Long scripts come last, because a case's prompt is as long as the tape before it."""
    return [*CORE, *REFUSALS, *random_cases(seed, count), *REASONING, *extra, *LANDING, *RULES, CONTEXT]
