"""One row of a batch: a `Generation` adapted to `generate`, which adds one token to each row in each step."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stopping.errors import InvalidRequest
from stopping.events import Finish, Progress, Reason, join_progress
from stopping.generation import Generation


class Row:
    def __init__(self, generation: Generation, read: Sequence[int], tell: Callable[[Progress], object]) -> None:
        self.generation, self._tell = generation, tell
        # All that the model has read: the prompt, any earlier part, and the output so far.
        self.tokens = list(read)
        self.finish: Finish | None = None
        self._parts: list[Progress] = []
        self._overruled = False
        # Whether the last step added no token, because a rule rejected the sample and forced nothing in its place.
        self.chooses_again = False

    def start(self) -> None:
        self._keep(self.generation.advance(()))

    def constrain(self, scores: Any) -> None:
        """Edit this row's scores in place."""
        if self.finish or self.generation.forced():
            scores.zero_()  # The sample will be discarded, but sampling needs finite logits.
            return
        if not scores.max() < math.inf:
            raise RuntimeError("the model produced logits that are not finite")
        mask, banned, bias = self.generation.constraint()
        for token, amount in bias:
            scores[token] += amount
        scores[list(banned)] = -math.inf
        self._overruled = False
        if mask is not None:
            allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(scores), bitorder="little")
            self._overruled = not allowed[int(scores.argmax())]
            scores.masked_fill_(scores.new_tensor(allowed) == 0, -math.inf)
        if scores.max() == -math.inf:
            raise InvalidRequest("the rules and generate's options together leave no token that the model may choose")

    def take(self, choice: int) -> None:
        """Add the sampled token, or the token that a rule forces instead. The row may also end, or sample again."""
        length = len(self.tokens)
        if not self.generation.forced():
            self._keep(self.generation.advance([choice], [self._overruled]))
        if not self.finish and len(self.tokens) == length:
            self._keep(self.generation.advance(self.generation.forced()[:1]))
        self.chooses_again = not self.finish and len(self.tokens) == length

    def end(self, reason: Reason) -> None:
        if not self.finish and reason is Reason.TIME:
            # With `land_on_time`, this may force tokens that close a document. They need no model step.
            self._keep(self.generation.time_allows(0))
            while not self.finish and (closing := self.generation.forced()):
                self._keep(self.generation.advance(closing))
        if not self.finish:
            self._keep(self.generation.end(reason))

    def joined(self) -> Progress:
        return join_progress(self._parts)

    def _keep(self, progress: Progress) -> None:
        self.tokens += progress.tokens
        self.finish = progress.finish
        if any(progress):
            self._parts.append(progress)
            self._tell(progress)
