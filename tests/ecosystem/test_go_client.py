"""The Go example, generated from the proto and built as the manual says, against the real model."""

import json
import re
import shutil
import signal
import subprocess

import pytest

import stopline
from tests.ecosystem.programs import ROOT, SCRIPTS, attempt, required, run
from tests.running import PATIENCE, SMOL, serving

pytestmark = pytest.mark.slow

SHORT, LONG = "What is the capital of France?", "Tell a very long story about a lighthouse keeper."
WEATHER = "What is the weather in Oslo?"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    go, folder = required("go", None, "install Go"), tmp_path_factory.mktemp("go")
    shutil.copytree(ROOT / "protos", folder / "protos")
    example = shutil.copytree(ROOT / "examples/go", folder / "examples/go", ignore=shutil.ignore_patterns("client"))
    run(SCRIPTS / "buf", "generate", cwd=example)
    run(go, "build", cwd=example)
    return example / "client"


@pytest.fixture(scope="module")
def address(client):
    with serving(SMOL) as server:
        yield server.address


def answer(address, question, max_tokens):
    """What one undisturbed call gives."""
    chat = {"messages": [{"role": "user", "content": question}]}
    start = stopline.Start(chat=chat, sampling={"temperature": 0}, stopping={"max_tokens": max_tokens})
    with stopline.Client(address) as python_client:
        return python_client.complete(start, timeout=PATIENCE).output.text


def test_the_example_is_tidy_vetted_and_formatted(client):
    run("go", "mod", "tidy", "-diff", cwd=client.parent)
    run("go", "vet", cwd=client.parent)
    assert run("go", "fmt", cwd=client.parent) == ""


def test_an_answer_that_runs_out_of_budget_is_resumed_until_it_is_whole(client, address):
    done = attempt(client, "-address", address, "-max-tokens", 3, "-resumes", 100, SHORT)
    assert (done.returncode, done.stdout) == (0, answer(address, SHORT, 300) + "\n")
    assert "Paris" in done.stdout
    assert re.fullmatch(r"\[FINISH_REASON_EOS truncated=false landed=false resumed=[1-9]\d*\]\n", done.stderr)


def test_an_answer_that_stays_truncated_exits_with_3(client, address):
    done = attempt(client, "-address", address, "-max-tokens", 5, "-resumes", 2, LONG)
    assert (done.returncode, done.stdout) == (3, answer(address, LONG, 15) + "\n")
    assert done.stderr == "[FINISH_REASON_MAX_TOKENS truncated=true landed=false resumed=2]\n"


def test_ctrl_c_steers_a_streaming_answer_to_the_end_of_its_sentence(client, address):
    command = [client, "-address", address, "-max-tokens", "2000", LONG]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as process:
        first = process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        rest, said = process.communicate(timeout=PATIENCE)
    assert (process.returncode, said) == (3, b"[FINISH_REASON_CANCELLED truncated=true landed=true resumed=0]\n")
    assert re.fullmatch(r"\w.*[.!?]\"?\s*", (first + rest).decode(), re.DOTALL)


def test_a_call_is_printed_once_and_whole_however_often_it_is_resumed(client, address):
    whole = attempt(client, "-address", address, "-tool", WEATHER)
    assert (whole.returncode, whole.stderr.splitlines()[-1][:25]) == (0, "[FINISH_REASON_TOOL_CALL ")
    assert json.loads(re.fullmatch(r"get_weather\((.*)\)\n", whole.stdout, re.DOTALL)[1]).keys() == {"city"}
    parts = attempt(client, "-address", address, "-tool", "-max-tokens", 4, "-resumes", 100, WEATHER)
    assert (parts.returncode, parts.stdout) == (0, whole.stdout)


def test_a_cut_call_is_reported_and_not_printed(client, address):
    done = attempt(client, "-address", address, "-tool", "-max-tokens", 12, "-resumes", 0, WEATHER)
    assert (done.returncode, done.stdout) == (3, "\n")
    assert 'a tool call was cut: "<tool_call>[' in done.stderr


def test_a_refusal_is_an_error_and_not_an_ending(client, address):
    done = attempt(client, "-address", address, "word " * 10_000)
    assert (done.returncode, done.stdout) == (1, "")
    assert "InvalidArgument" in done.stderr
