import os

import pytest

from service.processes import workers as module
from service.processes.compiler import Compiler


@pytest.fixture
def workers(monkeypatch):
    """Each worker that is started, and a signal to send to the next ones."""
    start = module._start_worker

    class Workers(list):
        signal = None

    async def start_and_note():
        started.append(worker := await start())
        if started.signal:
            os.kill(worker.pid, started.signal)
        return worker

    started = Workers()
    monkeypatch.setattr(module, "_start_worker", start_and_note)
    return started


@pytest.fixture
async def compiler(workers):
    yield (compiler := Compiler())
    await compiler.aclose()
    assert None not in [worker.returncode for worker in workers]
