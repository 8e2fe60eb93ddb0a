import pytest

pytest.importorskip("triton")

import torch

from bench import gpu
from engine.gpu import checks, model
from tests.engine.gpu.device import DEVICE, ON_GPU


@pytest.fixture
def tiny(monkeypatch):
    # The kernels' check has tests of its own, and is slow under the interpreter.
    monkeypatch.setattr(checks, "check_kernels", lambda *_: None)
    return gpu.SHAPES["tiny"]


def test_the_benchmark_checks_and_then_times(tiny, replays, capsys):
    assert gpu.run(tiny, DEVICE) in ((0, 3) if ON_GPU else (3,))
    printed = capsys.readouterr().out
    assert "of the limit" in printed
    assert "2 requests" in printed


def test_wrong_logits_are_not_timed(tiny, replays, capsys, monkeypatch):
    monkeypatch.setattr(model, "gate", lambda joined: joined.chunk(2, dim=1)[0])
    assert gpu.run(tiny, DEVICE) == 1
    assert "tokens/s" not in capsys.readouterr().out


def test_without_a_gpu_it_says_so_and_fails(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu.main([]) == 2
    assert "no GPU" in capsys.readouterr().err
