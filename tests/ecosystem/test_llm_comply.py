"""llm-comply checks each protocol's replies against the published schema."""

import json

import pytest

from tests.ecosystem.programs import ROOT, attempt, required
from tests.ecosystem.smol import greedy_smol
from tests.running import serving

pytestmark = pytest.mark.slow

IMAGES_ARE_REFUSED = ("failed", "HTTP 400 (expected [200])")
THE_MODEL_MAY_BE_LEFT_OUT = ("failed", "HTTP 200 (expected [400, 422])")
# It skips its cases of reasoning unless the model's name has these in it.
NAME = "gpt-5-claude-4"
# By protocol, how many cases pass, and the outcome of each other one.
EXPECTED = {
    "openai-chat": (7, {"chat-image-input": IMAGES_ARE_REFUSED, "chat-error-handling": THE_MODEL_MAY_BE_LEFT_OUT}),
    "open-responses": (11, {"image-input": IMAGES_ARE_REFUSED, "error-handling": THE_MODEL_MAY_BE_LEFT_OUT}),
    "anthropic": (8, {"anth-image-input": IMAGES_ARE_REFUSED}),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = greedy_smol("360M", tmp_path_factory.mktemp("smol"))
    with serving(folder, "--model-aliases", NAME, "--max-context", 4096) as running:
        yield running


@pytest.mark.parametrize("protocol", EXPECTED)
def test_every_case_passes_but_for_images_and_a_request_that_names_no_model(server, protocol):
    program = required("llm-comply", ROOT / ".tools/clients/bin", "run `make ecosystem-tools`")
    where = ["--base-url", f"http://127.0.0.1:{server.http_port}/v1", "--api-key", "unused", "--model", NAME]
    done = attempt(program, "--format", protocol, *where, "--timeout", 300, "--json")
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    others = {case["id"]: (case["status"], case["errors"][0]) for case in report["results"] if "errors" in case}
    assert (report["summary"]["passed"], others) == EXPECTED[protocol]
