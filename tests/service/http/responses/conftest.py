import pytest

from service.http.responses import Responses
from tests.service.http.single import Caller


@pytest.fixture
def caller(loaded):
    return Caller(Responses, loaded, input="Hi")
