import pytest

from service.http.anthropic import Anthropic
from tests.service.http.single import Caller


@pytest.fixture
def caller(loaded):
    return Caller(Anthropic, loaded, messages=[{"role": "user", "content": "Hi"}], max_tokens=9)
