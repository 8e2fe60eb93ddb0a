"""The output so far: the state that every rule reads."""

from __future__ import annotations

from functools import lru_cache

from stopping.events import Reason
from stopping.request import Model, Rules
from stopping.text.transcript import Transcript


class Output:
    """One generation's tokens, answer text and limits, with the flags through which rules affect each other."""

    def __init__(self, model: Model, rules: Rules, prompt_length: int, earlier: int) -> None:
        # The tokens of all parts. The first `earlier` came before a resume, and do not count against this budget.
        self.tokens: list[int] = []
        self.earlier = earlier
        self.answer = Transcript()
        self.end_tokens = frozenset() if rules.ignore_eos else model.end_tokens
        stop_tokens = tuple(map(int, rules.stop_token_ids))
        # The end tokens and the stop tokens: all those that end the output.
        self.final_tokens = _joined(self.end_tokens, stop_tokens)
        # A document or tool call never uses these as text, even if `ignore_eos` means that they end nothing.
        self.reserved_tokens = _joined(model.end_tokens, stop_tokens)
        self.min_tokens = rules.min_tokens
        # Tokens to feed to the model in place of sampling, in order.
        self.forced: list[int] = []
        # Set when a rule has rejected the sampled token and narrowed the mask, so the model must sample again.
        self.choose_again = False
        # While a snapshot is replayed, rules update their state but do not end the output.
        self.replaying = False
        # No stop may end in this many leading pieces of the answer. They were generated within `min_tokens`, but were
        # held and added to the answer later.
        self.unstoppable_pieces = 0
        self.wrapping_up = False
        # Set by `stopping.rules.on_time`: the trace must close now, and the whole output must end now.
        self.answer_is_due = self.out_of_time = False
        # Whether a format has overridden the model in order to close the document, and where it first did.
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
    """Cached so that a request's choices share the set, which may have thousands of tokens."""
    return end_tokens.union(stop_tokens)
