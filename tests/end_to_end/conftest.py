import pytest

from tests.running import serving
from tests.scripted import chain

pytest.register_assert_rewrite("tests.end_to_end.calls")


@pytest.fixture(scope="session")
def chain_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    chain.build(folder)
    return folder


@pytest.fixture(scope="session")
def chain_ids(tmp_path_factory):
    return chain.build(tmp_path_factory.mktemp("chain"))


@pytest.fixture(scope="session")
def talker(chain_folder):
    """A server of the chain model."""
    with serving(chain_folder, "--threads", 1) as server:
        yield server


@pytest.fixture(scope="session")
def llama(tiny_llama):
    """A server of a model with random weights."""
    with serving(tiny_llama, "--threads", 1) as server:
        yield server
