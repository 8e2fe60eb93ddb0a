"""Packs a step's sampling tasks into the arrays that the device's sampler reads.

Each token to sample is a *pick*. A draft's picks are all sampled at once, each as if the draft before it were right. A
*place* is a flat index: pick * vocabulary + token, or in the table of counts, slot * vocabulary + token.

The device keeps the token counts that penalties need, so the host's work for a request does not grow with its length.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.choosing import SamplingTask
from engine.gpu.staging import Arrays
from engine.interface import Constraint
from engine.sampler import has_penalties, random_fraction
from engine.tally import Tally

# The least temperature, so that float32 never rounds a positive one to zero.
COLDEST = 1e-30
# An entry in the table of counts is 1 if the token is in the prompt, plus SAID for each time it is in the output.
SAID = 2
# Each pick has two numbers in the results: its token, and whether the mask forbade the likeliest one.
PICK_WIDTH = 2
SHIFTS = ("request_bias", "constraint_bias", "banned")


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """One step's arrays. Those that no task needs are left out, and so cost nothing on the device. -1 means none.

    whole                        for each pick: its row of logits, its slot, the start and end of its `guesses`,
                                 where the last step's results have its fed token, its mask, and top-k
    real                         for each pick: the repetition, presence and frequency penalties, the temperature or 0
                                 if it is greedy, top-p, min-p, and its random number
    guesses, masks               the drafts' tokens, and a row of bytes for each mask
    NAME, NAME_by                places to shift and by how much, for each NAME in SHIFTS
    cleared, prompted            slots to empty, and the places of their prompts' tokens
    counted, counted_by          places whose counts change, and by how much
    scored, watched              for each score: its row, its token and its pick; and its watched tokens
    """

    arrays: Arrays
    # Each task's first pick, how many there are, and the most alternatives that a score lists.
    first_picks: list[int]
    picks: int
    top: int


class Slots:
    """Assigns rows of the table of counts to requests.

    The least recently used is reassigned, and its owner recounts.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._owners: OrderedDict[Tally, int] = OrderedDict()

    def of(self, tally: Tally) -> int:
        if (slot := self._owners.get(tally)) is None:
            slot = len(self._owners) if len(self._owners) < self.size else self._owners.popitem(last=False)[1]
            self._owners[tally] = slot
            tally.take_back(-1)
        self._owners.move_to_end(tally)
        return slot

    def keep(self, tasks: Sequence[SamplingTask]) -> None:
        """Mark this step's slots as used, so that a new request does not evict one that is later in the step."""
        for task in tasks:
            if task.tally in self._owners:
                self._owners.move_to_end(task.tally)


def make_batch(tasks: Sequence[SamplingTask], vocabulary: int, slots: Slots, earlier: Sequence[int]) -> SamplingBatch:
    """`earlier` is the last step's `first_picks`."""
    packer, row = _Packer(vocabulary, slots), 0
    slots.keep(tasks)
    for task in tasks:
        packer.add(task, row, -1 if task.fed is None else PICK_WIDTH * earlier[task.fed])
        row += task.rows
    return packer.batch()


class _Packer:
    def __init__(self, vocabulary: int, slots: Slots) -> None:
        self._vocabulary, self._slots, self._mask_size = vocabulary, slots, -(-vocabulary // 8)
        self._first_picks: list[int] = []
        self._picks = self._top = 0
        self._whole, self._real, self._guesses, self._scored = array("i"), array("d"), array("i"), array("q")
        self._cleared, self._prompted, self._counted, self._counted_by = array("q"), array("q"), array("q"), array("i")
        self._shifts = {name: (array("q"), array("f")) for name in SHIFTS}
        self._masks: list[bytes] = []
        self._watched: list[tuple[int, ...]] = []

    def add(self, task: SamplingTask, row: int, fed: int) -> None:
        self._first_picks.append(self._picks)
        for index, token in enumerate(task.following):
            self._score(task, row + index, token, -1, ())
        if not task.constraints:
            return
        sampling, length, guesses = task.sampling, len(task.tokens) - task.drafted, len(self._guesses)
        slot = self._count(task, length - (fed >= 0)) if has_penalties(sampling) else -1
        if task.drafted:
            self._guesses.extend(task.tokens[length:])
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocabulary else -1
        temperature = 0 if sampling.greedy else max(sampling.temperature, COLDEST)
        settings = [sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty, temperature]
        row += task.rows - task.drafted - 1
        for step, constraint in enumerate(task.constraints):
            if isinstance(constraint, int):
                token, pick = constraint, -1
            else:
                token, pick, mask = 0, self._picks, self._restrict(task, constraint)
                uniform = random_fraction(sampling.seed, length + step) if temperature else 0
                self._whole.fromlist([row + step, slot, guesses, guesses + step, fed, mask, top_k])
                self._real.fromlist([*settings, sampling.top_p, sampling.min_p, uniform])
                self._picks += 1
            if task.scoring.output:
                self._score(task, row + step, token, pick, task.scoring.watched)

    def _count(self, task: SamplingTask, length: int) -> int:
        """Bring the request's slot up to its first `length` tokens."""
        slot = self._slots.of(task.tally)
        prompt, removed, added = task.tally.changes(task.tokens, length, task.prompt_length)
        start = slot * self._vocabulary
        if prompt is not None:
            self._cleared.append(slot)
            self._prompted.frombytes((np.array(prompt, np.int64) + start).tobytes())
        for tokens, change in ((removed, -SAID), (added, SAID)):
            for token in tokens:
                self._counted.append(start + token)
                self._counted_by.append(change)
        return slot

    def _restrict(self, task: SamplingTask, constraint: Constraint) -> int:
        """Note the next pick's biases and bans. Returns the index of its mask."""
        if task.sampling.logit_bias or constraint.bias or constraint.banned:
            start, banned = self._picks * self._vocabulary, [(token, -np.inf) for token in constraint.banned]
            for name, pairs in zip(SHIFTS, (task.sampling.logit_bias, constraint.bias, banned), strict=True):
                places, amounts = self._shifts[name]
                places.fromlist([start + token for token, _ in pairs])
                amounts.fromlist([amount for _, amount in pairs])
        if constraint.mask is None:
            return -1
        self._masks.append(constraint.mask[: self._mask_size].ljust(self._mask_size, b"\0"))
        return len(self._masks) - 1

    def _score(self, task: SamplingTask, row: int, token: int, pick: int, watched: tuple[int, ...]) -> None:
        self._scored.extend((row, token, pick))
        self._watched.append(watched)
        self._top = max(self._top, min(task.scoring.top, self._vocabulary))

    def batch(self) -> SamplingBatch:
        arrays: Arrays = {}
        if self._picks:
            arrays["whole"], arrays["real"] = np.array(self._whole, np.int32), np.array(self._real, np.float64)
            # A kernel needs an address even for what it does not read.
            arrays["guesses"] = np.array(self._guesses or [0], np.int32)
            arrays["masks"] = np.frombuffer(b"".join(self._masks) or b"\0", np.uint8)
        for name, (places, amounts) in self._shifts.items():
            if places:
                arrays[name], arrays[f"{name}_by"] = np.array(places, np.int64), np.array(amounts, np.float32)
        if self._cleared:
            arrays["cleared"] = np.array(self._cleared, np.int64)
            arrays["prompted"] = np.array(self._prompted, np.int64)
        if self._counted:
            arrays["counted"] = np.array(self._counted, np.int64)
            arrays["counted_by"] = np.array(self._counted_by, np.int32)
        if self._scored:
            most = max(1, *map(len, self._watched))
            arrays["scored"] = np.array(self._scored, np.int64).reshape(-1, 3)
            arrays["watched"] = np.array([[*each, *[-1] * (most - len(each))] for each in self._watched], np.int64)
        return SamplingBatch(arrays, self._first_picks, self._picks, self._top)
