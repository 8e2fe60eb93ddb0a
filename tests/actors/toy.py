"""A model small enough to run thousands of times, whose logits depend on all that its paged cache really holds."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from engine import sampler
from engine.backend import BLOCK, NO_STATE
from engine.interface import Sampling, Scoring
from stopping import Finish, Generation, Model, Progress, Reason, Rules, Steer, ToolCall, Vocabulary

CONTEXT = 64
SPECIAL = (b"<eos>", b"<nan>")
PIECES = (
    *SPECIAL,
    *(b"a", b"b", b"c", b"ab", b" ", b".", b". ", b"#", b"\xc3", b"\xa9"),
    *(b"<t>", b"</", b"t>", b"[", b"]", b",", b"1", b"2"),
)
EOS, POISON, OPEN = 0, 1, PIECES.index(b"<t>")
MODEL = Model(Vocabulary(PIECES, range(len(SPECIAL))), frozenset([EOS]), CONTEXT)
GREEDY = Sampling(temperature=0.0)

_random = np.random.default_rng(0)
# The last token weighs enough for the output to repeat itself at times, so that some drafts are right.
_BY_TOKEN = (1.5 * _random.standard_normal((len(PIECES), len(PIECES)))).astype(np.float32)
_BY_TOKEN[:, EOS], _BY_TOKEN[:, POISON] = -0.5, -100
_BY_STATE = _random.standard_normal((4096, len(PIECES))).astype(np.float32)
_NOT_FINITE = np.full(len(PIECES), np.nan, np.float32)


def _entry(earlier: list[int], token: int) -> int:
    """What is cached for a token: a digest of every entry before it, or -1 from the poison on."""
    return -1 if token == POISON or -1 in earlier else zlib.crc32(np.array([*earlier, token]).tobytes())


def _logits(entry: int, token: int) -> np.ndarray:
    return _NOT_FINITE if entry < 0 else _BY_TOKEN[token] + _BY_STATE[entry % len(_BY_STATE)]


class ToyBackend:
    name, device, vocabulary_size, context, cache_bytes_per_token = "toy", "cpu", len(PIECES), CONTEXT, 8
    state_bytes = 0

    def free_memory(self):
        return 1 << 30

    def allocate(self, blocks, states=0):
        self.cache = [[0] * BLOCK for _ in range(blocks)]

    def forward(self, chunks):
        rows = []
        for chunk in chunks:
            entries = [entry for block in chunk.blocks for entry in self.cache[block]][: chunk.start]
            for position, token in enumerate(chunk.tokens, chunk.start):
                entries.append(_entry(entries, token))
                self.cache[chunk.blocks[position // BLOCK]][position % BLOCK] = entries[-1]
                if position >= chunk.start + len(chunk.tokens) - chunk.wanted:
                    rows.append(_logits(entries[-1], token))
        return np.array(rows, np.float32).reshape(-1, len(PIECES))


class ToyHybrid(ToyBackend):
    """Its recurrent state is the last entry, so it can tell whether a chunk was given the right one."""

    state_bytes = 8

    def allocate(self, blocks, states):
        super().allocate(blocks)
        self.states, self.rows = [None] * states, 0

    def forward(self, chunks):
        def entry(chunk, position):
            return self.cache[chunk.blocks[position // BLOCK]][position % BLOCK]

        for chunk in chunks:
            assert self.states[chunk.state] == entry(chunk, chunk.start - 1) if chunk.start else chunk.state == NO_STATE
            others = [other for other in chunks if other is not chunk]
            theirs = {other.state for other in others} | {slot for other in others for _, slot in other.saves}
            assert all(slot not in theirs and 0 < count <= len(chunk.tokens) for count, slot in chunk.saves)
            assert len({slot for _, slot in chunk.saves}) == len(chunk.saves)
        logits = super().forward(chunks)
        for chunk in chunks:
            self.rows += len(chunk.tokens)
            for count, slot in chunk.saves:
                self.states[slot] = entry(chunk, chunk.start + count - 1)
        return logits


@dataclass(frozen=True)
class Ask:
    prompt: tuple[int, ...]
    rules: Rules
    sampling: Sampling = GREEDY
    scoring: Scoring = field(default_factory=Scoring)
    salt: bytes = b""
    # Another may give the same tokens other spellings.
    model: Model = MODEL


@dataclass
class Answer:
    tokens: tuple[int, ...] = ()
    text: str = ""
    reasoning_text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[float, ...] = ()
    finish: Finish | None = None

    def add(self, progress: Progress) -> None:
        assert self.finish is None, "something came after the Finish"
        self.tokens += progress.tokens
        self.text += progress.text
        self.reasoning_text += progress.reasoning_text
        self.tool_calls += progress.tool_calls
        # A solo run does not say where the mask forbade the first choice.
        self.finish = progress.finish and replace(progress.finish, overruled_tokens=0)


def prompt_logprobs(prompt: tuple[int, ...]) -> list[float]:
    entries, logprobs = [], []
    for token, following in itertools.pairwise(prompt):
        entries.append(_entry(entries, token))
        logprobs.append(sampler.score(_logits(entries[-1], token), following, 0, ()).logprob)
    return logprobs


def alone(ask: Ask, events: Iterable[tuple[int, Steer | Reason | int | None]] = ()) -> Answer:
    """The answer with no actor, engine or cache. It has no `Finish` if the logits are not finite.

    Each steer, end or number of tokens that time allows comes after that many tokens, or at -1 before anything. None
    marks where a rule refused the model's token, which matters only for its order among the steers at that place.
    """
    generation, answer, events = Generation(ask.model, ask.rules, ask.prompt), Answer(), list(events)
    sampling, entries = ask.sampling, []

    def apply_events(position):
        while events and events[0][0] == position and events[0][1] is not None and not answer.finish:
            event = events.pop(0)[1]
            apply = {Reason: generation.end, Steer: generation.steer, int: generation.time_allows}[type(event)]
            answer.add(apply(event))

    apply_events(-1)
    if not answer.finish:
        answer.add(generation.advance(()))
    while not answer.finish:
        forced, tokens = generation.forced(), ask.prompt + answer.tokens
        if events and events[0][0] == len(answer.tokens):
            if events[0][1] is not None:
                apply_events(len(answer.tokens))
                continue
            del events[0]
            if forced:
                continue
        for token in tokens[len(entries) :]:
            entries.append(_entry(entries, token))
        if entries[-1] < 0 and not forced:
            break
        row, constraint = _logits(entries[-1], tokens[-1]), generation.constraint()
        token = forced[0] if forced else sampler.sample(row, sampling, constraint, tokens, len(ask.prompt))[0]
        answer.add(progress := generation.advance([token]))
        if ask.scoring.output and progress.tokens:
            answer.logprobs += (sampler.score(row, token, 0, ()).logprob,)
    return answer
