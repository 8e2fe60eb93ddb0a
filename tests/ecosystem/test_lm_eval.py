"""lm-evaluation-harness on two small local tasks, called as the manual says, against the real model."""

import json
import os
import shlex

import pytest

from tests.ecosystem.programs import ROOT, required, run
from tests.manual import examples
from tests.running import SMOL, serving

pytestmark = pytest.mark.slow

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo"}
TASKS = {
    "capital_written": {
        "output_type": "generate_until",
        "doc_to_target": "{{capital}}",
        "generation_kwargs": {"until": ["\nCountry:", "\n\n"], "max_gen_toks": 20, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^ "]}],
    },
    "capital_chosen": {
        "output_type": "multiple_choice",
        "doc_to_choice": list(CAPITALS.values()),
        "doc_to_target": "index",
        "metric_list": [{"metric": "acc"}],
    },
}
PROMPT = "Country: Spain\nCapital: Madrid\nCountry: Peru\nCapital: Lima\nCountry: {{country}}\nCapital:"


@pytest.mark.parametrize("more", ["", ",tokenized_requests=False --batch_size 3"])
def test_generation_stops_at_until_and_log_likelihoods_pick_the_answer(tmp_path, more):
    harness = required("lm_eval", ROOT / ".tools/lm-eval/bin", "run `make ecosystem-tools`")
    rows = [{"country": country, "capital": city, "index": at} for at, (country, city) in enumerate(CAPITALS.items())]
    (data := tmp_path / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": PROMPT} | source | task))
    command = examples("docs/http.md", "sh")["lm-evaluation-harness"].replace("\\\n", "").strip() + more
    with serving(SMOL) as server:
        command = command.replace(":8000", f":{server.http_port}").replace("360M", "135M")
        words = shlex.split(command.replace("TASK", ",".join(TASKS)))[1:]
        words += ["--include_path", tmp_path, "--output_path", tmp_path / "out", "--log_samples"]
        run(harness, *words, env=os.environ | {"HF_DATASETS_CACHE": str(tmp_path), "HF_DATASETS_OFFLINE": "1"})
        assert server.metric("stopline_finished_total", reason="stop_string") == len(CAPITALS)
    [summary], [samples] = tmp_path.rglob("results_*.json"), tmp_path.rglob("samples_capital_written_*.jsonl")
    written = [json.loads(line)["resps"][0][0] for line in samples.read_text().splitlines()]
    assert written == [f" {city}" for city in CAPITALS.values()]
    results = json.loads(summary.read_text())["results"]
    assert (results["capital_written"]["exact_match,none"], results["capital_chosen"]["acc,none"]) == (1, 1)
