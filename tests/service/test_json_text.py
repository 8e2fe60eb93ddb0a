import json
import random

import pytest

from service import json_text
from service.json_text import MAX_PARTS, MAX_VALUES, TooManyValues, parse_json


@pytest.mark.parametrize(("item", "most"), [("[]", MAX_PARTS - 1), ('""', MAX_PARTS - 1), ("0", MAX_VALUES)])
def test_one_value_past_the_limit_is_refused_before_parsing(item, most):
    items = ",".join([item] * most)
    assert len(parse_json(f"[{items}]")) == most
    with pytest.raises(TooManyValues):
        parse_json(f"[{items},{item},not JSON")


def test_what_is_inside_a_string_is_never_counted_wherever_a_slice_ends(monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(json_text, "MAX_PARTS", 6)
    for _ in range(500):
        monkeypatch.setattr(json_text, "_SLICE", rng.randint(4, 12))
        strings = ["".join(rng.choices('\\"[{,a', k=rng.randint(3, 12))) for _ in range(5)]
        assert parse_json(json.dumps(strings)) == strings
        with pytest.raises(TooManyValues):
            parse_json(json.dumps([*strings, ""]))
