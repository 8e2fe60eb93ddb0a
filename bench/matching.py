"""Measure the time a token of `Generation.advance`: detokenizing, matching stops, and checking limits."""

import inspect
import random
import time

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from stopping import Generation, Model, Rules, Vocabulary
from tests.running import SMOL

LENGTHS = (100, 10_000, 100_000)


def microseconds(model, rules, tokens):
    steps, best = [(token,) for token in tokens], float("inf")
    for _ in range(5 if len(tokens) > 1000 else 25):
        advance = Generation(model, rules, [1]).advance
        began = time.perf_counter()
        for step in steps:
            progress = advance(step)
        best = min(best, time.perf_counter() - began)
        assert progress.finish is None
    return best / len(tokens) * 1e6


def main():
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    model = Model(Vocabulary.from_tokenizer(tokenizer), frozenset({2}), context=1_000_000)
    text = (inspect.getsource(random) + "naïve café 終わり 🌍").replace(";", ",")
    tokens = (tokenizer.encode(text).ids * 20)[: max(LENGTHS)]
    # Every stop string begins with a word of the text, so the matcher always has a partial match to track.
    words = random.Random(0).choices(text.split(), k=1000)
    stops = [f"{word} §{number}" for number, word in enumerate(words)]
    cases = {f"{count} stop strings": Rules(stop_strings=tuple(stops[:count])) for count in (1, 10, 100, 1000)}
    cases["the pattern a[^;]*;"] = Rules(stop_patterns=("a[^;]*;",))
    print(f"{'µs a token, by output length':30}" + "".join(f"{length:>9}" for length in LENGTHS))
    for name, rules in cases.items():
        print(f"{name:30}" + "".join(f"{microseconds(model, rules, tokens[:length]):9.2f}" for length in LENGTHS))


if __name__ == "__main__":
    main()
