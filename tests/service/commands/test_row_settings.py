"""OpenAI's batch files, and the settings that a row carries itself."""

import argparse
import csv
import json
import urllib.request
from pathlib import Path

import pytest

from service.commands import batch, main
from service.commands.prompts import BadInput, read_prompts
from service.commands.prompts.starts import RowStarts
from stopline.v1 import generation_pb2 as pb
from tests.running import serving
from tests.scripted import chain

CHAT, COMPLETION, RESPONSE = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HI = [{"role": "user", "content": "Hi"}]
ANSWER = "One, two, three, four, five, six."
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "wx")]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "s", "strict": True, "schema": {"const": 7}}}
OWN = "--row-settings"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    chain.build(folder := tmp_path_factory.mktemp("chain"))
    with serving(folder, "--threads", 1, "--max-context", 512) as server:
        yield server


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(server, capsys):
    def run(*words, command=("batch", "in.jsonl", "out.jsonl")):
        status = main([*command, "--server", server.address, "--temperature", "0", *words])
        return status, "".join(capsys.readouterr())

    return run


def request(url=CHAT, name=None, **body):
    inputs = {CHAT: {"messages": HI}, COMPLETION: {"prompt": "@"}}.get(url, {"input": "Hi"})
    return {"custom_id": name, "method": "POST", "url": url, "body": inputs | body}


def ask(*rows):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def results():
    return sorted(map(json.loads, Path("out.jsonl").read_text().splitlines()), key=lambda result: result["row"])


def read(name, *words):
    """The last row's `Start` and warnings, or its fault. It needs no server."""
    batch.add_flags(parser := argparse.ArgumentParser())
    flags = parser.parse_args([name, "out.jsonl", *words])
    *_, prompt = read_prompts(name, flags)
    if isinstance(prompt, BadInput):
        return str(prompt)
    return RowStarts(None, pb.DescribeResponse(has_chat_template=True), flags).for_row(prompt, None)


def rules(name, *words):
    start, _ = read(name, OWN, *words)
    start.ClearField(start.WhichOneof("input"))
    for name in ("sampling", "stopping"):
        if not getattr(start, name).ListFields():
            start.ClearField(name)
    return start


def cell(column, text, *words):
    with open("in.csv", "w", newline="") as file:
        csv.writer(file).writerows([["prompt", column], ["Hi", text]])
    return "in.csv", *words


def test_an_openai_file_needs_no_flag_and_one_warning_names_every_setting_in_it(run):
    parts = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    ask(
        request(name="a", model="gpt-4o", messages=parts, metadata={"kind": "title"}, user="ann", store=True),
        request(RESPONSE, "b", model="gpt-4o", instructions="Be brief."),
        request(COMPLETION, "c", prompt="E", max_tokens=1),
        {"prompt": "Hi", "Temperature": 2, "reasoning": "A column of data.", "priority": "high"},
    )
    status, said = run()
    first, second, *_ = found = results()
    assert (status, [result["id"] for result in found]) == (0, ["a", "b", "c", "4"])
    assert [result["reason"] for result in found] == ["EOS"] * 4
    assert (first["text"], first["extra"]) == (ANSWER, {"kind": "title", "user": "ann"})
    assert second["messages"] == [{"role": "system", "content": "Be brief."}, *HI]
    assert "in.jsonl:3: 2 rows have their own settings (max_tokens, Temperature)" in said
    assert (said.count(OWN), said.count("'gpt-4o'"), "row_settings" in first) == (1, 1, False)


@pytest.mark.parametrize(
    "row",
    [
        request(max_completion_tokens=2),
        request(stop=", four", include_stop_str_in_output=True),
        request(response_format=SCHEMA, stop=["7"]),
        request(temperature=2, seed=5, max_tokens=9, logit_bias={"70": 30}),
        request(thinking_token_budget=1, verbosity="low"),
        request(COMPLETION, max_tokens=3),
        request(COMPLETION, prompt=[[70, 71]], max_tokens=3),
        request(RESPONSE, max_output_tokens=3, text={"verbosity": "low"}),
        request(RESPONSE, input=[*HI, {"role": "developer", "content": "Later."}, *HI]),
    ],
)
def test_a_row_gets_the_answer_that_its_body_gets_over_http(run, server, row):
    ask(row)
    assert run(OWN)[0] == 0
    body = json.dumps({"temperature": 0} | row["body"]).encode()
    with urllib.request.urlopen(f"http://127.0.0.1:{server.http_port}{row['url']}", body) as response:
        reply = json.load(response)
    (result,), usage = results(), reply["usage"]
    choice = reply["output"][-1]["content"][0] if row["url"] == RESPONSE else reply["choices"][0]
    assert result["text"] == (choice["message"]["content"] if row["url"] == CHAT else choice["text"])
    assert result["prompt_tokens"] == usage.get("prompt_tokens", usage.get("input_tokens"))
    assert result["completion_tokens"] == usage.get("completion_tokens", usage.get("output_tokens"))
    assert result["warnings"] == choice.get("started", reply.get("started"))["warnings"]


def test_a_result_records_what_its_row_changed(run):
    ask({"prompt": "Hi", "max_tokens": 2, "seed": 3, "stop": []}, "Hi", {"prompt": "Hi", "max_tokens": 9999})
    assert run(OWN, "--max-tokens", "5", "--seed", "10", "--stop", "x")[0] == 0
    assert [(result["max_tokens"], result["seed"], result["row_settings"]) for result in results()] == [
        (2, 3, {"stopping.max_tokens": 2, "stopping.stop_strings": None}),
        (5, 11, {}),
        (512, 12, {"stopping.max_tokens": 512}),
    ]


def test_a_setting_that_the_server_refuses_costs_only_its_row(run):
    ask({"prompt": "Hi", "top_p": 7}, "Hi")
    status, said = run(OWN, "--concurrency", "1")
    assert (status, len(results()), "in.jsonl:1: " in said) == (4, 1, True)


@pytest.mark.parametrize("row", [lambda **own: {"prompt": "Hi", **own}, request])
def test_carrying_on_notices_a_changed_setting_or_flag(run, row):
    ask(row(max_tokens=2))
    assert run(OWN)[0] == 0
    assert "was made with --row-settings" in run()[1]
    assert "no_landing was unset" in run(OWN, "--no-landing")[1]
    ask(row(max_tokens=3))
    assert "row 1 came from other input" in run(OWN)[1]
    ask(row(max_tokens=2), row(max_tokens=3))
    assert (run(OWN)[0], [result["completion_tokens"] for result in results()]) == (0, [2, 3])


def test_results_that_the_first_release_began_carry_on_with_their_settings_unused(run):
    Path("out.jsonl").write_bytes(Path(__file__).with_name("results_begun_v1.jsonl").read_bytes())
    rows = [{"prompt": "Hi", "max_tokens": 2, "custom_id": "a", "body": {}}, {"messages": HI, "stop": ["two"]}]
    ask(*rows, rows[0])
    words = ["--max-tokens", "20", "--seed", "1", "--stop", "five", "--trace-eos", "--system", "Count."]
    assert "was made without --row-settings" in run(*words, OWN)[1]
    assert run(*words)[0] == 0
    assert [result["text"] for result in results()] == ["One, two, three, four, "] * 3


def test_a_chat_with_tool_calls_that_the_first_release_answered_carries_on(run):
    call = {"id": "a", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    bare = [*HI, {"role": "assistant", "content": "Wait."}, {"role": "tool", "content": "1"}]
    # That release dropped a message's other keys, so its result was that of the bare messages.
    ask({"messages": bare})
    assert run()[0] == 0
    messages = [*HI, bare[1] | {"tool_calls": [call]}, bare[2] | {"tool_call_id": "a"}]
    ask({"messages": messages}, {"messages": messages})
    assert (run()[0], len(results())) == (0, 2)
    call["function"]["name"] = "wx"
    ask({"messages": messages}, {"messages": messages})
    assert "row 2 came from other input" in run()[1]


def test_calibrate_uses_a_rows_stop_but_says_that_it_sets_its_budget_aside(run):
    ask(request(max_tokens=1, stop=", three", seed=4))
    command = ("calibrate", "in.jsonl")
    assert "(max_tokens, stop, seed), which are not used" in run(command=command)[1]
    result = json.loads(run(OWN, "--json", command=command)[1])
    assert result["mean_length"] == 3
    assert [warning.split()[3] for warning in result["warnings"][:2]] == ["max_tokens", "seed"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (request("/v1/embeddings"), "url is '/v1/embeddings'"),
        (request(name="a"), "custom_id 'a' is already used on line 1"),
        ({"custom_id": "b", "response": {"body": {}}}, "a result of OpenAI's"),
        (request() | {"method": "GET"}, "must be POST"),
        (request() | {"body": "Hi"}, "body must be a JSON object"),
        (request(n=2), "n is 2"),
        (request(messages=[]), "no messages"),
        (request(COMPLETION, prompt=["a", "b"]), "holds 2 prompts"),
        (request(messages=[{"role": "user", "content": [{"type": "image_url"}]}]), "only text"),
        (request(RESPONSE, previous_response_id="r"), "previous_response_id"),
        (request(web_search_options={}), "web_search_options is not supported"),
        ({"prompt": "Hi", "num_beams": 4}, "num_beams is not supported"),
        ({"prompt": "Hi", "tool_choice": "required"}, "no tool is declared"),
        ({"prompt": "Hi", "max_tokens": 1, "max_new_tokens": 2}, "the same setting"),
    ],
)
def test_a_row_that_cannot_be_honoured_is_a_bad_row(row, cause):
    ask(request(name="a"), row)
    assert cause in read("in.jsonl", OWN)


@pytest.mark.parametrize("key", ["logprobs", "fail_on_truncation", "land"])
def test_a_setting_that_does_nothing_gets_a_warning(key):
    ask(request(**{key: True}))
    assert read("in.jsonl", OWN)[1][0].startswith(f"{key} does nothing")


@pytest.mark.parametrize("url", ["/chat/completions", "https://example.com/v1/chat/completions/", None])
def test_other_providers_urls_are_read(url):
    ask(request() | {"url": url})
    assert read("in.jsonl")[0].chat == pb.Chat(messages=HI)


def test_a_rows_switch_for_thinking_wins_over_the_flag():
    assert not read(*cell("enable_thinking", "false", OWN, "--thinking"))[0].chat.enable_thinking


def test_thinking_leaves_a_plain_completion_its_prompt():
    ask(request(COMPLETION))
    start, warnings = read("in.jsonl", "--thinking")
    assert (start.prompt, len(warnings)) == ("@", 1)


ADD, WX = ({"name": name} for name in ("add", "wx"))
WITH_TOOLS = ("--tools", json.dumps(TOOLS))


@pytest.mark.parametrize(
    ("own", "words", "expected"),
    [
        ({"top_p": 0.5}, ("--top-p", "1", "--top-k", "4"), {"sampling": {"top_p": 0.5, "top_k": 4}}),
        ({"stop": "a"}, ("--stop", "b"), {"stopping": {"stop_strings": ["a"]}}),
        ({"min_tokens": 0, "ignore_eos": False}, ("--min-tokens", "3", "--ignore-eos"), {}),
        ({"logit_bias": {"1": 2}}, ("--logit-bias", "3=4"), {"sampling": {"logit_bias": {1: 2}}}),
        ({"response_format": SCHEMA}, ("--regex", "a", "--stop", "b"), {"format": {"json_schema": '{"const": 7}'}}),
        ({"guided_regex": "b"}, ("--no-landing",), {"format": {"regex": "b", "no_landing": True}}),
        ({"land": True}, ("--regex", "a", "--no-landing"), {"format": {"regex": "a"}}),
        ({"response_format": {"type": "text"}}, ("--regex", "a"), {}),
        ({"tools": []}, WITH_TOOLS, {}),
        ({"tools": TOOLS[:1]}, ("--tool-choice", "none"), {"tools": {"definitions": [ADD], "choice": 3}}),
        (
            {"tool_choice": "none"},
            (*WITH_TOOLS, "--tool-choice", "wx"),
            {"tools": {"definitions": [ADD, WX], "choice": 3}},
        ),
        ({"parallel_tool_calls": False}, WITH_TOOLS, {"tools": {"definitions": [ADD, WX], "parallel": False}}),
    ],
)
def test_a_row_wins_over_the_flags_field_by_field(own, words, expected):
    for row in (request(**own), {"prompt": "Hi", **own}):
        ask(row)
        assert rules("in.jsonl", *words) == pb.Start(**expected)


@pytest.mark.parametrize(
    ("column", "text", "expected"),
    [
        ("Max Tokens", "20.0", {"stopping": {"max_tokens": 20}}),
        ("max_tokens", "2.000000e+01", {"stopping": {"max_tokens": 20}}),
        ("max_tokens", "", {}),
        ("max_tokens", "NaN", {}),
        ("temperature", "0,5", {"sampling": {"temperature": 0.5}}),
        ("temperature", "0", {"sampling": {"temperature": 0}}),
        ("seed", "18446744073709551615", {"sampling": {"seed": 2**64 - 1}}),
        ("ignore_eos", "TRUE", {"stopping": {"ignore_eos": True}}),
        ("stop", "\n\n", {"stopping": {"stop_strings": ["\n\n"]}}),
        ("stop", r"\nQ:", {"stopping": {"stop_strings": ["\nQ:"]}}),
        ("stop", "[END]", {"stopping": {"stop_strings": ["[END]"]}}),
        ("stop", r"['a', '\n']", {"stopping": {"stop_strings": ["a", "\n"]}}),
        ("tools", '[{"name": "add"}]', {"tools": {"definitions": [ADD]}}),
        ("format", "multiple choice", {}),
    ],
)
def test_a_cell_is_read_as_spreadsheets_and_data_frames_write_it(column, text, expected):
    assert rules(*cell(column, text)) == pb.Start(**expected)


@pytest.mark.parametrize(
    ("column", "text"),
    [("max_tokens", "1,000"), ("max_tokens", "2.5"), ("seed", "1.23457E+18"), ("top_p", "90%"), ("stop", "[“a”]")],
)
def test_a_cell_that_could_be_misread_is_a_bad_row(column, text):
    assert read(*cell(column, text, OWN)).startswith(f"in.csv:2: {column} is {text!r}: write ")
