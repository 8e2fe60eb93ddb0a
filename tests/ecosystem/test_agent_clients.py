"""The libraries that agents are written with get a typed object, and never take a cut one for whole."""

import json
import os

import pytest

from tests.ecosystem.programs import ROOT, required, run
from tests.ecosystem.smol import greedy_smol
from tests.running import serving
from tests.scripted import chain

pytestmark = pytest.mark.slow

MARIA, SCRIPTED = [{"name": "Maria", "age": 36}], [{"name": "abcdefghijkl", "age": 36}]
FLAGS = ("--model-aliases", "local", "--max-context", 4096)
OFFLINE = {
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
# The model writes a document, or calls the tool that its prompt lists. pydantic-ai has its own name for that tool.
# The name is long enough for a budget that can hold the shortest document to cut this one.
TALK = [
    'J|{"name": "|a|b|c|d|e|f|g|h|i|j|k|l|", "age": |3|6|}|<eot>',
    'P|<tool_call>|[{"name": "Person", "arguments": |{"name": "abcdef|ghijkl", "age":| 3|6}|}]|</tool_call>|<eot>',
    'F|<tool_call>[|{"name": "final_result", "arguments": |{"name": "abcdef',
]
TEMPLATE = chain.CHAT_TEMPLATE + (
    "{% if add_generation_prompt %}{% set said = messages | map(attribute='content') | join %}"
    "{{ 'F' if 'final_result' in said else 'P' if '<tools>' in said else 'J' }}{% endif %}"
)
EVERY_BUDGET = list(range(1, 27))
# Without --strict-http a document lands, and these ignore its `finish_reason`, as docs/http.md warns.
TAKE_LANDED_JSON = {"agents_chat", "litellm_openai"}


def ask_every_client(server, budgets):
    """By case, its outcome at each budget."""
    root = f"http://127.0.0.1:{server.http_port}"
    # Nothing else is inherited, so no client can find a key, a proxy or a tracing service of the developer's.
    variables = {name: os.environ[name] for name in ("HOME", "PATH")} | OFFLINE
    variables |= {"OPENAI_BASE_URL": f"{root}/v1", "OPENAI_API_KEY": "unused"}
    variables |= {"ANTHROPIC_BASE_URL": root, "ANTHROPIC_API_KEY": "unused"}
    script = ROOT / "tests/ecosystem/outside_clients.py"
    python = required("python", ROOT / ".tools/clients/bin", "run `make ecosystem-tools`")
    output = run(python, "-P", script, json.dumps(budgets), env=variables)
    outcomes = dict(map(json.loads, output.splitlines()))
    assert outcomes.keys() > TAKE_LANDED_JSON
    return outcomes


def failures_at_the_last_budget(outcomes, whole):
    return {name: last for name, (*_, last) in outcomes.items() if last != {"people": whole}}


def holding_a_cut_object(outcomes, whole):
    return {name for name, each in outcomes.items() if any(one["people"] not in ([], whole) for one in each)}


@pytest.mark.parametrize(("mode", "misled"), [("--strict-http", set()), ("--no-strict-http", TAKE_LANDED_JSON)])
def test_at_no_budget_does_a_client_return_a_cut_object(tmp_path, mode, misled):
    chain.build(tmp_path, TALK, TEMPLATE)
    with serving(tmp_path, *FLAGS, "--threads", 1, mode) as server:
        outcomes = ask_every_client(server, EVERY_BUDGET)
    assert failures_at_the_last_budget(outcomes, SCRIPTED) == {}
    assert holding_a_cut_object(outcomes, SCRIPTED) == misled


def test_every_client_extracts_an_object_from_a_real_model_and_none_a_cut_one(tmp_path):
    with serving(greedy_smol("360M", tmp_path), *FLAGS, "--strict-http") as server:
        outcomes = ask_every_client(server, [12, 28, None])
        assert server.metric("stopline_finished_total", reason="max_tokens") >= len(outcomes)
    assert failures_at_the_last_budget(outcomes, MARIA) == {}
    assert holding_a_cut_object(outcomes, MARIA) == set()
