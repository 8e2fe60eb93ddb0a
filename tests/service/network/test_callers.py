import codecs

import pytest

from service.errors import CannotStart
from service.network.callers import Callers

TOKENS = "# Søk\r\nsearch search-secret\r\n"
SAVED = {
    "utf-16 big-endian": codecs.BOM_UTF16_BE + TOKENS.encode("utf-16-be"),
    "utf-32": TOKENS.encode("utf-32"),
    "a comment that is not utf-8": TOKENS.encode("cp1252"),
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_token_file_names_its_caller_however_it_was_saved(tmp_path, data):
    (file := tmp_path / "tokens").write_bytes(data)
    assert Callers(file).identify({"authorization": "Bearer search-secret"}, None).name == "search"


def test_a_bad_byte_in_a_token_is_refused_and_not_dropped(tmp_path):
    (file := tmp_path / "tokens").write_bytes(b"search search-s\xe9cret\n")
    with pytest.raises(CannotStart, match="line 1: a token must be"):
        Callers(file)


@pytest.mark.parametrize(
    ("bearer", "key"), [(None, "search-secret"), ("placeholder", "search-secret"), ("search-secret", "placeholder")]
)
def test_the_token_may_come_as_an_api_key_and_beside_a_placeholder(tmp_path, bearer, key):
    (file := tmp_path / "tokens").write_text(TOKENS)
    headers = {"authorization": f"Bearer {bearer}"} if bearer else {}
    assert Callers(file).identify(headers, None, key).name == "search"
