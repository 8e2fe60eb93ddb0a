from pathlib import Path

import pytest

from engine.loading import Options
from service.processes.batcher import engine_options
from service.settings import Settings


@pytest.mark.parametrize(("max_wait", "short_steps"), [(None, True), (10, False)])
def test_a_limit_on_the_wait_keeps_the_full_steps_that_its_forecast_assumes(max_wait, short_steps):
    assert Options(**engine_options(Path("model"), Settings(max_wait=max_wait))).short_steps == short_steps
