"""What calibrate recommends from one half of a prompt set holds on the other half. The prompts are model-written."""

import json
import random
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from stopline import Client, Start
from tests.running import SMOL, STOPLINE, serving

pytestmark = pytest.mark.slow

SYSTEM, TEMPERATURE, CAP, TARGET = "Answer in one short sentence.", 0.5, 96, 0.2
SUBJECTS = {
    "What is the capital of {}?": "France Japan Peru Kenya Canada Italy Egypt Norway India Chile Spain Cuba",
    "What language is spoken in {}?": "Brazil Austria Mexico Iran Greece Poland Vietnam Sweden Turkey Ghana Korea Fiji",
    "What colour is a ripe {}?": "banana tomato lemon plum cherry peach lime mango pear fig melon grape",
    "What does a {} eat?": "cow shark panda spider rabbit frog whale horse bee wolf goat crow",
    "What is a {} used for?": "hammer kettle ladder compass pencil broom ruler towel spoon shovel candle needle",
    "What is the opposite of {}?": "hot tall early heavy loud empty rich fast wet brave sharp dark",
    "What does a {} do?": "nurse pilot baker judge farmer plumber dentist tailor chemist sailor teacher miner",
    "Where does the {} live?": "camel penguin lion koala otter eagle tiger seal beaver zebra llama moose",
    "Who was {}?": "Newton Mozart Darwin Plato Cleopatra Napoleon Gandhi Picasso Galileo Lincoln Homer Tesla",
    "Why is {} important?": "sleep water exercise reading rain soil music honesty oxygen history recycling trade",
}


@pytest.fixture(scope="module")
def server():
    with serving(SMOL, "--threads", 1) as server:
        yield server


@pytest.fixture(scope="module")
def halves():
    prompts = [form.format(word) for form, words in SUBJECTS.items() for word in words.split()]
    random.Random(0).shuffle(prompts)
    return prompts[::2], prompts[1::2]


@pytest.fixture(scope="module")
def calibrate(server, halves, tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "half.txt"
    path.write_text("\n".join(halves[0]))

    def calibrate(*more):
        flags = ["--system", SYSTEM, "--temperature", TEMPERATURE, "--max-tokens", CAP, "--target-truncation", TARGET]
        command = [STOPLINE, "calibrate", path, "--server", server.address, "--json", *flags, *more]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        print(done.stdout)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return calibrate


@pytest.fixture(scope="module")
def first(calibrate):
    return calibrate("--try-stop", r"\n", "--try-stop", ",")


def finishes(server, prompts, **stopping):
    def finish(seed, prompt):
        chat = {"messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]}
        sampling = {"temperature": TEMPERATURE, "seed": 1000 + seed}
        return client.complete(Start(chat=chat, sampling=sampling, stopping=stopping)).finish

    with Client([server.address]) as client, ThreadPoolExecutor(32) as pool:
        return list(pool.map(finish, range(len(prompts)), prompts))


def test_a_budget_from_one_half_meets_its_target_on_the_other(server, halves, first):
    budget = first["budget"]
    cut = [finish.truncated for finish in finishes(server, halves[1], max_tokens=budget["max_tokens"])]
    print(f"held out: {sum(cut)} of {len(cut)} truncated")
    assert budget["truncation"]["low"] <= statistics.mean(cut) <= budget["truncation"]["high"] <= TARGET


def test_a_bias_from_one_half_gives_its_length_on_the_other(server, halves, calibrate, first):
    bias = calibrate("--target-length", round(0.7 * first["mean_length"]))["bias"]
    held_out = finishes(server, halves[1], max_tokens=CAP, eos_bias=bias["eos_bias"])
    mean = statistics.mean(finish.usage.completion_tokens for finish in held_out)
    print(f"held out: a mean of {mean:.1f} tokens")
    low, high = bias["next_set_interval"]
    assert low <= mean <= high
    assert low <= bias["target_length"] <= high
