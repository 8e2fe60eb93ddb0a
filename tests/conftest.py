import signal

import pytest

from tests import random_models

# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return random_models.build(tmp_path_factory.mktemp("tiny-llama"))
