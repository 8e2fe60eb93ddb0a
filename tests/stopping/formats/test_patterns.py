"""A format's patterns, held against Python's own `re`."""

import random
import re
import warnings
from itertools import product

import pytest

from stopping.formats.automaton import determinize
from stopping.formats.limits import MAX_COUNT, FormatError
from stopping.formats.patterns import read_pattern
from stopping.formats.regexes import RegexTable

PIECES = [
    *"aaaabbA1 \n#-,.^|||*+?(())[[]]{}\\",
    *["(?:", "(?i:", "(?-i:", "(?s:", "(?x:", "(?-x:", "(?P<n>", "(?=", "(?!", "(?#", "(?(1)", "[^", "a-b", "(?:a|b)"],
    *["{2}", "{,1}", "{1,}", "{,}", "{2,1}", r"\d", r"\W", r"\s", r"\Z", r"\n", r"\x61", r"\141", r"\N{SPACE}", r"\1"],
]
# Every dialect puts these characters in the same classes.
TEXTS = ["".join(text) for length in range(3) for text in product("abA1 \n#-]{", repeat=length)] + ["aaa", "aab", "a{}"]


def matcher(pattern, whole=True, wide=False):
    regexes = RegexTable()
    return determinize(regexes, read_pattern(regexes, pattern, whole=whole, wide=wide)).matches


def refusal(pattern):
    try:
        matcher(pattern)
    except FormatError as error:
        return str(error)
    return None


@pytest.mark.filterwarnings("error::FutureWarning", "ignore::DeprecationWarning")
def test_a_pattern_is_valid_and_matches_exactly_as_in_python():
    rng, compared = random.Random(0), 0
    for _ in range(6000):
        pattern = rng.choice(["", "", "(?x)", "(?i)"]) + "".join(rng.choices(PIECES, k=rng.randint(1, 6)))
        try:
            python = re.compile(pattern)
        except (re.error, FutureWarning) as error:
            expected = f"is not a valid regular expression: {error}"
        else:
            expected = None
        if found := refusal(pattern):
            assert found.endswith(expected or "cannot be enforced: rewrite it"), pattern
            assert expected or re.search(r"\\1|\(\?[(=!]|[*+?}]\+|\^|\\Z", pattern), pattern
            continue
        assert not expected, pattern
        compared += 1
        for whole, judge in ((True, python.fullmatch), (False, python.search)):
            assert list(filter(matcher(pattern, whole), TEXTS)) == list(filter(judge, TEXTS)), pattern
    assert compared > 1500


@pytest.mark.parametrize(
    ("pattern", "narrow", "only_wide", "neither"),
    [
        (r"\w", ["a"], ["é"], ["-"]),
        (r"[^\d]", ["a"], ["٣"], ["3"]),
        (r"\s", ["\v", "\xa0"], ["\x1c", "\ufeff"], ["a"]),
        (r"(?a)\s", ["\v"], ["\xa0"], ["\x1c"]),
        (r"a$\n?", ["a"], ["a\n"], ["a\n\n"]),
        (r"(?!\w).", ["-"], ["é"], ["a"]),
        (r"a\w|a\W", ["aé"], [], ["a"]),
        (r"(\w)|\W", ["a"], ["é"], [""]),
        ("(?i)k", ["K", "\u212a"], [], ["a"]),
        ("(?i:a(?-i:b)c)d", ["AbCd"], [], ["aBcd", "abcD"]),
        ("(?ai)k", ["K"], [], ["\u212a"]),
        (r"\p{C}", ["\0", "\U0010ffff"], [], ["a", "\ud800"]),
        (r"[]\b\7]\0\u00e9\U0001F30D", ["]\0é🌍", "\b\0é🌍", "\a\0é🌍"], [], ["b\0é🌍"]),
        ("(?x) a #\\\n b \n (?#\\)) + [ ]", ["aa "], [], ["ab "]),
    ],
)
def test_the_narrow_reading_is_what_all_dialects_match_and_the_wide_what_any_does(pattern, narrow, only_wide, neither):
    texts = narrow + only_wide + neither
    assert list(filter(matcher(pattern), texts)) == narrow
    assert list(filter(matcher(pattern, wide=True), texts)) == narrow + only_wide


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("(?P<n>a)(?P=n)", "has a backreference"),
        ("(a)(?(1)b|c)", "has a conditional group"),
        ("(a)(?(2)b|c)", "not a valid regular expression"),
        ("(?>a)", "has an atomic group"),
        ("a{2}+", "has a possessive repeat"),
        ("(?<!a*)b", "has a lookbehind"),
        ("(?m:a$)", "has a multi-line anchor"),
        ("(^a){20}", "has an anchor inside a repeat"),
        ("(?:(?=a).)*b", "has a lookahead inside a repeat"),
        (r"\p{Greek}", "has the Unicode property 'Greek'"),
        (f"a{{{MAX_COUNT + 1}}}", "has a count over"),
        (f"a{{{2**64}}}", "not a valid regular expression"),
        ("(?a)(?u)a", "not a valid regular expression"),
    ],
)
def test_a_refusal_names_what_the_pattern_has(pattern, words):
    assert words in refusal(pattern)


def test_a_class_that_python_warns_of_is_refused_even_once_python_has_cached_it():
    with warnings.catch_warnings(action="ignore"):
        re.compile("[a&&b]")
    assert "not a valid" in refusal("[a&&b]")


def test_python_is_never_made_to_compile_a_callers_pattern(monkeypatch):
    """It would take seconds over this one, going through every character of every range."""
    compiled, compile = [], re.compile
    monkeypatch.setattr(re, "compile", lambda *arguments: compiled.append(compile(*arguments)))
    read_pattern(RegexTable(), "(?x)" + "[\0-\uffff]" * 1600 + "# a comment", whole=True)
    assert not compiled
