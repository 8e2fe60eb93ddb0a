import json

import pytest

from service.http.long_json import SLICE, encode_in_pieces, joined, json_list


@pytest.mark.parametrize("first", [0, 1, SLICE, SLICE + 1, 3 * SLICE])
@pytest.mark.parametrize("second", [0, 2, SLICE + 1])
def test_long_lists_give_the_json_of_plain_ones(first, second):
    def reply(items):
        return {"a\u2028": [1, {"items": items, "none": []}], "z": None}

    pieces = encode_in_pieces(reply(joined(json_list(range(first), str), json_list(range(second)))))
    plain = reply([*map(str, range(first)), *range(second)])
    assert b"".join(pieces) == json.dumps(plain, separators=(",", ":")).encode()
