import json
import os
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.choosing import NOT_FINITE, NOTHING_ALLOWED, SamplingTask, choose_on_host
from engine.gpu.picks import Slots, make_batch
from engine.interface import Constraint, Sampling, Scoring
from engine.tally import Tally
from tests.engine.gpu.device import DEVICE

pytest.importorskip("triton")

from engine.gpu import drawing, sampling
from engine.gpu.checks import check_sampling, same_result


def choose(logits, tasks):
    return sampling.DeviceSampler(logits.shape[1], 1, DEVICE).choose(logits.to(DEVICE), tasks)


def random_task(chance, vocabulary):
    def some(most):
        return tuple(chance.sample(range(8), chance.randrange(most + 1)))

    def constraint():
        if chance.random() < 1 / 7:
            return chance.randrange(8)
        return Constraint(
            mask=chance.choice(
                [None, None, chance.randbytes(vocabulary // 8 + 2), chance.randbytes(1), b"\x80", b"\0"]
            ),
            banned=some(2),
            bias=tuple((token, chance.uniform(-4, 4)) for token in some(2)),
        )

    settings = Sampling(
        temperature=chance.choice([0, 1e-6, 0.7, 1, 2]),
        top_k=chance.choice([0, 0, 1, 5, 40, vocabulary - 1, vocabulary + 1]),
        top_p=chance.choice([1, 1, 0.95, 0.41, 1e-9, 0]),
        min_p=chance.choice([0, 0, 0.1, 1]),
        repetition_penalty=chance.choice([1, 1.3, 0.8]),
        presence_penalty=chance.choice([0, 0.5]),
        frequency_penalty=chance.choice([0, -0.3]),
        logit_bias=tuple((token, chance.uniform(-4, 4)) for token in some(2)),
        seed=chance.getrandbits(64),
    )
    following, drafted = some(2), chance.randrange(4)
    tokens = chance.choices(range(4), k=6 + drafted)
    constraints = tuple(constraint() for _ in range(chance.choice([0, 1, drafted + 1, drafted + 1])))
    scoring = Scoring(output=chance.random() < 0.5, top=chance.choice([0, 1, 5]), watched=some(3))
    rows = len(following) + chance.randrange(2) + drafted + 1
    return SamplingTask(rows, following, tokens, drafted, constraints, chance.choice([3, 6]), settings, scoring)


@pytest.mark.parametrize("count", [12, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("vocabulary", "batch"), [(13, 1), (300, 3), (2 * drawing.TILE + 3, 12)])
def test_the_device_gives_the_hosts_answers(vocabulary, batch, count, monkeypatch):
    monkeypatch.setattr(sampling, "SCORED_AT_ONCE", 5)
    chance = random.Random(vocabulary + count)
    torch.manual_seed(0)
    for _ in range(count // batch):
        tasks = [random_task(chance, vocabulary) for _ in range(batch)]
        # Coarse logits tie often, and likely draft tokens are often accepted.
        logits = (6 * torch.randn(sum(q.rows for q in tasks), vocabulary)).round().bfloat16() / 4
        logits[:, :4] += 4
        wanted = choose_on_host(logits.float().numpy(), tasks)
        for task, got, want in zip(tasks, choose(logits, tasks), wanted, strict=True):
            assert same_result(got, want), (task, got, want)


@pytest.mark.parametrize("option", Sampling._fields)
def test_the_start_up_check_uses_every_option(option):
    assert any(getattr(each, option) != getattr(Sampling(), option) for each in sampling.settings_to_check(0))


@pytest.mark.slow
@pytest.mark.parametrize("vocabulary", [32_000, 49_152, 128_256, 151_936])
def test_the_start_up_check_passes_on_real_vocabularies(vocabulary):
    check_sampling(choose, vocabulary, DEVICE, torch.bfloat16)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_fault_is_one_requests_alone(value):
    settings, scoring = Sampling(temperature=1, top_k=3, top_p=0.9), Scoring(output=True, top=2)
    constraints = [Constraint(), Constraint(b"\0\0"), Constraint(b"\x04")]
    logits = torch.randn(3, 16)
    logits[0, 5] = value
    answers = choose(logits, [SamplingTask(1, (), [1], 0, (each,), 1, settings, scoring) for each in constraints])
    assert [answer.fault for answer in answers] == [NOT_FINITE, NOTHING_ALLOWED, None]
    assert answers[2].tokens == [2]


def test_a_step_that_wants_no_logits_has_empty_answers():
    (answer,) = choose(torch.empty(0, 16), [SamplingTask(0, (), [1], 0, (), 1, Sampling(), Scoring())])
    assert (answer.tokens, answer.fault) == ([], None)


def test_counts_on_the_device_follow_each_request_though_slots_are_short():
    chance, sampler = random.Random(0), sampling.DeviceSampler(8, 2, DEVICE)
    settings = Sampling(temperature=0, repetition_penalty=1.5, presence_penalty=0.5, frequency_penalty=1)
    requests = [(chance.choices(range(8), k=3), Tally()) for _ in range(3)]
    torch.manual_seed(0)
    for _ in range(25):
        tasks, logits = [], torch.randn(2, 8)
        for tokens, tally in chance.sample(requests, 2):
            tally.take_back(position := max(3, len(tokens) - chance.randrange(3)))
            tokens[position:] = chance.choices(range(8), k=chance.randrange(3))
            tasks.append(SamplingTask(1, (), tokens, 0, (Constraint(),), 3, settings, Scoring(), tally))
        afresh = [replace(task, tally=Tally()) for task in tasks]
        assert sampler.choose(logits.to(DEVICE), tasks) == choose_on_host(logits.numpy(), afresh)


def test_what_goes_to_the_device_for_a_step_does_not_grow_with_the_request():
    def sent(length):
        tokens, settings, slots = list(range(length)), Sampling(repetition_penalty=1.1, presence_penalty=1), Slots(1)
        task = SamplingTask(1, (), tokens, 0, (Constraint(),), length // 2, settings, Scoring())
        make_batch([task], 4096, slots, [])
        tokens.append(1)
        return sum(array.nbytes for array in make_batch([task], 4096, slots, []).arrays.values())

    assert sent(10) == sent(4000)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_penalty_that_overflows_still_gives_an_allowed_token(temperature):
    settings = Sampling(temperature, top_k=3, top_p=0.5, repetition_penalty=1e-6)
    task = SamplingTask(1, (), [1, 2], 0, (Constraint(banned=(1,)),), 2, settings, Scoring())
    with np.errstate(all="ignore"):
        assert choose(torch.full((1, 8), 1e35), [task])[0].tokens == [2]


@pytest.mark.slow
@pytest.mark.parametrize("vocabulary", [50_257, 128_256, 262_144])
def test_the_kernels_compile_once_for_sm_90_and_spill_nothing(vocabulary):
    command = [sys.executable, "-m", "tests.engine.gpu.compile_sampling", str(vocabulary)]
    kernels = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))
    assert [(kernel["name"], kernel["stack"]) for kernel in kernels] == [("_penalize", 0), ("_draw", 0)]
