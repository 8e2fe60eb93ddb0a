"""Each flag of `stopline generate` sets its field of the `Start`, and nothing else."""

import argparse
import io
import shlex

import pytest

from service.commands import generate
from service.commands.start_flags import add_start_flags, destination, start_from
from stopline.v1 import generation_pb2 as pb

EFFECTS = {
    "--max-tokens 0": {"stopping": {"max_tokens": 0}},
    "--min-tokens 2": {"stopping": {"min_tokens": 2}},
    r"--stop 'a\n' --stop '\\n\d' --stop=-x": {"stopping": {"stop_strings": ["a\n", "\\n\\d", "-x"]}},
    "--stop-token 0 --stop-token 7": {"stopping": {"stop_token_ids": [0, 7]}},
    r"--stop-pattern '\d\n'": {"stopping": {"stop_patterns": [r"\d\n"]}},
    "--include-stop --ignore-eos": {"stopping": {"include_stop": True, "ignore_eos": True}},
    "--land-within 9 --max-time-ms 0": {"stopping": {"land_within": 9, "max_time_ms": 0}},
    "--land-on-time": {"stopping": {"land_on_time": True}},
    "--repetition 4:3": {"stopping": {"repetition": {"max_period": 4, "repeats": 3}}},
    "--eos-bias -2.5": {"stopping": {"eos_bias": -2.5}},
    "--eos-ramp 1:20:5": {"stopping": {"eos_ramp": {"start_tokens": 1, "target_tokens": 20, "bias": 5}}},
    "--fail-on-truncation": {"stopping": {"fail_on_truncation": True}},
    "--no-fail-on-truncation": {"stopping": {"fail_on_truncation": False}},
    "--json-schema ' {}' --no-landing": {"format": {"json_schema": " {}", "no_landing": True}},
    "--regex a+": {"format": {"regex": "a+"}},
    "--reasoning-already-open": {"reasoning": {"already_open": True}},
    "--reasoning": {"reasoning": {}},
    r"--reasoning-open '<a>' --reasoning-close '\n</a>'": {"reasoning": {"open": "<a>", "close": "\n</a>"}},
    "--reasoning-max-tokens 0 --answer-reserve 5": {"reasoning": {"max_tokens": 0, "answer_reserve": 5}},
    "--temperature 0 --top-k 0 --seed 0": {"sampling": {"temperature": 0, "top_k": 0, "seed": 0}},
    "--top-p .5 --min-p .25": {"sampling": {"top_p": 0.5, "min_p": 0.25}},
    "--repetition-penalty 2": {"sampling": {"repetition_penalty": 2}},
    "--presence-penalty 1 --frequency-penalty -1": {"sampling": {"presence_penalty": 1, "frequency_penalty": -1}},
    "--logit-bias 3=-100 --logit-bias 4=1": {"sampling": {"logit_bias": {3: -100, 4: 1}}},
    "--priority -5": {"priority": -5},
    "--trace-eos": {"trace_eos": True},
    "--json --logprobs 0": {"logprobs": {}},
    "--save-resume token": {"resumable": True},
    "--thinking": {"chat": {"messages": [{"role": "user", "content": "hi"}], "enable_thinking": True}},
    "--no-thinking": {"chat": {"messages": [{"role": "user", "content": "hi"}], "enable_thinking": False}},
    "--system ''": {"chat": {"messages": [{"role": "system"}, {"role": "user", "content": "hi"}]}},
}
MISTAKES = {
    "": "give a prompt",
    "hi --resume absent": "cannot read absent",
    "hi --raw --system s": "cannot go with --raw",
    "hi --logprobs 1": "needs --json",
    "hi --max-tokens -1": "not a whole number",
    "hi --max-tokens 4294967296": "not a whole number",
    "hi --priority 101": "from -100 to 100",
    "hi --repetition 4": "not PERIOD:REPEATS",
    "hi --regex a --json-schema {}": "not allowed with",
    "hi --no-landing": "--no-landing needs",
    "hi --save-resume absent/token": "cannot write",
    "hi --save-resume .": "cannot write",
    "hi --timeout 0": "above 0",
    "\udcff": "not UTF-8",
}


def parse(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    generate.add_flags(parser)
    return parser.parse_args(words)


@pytest.mark.parametrize("flags", EFFECTS)
def test_a_flag_sets_its_field(flags):
    wanted = {"sampling": {}, "stopping": {}} | ({} if "chat" in EFFECTS[flags] else {"prompt": "hi"}) | EFFECTS[flags]
    assert start_from(parse(["hi", *shlex.split(flags)]), chats=False) == pb.Start(**wanted)


def test_every_option_in_the_proto_has_a_flag_of_its_own():
    add_start_flags(parser := argparse.ArgumentParser())
    messages = (pb.Sampling, pb.Stopping, pb.Reasoning, pb.Format)
    wanted = [destination(field) for message in messages for field in message.DESCRIPTOR.fields]
    # --reasoning asks for the message itself. Any other flag without a field would be accepted and ignored.
    assert sorted([*wanted, "reasoning", "priority"]) == sorted(vars(parser.parse_args([])))


@pytest.mark.parametrize("flags", MISTAKES, ids=ascii)
def test_a_mistake_exits_with_2_before_any_call(flags, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        generate.check_flags(parse(flags.split()))
    assert MISTAKES[flags] in capsys.readouterr().err


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_is_read_however_it_was_saved(encoding, newline, tmp_path, monkeypatch):
    text, path = 'start: "é"\n', tmp_path / "file"
    path.write_text(text, encoding=encoding, newline=newline)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    start = start_from(parse(["-", "--grammar", str(path)]), chats=False)
    assert start.prompt == start.format.grammar == parse(["-", "--json-schema", str(path)]).json_schema == text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_a_file_in_an_unmarked_encoding_is_refused_not_guessed(encoding, tmp_path, capsys):
    (tmp_path / "file").write_text('start: "é"', encoding=encoding)
    with pytest.raises(SystemExit):
        parse(["hi", "--grammar", str(tmp_path / "file")])
    assert "save it as UTF-8" in capsys.readouterr().err


def test_a_message_from_standard_input_loses_its_last_newline_and_cannot_be_empty(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b" a\nb \n\n")))
    assert start_from(parse(["-"]), chats=True).chat.messages[0].content == " a\nb"
    with pytest.raises(SystemExit, match="2"):
        start_from(parse(["-"]), chats=True)
    assert "standard input is empty" in capsys.readouterr().err
