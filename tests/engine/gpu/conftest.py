"""Sets Triton up for the device that `device.py` chose."""

import importlib.util
import os

import numpy as np
import pytest
import torch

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
        _complete_the_interpreter(monkeypatch)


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


def _complete_the_interpreter(monkeypatch):
    import triton
    import triton.language as tl
    from triton.runtime import interpreter

    # If torch imported Triton first, Triton's own functions, such as tl.sum, were defined for the compiler.
    for module in (tl, tl.standard):
        for name, value in list(vars(module).items()):
            if isinstance(value, triton.JITFunction):
                setattr(module, name, interpreter.InterpretedFunction(value.fn))

    # The interpreter keeps bfloat16 as uint16, and its dot would multiply those as integers.
    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    dot = interpreter.InterpreterBuilder.create_dot
    monkeypatch.setattr(
        interpreter.InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    )

    # It also cuts float32 short where a GPU rounds it.
    def converted(values, source, target, rounding):
        if (source, target) != (tl.float32, tl.bfloat16):
            return convert(values, source, target, rounding)
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()

    convert = interpreter._convert_float
    monkeypatch.setattr(interpreter, "_convert_float", converted)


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
