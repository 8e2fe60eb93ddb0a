"""A request's state in the engine: it builds the request's inputs to a step, and applies the step's result."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field

from engine.backend import Chunk
from engine.choosing import SamplingResult, SamplingTask
from engine.interface import Constraint, Sampled, Sampling, Scoring
from engine.sequence import Sequence
from engine.tally import Tally


@dataclass(eq=False, slots=True, kw_only=True)
class Request(Sequence):
    id: int
    prompt_length: int
    sampling: Sampling
    scoring: Scoring
    constraints: tuple[Constraint | int, ...] = ()
    prompt_scores: list[bytes] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    # How many of its outputs are in flight, and the value for `SamplingTask.fed` if its last token is a placeholder.
    awaited: int = 0
    fed: int | None = None
    failed: bool = False
    # A cache for `_table`: the list of blocks, and the part of it that has been copied into an array.
    table: tuple[list[int], array[int]] | None = None

    def renew(self) -> None:
        """Keep all the tokens so far, and give credit for one more under the last grant's first constraint."""
        self.settled = len(self.tokens)
        self.constraints, self.credit, self.paused = self.constraints[:1], 1, False

    def chunk(self, count: int, as_array: bool) -> Chunk:
        """The back end's input for the next `count` uncomputed tokens, after any that a hybrid must run again."""
        start, end = self.computed - self.replayed, self.computed + count
        wanted = max(0, end - max(self.first_wanted, self.computed))
        blocks = self._table() if as_array else self.blocks
        return Chunk(self.tokens[start:end], start, blocks, wanted, self.state, self.saves)

    def _table(self) -> array[int]:
        """The block table as an array, which is fast to copy. The scheduler only appends to or replaces the list."""
        if self.table is None or self.table[0] is not self.blocks:
            self.table = self.blocks, array("i")
        table = self.table[1]
        if len(table) < len(self.blocks):
            table.extend(self.blocks[len(table) :])
        return table

    def task(self, chunk: Chunk) -> SamplingTask:
        """The sampler's work on `chunk`'s logits. It samples only if the chunk reaches the request's last token."""
        end, tokens = chunk.start + len(chunk.tokens), self.tokens
        following = (
            () if self.scored_from is None else tokens[end - chunk.wanted + 1 : min(end + 1, self.prompt_length)]
        )
        due, fed = (self.constraints[: self.credit], self.fed) if end == len(tokens) else ((), None)
        settings = self.prompt_length, self.sampling, self.scoring
        return SamplingTask(chunk.wanted, following, tokens, self.credit - 1, due, *settings, self.tally, fed)

    def accept(self, drafted: int, result: SamplingResult) -> Sampled:
        """Replace the draft or the placeholder with the sampled tokens, and return the request's output."""
        if self.fed is None:
            self.tally.take_back(position := len(self.tokens) - drafted)
            self.tokens[position:] = result.tokens
            self.computed = min(self.computed, len(self.tokens) - 1)
        else:
            self.tokens[-1], self.fed = result.tokens[0], None
        self.awaited -= 1
        prompt_scores, self.prompt_scores = tuple(self.prompt_scores), []
        return Sampled(
            self.id,
            tuple(result.tokens),
            tuple(result.overruled),
            tuple(result.scores),
            prompt_scores,
            self.cached or 0,
        )
