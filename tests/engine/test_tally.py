import random
from collections import Counter

from engine.core import Engine
from engine.interface import Constraint, Sampling, Scoring
from engine.scheduler import Scheduler
from engine.tally import Tally
from tests.actors.toy import CONTEXT, ToyBackend


def test_counts_follow_tokens_that_are_added_replaced_and_left_out():
    chance = random.Random(0)
    for _ in range(50):
        tally, tokens = Tally(), chance.choices(range(9), k=5)
        for _ in range(20):
            position = chance.randint(max(4, len(tokens) - 4), len(tokens))
            tally.take_back(position)
            tokens[position:] = chance.choices(range(9), k=chance.randint(1, 4))
            length = chance.randint(max(5, len(tokens) - 2), len(tokens))
            for counts, want in zip(tally.count(tokens, length, 5), (tokens[:length], tokens[5:length]), strict=True):
                assert dict(zip(counts.tokens(), counts.times(), strict=True)) == Counter(want)


def test_a_step_counts_only_what_is_new():
    tally, tokens = Tally(), list(range(1000))
    assert tally.changes(tokens, 1000, 900) == (tokens[:900], [], tokens[900:])
    tally.take_back(999)
    assert tally.changes([*tokens[:999], 5, 6], 1001, 900) == (None, [999], [5, 6])


def test_penalties_are_those_of_a_fresh_start_after_drafts_and_tokens_taken_back():
    chance, sampling = random.Random(0), Sampling(1.0, repetition_penalty=3, frequency_penalty=2, seed=1)

    def start(tokens):
        (backend := ToyBackend()).allocate(4)
        engine = Engine(backend, Scheduler(4, 64, 1), CONTEXT)
        engine.admit(0, tokens, 3, sampling, Scoring())
        return engine

    for _ in range(20):
        engine = start(tokens := [2, 3, 4])
        for _ in range(12):
            tokens = tokens[: max(3, len(tokens) - chance.randrange(3))]
            forced, draft = (tuple(chance.choices(range(2, 6), k=chance.randrange(3))) for _ in range(2))
            fresh, constraints = start(tokens), (*draft[:1], *[Constraint()] * 3)[: len(draft) + 1]
            for each in (engine, fresh):
                each.grant(0, len(tokens), constraints, forced, draft)
            sampled = engine.step()[0].tokens
            assert sampled == fresh.step()[0].tokens
            tokens = [*tokens, *forced, *sampled]
