import json
import sys

import numpy as np
import pytest

pytest.importorskip("triton")

import torch

from bench.gpu import kernels, part, runner


def outcomes(path):
    return {name: result["outcome"] for name, result in json.loads(path.read_text())["parts"].items()}


@pytest.mark.slow
def test_the_trial_runs_every_part(tmp_path):
    assert runner.main(["--trial", "--out", str(tmp_path / "out.json")]) == 0
    found = outcomes(tmp_path / "out.json")
    assert list(found) == runner.PARTS
    assert set(found.values()) <= {"passed", "missed"}


def test_every_part_has_a_budget_and_they_come_to_under_eight_minutes():
    assert sorted(runner.PARTS) == sorted(part.PARTS)
    assert sum(seconds for _, seconds in runner.STAGES) < 8 * 60


def test_a_part_that_dies_or_hangs_hides_no_other(tmp_path, monkeypatch, capsys):
    def command_for(name, run):
        passes = f"open({str(run.result_of(name))!r}, 'w').write('{{\"outcome\": \"passed\"}}')"
        return [sys.executable, "-c", {"llama": "import time; time.sleep(600)", "fp8": "exit(7)"}.get(name, passes)]

    monkeypatch.setattr(runner, "command_for", command_for)
    monkeypatch.setattr(runner, "STAGES", ((("llama",), 0), (("fp8", "server"), 60)))
    assert runner.main(["--trial", "--out", str(tmp_path / "out.json")]) == 1
    assert outcomes(tmp_path / "out.json") == {"llama": "failed", "fp8": "failed", "server": "passed"}
    printed = capsys.readouterr().out
    assert "ran out of time" in printed
    assert "ended with 7" in printed


def test_wrong_logits_fail_the_check():
    exact = np.random.default_rng(0).standard_normal((12, 8))

    class OffByOne:
        def forward(self, chunks):
            return np.roll(exact, 1, axis=0)[chunks[0].start :][: chunks[0].wanted]

    with pytest.raises(AssertionError, match="too far"):
        kernels.require_close_logits(OffByOne(), [0] * 12, exact, 1.01 * exact, {})
    one_far_off = np.concatenate([10 * exact[:1], 1.01 * exact[1:]])
    with pytest.raises(AssertionError, match="too far"):
        kernels.require_close_logits(OffByOne(), [0] * 12, exact, one_far_off, {})


def test_without_a_gpu_it_says_so_and_fails(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert runner.main([]) == 2
    assert "no GPU" in capsys.readouterr().err
