import pytest

from tests.scripted import chain
from tests.service.loading import load


@pytest.fixture(scope="session")
def loaded(tmp_path_factory):
    """The chain model."""
    chain.build(folder := tmp_path_factory.mktemp("loaded"))
    return load(folder)
