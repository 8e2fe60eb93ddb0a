"""What is kept from one format for the next changes no result."""

import pytest

from stopping.formats import regexes
from stopping.formats.automaton import determinize
from stopping.formats.limits import TooComplex
from stopping.formats.memo import Memo
from stopping.formats.patterns import read_pattern
from tests.stopping.formats.driving import accepts, compiled


def test_the_values_that_were_used_longest_ago_make_room():
    memo, made = Memo(len, 6), []
    for key in ["aa", "bbb", "aa", "cc", "aa", "bbb", "too large", "too large"]:
        assert memo.get(key, lambda key=key: made.append(key) or key) == key
    assert made == ["aa", "bbb", "cc", "bbb", "too large", "too large"]


def test_an_automaton_is_built_once_for_all_formats():
    one, other = regexes.RegexTable(), regexes.RegexTable()
    other.literal("something else")
    first, second = (determinize(table, read_pattern(table, "a+[bc]", whole=True)) for table in (one, other))
    assert first is second


def test_a_kept_pattern_takes_each_format_s_own_lengths():
    for least in (3, 0, 2):
        format = compiled({"type": "string", "pattern": "^(ab)*$", "minLength": least})
        assert [accepts(format, f'"{"ab" * n}"') for n in range(3)] == [2 * n >= least for n in range(3)]


def test_work_counts_toward_the_limit_even_when_it_was_done_earlier():
    spent = []
    for _ in range(2):
        table = regexes.RegexTable()
        determinize(table, read_pattern(table, "(kept|or not){9}", whole=True))
        spent.append(table.steps)
    assert spent[0] == spent[1] > 0
    table = regexes.RegexTable()
    table.spend(regexes.MAX_REGEX_STEPS - spent[0] + 1, once_for="earlier patterns")
    with pytest.raises(TooComplex):
        determinize(table, read_pattern(table, "(kept|or not){9}", whole=True))
