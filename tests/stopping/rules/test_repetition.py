"""Loops, against a look at every period after every token."""

import random

from stopping import Generation, Reason, Repetition, Rules
from tests.stopping.playing import model_with

MODEL = model_with()


def loops(tokens, max_period, repeats):
    return any(tokens[-period * repeats :] == tokens[-period:] * repeats for period in range(1, max_period + 1))


def test_an_output_ends_at_its_first_loop_wherever_it_was_resumed():
    for seed in range(400):
        rng = random.Random(seed)
        max_period, repeats = rng.randint(1, 12), rng.randint(2, 4)
        tokens = []
        while len(tokens) < 80:
            tokens += rng.choices(range(100, 106), k=rng.randint(1, 9)) * rng.randint(1, repeats)
        rules = Rules(repetition=Repetition(max_period=max_period, repeats=repeats))
        end = next((n for n in range(1, len(tokens) + 1) if loops(tokens[:n], max_period, repeats)), None)
        generation, cut = Generation(MODEL, rules, [9]), rng.randrange(end or len(tokens))
        assert generation.advance(tokens[:cut]).finish is None
        if seed % 2:
            generation = Generation(MODEL, rules, [9], resume=generation.end(Reason.SHUTDOWN).finish.snapshot)
        progress = generation.advance(tokens[cut:])
        assert (progress.finish and cut + len(progress.tokens)) == end, seed
