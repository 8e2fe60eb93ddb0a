"""The positional model, and command lines that were written for vLLM."""

import re
import shlex
from pathlib import Path

import pytest

from service.commands import main
from service.errors import CannotStart
from service.settings import Settings, flag_of, read_settings, vllm
from service.settings.table import SETTINGS
from tests.manual import read
from tests.scripted import chain
from tests.service.settings.parsing import parse, settings


@pytest.fixture
def refusal(capsys):
    def refuse(line):
        with pytest.raises(SystemExit, match="2"):
            main(["serve", *shlex.split(line)])
        return capsys.readouterr().err

    return refuse


@pytest.mark.parametrize(
    "line", ["a/b", "a/b --model a/b", "--trust-remote-code a/b", "--threads 1 a/b --strict-http", "-tp 1 -- a/b"]
)
def test_the_model_may_be_positional_and_wins_over_its_variable(line):
    assert settings(*line.split(), STOPLINE_MODEL="c/d").model == "a/b"


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("--max-model-len 32k --max_num_batched_tokens=2K", {"max_context": 32_000, "step_tokens": 2048}),
        ("--max-model-len 4.1k --max_running 3", {"max_context": 4100, "max_running": 3}),
        ("-tp 2 --max-num-seqs 8 --dtype half", {"tensor_parallel": 2, "max_running": 8, "dtype": "float16"}),
        ("-tp=4 --dtype float --log-level INFO", {"tensor_parallel": 4, "dtype": "float32"}),
        ("--served-model-name a b --threads 1", {"served_model_name": ("a", "b"), "threads": 1}),
        ("--no-enable-prefix-caching", {"prefix_caching": False}),
        ("--no-prefix-caching --enable_prefix_caching", {}),
        ("--allowed-origins '[\"*\"]' --ssl-keyfile k", {"cors_origins": ("*",), "tls_key": Path("k")}),
        (
            """--override-generation-config '{"temperature": 0.5, "top_k": -1, "max_new_tokens": 9, "min_p": null}'""",
            {"sampling_defaults": (("temperature", 0.5), ("top_k", 0)), "max_tokens": 9},
        ),
        ("--override-generation-config.top_p 0.5", {"sampling_defaults": (("top_p", 0.5),)}),
        ("--add-end-tokens '--end here'", {"add_end_tokens": ("--end here",)}),
        ("--chat-template '- {{ messages }}'", {"chat_template": "- {{ messages }}"}),
    ],
)
def test_a_flag_of_vllms_with_the_same_meaning_works(line, meant):
    assert settings("m", *shlex.split(line)) == Settings(model="m", **meant)


def test_every_flag_that_needs_a_change_is_named_at_once(refusal):
    shown = refusal(
        "--gpu_memory_utilization 0.9 m --port 8000 --enable-auto-tool-choice --tool-call-parser hermes -O3 -tp 2 "
        "--kv-cache-dtype fp8 --speculative-config.method mtp --speculative-config.model x --max-modle-len 8 -q awq"
    )
    advice = dict(re.findall(r"(?m)^  (\S+): (.*)", shown))
    expected = {
        "--gpu_memory_utilization": "--kv-cache-tokens",
        "--enable-auto-tool-choice": "drop it",
        "--tool-call-parser": "--tool-syntax",
        "-O": "drop it",
        "--kv-cache-dtype": "no 8-bit",
        "--speculative-config": "--speculation",
        "--max-modle-len": "did you mean --max-model-len?",
        "-q": "--quantize",
        "--port": "--http-port",
    }
    assert advice.keys() == expected.keys()
    assert [flag for flag, words in expected.items() if words not in advice[flag]] == []


@pytest.mark.parametrize(
    "line",
    [
        "--api-key hush",
        "m --api_key=hush",
        "m --api-key hush -hush hush2 --model n",
        "m '--api-key hush'",
        "m --hf-token hush",
        "m --apikey hush",
        "--model m --some-new-token hush",
    ],
)
def test_a_refused_flags_value_is_neither_shown_nor_taken_for_the_model(refusal, line):
    assert "hush" not in refusal(line)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a --model b", "'a' disagrees with --model 'b'"),
        ("a b", "a server has one model"),
        ("''", "the name is empty"),
        ("--trust-remote-code false", "takes no value: write --trust-remote-code or --no-trust-remote-code"),
        ("m --max-model-len auto", "drop it for the default"),
        ("m --max-model-len", "expected one argument"),
        ("m '--max-model-len 8'", "as two arguments"),
        ("m --served-model-name a,b", "has a comma"),
        ("m --override-generation-config '{\"do_sample\": true}'", "'do_sample' is not one of temperature"),
        ("m --override-generation-config {temperature:1}", "is not JSON like"),
        ("--config a --config b", "only one file is read"),
    ],
)
def test_a_line_that_could_be_misread_is_refused(refusal, line, cause):
    assert cause in refusal(line)


def test_a_model_that_served_model_name_swallowed_does_not_become_the_default_one():
    with pytest.raises(CannotStart, match="put the model's name before it"):
        settings("--served-model-name", "chat", "a/b")
    assert settings("--served-model-name", "chat") == Settings(served_model_name=("chat",))


@pytest.mark.parametrize(
    "line",
    ["--port 8000", "m --port 8080 --max-model-len 8", "m --port 80 --served-model-name a"],
)
def test_vllms_port_is_refused_with_the_name_of_ours(line):
    with pytest.raises(CannotStart, match="use --http-port for HTTP"):
        settings(*line.split())


@pytest.mark.parametrize(
    ("line", "way_out"), [("--port 8000", "just drop --port"), ("--http-port 50051", "give gRPC another --port")]
)
def test_one_port_for_both_protocols_is_refused(line, way_out):
    with pytest.raises(CannotStart, match=way_out):
        settings(*line.split())


@pytest.mark.parametrize(
    ("line", "warns"),
    [("--port 8080", True), ("--port 8000 --http-port 80 -tp 1", False), ("--port 0", False), ("--port 50051", False)],
)
def test_a_port_that_may_be_meant_for_grpc_works(line, warns):
    warnings = []
    assert read_settings(parse(*line.split()), {}, warn=warnings.append).port == int(line.split()[1])
    assert ["--http-port" in warning for warning in warnings] == [True] * warns


def test_the_migration_page_says_what_each_flag_does(refusal):
    working, refused = re.findall(r"(?m)(?:^\|.*\n)+", read("docs/migrating.md").split("\n## ")[2])
    ours = {flag_of(setting) for setting in SETTINGS.values()}

    def rows(table):
        cells = [row.split("|")[1:4] for row in table.splitlines()[2:]]
        return [[re.findall(r"`(--[a-z-]+)", cell) for cell in row] for row in cells]

    listed = {flag[2:]: to[0] for flags, _, to in rows(working) for flag in flags if flag not in ours}
    assert listed == {name: flag_of(SETTINGS[setting]) for name, setting in vllm.SAME.items()}
    for vllms, tgis, to in rows(refused):
        assert set(to) <= ours
        for flag in set(vllms + tgis) - ours:
            assert flag[2:] in vllm.REFUSED
            assert not to or any(each in refusal(f"{flag} 1").partition(f"{flag}: ")[2] for each in to), flag
    for _, tgis, to in rows(working):
        assert all(to[0] in vllm.REFUSED[flag[2:]] for flag in set(tgis) - ours)


def test_advice_names_only_flags_that_exist():
    named = set(re.findall(r"--[a-z-]+", " ".join(vllm.REFUSED.values())))
    assert named <= {flag_of(setting) for setting in SETTINGS.values()}


def test_a_static_doctor_refuses_a_sampling_default_that_would_stop_the_server(tmp_path, capsys):
    chain.build(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"top_p": 2}')
    doctor = ["doctor", "--static", "--model", str(tmp_path)]
    for flags, is_refused in (("", True), ("--sampling-defaults top_p=0.5", False)):
        main([*doctor, f"--serve-flags={flags}"])
        assert ("top_p is 2" in capsys.readouterr().err) == is_refused


def test_a_static_doctor_refuses_serve_flags_that_would_stop_the_server(tmp_path, capsys):
    chain.build(tmp_path)
    doctor = ["doctor", "--static", "--model", str(tmp_path)]
    assert main([*doctor, "--serve-flags=--add-end-tokens nonesuch"]) == 1
    assert "--add-end-tokens: 'nonesuch' is neither" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main([*doctor, "--serve-flags=--enforce-eager"])
