import json
import random
import sys

import pytest

from service import json_text
from service.json_text import MAX_PARTS, MAX_VALUES, TooManyValues, parse_json, write_json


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


def test_json_is_written_as_usual_but_never_for_long_without_a_call_into_python():
    value, calls = {"é": [{"a": [0.5, None, "\n"] * 1000}, dict.fromkeys(map(str, range(3000)), True), [], {}]}, []
    sys.setprofile(lambda frame, event, _: calls.append((event, frame.f_code.co_name)))
    try:
        text = write_json(value)
    finally:
        sys.setprofile(None)
    assert text == json.dumps(value, ensure_ascii=False)
    assert calls.count(("call", "opened")) > 6000 / 100
