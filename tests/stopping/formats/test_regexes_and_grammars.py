"""Regexes land as schemas do. Grammars get masks only."""

import random
import re

import pytest

from stopping.errors import InvalidRequest
from stopping.formats import Document, Format, compile_format
from tests.stopping.formats.driving import accepts, after, land_badly, smol


def random_pattern(rng: random.Random, depth: int) -> str:
    if depth == 0:
        return rng.choice(["a", "b", "[ab]", "[^a]", ".", "é", r"\d", r"\n"])
    one, other = random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth))
    return rng.choice([one + other, one + other, f"({one}|{other})", f"({one})*", f"({one})?", f"({one}){{1,2}}"])


@pytest.mark.parametrize(
    "pattern",
    [
        "",
        "a*",
        r"\d{3}-\d{4}",
        "(?i)yes|no",
        r"^[^\W\d]+\.$",
        "[é終🌍]{3}",
        r"(?s).{5,9}\Z",
        r"[\x04-\x06\t]x",
        '"\\\\/',
    ],
)
def test_every_walk_ends_in_a_full_match(pattern):
    format, rng = compile_format(Format("regex", pattern)), random.Random(0)
    for spare in range(0, 20, 2):
        assert re.fullmatch(pattern, land_badly(format, rng, spare))


def test_a_regex_allows_what_python_matches():
    rng = random.Random(0)
    for _ in range(120):
        parts = [random_pattern(rng, 2), random_pattern(rng, 2)]
        parts.insert(rng.randrange(3), rng.choice(["", "^", "(^|b)", r"(\Z|a)", "(?=a|.b)", "(?!ab|b$)"]))
        pattern = "".join(parts)
        texts = ["".join(rng.choices("aabb1é\n", k=rng.randrange(5))) for _ in range(30)]
        matching = [text for text in texts if re.fullmatch(pattern, text)]
        try:
            format = compile_format(Format("regex", pattern))
        except InvalidRequest:
            assert not matching, pattern
            continue
        assert [text for text in texts if accepts(format, text)] == matching, pattern
        assert re.fullmatch(pattern, land_badly(format, rng, 4)), pattern


def test_the_syntax_of_other_dialects_is_understood():
    format = compile_format(Format("regex", r"(?<word>\p{Lu}[\p{Ll}-]+)\u{1F30D}\z"))
    assert accepts(format, "Éa-ß🌍")
    assert not accepts(format, "éa🌍")


def test_a_regex_too_large_to_plan_is_served_only_without_landing():
    pattern = "[ab]*a[ab]{20}"
    with pytest.raises(InvalidRequest, match=r"format\.regex.*no_landing"):
        compile_format(Format("regex", pattern))
    format = compile_format(Format("regex", pattern, no_landing=True))
    assert Document(format, smol()).plan() is None
    assert accepts(format, "a" * 21)


@pytest.mark.parametrize("source", ['start: "<" start? ">" // <nested>', 'root ::= "<" root? ">"'])
def test_a_grammar_has_masks_but_no_plan(source):
    format = compile_format(Format("grammar", source))
    assert not accepts(format, "<>>")
    assert (after(format, "<<").plan(), after(format, "<<").pointer()) == (None, None)
    assert after(format, "<<>>").complete
    assert after(format, "<<>>").plan() == ()


def test_a_grammar_may_import_the_common_terminals():
    assert accepts(compile_format(Format("grammar", '%import common.INT\nstart: INT ("+" INT)*')), "1+23")


@pytest.mark.parametrize(
    ("kind", "source", "words"),
    [
        ("regex", "[", "not a valid"),
        ("regex", r"(\bword)+", "inside a repeat"),
        ("regex", "(?<=ab)c", "lookbehind"),
        ("regex", "[[:alpha:]]", "not a valid"),
        ("regex", "a^b", "no text matches"),
        ("grammar", "start: <|im_end|>", "names a token"),
        ("grammar", 'start: "a" <[2]>', "names a token"),
        ("grammar", "%import other.rule\nstart: rule", "imports"),
        ("grammar", '%llguidance {"allow_invalid_utf8": true}\nstart: "a"', "options"),
        ("grammar", "start: %json {}", "json_schema"),
        ("grammar", "start: missing", "unknown name"),
        ("grammar", "root ::= (", "GBNF"),
        ("grammar", "", "start"),
        ("grammar", "start: a\na: a", "base case"),
        pytest.param(
            "grammar", "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(9000)), "chain", id="deep"
        ),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(kind, source, words):
    with pytest.raises(InvalidRequest, match=rf"^format\.{kind}: .*{words}"):
        compile_format(Format(kind, source))
