import os

import pytest

from tests.end_to_end.screen import Screen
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


@pytest.fixture
def at_terminal():
    screens = []

    def start(server, *words, **variables):
        usual = {"STOPLINE_SERVER": server.address, "NO_COLOR": "", "TERM": "xterm"}
        screens.append(Screen(words, os.environ | usual | variables))
        return screens[-1]

    yield start
    for screen in screens:
        screen.close()
