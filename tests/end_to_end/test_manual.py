"""The manual's examples, run as they stand on the page, and its links and flags."""

import functools
import json
import re
import subprocess
import sys

import pytest

from service.commands import COMMANDS
from service.http.translating.rules import PATHS
from stopping import Format, Generation, InvalidRequest, Model, Rules, Vocabulary
from tests.end_to_end.calls import COUNT, ENDLESS
from tests.end_to_end.web import COMPLETIONS, ask
from tests.manual import PAGES, ROOT, blocks, examples, read, run_python, run_shell
from tests.published import smol_folder
from tests.running import SMOL, STOPLINE, serving
from tests.scripted import chain

RECIPES = examples("docs/recipes.md", "python")


@pytest.fixture(scope="module")
def smol():
    with serving(smol_folder(), "--model-aliases", SMOL, "--max-context", 512, "--kv-cache-tokens", 1024) as server:
        yield server


@functools.cache
def flags_of(command):
    listed = re.findall(r"(?m)^  (--.+?)(?:  |$)", subprocess.check_output([STOPLINE, command, "--help"], text=True))
    return set(re.findall(r"--[a-z-]+", " ".join(listed)))


def flags_on(page):
    return set(re.findall(r"`(--[a-z][a-z-]*)", read(page)))


def test_no_recipe_goes_untried():
    assert list(RECIPES) == [
        "Structured extraction",
        "A typed tool call",
        "A reasoning model",
        "A chat turn",
        "A latency target",
        "Resuming",
    ]


def test_structured_extraction(smol, capsys):
    run_python(RECIPES["Structured extraction"], smol)
    assert capsys.readouterr().out == "Maria Lisbon FORMAT_COMPLETE\n"


@pytest.mark.slow
def test_extraction_that_allows_extra_keys_runs_out_of_tokens(smol):
    reply = run_python(RECIPES["Structured extraction"].replace('extra="forbid"', ""), smol)["reply"]
    assert reply.finish.truncated
    assert {"age", "address"} <= json.loads(reply.output.text).keys()


def test_a_typed_tool_call(smol, capsys):
    run_python(RECIPES["A typed tool call"], smol)
    run_python(RECIPES["A typed tool call"].replace('"max_tokens": 60', '"max_tokens": 3'), smol)
    assert capsys.readouterr().out == "city='Oslo'\nno call: MAX_TOKENS\n"


def test_a_reasoning_model(tmp_path, capsys):
    chain.build(tmp_path, chain.QWEN3_TALK, chain.QWEN3_TEMPLATE)
    with serving(tmp_path, "--threads", 1) as server:
        run_python(RECIPES["A reasoning model"], server)
    assert capsys.readouterr().out == "trace: Let me see Q: \nanswer: Seven.\n"


def test_a_chat_turn(smol):
    names = run_python(RECIPES["A chat turn"], smol)
    assert names["stream"].finish.landed
    assert names["messages"][-1]["content"].endswith(".")


def test_a_latency_target(talker):
    assert run_python(RECIPES["A latency target"], talker)["reply"].output.text == COUNT


def test_resuming(smol):
    assert run_python(RECIPES["Resuming"], smol)["story"]


@pytest.mark.parametrize("index", [0, 1])
def test_the_clients_page(smol, capsys, index):
    run_python(blocks(read("docs/client.md"), "python")[index], smol)
    assert re.search(r"\ntruncated: (True|False)\n\Z", capsys.readouterr().out)


def test_the_http_page(smol, capsys, tmp_path):
    status, output = run_shell(examples("docs/http.md", "sh")["From a shell"], smol, tmp_path)
    assert (status, json.loads(output)["choices"][0]["text"]) == (0, " four, five,")
    run_python(examples("docs/http.md", "python")["From the SDK"], smol)["client"].close()
    assert capsys.readouterr().out.endswith(".\nlength FINISH_REASON_MAX_TOKENS landed: True\n")
    assert [field for field in PATHS if f"`{field}`" not in read("docs/http.md")] == []


@pytest.mark.parametrize("title", ["With transformers", "With your own loop"])
def test_the_librarys_page(title, capsys):
    run_python(examples("docs/library.md", "python")[title])
    assert capsys.readouterr().out == examples("docs/library.md", "text")[title]


@pytest.mark.parametrize(
    ("rules", "text"), [(Rules(), "a\nb"), (Rules(include_stop=True), "a\nb\n"), (Rules(min_tokens=2), "a\nb\nca")]
)
def test_the_rule_that_contributors_are_shown_works(rules, text):
    lines = run_python(examples("CONTRIBUTING.md", "python")["Add a stop rule"])["Lines"]
    generation = Generation(Model(Vocabulary([b"a\n", b"b\nc"]), frozenset(), 9), rules, [0])
    generation._checks.insert(0, lines(generation._output, rules, 2).check)
    progress = generation.advance([0, 1, 0])
    assert (progress.text, progress.finish.truncated) == (text, False)
    with pytest.raises(InvalidRequest, match="format"):
        lines(generation._output, Rules(format=Format("regex", "a")), 2)


def test_the_family_that_contributors_are_shown_is_the_real_one():
    assert read("engine/models/mistral.py").endswith(examples("CONTRIBUTING.md", "python")["Add a model family"])


def test_the_protocol_that_contributors_are_shown_works(chain_folder):
    program = examples("CONTRIBUTING.md", "python")["Add an HTTP protocol"] + (
        "from service.commands import main\nfrom service.http import router\nrouter.PROTOCOLS += (Plain,)\nmain()"
    )
    with serving(chain_folder, "--threads", 1, program=(sys.executable, "-c", program)) as server:
        body = {"text": ENDLESS, "budget": 2}
        assert ask(server, "/plain", body).json == {"text": "Tick tock.", "cut": True}
        events = ask(server, "/plain", body | {"stream": True}).events
        assert ("".join(event["text"] for event in events), events[-1]["cut"]) == ("Tick tock.", True)
        refused = ask(server, "/plain", {"text": ""})
        assert (refused.status, refused.json["at"], refused.json["problem"][:10]) == (400, "text", "text has 0")
        assert ask(server, COMPLETIONS, {"prompt": ""}).json["error"]["param"] == "prompt"


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_every_source_file_that_a_page_names_exists(page):
    paths = re.findall(r"`((?:service|actors|stopping|engine|protos|tests|docs)/[\w/.]*)`", read(page))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_a_long_answer_in_parts_from_the_shell(talker, tmp_path):
    script = examples("docs/command-line.md", "sh")["A long answer in parts"]
    assert run_shell(script.replace("--max-tokens 50", "--max-tokens 3"), talker, tmp_path)[0] == 0
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"story.txt": COUNT}


def test_every_flag_of_generate_chat_and_serve_is_documented():
    assert flags_on("docs/command-line.md") == flags_of("generate") | flags_of("chat")
    assert {flag for flag in flags_of("serve") if not flag.startswith("--no-")} <= flags_on("docs/operating.md")


@pytest.mark.parametrize("page", PAGES)
def test_every_link_and_command_on_a_page_exists(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    for command, rest in re.findall(rf"stopline ({'|'.join(COMMANDS)}) ([^`\n]*)", read(page).replace("\\\n", "")):
        assert set(re.findall(r"(?<= )--[a-z-]+", f" {rest}")) <= flags_of(command) | {"--help"}, rest


@pytest.mark.slow
def test_the_guide_to_cut_answers_gets_its_figures(tmp_path):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    _, *commands = examples("docs/truncation.md", "sh")["1. Measure it"].splitlines()
    with serving(SMOL) as server:
        status, output = run_shell("\n".join(commands), server, tmp_path)
    assert (status, examples("docs/truncation.md", "text")["1. Measure it"] in output) == (3, True), output
    assert re.search(r"MAX_TOKENS +40 .*\(60\) +0.617.*\(20\) +1.000.* 0.333 to 1.000", output, re.DOTALL), output
