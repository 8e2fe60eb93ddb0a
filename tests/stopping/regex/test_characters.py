"""The algebra of character sets, held against Python's own sets."""

import random
import sys
import unicodedata

from stopping.regex.characters import categories, complement, intersect, occurs_in_text, union
from stopping.regex.classes import unicode_classes

# Ranges are drawn from these, and the probes lie on both sides of each.
EDGES = [0, 1, 2, 3, 5, 8, 0xD7FF, 0xD800, 0xDFFF, 0xE000, sys.maxunicode - 1, sys.maxunicode]
PROBES = {code for edge in EDGES for code in (edge - 1, edge, edge + 1) if 0 <= code <= sys.maxunicode}


def members(ranges):
    return {code for code in PROBES if any(low <= code <= high for low, high in ranges)}


def test_sets_combine_as_pythons_do_and_have_one_form():
    rng = random.Random(0)
    for _ in range(500):
        drawn = [tuple(rng.choices(EDGES, k=2)) for _ in range(rng.randrange(5))]
        one, other = union(drawn), union(tuple(rng.choices(EDGES, k=2)) for _ in range(4))
        assert members(one) == members(drawn)
        assert members(intersect(one, other)) == members(one) & members(other)
        assert members(complement(one)) == PROBES - members(one)
        assert complement(intersect(one, other)) == union(complement(one) + complement(other))
        assert occurs_in_text(one) == any(not 0xD800 <= code <= 0xDFFF for code in members(one))


def test_a_category_ends_where_unicode_says():
    for name, ranges in categories().items():
        for low, high in ranges:
            codes = [code for code in (low - 1, low, high, high + 1) if 0 <= code <= sys.maxunicode]
            inside = [unicodedata.category(chr(code)).startswith(name) for code in codes]
            assert inside == [low <= code <= high for code in codes], (name, low)


def test_an_unassigned_code_point_is_in_no_category_of_a_stop_pattern():
    unassigned = ((sys.maxunicode, sys.maxunicode),)
    assert [name for name, ranges in unicode_classes().items() if intersect(ranges, unassigned)] == ["Any"]
    assert {name for name, ranges in categories().items() if intersect(ranges, unassigned)} == {"C", "Cn"}
