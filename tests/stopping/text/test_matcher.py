"""Stop strings, the first and the added, against a search of the whole text."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from stopping import Generation, InvalidRequest, Reason, Rules, Steer
from stopping.text import matcher
from stopping.text.automaton import Automaton, StringScanner
from tests.stopping.playing import ids, model_with

SPECIAL = "<s>"
PIECES = ["a", "b", "c", "ab", "ba", "aab", SPECIAL]
MODEL = model_with([piece.encode() for piece in PIECES], [SPECIAL.encode()])
MANY = tuple(f"stop {number}" for number in range(9000))


@pytest.fixture
def built(monkeypatch):
    """The number of strings in each automaton that is built."""
    counts = []
    monkeypatch.setattr(matcher, "Automaton", lambda strings: counts.append(len(strings)) or Automaton(strings))
    return counts


def random_stops(rng, count):
    return tuple("".join(rng.choices(PIECES, k=rng.randint(2, 7))) for _ in range(count))


def searched(pieces, stops):
    """The match that ends in the last piece as (text, visible start), if any, and where the held text begins."""
    every = [(character, piece != SPECIAL) for piece in pieces for character in piece]
    offsets = [sum(shown for _, shown in every[:place]) for place in range(len(every) + 1)]
    matches, held = [], offsets[-1]
    for stop in stops:
        places = [place for place, (_, shown) in enumerate(every) if shown or SPECIAL in stop]
        text = "".join(every[place][0] for place in places)
        for start, place in enumerate(places):
            if text.startswith(stop, start):
                if (last := places[start + len(stop) - 1]) >= len(every) - len(pieces[-1]):
                    matches.append((last, place, stop))
            elif stop.startswith(text[start:]):
                held = min(held, offsets[place])
    return matches and (min(matches)[2], offsets[min(matches)[1]]), held


@pytest.mark.parametrize("bytes_a_token", [200, 10_000])
def test_added_stops_match_and_hold_as_a_search_of_the_whole_text_does(bytes_a_token, monkeypatch):
    monkeypatch.setattr(matcher, "_BYTES_A_TOKEN", bytes_a_token)
    for seed in range(100):
        rng = random.Random(seed)
        stops, least = random_stops(rng, rng.randrange(12)), rng.randrange(25)
        generation = Generation(MODEL, Rules(stop_strings=stops, min_tokens=least), [9])
        pieces, text = [], ""
        for count in range(1, 31):
            if rng.random() < 0.3:
                stops += (added := random_stops(rng, rng.randint(1, 3)))
                assert generation.steer(Steer(add_stop_strings=added)).text == ""
            pieces.append(rng.choice(PIECES))
            progress = generation.advance(ids(MODEL, [pieces[-1].encode()]))
            (match, held), visible = searched(pieces, stops), "".join(pieces).replace(SPECIAL, "")
            match = match if count > least else None
            assert text + progress.text == visible[: max(len(text), match[1] if match else held)], seed
            assert (progress.finish and progress.finish.matched_text) == (match[0] if match else None), seed
            text += progress.text
            if match:
                break


def test_threads_that_link_one_automaton_find_what_one_alone_does():
    rng = random.Random(0)
    stops = ["".join(rng.choices("ab", k=16)) for _ in range(500)]
    texts = ["".join(rng.choices("ab", k=2000)) for _ in range(8)]

    def held(automaton, text):
        scanner = StringScanner(automaton)
        return [scanner.feed(character, False) or scanner.held for character in text]

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(held, [Automaton(stops)] * 8, texts))
    assert together == [held(Automaton(stops), text) for text in texts]


def test_choices_with_the_same_stops_build_one_automaton(built):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: Generation(MODEL, Rules(stop_strings=(*MANY, "shared")), [9]), range(16)))
    assert built == [9001]


def test_steers_build_little_more_than_they_add_and_a_long_output_joins_it_all(built):
    generation = Generation(model_with(context=20_000), Rules(stop_strings=MANY), [9])
    built.clear()
    for number in range(1000):
        generation.steer(Steer(add_stop_strings=[f"more {number}"]))
    assert sum(built) < 12_000
    built.clear()
    generation.advance([100] * 15_000)
    assert built == [10_000]


def test_steered_stops_count_towards_the_limits_and_are_in_the_snapshot():
    generation = Generation(MODEL, Rules(stop_strings=["a" * 4096] * 30), [9])
    generation.steer(Steer(add_stop_strings=["b" * 4096]))
    with pytest.raises(InvalidRequest, match="makes 131073 characters"):
        generation.steer(Steer(add_stop_strings=["c" * 4096, "d"]))
    with pytest.raises(InvalidRequest, match="makes 10001 stop strings"):
        generation.steer(Steer(add_stop_strings=["d"] * 9970))
    assert generation.end(Reason.SHUTDOWN).finish.snapshot.stop_strings == ("a" * 4096,) * 30 + ("b" * 4096,)
