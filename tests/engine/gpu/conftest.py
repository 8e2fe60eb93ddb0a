"""Sets Triton up for the device that `device.py` chose."""

import importlib.util
import os

import pytest

from tests.engine.gpu import interpreter
from tests.engine.gpu.device import ON_GPU

if importlib.util.find_spec("triton"):
    # Read whenever a kernel is defined.
    os.environ["TRITON_INTERPRET"] = "0" if ON_GPU else "1"


@pytest.fixture(autouse=True)
def _triton(monkeypatch):
    if ON_GPU:
        # Most tests run in float32, which a GPU's matrix units would round to 10 bits.
        monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    else:
        interpreter.complete(monkeypatch)
        interpreter.speed_up(monkeypatch)


@pytest.fixture(autouse=True)
def _step_checks(request, monkeypatch):
    """Under the interpreter these take seconds for each back end, so only tests that ask for `step_checks` run them."""
    if not ON_GPU and "step_checks" not in request.fixturenames:
        from engine.gpu import backend

        monkeypatch.setattr(backend, "check_sampling", lambda *_: None)
        monkeypatch.setattr(backend.TritonBackend, "_can_overlap", lambda _: True)


@pytest.fixture
def step_checks():
    """The back end checks its sampling and its overlap at start-up, as it does on a GPU."""


@pytest.fixture
def replays(monkeypatch):
    """The size of each graph that is replayed. Without a GPU, a stand-in takes the place of CUDA's capture."""
    from engine.gpu import graphs

    class Recorder:
        def record(self, run):
            """As with a graph, a replay sees only the tensors that it was recorded with."""
            return run

    sizes, replay = [], graphs.Graphs.replay
    monkeypatch.setattr(graphs.Graphs, "replay", lambda self, size: sizes.append(size) or replay(self, size))
    if not ON_GPU:
        monkeypatch.setattr(graphs, "Recorder", Recorder)
    return sizes
