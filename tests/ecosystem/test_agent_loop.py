"""The manual's loop, as it stands on the page, on a model that was trained to call tools."""

import json

import pytest

from tests.ecosystem.smol import published_smol
from tests.manual import examples, run_python
from tests.running import serving

pytestmark = pytest.mark.slow


def test_the_model_calls_then_answers_and_its_second_turn_finds_the_first_in_the_cache(tmp_path, capsys):
    log = tmp_path / "log"
    with serving(published_smol("1.7B"), "--max-context", 4096, "--request-log", log) as server:
        names = run_python(examples("docs/tools.md", "python")["An agent's loop"], server)
        names["client"].close()
        first = json.loads(log.read_text().splitlines()[0])
    _, asked, result = names["messages"]
    [call] = asked.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    assert result["tool_call_id"] == call.id
    reason, answer = capsys.readouterr().out.split(" ", 1)
    assert (reason, "4 degrees" in answer, "rain" in answer) == ("stop", True, True), answer
    assert names["reply"].usage.prompt_tokens_details.cached_tokens >= first["prompt_tokens"] > 0
