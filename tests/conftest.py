import pytest

from tests import random_models


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return random_models.build(tmp_path_factory.mktemp("tiny-llama"))
