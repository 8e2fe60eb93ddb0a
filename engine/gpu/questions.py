"""The host's half of choosing tokens on the device: questions into arrays, and the device's results into answers.

Each token to sample or score is a *pick*. A draft's picks are all made at once, each as if the guesses before it were
right, and those after a wrong guess are dropped here.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.choosing import NOT_FINITE, NOTHING_ALLOWED, Answer, Question
from engine.gpu.staging import Arrays
from engine.interface import Constraint, Score
from engine.sampler import _uniform

# Picks go through the device this many at a time, which bounds the memory that sorting their logits takes.
GROUP = 128
# A temperature that float32 would round to zero still divides.
COLDEST = 1e-30


class _Pick(NamedTuple):
    row: int
    question: Question
    constraint: Constraint | int
    # Which of the question's sampled tokens this is. None for a token of the prompt.
    step: int | None


@dataclass(frozen=True, slots=True)
class Group:
    """Picks as arrays. What no pick asks for is left out, and so costs nothing on the device.

    A *place* is pick * vocabulary + token.

    rows, given                  each pick's row of logits, and its token if that is already decided, else -1
    repeated, repeated_by        places under a repetition penalty, and the penalty
    NAME, NAME_by                places to shift and by how much, for each NAME in SHIFTS
    masked, masks                the picks that have a mask, and its bytes
    drawn, draws                 the picks with a temperature, and [temperature, min-p, uniform]
    cut, cuts                    which of the drawn have top-k or top-p, and [k, p]
    scored, watched              the picks to score, and their watched tokens, padded with -1
    """

    arrays: Arrays
    # The largest top-k among the cut, and the most alternatives that a score lists.
    widest_cut: int
    top: int


SHIFTS = ("said", "request_bias", "constraint_bias", "banned")


def make_groups(questions: Sequence[Question], vocabulary: int) -> list[Group]:
    picks, row = [], 0
    for question in questions:
        picks += [_Pick(row + i, question, t, None) for i, t in enumerate(question.following)]
        row += question.rows
        first = row - question.drafted - 1
        picks += [_Pick(first + i, question, constraint, i) for i, constraint in enumerate(question.constraints)]
    return [_group(picks[start : start + GROUP], vocabulary) for start in range(0, len(picks), GROUP)]


def read_answers(results: NDArray[np.float64], questions: Sequence[Question], groups: Sequence[Group]) -> list[Answer]:
    """`results` is what `sampling.choose` returned."""
    rows = sum(question.rows for question in questions)
    finite, made = iter(results[:rows].tolist()), _made(results[rows:], groups)
    answers = []
    for question in questions:
        prompt, sampled = list(islice(made, len(question.following))), list(islice(made, len(question.constraints)))
        sound = sum(islice(finite, question.rows)) == question.rows
        answers.append(_answer(question, prompt, sampled) if sound else Answer(fault=NOT_FINITE))
    return answers


def _group(picks: Sequence[_Pick], vocabulary: int) -> Group:
    whole: dict[str, list[Any]] = defaultdict(list)
    real: dict[str, list[Any]] = defaultdict(list)
    edits: dict[str, list[tuple[NDArray[Any], NDArray[Any]]]] = defaultdict(list)
    masks, mask_size, top = [], -(-vocabulary // 8), 0
    watched: list[tuple[int, ...]] = []
    for index, (row, question, constraint, step) in enumerate(picks):
        sampling, scoring = question.sampling, question.scoring
        whole["rows"].append(row)
        whole["given"].append(constraint if isinstance(constraint, int) else -1)
        if step is None or scoring.output:
            whole["scored"].append(index)
            watched.append(() if step is None else scoring.watched)
            top = max(top, min(scoring.top, vocabulary))
        if step is None or isinstance(constraint, int):
            continue
        for name, tokens, amounts in _edits(question, constraint, step):
            places = np.asarray(tokens, np.int64) + index * vocabulary
            edits[name].append((places, np.full(len(places), amounts, np.float32)))
        if constraint.mask is not None:
            whole["masked"].append(index)
            masks.append(constraint.mask[:mask_size].ljust(mask_size, b"\0"))
        if sampling.temperature:
            top_k = sampling.top_k if 0 < sampling.top_k < vocabulary else vocabulary
            if top_k < vocabulary or sampling.top_p < 1:
                whole["cut"].append(len(whole["drawn"]))
                real["cuts"].append((top_k, sampling.top_p))
            uniform = _uniform(sampling.seed, len(question.tokens) - question.drafted + step)
            whole["drawn"].append(index)
            real["draws"].append((max(sampling.temperature, COLDEST), sampling.min_p, uniform))

    arrays: Arrays = {name: np.array(values, np.int64) for name, values in whole.items()}
    arrays |= {name: np.array(values, np.float64) for name, values in real.items()}
    for name, pairs in edits.items():
        arrays[name], arrays[f"{name}_by"] = (np.concatenate(parts) for parts in zip(*pairs, strict=True))
    if masks:
        arrays["masks"] = np.frombuffer(b"".join(masks), np.uint8).reshape(len(masks), mask_size)
    if watched:
        most = max(1, *map(len, watched))
        arrays["watched"] = np.array([[*tokens, *[-1] * (most - len(tokens))] for tokens in watched], np.int64)
    return Group(arrays, max((top_k for top_k, _ in real["cuts"]), default=0), top)


def _edits(question: Question, constraint: Constraint, step: int) -> Iterator[tuple[str, Any, Any]]:
    """The name of each change to a pick's logits, its tokens, and one amount or one for each."""
    sampling = question.sampling
    if sampling.repetition_penalty != 1:
        yield "repeated", np.unique(question.before(step)), sampling.repetition_penalty
    counts = sampling.presence_penalty or sampling.frequency_penalty
    if counts and (output := question.before(step)[question.prompt_length :]):
        said, times = np.unique(output, return_counts=True)
        yield "said", said, -(sampling.presence_penalty + sampling.frequency_penalty * times)
    for name, pairs in (("request_bias", sampling.logit_bias), ("constraint_bias", constraint.bias)):
        if pairs:
            yield name, [token for token, _ in pairs], [bias for _, bias in pairs]
    if constraint.banned:
        yield "banned", constraint.banned, -np.inf


class _Made(NamedTuple):
    token: int
    overruled: bool
    # Its row of the group's scores, or nothing if it is not scored.
    scores: list[float]


def _made(results: NDArray[np.float64], groups: Sequence[Group]) -> Iterator[_Made]:
    for group in groups:
        count, scored, width = len(group.arrays["rows"]), group.arrays.get("scored", ()), 2 + 2 * group.top
        tokens, overruled, table, results = np.split(results, [count, 2 * count, 2 * count + len(scored) * width])
        scores = dict(zip(scored, table.reshape(-1, width).tolist(), strict=True))
        for index, (token, masked) in enumerate(zip(tokens.tolist(), overruled.tolist(), strict=True)):
            yield _Made(int(token), bool(masked), scores.get(index, []))


def _answer(question: Question, prompt: list[_Made], sampled: list[_Made]) -> Answer:
    scoring = question.scoring
    answer = Answer(prompt_scores=[_score(made.scores, scoring.top) for made in prompt])
    for index, made in enumerate(sampled):
        if made.token < 0:
            return Answer(fault=NOTHING_ALLOWED)
        answer.tokens.append(made.token)
        answer.overruled.append(made.overruled)
        if scoring.output:
            answer.scores.append(_score(made.scores, scoring.top))
        if made.token != question.guess(index):
            break
    return answer


def _score(row: list[float], top: int) -> Score:
    logprob, watched_probability, *ranked = row
    tokens, logprobs = ranked[: len(ranked) // 2], ranked[len(ranked) // 2 :]
    return Score(logprob, tuple(zip(map(int, tokens[:top]), logprobs, strict=False)), min(1.0, watched_probability))
