"""The output so far: the state that every rule reads."""

from __future__ import annotations

from functools import lru_cache

from stopping.events import Reason
from stopping.request import Model, Rules
from stopping.text.transcript import Transcript


class Output:
    def __init__(self, model: Model, rules: Rules, prompt_length: int, earlier: int) -> None:
        # Every part's tokens. The first `earlier` came before this call resumed, and are not charged to its budget.
        self.tokens: list[int] = []
        self.earlier = earlier
        self.answer = Transcript()
        self.end_tokens = frozenset() if rules.ignore_eos else model.end_tokens
        stop_tokens = tuple(map(int, rules.stop_token_ids))
        self.final_tokens = _joined(self.end_tokens, stop_tokens)
        # No document or call holds one of these as text, even if it ends nothing.
        self.reserved_tokens = _joined(model.end_tokens, stop_tokens)
        self.min_tokens = rules.min_tokens
        # Tokens that go to the model in place of its own choice, the next one first.
        self.forced: list[int] = []
        # The format has just refused the model's choice and narrowed its mask, so the model must choose again.
        self.choose_again = False
        # While earlier parts are replayed, rules only catch up.
        self.replaying = False
        # No stop ends in the answer's first this-many pieces: they were said within `min_tokens`, though added later.
        self.unstoppable_pieces = 0
        self.wrapping_up = False
        # What the clock says, through `stopping.rules.on_time`: a trace must close now, and the output must.
        self.answer_is_due = self.out_of_time = False
        # The format refused a token for lack of room, first at `cut_pointer`.
        self.lost_choice = False
        self.cut_pointer: str | None = None
        self.overruled = 0
        self.room = model.context - prompt_length - earlier
        self._cap = model.context if model.cap is None else model.cap
        self.set_budget(rules.max_tokens)

    def set_budget(self, max_tokens: int | None) -> None:
        budget = self._cap if max_tokens is None else min(int(max_tokens), self._cap)
        self.token_limit = min(budget, self.room)
        self.limit_reason = Reason.MAX_TOKENS if budget <= self.room else Reason.CONTEXT
        self.last_token = self.earlier + self.token_limit

    @property
    def left(self) -> int:
        return self.last_token - len(self.tokens)

    @property
    def may_stop(self) -> bool:
        """Whether a stop that the latest token completes counts."""
        return len(self.tokens) > self.min_tokens and not self.replaying


@lru_cache(maxsize=8)
def _joined(end_tokens: frozenset[int], stop_tokens: tuple[int, ...]) -> frozenset[int]:
    """The choices of one request share the set, which may have thousands of tokens."""
    return end_tokens.union(stop_tokens)
