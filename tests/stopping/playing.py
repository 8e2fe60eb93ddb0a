"""Drive a generation as the server does, with a model that follows a script as far as it is allowed to."""

from __future__ import annotations

import random
from dataclasses import dataclass, field

import numpy as np

from stopping import Constraint, Finish, Generation, Model, Progress, Reason, Rules, Steer, ToolCall, Vocabulary
from tests.scripted.tape import END_TOKENS, RUNNER_UP, SPECIAL_TOKENS


def split(text: str | bytes) -> list[bytes]:
    """Token pieces, written with | between them."""
    return [piece for piece in (text.encode() if isinstance(text, str) else text).split(b"|") if piece]


def split_anywhere(data: bytes, rng: random.Random) -> list[bytes]:
    cuts = sorted(rng.sample(range(1, len(data)), rng.randrange(len(data))))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def model_with(pieces=(), special=(), context=4096, cap=None) -> Model:
    """Every single byte, the scripted model's special tokens, and these."""
    special = dict.fromkeys([*SPECIAL_TOKENS, *special])
    every = dict.fromkeys([*special, *(bytes([value]) for value in range(256)), *pieces])
    return Model(Vocabulary(every, range(len(special))), frozenset(range(len(END_TOKENS))), context, cap=cap)


def ids(model: Model, pieces) -> tuple[int, ...]:
    return tuple(model.vocabulary.pieces.index(piece) for piece in pieces)


def allowed(model: Model, constraint: Constraint) -> np.ndarray:
    size = len(model.vocabulary)
    bits = np.ones(size, np.uint8)
    if constraint.mask is not None:
        bits = np.unpackbits(np.frombuffer(constraint.mask, np.uint8), count=size, bitorder="little")
    bits[list(constraint.banned)] = 0
    return bits


def scripted(model: Model, script):
    """A model whose choice depends on the position alone. After the script comes an end token."""
    tokens, runner_up = ids(model, script), ids(model, [RUNNER_UP])

    def choose(position: int, constraint: Constraint) -> int:
        bits = allowed(model, constraint)
        wishes = (*(tokens[position : position + 1] or (0,)), *runner_up)
        return next((token for token in wishes if bits[token]), int(bits.argmax()))

    return choose


@dataclass
class Played:
    tokens: tuple[int, ...] = ()
    text: str = ""
    reasoning_text: str = ""
    finish: Finish | None = None
    calls: tuple[ToolCall, ...] = ()
    # shown[n] is the text after n steps that took tokens.
    shown: list[str] = field(default_factory=lambda: [""], compare=False)
    drafted: int = field(default=0, compare=False)

    def add(self, progress: Progress) -> None:
        self.tokens += progress.tokens
        self.text += progress.text
        self.reasoning_text += progress.reasoning_text
        self.calls += progress.tool_calls
        self.finish = progress.finish
        if progress.tokens:
            self.shown.append(self.text)


def drive(generation: Generation, choose, events=None, played: Played | None = None, guess=None) -> Played:
    """`events` maps a count of tokens to a steer or an end, and is used up. `guess(position)` turns drafts on."""
    played, events = played or Played(), events if events is not None else {}
    played.add(generation.advance(()))
    while not played.finish:
        position, forced = len(played.tokens), generation.forced()
        if event := events.pop(position, None):
            played.add(generation.steer(event) if isinstance(event, Steer) else generation.end(event))
        elif forced:
            played.add(generation.advance(forced[:1]))
        elif guess:
            draft, constraints = generation.look_ahead(guess(position), 4)
            tokens = []
            for constraint, drafted in zip(constraints, [*draft, None], strict=True):
                tokens.append(choose(position + len(tokens), constraint))
                if tokens[-1] != drafted:
                    break
            played.drafted += len(tokens) - 1
            played.add(generation.advance(tokens))
        else:
            played.add(generation.advance([choose(position, generation.constraint())]))
    return played


def play(script, *, prompt="_", special=(), events: dict[int, Steer | Reason] | None = None, context=4096, **rules):
    """One generation. `script` and `prompt` are pieces, or text with | between them."""
    script, prompt = (split(given) if isinstance(given, str | bytes) else given for given in (script, prompt))
    model = model_with([*script, *prompt], special, context)
    return drive(Generation(model, Rules(**rules), ids(model, prompt)), scripted(model, script), events)
