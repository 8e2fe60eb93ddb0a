"""The docs' examples, run as they stand on the page."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.end_to_end.calls import COUNT
from tests.running import PATIENCE, SMOL, STOPLINE, serving
from tests.scripted import chain

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    sections = (DOCS / page).read_text().split("\n## ")[1:]
    found = {part.partition("\n")[0]: re.search(f"```{language}\n(.*?)```", part, re.DOTALL) for part in sections}
    return {title: code[1] for title, code in found.items() if code}


RECIPES = examples("recipes.md", "python")


def cook(title, server):
    names = {}
    exec(RECIPES[title].replace("127.0.0.1:50051", server.address), names)
    return names


@pytest.fixture(scope="module")
def smol():
    with serving(SMOL, "--max-context", 512, "--kv-cache-tokens", 512) as server:
        yield server


def test_no_recipe_goes_untried():
    assert list(RECIPES) == ["Structured extraction", "A reasoning model", "A chat turn", "Resuming"]


def test_structured_extraction(smol, capsys):
    cook("Structured extraction", smol)
    assert capsys.readouterr().out == "Maria Lisbon\n"


def test_a_reasoning_model(tmp_path, capsys):
    chain.build(tmp_path, chain.QWEN3_TALK, chain.QWEN3_TEMPLATE)
    with serving(tmp_path, "--threads", 1) as server:
        cook("A reasoning model", server)
    assert capsys.readouterr().out == "trace: Let me see Q: \nanswer: Seven.\n"


def test_a_chat_turn(smol):
    names = cook("A chat turn", smol)
    assert names["stream"].finish.landed
    assert names["messages"][-1]["content"].endswith(".")


def test_resuming(smol):
    assert cook("Resuming", smol)["story"]


def test_a_long_answer_in_parts_from_the_shell(talker, tmp_path):
    script = examples("command-line.md", "sh")["A long answer in parts"].replace("--max-tokens 50", "--max-tokens 3")
    env = os.environ | {"STOPLINE_SERVER": talker.address, "PATH": f"{Path(STOPLINE).parent}:{os.environ['PATH']}"}
    subprocess.run(["sh", "-c", script], cwd=tmp_path, env=env, timeout=PATIENCE, check=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"story.txt": COUNT}


def test_every_flag_of_generate_is_documented():
    usage = subprocess.check_output([STOPLINE, "generate", "--help"], text=True).partition("\n\n")[0]
    documented = set(re.findall(r"`(--[a-z][a-z-]*)", (DOCS / "command-line.md").read_text()))
    assert documented == set(re.findall(r"--[a-z-]+", usage))
