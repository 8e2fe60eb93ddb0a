"""`stopline doctor` on checkpoints with one fault each."""

import json
import re
from pathlib import Path

import pytest

from service.commands import doctor, main
from service.commands.doctor import probes
from service.model import adapter_findings, findings
from service.model.checkpoint import read_checkpoint
from service.model.gguf import findings as gguf_findings
from stopline import Client
from stopline.v1 import generation_pb2 as pb
from stopping import Vocabulary
from tests.gguf_files import convert
from tests.published import smol_folder
from tests.running import SMOL, serving
from tests.scripted import chain, tape

EOS, EOT = 0, 2
AGREED = {"config": {"eos_token_id": [EOS, EOT]}, "generation_config": {"eos_token_id": [EOS, EOT]}}
# A system message is put last in the prompt, where it chooses what the model says.
CUED = tape.CHAT_TEMPLATE + "{% if add_generation_prompt and messages[0].role == 'system' %}{{ messages[0].content }}"
CUED += "{% endif %}"
TALK = [
    "<assistant>|Fine|.|<eot>",
    "L|Tick| tock| Tick| tock",
    "S|Done|<e|ot>|<eos>",
    "T|Sure|<user>|And you?|<eos>",
    "P|Yes|\nUser:| Why?|<eos>",
    "W|" + "|".join(f" w{number}" for number in range(40)) + "|<eot>",
    "R|" + "|".join(f" r{number}" for number in range(30)) + "| r0",
]


def edit(folder, **files):
    for name, changes in files.items():
        path = folder / f"{name}.json"
        value = json.loads(path.read_text()) | changes
        path.unlink()
        path.write_text(json.dumps(value))
    return folder


@pytest.fixture
def run(capsys):
    def run(*words):
        status = main(["doctor", *map(str, words)])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in words else out + err

    return run


@pytest.fixture
def scripted(tmp_path):
    tape.build(tmp_path, [], "byte-level")
    return tmp_path


@pytest.fixture
def smol_copy(tmp_path):
    for path in smol_folder().iterdir():
        (tmp_path / path.name).symlink_to(path)
    return tmp_path


def kinds(result):
    return [finding["kind"] for finding in result["findings"]]


def test_an_end_token_that_only_the_template_names_is_found(run, scripted):
    status, result = run("--model", scripted, "--static", "--json")
    assert (status, result["version"], result["passed"], kinds(result)) == (3, 1, False, ["turn-closer-missing"])
    assert {entry["text"]: entry["sources"] for entry in result["end_tokens"]} == {
        "<eos>": ["config.json", "generation_config.json", "tokenizer"],
        "<eom>": ["generation_config.json"],
        "<eot>": ["chat template"],
    }
    [finding] = result["findings"]
    assert "'<eot>'" in finding["problem"]
    assert finding["fix"] == "set eos_token_id to [0, 2] in config.json, and to [0, 1, 2] in generation_config.json"
    assert any("'<eom>'" in note for note in result["notes"])


def test_the_fix_that_is_given_cures_the_finding(run, scripted):
    _, shown = run("--model", scripted, "--static")
    edits = re.findall(r"to (\[.*?\]) in (\w+)\.json", shown)
    edit(scripted, **{name: {"eos_token_id": json.loads(tokens)} for tokens, name in edits})
    status, shown = run("--model", scripted, "--static")
    assert (status, shown.splitlines()[-1]) == (0, "Passed: no findings")


def test_an_accepted_finding_is_shown_but_does_not_fail(run, scripted):
    status, shown = run("--model", scripted, "--static", "--accept", "turn-closer-missing")
    assert status == 0
    assert "[turn-closer-missing, accepted]" in shown


def closing_with(closer, first=""):
    return {"tokenizer_config": {"chat_template": first + tape.CHAT_TEMPLATE.replace("<eot>", closer)}}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"config": {"eos_token_id": None}}, []),
        ({"config": {"eos_token_id": None, "text_config": {"eos_token_id": EOS}}}, ["turn-closer-missing"]),
        ({"generation_config": {"eos_token_id": [EOS, EOT, 9999]}}, ["no-such-token"]),
        ({"generation_config": {"eos_token_id": [EOS, EOT, 100]}}, ["ordinary-token"]),
        ({"generation_config": {"eos_token_id": EOT}}, ["end-token-missing"]),
        ({"generation_config": {"eos_token_id": None}}, ["end-token-missing", "turn-closer-missing"]),
        ({"tokenizer_config": {"eos_token": "<eom>"}}, ["end-token-missing"]),
        ({"tokenizer_config": {"chat_template": None}}, []),
        ({"tokenizer_config": {"chat_template": "{{ raise_exception('no') }}"}}, ["template-fails"]),
        (closing_with("<|im_end|>"), ["turn-closer-not-a-token"]),
        (closing_with("<|im_end|>", first="<system>Be kind.<|im_end|>"), ["turn-closer-not-a-token"]),
        (closing_with("</think>"), ["turn-closer-not-special"]),
        (closing_with("\n"), []),
        (
            {
                "config": {"eos_token_id": None},
                "generation_config": {"eos_token_id": None},
                "tokenizer_config": {"eos_token": None, "chat_template": None},
            },
            ["no-end-token"],
        ),
    ],
)
def test_each_disagreement_has_its_finding(run, scripted, changes, expected):
    status, result = run("--model", edit(edit(scripted, **AGREED), **changes), "--static", "--json")
    assert (status, kinds(result)) == (3 if expected else 0, expected)


def test_every_kind_of_finding_can_be_accepted():
    source = "".join(
        Path(module.__file__).read_text() for module in (findings, adapter_findings, gguf_findings, probes)
    )
    assert set(re.findall(r'"([a-z]+(?:-[a-z]+)+)"(?:,| if)', source)) - {"probe-question", "probe-answer"} == set(
        doctor.KINDS
    )


def test_the_untouched_real_configuration_passes(run):
    status, result = run("--model", smol_folder(), "--static", "--json")
    assert (status, result["findings"], len(result["end_tokens"])) == (0, [], 1)


def test_a_real_model_whose_configs_name_the_wrong_token_is_found(run, smol_copy):
    edit(smol_copy, config={"eos_token_id": 0}, generation_config={"eos_token_id": 0})
    status, result = run("--model", smol_copy, "--static", "--json")
    assert (status, kinds(result)) == (3, ["turn-closer-missing"])
    assert "2 '<|im_end|>', but config.json names 0 '<|endoftext|>'" in result["findings"][0]["problem"]


def test_a_folder_that_is_no_model_is_an_error_and_not_a_finding(run, tmp_path):
    status, shown = run("--model", tmp_path)
    assert status == 1
    assert "config.json is missing" in shown


def test_static_findings_are_kept_when_the_model_cannot_be_run(run, scripted):
    status, result = run("--model", scripted, "--serve-flags=--tls-key nonesuch", "--json")
    assert (status, result["passed"], kinds(result)) == (1, False, ["turn-closer-missing"])
    assert "did not start" in result["error"]


def test_the_static_part_needs_files(run):
    with pytest.raises(SystemExit, match="2"):
        run("--static")


@pytest.fixture(scope="module")
def cued_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cued")
    chain.build(folder, TALK, CUED)
    return edit(folder, **AGREED)


@pytest.fixture(scope="module")
def cued(cued_folder):
    with serving(cued_folder, "--threads", 1, "--max-tokens", 300) as server:
        yield server


@pytest.fixture(scope="module")
def probe(cued, cued_folder):
    checkpoint = read_checkpoint(cued_folder)
    vocabulary = Vocabulary.from_tokenizer(checkpoint.tokenizer)
    marks = findings.turn_marks(checkpoint, vocabulary)
    with Client([cued.address]) as client:
        yield lambda cue, budget: probes.Prober(client, client.describe(), vocabulary, marks, cue).examine(budget)


@pytest.mark.parametrize(
    ("cue", "expected", "words"),
    [
        ("L", "will-not-stop", "8 looped"),
        ("R", "will-not-stop", "ran for 256 tokens"),
        ("S", "spells-end-marker", "'<eot>'"),
        ("T", "invents-next-turn", "'<user>'"),
        ("P", "invents-next-turn", r"'\nUser:'"),
        ("x", "says-nothing", "8 of 8"),
    ],
)
def test_each_bad_ending_has_its_finding(probe, cue, expected, words):
    [finding] = probe(cue, 32).findings
    assert finding.kind == expected
    assert words in finding.problem


def test_a_long_answer_is_not_taken_for_one_that_will_not_stop(probe):
    verdict = probe("W", 16)
    assert verdict.findings == []
    assert [probe.reason for probe in verdict.probes] == ["EOS"] + ["MAX_TOKENS"] * 7


def test_a_low_server_cap_gives_no_verdict(probe):
    verdict = probe("R", 40)
    assert verdict.findings == []
    assert "cap of 300 tokens is too low" in verdict.notes[0]


def test_a_running_server_is_probed_without_its_files(run, cued):
    assert run("--server", cued.address)[0] == 0
    status, shown = run("--server", cued.address, "--system", "S")
    assert status == 3
    assert "[spells-end-marker]" in shown


def test_a_private_server_is_probed_and_a_token_that_it_passed_over_is_the_fix(run, cued_folder):
    flags = f"--serve-flags=--threads 1 --remove-end-tokens {EOT},{EOS}"
    status, result = run("--model", cued_folder, flags, "--json")
    assert (status, kinds(result), result["end_tokens"]) == (3, ["will-not-stop"], [])
    assert f"--add-end-tokens {EOT}" in result["findings"][0]["fix"]


@pytest.mark.slow
def test_the_untouched_real_model_passes_its_probes(run):
    status, shown = run("--model", SMOL, "--serve-flags=--threads 1")
    print(shown)
    assert status == 0


def test_the_server_logs_the_static_findings_as_it_starts(tiny_llama):
    with serving(tiny_llama) as server:
        (warning,) = [line for line in server.log.splitlines() if " WARNING " in line]
    assert "<eot>" in warning
    assert "set eos_token_id" in warning


def test_the_operators_template_is_the_one_that_is_examined_and_served(run, cued_folder, tmp_path):
    (path := tmp_path / "it's mine.jinja").write_text(tape.CHAT_TEMPLATE + "P", encoding="utf-16")
    _, result = run("--model", cued_folder, "--chat-template", path, "--json")
    assert [finding["kind"] for finding in result["findings"]] == ["invents-next-turn"]
    _, result = run("--model", cued_folder, "--static", "--chat-template", "{{ messages | length }}", "--json")
    assert [finding["kind"] for finding in result["findings"]] == ["template-fails"]


def test_the_tokens_of_a_marker_are_not_taken_for_an_ending_that_was_passed_over():
    vocabulary = Vocabulary([b"<|channel|>", b"<|message|>", b"<|start|>", b"<|other|>"], special=range(4))
    open, close = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
    model = pb.DescribeResponse(reasoning={"open": open, "close": close})
    assert probes.Prober(None, model, vocabulary, None, None)._passed_over([0, 1, 2, 3]) == (3,)


def test_the_tool_syntax_is_named_or_its_lack_explained(run, cued_folder):
    def shown(*flags):
        status, text = run("--model", cued_folder, "--static", *flags)
        assert status == 0
        return text

    assert "syntax: json-array\n  this model's chat template does not show tools" in shown()
    assert "syntax: glm" in shown("--serve-flags=--tool-syntax=glm")
    assert "refused: the model's chat template shows tools, but" in shown("--chat-template", "{{ tools }}" + CUED)


def test_a_model_that_does_not_call_is_made_to_and_passes(run, cued):
    status, result = run("--server", cued.address, "--json", "--probe-tokens", 16)
    assert (status, result["tool_syntax"]) == (0, "json-array")
    assert [(probe["choice"], probe["reason"]) for probe in result["call_probes"]] == [
        ("auto", "EOS"),
        ("required", "MAX_TOKENS"),
    ]


@pytest.mark.slow
def test_the_probes_call_is_shown(run, tmp_path):
    chain.build(
        tmp_path, ['<assistant>|<tool_call>|[{"name": "get_weather", "arguments": {"city": "Oslo"}}]|</tool_call>']
    )
    _, shown = run("--model", tmp_path, "--serve-flags=--threads 1")
    assert """with choice auto: called 'get_weather {"city": "Oslo"}'""" in shown
    assert "required" not in shown


def test_a_gguf_files_keys_are_the_sources_and_the_fix_is_a_command_for_it(run, tiny_llama, tmp_path):
    file = convert(tiny_llama, tmp_path / "model.gguf", keys={"tokenizer.ggml.eos_token_id": 9999})
    status, result = run("--model", file, "--static", "--json")
    assert (status, kinds(result)) == (3, ["no-such-token", "turn-closer-missing"])
    assert {entry["text"]: entry["sources"] for entry in result["end_tokens"]} == {
        "<eos>": ["tokenizer.ggml.tokens"],
        "<eot>": ["chat template"],
    }
    assert result["findings"][1]["fix"] == f"run gguf-set-metadata FILE tokenizer.ggml.eos_token_id {EOT}"
