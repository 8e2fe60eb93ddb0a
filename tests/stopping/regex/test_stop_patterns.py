"""Stop patterns, held against Python's own `re` run over every substring."""

import pickle
import random
import re
import tracemalloc
from collections.abc import Iterator
from functools import cache
from itertools import pairwise, product

import pytest

from stopping.errors import InvalidRequest
from stopping.regex import Patterns, PatternScanner, compile_patterns, scanner
from stopping.regex.limits import MAX_DEPTH, MAX_LENGTH, MAX_PATTERNS, MAX_REPEAT, MAX_SIZE

ALPHABET = "abc"
ATOMS = ["a", "a", "a", "b", "b", "c", ".", "[ab]", "[^a]", r"[^\s\S]"]
REPEATS = {"*": 1, "+": 1, "?": 1, "+?": 1, "{0}": 1, "{2}": 2, "{2,}": 2, "{0,2}": 2, "{1,3}": 3}
MOST_ATOMS = 5
# No completion needs more characters than its pattern has atoms, so these settle whether a tail is live.
ENDINGS = ["".join(ending) for length in range(1, MOST_ATOMS + 1) for ending in product(ALPHABET, repeat=length)]


def random_pattern(rng: random.Random, atoms: int, repeats: int = 2) -> str:
    """A pattern with at most `atoms` atoms once written out. Repeats nest little, or `re` would take minutes."""
    operator, copies = rng.choice(list(REPEATS.items()))
    if repeats and copies <= atoms and rng.random() < 0.35:
        return f"({random_pattern(rng, atoms // copies, repeats - 1)}){operator}"
    if atoms == 1:
        return rng.choice(ATOMS)
    share = rng.randrange(1, atoms)
    left, right = random_pattern(rng, share, repeats), random_pattern(rng, atoms - share, repeats)
    return rng.choice([left + right, left + right, left + right, f"(?:{left}|{right})", f"({left}|){right}"])


class Oracle:
    def __init__(self, patterns: list[str]) -> None:
        self.matches = re.compile("|".join(patterns)).fullmatch
        self.is_live = cache(lambda tail: any(self.matches(tail + ending) for ending in ENDINGS))

    def first_match(self, text: str, after: int) -> tuple[int, int] | None:
        spans = ((start, end) for end in range(after + 1, len(text) + 1) for start in range(end))
        return next(((start, end) for start, end in spans if self.matches(text[start:end])), None)

    def held(self, text: str) -> int:
        return next((len(text) - start for start in range(len(text)) if self.is_live(text[start:])), 0)


def can_stop(pattern: str) -> bool:
    oracle = Oracle([pattern])
    return not oracle.matches("") and oracle.is_live("")


def chunkings(length: int) -> Iterator[list[tuple[int, int]]]:
    for cuts in product([False, True], repeat=length - 1):
        yield list(pairwise([0, *(at for at, cut in enumerate(cuts, 1) if cut), length]))


def first_match(patterns: list[str], text: str) -> tuple[int, int] | None:
    return PatternScanner(compile_patterns(patterns)).feed(text, True)


def refusal(patterns: list[str]) -> str:
    with pytest.raises(InvalidRequest) as caught:
        compile_patterns(patterns)
    return str(caught.value)


@pytest.mark.parametrize("cache_words", [scanner.CACHE_WORDS, 0])
def test_matches_and_held_text_are_the_oracles_under_every_chunking(cache_words, monkeypatch):
    monkeypatch.setattr(scanner, "CACHE_WORDS", cache_words)
    rng = random.Random(cache_words)
    for _ in range(250):
        drawn = [random_pattern(rng, rng.randint(2, MOST_ATOMS)) for _ in range(rng.randint(1, 3))]
        patterns = list(filter(can_stop, drawn))
        if not patterns:
            continue
        compiled, oracle = compile_patterns(patterns), Oracle(patterns)
        text = "".join(rng.choices(ALPHABET, [3, 2, 1], k=6))
        for stops_from, chunks in product([0, 3, len(text)], chunkings(len(text))):
            running = PatternScanner(compiled)
            for start, end in chunks:
                may_stop = start >= stops_from
                expected = oracle.first_match(text[:end], after=start) if may_stop else None
                assert running.feed(text[start:end], may_stop) == expected, (patterns, text, chunks, stops_from)
                if expected:
                    break
                assert running.held == oracle.held(text[:end]), (patterns, text[:end])


def test_a_pattern_is_refused_exactly_when_it_matches_the_empty_string_or_nothing():
    rng = random.Random(1)
    for _ in range(500):
        pattern = random_pattern(rng, rng.randint(1, MOST_ATOMS))
        if can_stop(pattern):
            compile_patterns([pattern])
        else:
            assert ("empty string" if re.fullmatch(pattern, "") else "never match") in refusal([pattern])


@pytest.mark.parametrize(
    ("patterns", "text", "span"),
    [
        (["[0-9]+"], "a123", (1, 2)),
        (["abcd", "bc"], "abcd", (1, 3)),
        (["bc", "abc"], "abc", (0, 3)),
        (["a+?b"], "xaaab", (1, 5)),
        (["é.!"], "日é😀!", (1, 4)),
        ([], "abc", None),
    ],
)
def test_the_match_that_ends_first_wins_and_then_the_longest(patterns, text, span):
    assert first_match(patterns, text) == span
    assert first_match(patterns[::-1], text) == span


@pytest.mark.parametrize(
    ("pattern", "text", "held"),
    [("=[0-9]+;", "n=42", 3), ("ab", "ab", 0), ("ab+", "ab", 2), (r"ab[^\s\S]|c", "ab", 0), (r"a\p{Cs}|c", "a", 0)],
)
def test_text_is_held_only_while_it_can_grow_into_a_match(pattern, text, held):
    running = PatternScanner(compile_patterns([pattern]))
    assert running.feed(text, False) is None
    assert running.feed("", True) is None
    assert running.held == held


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        (r"\a\f\n\r\t\v", ["\a\f\n\r\t\v"], ["afnrtv"]),
        (r"\x41\x{1F600}\101\0", ["A😀A\0"], []),
        (r"\.\*\\\$\^\ \_", [".*\\$^ _"], []),
        (r"\Q(a|^\E{2}", ["(a|^^"], ["(a|^(a|^"]),
        (r"a\Q.*", ["a.*"], ["ab"]),
        (".", ["a", "\r", "😀"], ["\n"]),
        ("(?s).", ["\n"], []),
        ("[a-cx]", ["a", "c", "x"], ["d", "-"]),
        ("[^a-c]", ["d", "\n", "\U0010ffff"], ["b"]),
        ("[]a-]", ["]", "a", "-"], ["b"]),
        ("[^]]", ["a"], ["]"]),
        ("[$^.[]", ["$", "^", ".", "["], ["a"]),
        (r"[\d-x\]\x00-\x02]", ["5", "-", "x", "]", "\x01"], ["a"]),
        ("[[:alpha:][:digit:]]", ["a", "Z", "5"], ["é", "_"]),
        ("[[:^space:]]", ["a"], [" ", "\v"]),
        (r"\d\w\s", ["1_ ", "1a\n"], ["٣a ", "1é ", "1a\v", "1a\xa0"]),
        (r"\D\W\S", ["٣é\v"], ["1é.", "aa.", "a. "]),
        (r"\pL\p{Nd}", ["é٣", "日1"], ["11", "aⅧ"]),
        (r"\PL\p{^Lu}\P{^Lu}", ["1aA"], ["aaA", "1AA", "1aa"]),
        (r"[^\p{L}\d]\p{Any}", [".\n"], ["é.", "1."]),
        ("(a)(?:b)(?P<one>c)(?<two>d)()", ["abcd"], []),
        ("ab|cd", ["ab", "cd"], ["ad"]),
        ("<a*b+c?>", ["<b>", "<aabbc>"], ["<a>", "<bcc>"]),
        ("<a*?b+?c??>", ["<b>", "<aabbc>"], ["<a>", "<bcc>"]),
        ("<a{2}b{2,}c{1,2}?>", ["<aabbc>", "<aabbbcc>"], ["<abbc>", "<aabc>", "<aabbccc>"]),
        ("{a{,2}b{x}]", ["{a{,2}b{x}]"], []),
        ("(?i)kσß", ["KΣẞ", "\u212aςß"], ["kσss"]),
        ("(?i)i", ["I"], ["İ", "ı"]),
        ("(?i)[^a-c]", ["d"], ["B"]),
        (r"(?i)\W", ["."], ["k", "S"]),
        (r"(?i)\p{Lu}", ["é"], ["1"]),
        ("a(?i:b)c", ["aBc"], ["Abc", "abC"]),
        ("(a(?i)b|c)d", ["aBd", "Cd"], ["Abd", "cD"]),
        ("(?is)a(?-i)b.", ["Ab\n"], ["AB\n"]),
        ("(?mU)a+b", ["aab"], []),
    ],
)
def test_syntax_means_what_it_does_in_re2(pattern, matching, others):
    for text in matching:
        assert first_match([pattern], text) == (0, len(text)), text
    for text in others:
        assert first_match([pattern], text) != (0, len(text)), text


REFUSALS = {
    "anchor": ["^a", "a$", r"\Aa", r"a\z", r"a\Z", "(?m)^a"],
    "word boundary": [r"\ba", r"a\B"],
    "back-reference": [r"(a)\1", "(?P<n>a)(?P=n)", r"(?<n>a)\k<n>"],
    "look-around": ["a(?=b)", "a(?!b)", "(?<=a)b", "(?<!a)b"],
    "possessive": ["a++", "ab*+", "ab?+", "a{2}+", "(?>a)"],
    "unclosed": ["(a", "[a", "[]", "[^", "[a-"],
    "unmatched": ["a)"],
    "to repeat": ["*a", "a|+", "a**", "a{2}{3}", "a(?i)*"],
    "backward": ["[z-a]", "a{3,2}"],
    "invalid escape": [r"\e", r"\C", r"\x4", r"\x{}", r"\u0041", r"[\b]", r"[a-\d]", r"a\E"],
    "trailing backslash": ["a\\", "[a-\\"],
    "beyond Unicode": [r"\x{110000}"],
    "unknown Unicode class": [r"\p{Greek}", r"\p", r"\p{L", r"\p{}"],
    "unknown POSIX class": ["[[:letter:]]"],
    "unknown flag or kind of group": ["(?x)a", "(?)a", "(?i-)a", "(?#note)a", "(?P<>a)", "(?"],
    "empty string": ["", "a*", "a|", "(?i)", "a{0}", "(((){1000}){1000}){1000}"],
    "never match": [r"[^\s\S]", r"a\P{Any}+", r"\x{D800}"],
    "characters long": ["a" * (MAX_LENGTH + 1)],
    "nested": ["(" * (MAX_DEPTH + 1) + "a" + ")" * (MAX_DEPTH + 1), "(" * MAX_LENGTH],
    "repeat count": [f"a{{{MAX_REPEAT + 1}}}", f"a{{1,{'9' * 900}}}"],
    "size": ["(" * MAX_DEPTH + "a" + "){1000}" * MAX_DEPTH, "a((|){1000}){1000}"],
    "character ranges": [r"\pL" * 300, "(?i)" + "[\0-\U0010ffff]" * 100],
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_the_pattern_the_cause_and_a_way_out(cause):
    for pattern in REFUSALS[cause]:
        assert re.fullmatch(rf"stopping\.stop_patterns\[1\] .*{cause}.*: .+", refusal(["fine", pattern])), pattern


def test_patterns_at_each_limit_are_accepted():
    assert first_match(["a"] * MAX_PATTERNS, "a") == (0, 1)
    assert first_match(["a" * MAX_LENGTH], "a" * MAX_LENGTH) == (0, MAX_LENGTH)
    assert first_match(["(a|b" * MAX_DEPTH + ")+" * MAX_DEPTH], "a") == (0, 1)
    assert first_match([f"ba{{{MAX_REPEAT}}}"], "b" + "a" * MAX_REPEAT) == (0, MAX_REPEAT + 1)


def test_count_and_size_are_limited_for_all_patterns_together():
    assert f"has {MAX_PATTERNS + 1} patterns" in refusal(["a"] * (MAX_PATTERNS + 1))
    full = [f"a{{{MAX_SIZE // 4}}}"] * 4
    assert len(compile_patterns(full).onward) == MAX_SIZE + 1
    assert refusal([*full, "b"]).startswith("stopping.stop_patterns[4] 'b' takes the patterns past a size")


def test_any_text_compiles_within_the_size_limit_or_is_an_invalid_request():
    pieces = [*"aaab()()[]{}|*+?\\\\^$.-,:<>=!0189ixpPQEdé\n\ud800", "(?", "(?i)", "[:", ":]", "{2,}", "{999}", r"\x{"]
    rng = random.Random(2)
    accepted = 0
    for _ in range(10_000):
        try:
            compiled = compile_patterns(["".join(rng.choices(pieces, k=rng.randint(1, 10)))])
        except InvalidRequest as error:
            str(error).encode()  # The message has to travel in a status.
            continue
        accepted += 1
        assert len(compiled.onward) <= MAX_SIZE + 1
        PatternScanner(compiled).feed("aab\n(é", False)
    assert accepted > 1000


def test_patterns_survive_pickling_and_scanners_that_share_them_stay_apart():
    compiled = pickle.loads(pickle.dumps(compile_patterns([r"(?i)=\pN+;"])))
    one, other = PatternScanner(compiled), PatternScanner(compiled)
    assert one.feed("n=4", True) is None
    assert other.feed("2;", True) is None
    assert one.feed("2;", True) == (1, 5)


@pytest.mark.parametrize(("pattern", "last"), [("a[^;]*;", ";"), ("(a+)+b", "b")])
def test_a_long_partial_match_takes_no_more_steps_than_a_short_one(pattern, last, monkeypatch):
    steps = []
    step = Patterns.step

    def counted(patterns, threads, band):
        steps.append(len(threads))
        return step(patterns, threads, band)

    monkeypatch.setattr(Patterns, "step", counted)
    running = PatternScanner(compile_patterns([pattern]))
    assert running.feed("a" * 400_000, True) is None
    assert running.held == 400_000
    assert running.feed(last, True) == (0, 400_001)
    assert len(steps) <= 3
    assert max(steps) <= 2


def test_memory_stays_bounded_when_nearly_every_character_leads_to_a_new_state():
    running = PatternScanner(compile_patterns(["a[ab]{30}c"]))
    text = "".join(random.Random(3).choices("ab", k=10_000))
    tracemalloc.start()
    try:
        assert running.feed(text, True) is None
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * 8 * scanner.CACHE_WORDS
    assert running.feed("a" * 31 + "c", True) == (len(text), len(text) + 32)
