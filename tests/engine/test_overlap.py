"""Steps that are launched behind one another give what they would one at a time."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import trio

from engine.backend import BLOCK
from engine.choosing import NOT_FINITE, choose_on_host
from engine.core import Engine
from engine.interface import Constraint, Failed, Sampling, Scoring
from engine.scheduler import Scheduler
from stopping import Rules
from tests.actors import rig, simulation
from tests.actors.test_requests import PROMPT, rigged
from tests.actors.toy import CONTEXT, GREEDY, PIECES, POISON, Ask, ToyBackend, alone

FREE = (Constraint(),)


class ToyLauncher(ToyBackend):
    """Like a device, it reads a launch at once, and has only its own last results to feed the next from."""

    overlaps = True

    def __init__(self):
        self.fed, self._earlier, self._chance = 0, [], random.Random(0)

    def launch(self, chunks, tasks):
        chunks, tasks = list(chunks), list(tasks)
        for index, (chunk, task) in enumerate(zip(chunks, tasks, strict=True)):
            if task.fed is not None:
                token = self._earlier[task.fed].tokens or [0]
                chunks[index] = replace(chunk, tokens=[*chunk.tokens[:-1], *token])
                tasks[index] = replace(task, tokens=[*task.tokens[:-1], *token])
                self.fed += 1
        self._earlier = choose_on_host(self.forward(chunks), tasks)
        return Launched(self._earlier, self._chance)


class Launched:
    def __init__(self, results, chance):
        self.results, self.is_done = lambda: results, lambda: chance.random() < 0.15


@pytest.fixture
def launchers(monkeypatch):
    made = []
    monkeypatch.setattr(rig, "ToyBackend", lambda: made.append(ToyLauncher()) or made[-1])
    return made


def engine_on(backend, blocks=32, step_tokens=64, seats=8):
    backend.allocate(blocks)
    return Engine(backend, Scheduler(blocks, step_tokens, seats), CONTEXT)


def admit(engine, request, prompt, sampling=GREEDY, scoring=Scoring()):  # noqa: B008
    engine.admit(request, prompt, len(prompt), sampling, scoring)
    engine.grant(request, len(prompt), FREE)


def serve(engine, left):
    """Give each request its number of outputs, with credit ahead wherever it has more to come."""
    outputs = {request: [] for request in left}
    while len(engine):
        if engine.overlaps:
            if not engine.in_flight:
                engine.launch()
            engine.launch_ahead({request for request in engine.due() if len(outputs[request]) + 1 < left[request]})
        for output in engine.collect() if engine.overlaps else engine.step():
            outputs[output.request].append(output)
            (engine.renew if len(outputs[output.request]) < left[output.request] else engine.release)(output.request)
    return outputs


def random_run(seed, backend):
    chance = random.Random(seed)
    engine = engine_on(backend, chance.choice([4, 6, 32]), chance.choice([7, 24, 64]), chance.choice([2, 8]))
    tokens, left = range(POISON + 1, len(PIECES)), {}
    stem = chance.choices(tokens, k=40)
    for request in range(chance.randint(1, 6)):
        prompt = stem[: chance.choice([1, 15, 16, 31, 33])] + chance.choices(tokens, k=chance.choice([0, 1, 5]))
        penalties = {"repetition_penalty": chance.choice([1, 1.4]), "frequency_penalty": chance.choice([0, 0.5])}
        scoring = Scoring(output=chance.random() < 0.3, prompt=chance.random() < 0.2)
        admit(engine, request, prompt + [POISON] * (chance.random() < 0.1), Sampling(seed=seed, **penalties), scoring)
        left[request] = chance.randint(1, 24)
    outputs = serve(engine, left)
    assert engine.scheduler.used_blocks == 0
    return engine, {r: [o if isinstance(o, Failed) else o._replace(cached=0) for o in outputs[r]] for r in outputs}


def test_overlapped_and_plain_runs_agree():
    seen = Counter()
    for seed in range(100):
        (engine, got), (_, want) = random_run(seed, ToyLauncher()), random_run(seed, ToyBackend())
        assert got == want, seed
        seen.update(fed=engine.backend.fed, preemptions=engine.scheduler.preemptions)
    assert all(seen.values())


@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 2000), marks=pytest.mark.slow)])
def test_every_promise_holds_with_overlap_under_injected_faults(seeds, launchers):
    for seed in seeds:
        simulation.simulate(seed)
    assert sum(launcher.fed for launcher in launchers) > len(seeds)


@pytest.mark.usefixtures("launchers")
@rigged(runs_ahead=True)
async def test_the_batcher_feeds_most_tokens_and_wastes_one_at_most(rig):
    asks = [Ask(PROMPT[:n], Rules(max_tokens=40, ignore_eos=True, stop_strings=("#",))) for n in (2, 3, 4, 5)]
    callers = [rig.start(ask) for ask in asks]
    await trio.sleep(2)
    assert [caller.answer for caller in callers] == [alone(ask) for ask in asks]
    assert rig.engine.backend.fed > sum(len(caller.answer.tokens) for caller in callers) / 2
    assert rig.link.wasted_tokens <= len(asks)


def test_a_prefix_that_is_in_flight_is_not_computed_twice():
    engine = engine_on(ToyLauncher(), step_tokens=2 * BLOCK + 1)
    for request in range(2):
        admit(engine, request, [2] * 2 * BLOCK + [3 + request])
    assert serve(engine, {0: 3, 1: 3})[1][0].cached == 2 * BLOCK


@pytest.mark.parametrize("released", [False, True])
def test_nobody_finds_the_blocks_of_a_step_in_flight_that_fails(released):
    engine = engine_on(ToyLauncher())
    admit(engine, 0, [2] * 2 * BLOCK + [POISON])
    engine.launch()
    engine.release(0) if released else engine.launch_ahead({0})
    assert not engine.scheduler._pool._by_name
    assert engine.collect() == ([] if released else [Failed(0, NOT_FINITE)])
    assert released or engine.collect() == []
    admit(engine, 1, [2] * 2 * BLOCK + [3])
    assert serve(engine, {1: 1})[1][0].cached == 0


def test_a_token_from_running_ahead_that_is_replaced_late_leaves_the_cache_true():
    engine, prompt = engine_on(ToyBackend()), [2] * (BLOCK - 1)
    admit(engine, 0, prompt)
    (token,) = engine.step()[0].tokens
    engine.renew(0)
    engine.step()
    # This plan names the block.
    assert engine.step() is None
    engine.grant(0, len(prompt), FREE, forced=(3 if token != 3 else 4,))
    engine.step()
    fresh, scoring = engine_on(ToyBackend()), Scoring(output=True)
    for each in (engine, fresh):
        admit(each, 1, [*prompt, token, 5], scoring=scoring)
    assert engine.step()[0].scores == fresh.step()[0].scores
