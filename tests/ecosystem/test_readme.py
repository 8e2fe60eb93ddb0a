"""The README, followed in a fresh clone: `make run`, and then each example in a second terminal."""

import math
import os
import re
import shlex
import subprocess

import pytest

from service.settings import DEFAULT_MODEL
from stopline import Client, Start
from tests.ecosystem.installing import copy_checkout
from tests.ecosystem.programs import ROOT, required, run
from tests.manual import aimed_at, blocks, read
from tests.published import smol_folder
from tests.running import PATIENCE, eventually, started

pytestmark = pytest.mark.slow

CONSOLE = "".join(blocks(read("README.md"), "console"))
EXAMPLES = re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", CONSOLE)
GREEDY = re.compile(r'--temperature 0\b(?!\.)|"temperature": 0\b(?!\.)')


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("clone"))


@pytest.fixture(scope="module")
def server(clone):
    # A slow download would otherwise count against the server's start.
    smol_folder(DEFAULT_MODEL)
    with started(["make", "-C", clone, "run", "ARGS=--port 0 --http-port 0"], {"PYTHONPATH": ""}) as server:
        yield server


def second_terminal(command, clone, server):
    tools = os.path.dirname(required("grpcurl", ROOT / ".tools/bin", "run `make ecosystem-tools`"))
    variables = {"STOPLINE_SERVER": server.address, "PATH": f"{tools}:{os.environ['PATH']}", "PYTHONPATH": ""}
    script = f"source .venv/bin/activate\n{aimed_at(server, command)}"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": PATIENCE}
    return subprocess.run(["bash", "-c", script], cwd=clone, env=os.environ | variables, **options).stdout


def test_no_example_goes_untried():
    assert len(EXAMPLES) == CONSOLE.count("$ ") > 0
    assert [
        line.partition(" #")[0].strip() for block in blocks(read("README.md"), "sh") for line in block.splitlines()
    ] == [
        "make run",
        "make test",
    ]


@pytest.mark.parametrize(("command", "shown"), EXAMPLES, ids=[command[:40] for command, _ in EXAMPLES])
def test_an_example_gives_what_it_shows(clone, server, command, shown):
    # The second call finds its prompt in the prefix cache.
    assert [second_terminal(command, clone, server) for _ in range(2)] == [shown] * 2


def test_make_run_suggests_the_readmes_first_example(server):
    assert f" && {EXAMPLES[0][0]} --server " in server.log


def test_no_seed_can_change_an_example_that_samples(server):
    """At every step the likeliest token alone is past top-p, so there is nothing else to draw."""
    [command] = [command for command, _ in EXAMPLES if not GREEDY.search(command)]
    _, _, prompt, _, stop = shlex.split(command)
    chat, stopping = {"messages": [{"role": "user", "content": prompt}]}, {"stop_strings": [stop.replace(r"\n", "\n")]}
    with Client(server.address) as client:
        steps = client.complete(Start(chat=chat, stopping=stopping, logprobs={"top": 20})).output.logprobs
    assert steps
    for step in steps:
        weights = [math.exp(token.logprob / 0.2) for token in step.top]
        assert weights[0] / sum(weights) > 0.9 + 0.03


def test_make_run_installs_torch_meanwhile_and_no_development_tool(clone, server):
    assert eventually(lambda: re.search("torch (is installed|did not install)", server.log))[1] == "is installed"
    run(clone / ".venv/bin/python", "-c", "import torch")
    installed = {path.name for path in (clone / ".venv/bin").iterdir()}
    assert "stopline" in installed
    assert not installed & {"pytest", "ruff", "mypy"}
