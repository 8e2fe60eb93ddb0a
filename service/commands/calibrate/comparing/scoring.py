"""A model's probabilities of ending along an answer that it is given.

One call scores one answer. The answer goes in as the prompt's tail, so `trace_eos` on the one token that is generated
gives the exact probability of ending after it. The places before that come from the prompt's log probabilities, which
list only the likeliest tokens: an end token that is not among them counts as impossible there.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from service.commands.calibrate.comparing.sides import Side
from service.commands.calibrate.trials import TrialFailed
from stopline.v1 import generation_pb2 as pb


@dataclass(frozen=True)
class EndingOdds:
    at_end: float
    # The chance of having drawn an end token at any earlier place.
    before_end: float


def share_tokens(reference: Side, other: Side, texts: Sequence[str]) -> bool:
    """Whether the vocabularies are of one size, and split these texts into the same ids. Raises `Error`."""
    if reference.model.vocabulary_size != other.model.vocabulary_size:
        return False
    return all(own == others for own, others in zip(_split(reference, texts), _split(other, texts), strict=True))


def _split(side: Side, texts: Sequence[str]) -> Iterator[list[int]]:
    # A BOS that only one of the two adds changes the prompts, not what the ids mean.
    added = set(side.client.tokenize(pb.Start(prompt="")).token_ids)
    for text in texts:
        yield [token for token in side.client.tokenize(pb.Start(prompt=text)).token_ids if token not in added]


def score_tokens(side: Side, start: pb.Start, answer: Sequence[int], top: int, markers: Container[int]) -> EndingOdds:
    """`markers` are the reference's end tokens. Inside an answer one is part of a marker, not an ending."""
    prompt = side.client.tokenize(start).token_ids
    return _score(side, [*prompt, *answer], len(prompt), top, start.priority, markers)


def score_text(side: Side, start: pb.Start, answer: str, top: int) -> EndingOdds:
    """For models that do not share tokens. Each reads the answer as its own tokenizer splits it."""
    if not answer:
        return score_tokens(side, start, (), top, ())
    continued = pb.Start()
    continued.CopyFrom(start)
    if start.HasField("chat"):
        continued.chat.messages.add(role="assistant", content=answer)
        continued.chat.continue_final_message = True
    else:
        continued.prompt += answer
    prompt, whole = (side.client.tokenize(asked).token_ids for asked in (start, continued))
    # A token may span the prompt's end, and is then the answer's first.
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False)))
    return _score(side, whole, max(1, shared), top, start.priority, ())


def _score(
    side: Side, tokens: Sequence[int], answer_at: int, top: int, priority: int, markers: Container[int]
) -> EndingOdds:
    start = pb.Start(
        tokens=pb.TokenIds(ids=tokens),
        stopping=pb.Stopping(max_tokens=1),
        trace_eos=True,
        logprobs=pb.Logprobs(prompt=True, top=top),
        priority=priority,
    )
    output = side.complete(start).output
    if not output.eos_probabilities:
        raise TrialFailed("the server gave no probability of ending")
    end_tokens, going_on = {entry.token_id for entry in side.model.end_tokens}, 1.0
    # The first token has no row.
    for row in output.prompt_logprobs[answer_at - 1 :]:
        if row.token_id not in markers:
            going_on *= max(0.0, 1 - sum(math.exp(entry.logprob) for entry in row.top if entry.token_id in end_tokens))
    return EndingOdds(output.eos_probabilities[0], 1 - going_on)
