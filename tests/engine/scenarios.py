"""The ways in which a sequence can come about. In each, the engine must score it as float32 transformers does.

A scenario takes a `Subject`. `test_scenarios.py` runs every one on every family and back end that it lists.
"""

import numpy as np
import torch

from engine.backend import BLOCK
from engine.interface import Sampling, Score, Scoring
from engine.loading import Options, load_backend, start_engine
from tests.engine.driving import (
    FREE,
    GREEDY,
    TOLERANCE,
    generate,
    logits_of,
    overbooked,
    random_tokens,
    reference,
    tokens_of,
)

TOP = 5
SCORED, DRAWN = Scoring(output=True, top=TOP), Sampling(temperature=1, seed=7)
SCENARIOS = []


class Subject:
    """A checkpoint on one back end, which is loaded once. `expected` is the folder for transformers, if another."""

    def __init__(self, path, backend, expected=None, tolerance=TOLERANCE, **options):
        self._options = {"path": str(path), "backend": backend, "device": "cpu", "threads": 1} | options
        self.backend = load_backend(Options(**self._options), lambda news: None)
        self._model, self._tolerance = reference(expected or path), tolerance

    def engine(self, **options):
        """A new one, which ends the use of the last. `tokens_run` counts its work, with any that is done again."""
        options = self._options | {"kv_cache_tokens": 512, "max_running": 8} | options
        engine = start_engine(self.backend, Options(**options), lambda news: None)
        self.tokens_run, plan = 0, engine.scheduler.plan

        def counted():
            planned = plan()
            self.tokens_run += sum(count + sequence.replayed for sequence, count in planned)
            return planned

        engine.scheduler.plan = counted
        return engine

    def check(self, tokens, scores):
        """`scores` are those of the last tokens."""
        logits = logits_of(self._model, tokens)
        rows = torch.from_numpy(logits).log_softmax(1).numpy()[-len(scores) - 1 : -1]
        got = [[score.logprob, *(logprob for _, logprob in score.top)] for score in scores]
        want = [[row[t], *np.sort(row)[::-1][:TOP]] for row, t in zip(rows, tokens[-len(scores) :], strict=True)]
        # A log-probability is the difference of two values, each within the tolerance.
        assert np.abs(np.subtract(got, want)).max() < 2 * self._tolerance * np.abs(logits).max()

    def check_outputs(self, prompt, outputs):
        self.check(prompt + tokens_of(outputs), [score for output in outputs for score in output.scores])

    def run(self, engine, prompts, count):
        """Generate from the prompts together, and check the scores. Returns the outputs of each."""
        results = generate(engine, prompts, count, DRAWN, SCORED)
        for prompt, outputs in zip(prompts, results, strict=True):
            assert len(outputs) == count
            self.check_outputs(prompt, outputs)
        return results


def scenario(function):
    SCENARIOS.append(function)
    return function


def next_output(engine):
    while (results := engine.step()) == []:
        pass
    return results[0]


def answer(engine, text, position=None, forced=(), draft=(), constraints=None):
    """One grant to request 0, and its output. `text` is kept as the engine should have it."""
    position = len(text) if position is None else position
    engine.grant(0, position, constraints or (FREE,) * (len(draft) + 1), tuple(forced), tuple(draft))
    output = next_output(engine)
    text[position:] = [*forced, *output.tokens]
    return output


def begin(subject, length, sampling=DRAWN):
    engine, text = subject.engine(), random_tokens(length)
    engine.admit(0, text, length, sampling, SCORED)
    return engine, text


@scenario
def busy(subject):
    """Prompts of many lengths share steps with each other and with those that are decoding."""
    prompts = [random_tokens(length, length) for length in (1, 2, 3, 16, 17, 70, 150)]
    subject.run(subject.engine(step_tokens=96), prompts, 6)


@scenario
def chunked(subject):
    subject.run(subject.engine(step_tokens=7), [random_tokens(58)], 3)


@scenario
def preempted(subject):
    engine = overbooked(subject.engine(kv_cache_tokens=112))
    subject.run(engine, [random_tokens(length, length) for length in (14, 27, 30)], 24)
    assert engine.scheduler.preemptions > 0
    assert engine.scheduler.used_blocks == 0


@scenario
def next_turn(subject):
    engine, prompt = subject.engine(), random_tokens(40)
    turn = prompt + tokens_of(subject.run(engine, [prompt], 12)[0]) + random_tokens(9, 1)
    before = subject.tokens_run
    [outputs] = subject.run(engine, [turn], 3)
    assert outputs[0].cached == 3 * BLOCK
    assert subject.tokens_run - before == len(turn) - 3 * BLOCK + 2


@scenario
def next_turn_without_the_trace(subject):
    """A template drops the last answer's reasoning, and with it the last tokens of the prompt."""
    engine, prompt = subject.engine(), random_tokens(66)
    subject.run(engine, [prompt], 36)
    before, turns = subject.tokens_run, [prompt[:-4] + random_tokens(20, seed) for seed in (1, 2)]
    assert [outputs[0].cached for outputs in subject.run(engine, turns, 2)] == [3 * BLOCK] * 2
    assert subject.tokens_run - before == 2 * (82 - 3 * BLOCK + 1)


@scenario
def drafts(subject):
    """All of a draft is accepted, or some, or none, within a block and across the end of one."""
    [alone] = generate(subject.engine(), [random_tokens(27)], 40, GREEDY)
    want = random_tokens(27) + tokens_of(alone)
    engine, text = begin(subject, 27, GREEDY)
    scores = []
    for right in (5, 2, 0, 5, 5, 0, 4, 1, 0):
        ahead = want[len(text) : len(text) + 5]
        output = answer(engine, text, draft=ahead[:right] + [token ^ 1 for token in ahead[right:]])
        assert len(output.tokens) == right + 1
        scores += output.scores
    assert text == want[: len(text)]
    subject.check(text, scores)


@scenario
def forced_tokens(subject):
    engine, text = begin(subject, 13)
    for count in (0, 1, 5, 40, 0):
        output = answer(engine, text, forced=random_tokens(count, count))
        subject.check(text, output.scores)


@scenario
def tokens_taken_back(subject):
    """Running ahead samples a token before the last is judged, and the next grant may drop or replace either."""
    engine, text = begin(subject, 28)
    for dropped, forced in ((1, ()), (2, (9,)), (1, (7, 8)), (2, ()), (0, ()), (1, ()), (2, (5, 6, 7))):
        answer(engine, text)
        answer(engine, text)
        output = answer(engine, text, len(text) - dropped, forced)
        subject.check(text, output.scores)


@scenario
def prompt_scores(subject):
    """Every token is scored, though the prefix is in the cache and the prompt takes several steps."""
    engine, prompt = subject.engine(step_tokens=24), random_tokens(75)
    generate(engine, [prompt], 1)
    [[output]] = generate(engine, [prompt], 1, scoring=Scoring(prompt=True, top=TOP))
    assert len(output.prompt_scores) == 74
    subject.check(prompt, list(map(Score.unpack, output.prompt_scores)))


@scenario
def resumed(subject):
    """An answer goes on with the same tokens, where it was cut off and on an engine that has never seen it."""
    prompt = random_tokens(21)
    want = tokens_of(generate(subject.engine(), [prompt], 20, DRAWN)[0])
    for warm in (True, False):
        engine, text = subject.engine(), prompt + want[:14]
        if warm:
            generate(engine, [prompt], 14, DRAWN)
        engine.admit(0, text, len(prompt), DRAWN, SCORED)
        outputs = [answer(engine, text) for _ in range(6)]
        assert text == prompt + want
        assert outputs[0].cached == (2 * BLOCK if warm else 0)
        subject.check_outputs(text[:-6], outputs)


@scenario
def all_at_once(subject, seed=0):
    """Requests that share a prefix, in a cache too small for them, each with a random mix of the above."""
    engine, random = overbooked(subject.engine(kv_cache_tokens=160, step_tokens=24)), np.random.default_rng(seed)
    texts = {request: random_tokens(20) + random_tokens(request + 5, request) for request in range(4)}
    floors = {request: len(text) for request, text in texts.items()}
    for request, text in texts.items():
        engine.admit(request, text, len(text), Sampling(temperature=1, seed=request), SCORED)
        engine.grant(request, len(text), (FREE,))
    while texts:
        for output in engine.step():
            request, text = output.request, texts[output.request]
            text += output.tokens
            subject.check(text, output.scores)
            if len(text) > 70:
                engine.release(request)
                del texts[request]
            elif random.random() < 0.3:
                engine.renew(request)
            else:
                # A grant settles what it keeps, and only what came after can be taken back.
                position = int(random.integers(floors[request], len(text) + 1))
                forced, draft = (tuple(random.integers(2, 250, random.integers(7)).tolist()) for _ in range(2))
                text[position:] = forced
                floors[request] = len(text)
                agreeing = [token if random.random() < 0.8 else FREE for token in draft]
                engine.grant(request, position, (*agreeing, FREE), forced, draft)
    assert engine.scheduler.preemptions > 0
    assert engine.scheduler.used_blocks == 0
