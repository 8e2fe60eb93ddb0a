"""Rows through `model.generate`: a logits processor applies their constraints, and a stopping criterion feeds them.

A rule may refuse a token after it has been drawn. The criterion is handed the very tensor from which the next step
reads, so it writes the rule's token there. The processor checks that this held.

A format may instead have the model choose again. `generate` cannot repeat a step, so it is stopped and called anew.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from stopping.adapter.row import Row
from stopping.errors import InvalidRequest
from stopping.events import Reason
from stopping.request import Model


class GenerateDriver:
    def __init__(self, model: Any, facts: Model, rows: Sequence[Row], options: Mapping[str, Any]) -> None:
        self._model, self._facts, self._rows, self._options = model, facts, rows, dict(options)
        self._processors = list(self._options.pop("logits_processor", None) or ())
        self._criteria = list(self._options.pop("stopping_criteria", None) or ())

    def run(self, like: Any) -> None:
        """Bring every row to its `Finish`. `like` is a tensor of token ids on the model's device."""
        # A row that has ended is still fed to the model, and would run past its last position. So a call goes no
        # further than its longest row's context, and rows that have more room go on in another.
        while live := [row for row in self._rows if not row.finish]:
            read = [row.tokens[-1:] if row.finish else row.tokens for row in self._rows]
            width = max(map(len, read))
            steps = min(max(row.generation.left for row in live), self._facts.context - width)
            output = self._model.generate(
                input_ids=like.new_tensor([tokens[:1] * (width - len(tokens)) + tokens for tokens in read]),
                attention_mask=like.new_tensor([[0] * (width - len(tokens)) + [1] * len(tokens) for tokens in read]),
                logits_processor=[*self._processors, _Constrain(self._rows, len(self._facts.vocabulary))],
                stopping_criteria=[self._feed],
                **self._options | {"max_new_tokens": steps, "return_dict_in_generate": False},
            )
            if output.shape[1] < width + steps and not (self._must_restart() or all(row.finish for row in live)):
                raise RuntimeError(f"{type(self._model).__name__}.generate stopped for a reason of its own")

    def _feed(self, input_ids: Any, scores: Any, **more: Any) -> Any:
        for row, choice in zip(self._rows, input_ids[:, -1].tolist(), strict=True):
            if not row.finish:
                row.take(choice)
        self._write_kept(input_ids)
        # After the rules, so that an answer which has just ended whole is not called cut.
        for criterion in self._criteria:
            reason = Reason.TIME if hasattr(criterion, "max_time") else Reason.CANCELLED
            # Some criteria give one bool for the whole batch.
            ends = input_ids.new_zeros(len(self._rows)).bool() | criterion(input_ids, scores, **more)
            for row, ended in zip(self._rows, ends.tolist(), strict=True):
                # A row that chooses again has no token of its own in this step, so only the time can end it.
                if ended and (reason is Reason.TIME or not row.chooses_again):
                    row.end(reason)
            # A row that lands on time has gained the tokens that close it.
            self._write_kept(input_ids)
        restart = self._must_restart()
        return input_ids.new_tensor([restart or row.finish is not None for row in self._rows]).bool()

    def _must_restart(self) -> bool:
        return any(row.chooses_again and not row.finish for row in self._rows)

    def _write_kept(self, input_ids: Any) -> None:
        input_ids[:, -1] = input_ids.new_tensor([row.tokens[-1] for row in self._rows])


class _Constrain:
    """A class, because transformers reads a processor's parameters from its `__call__`."""

    def __init__(self, rows: Sequence[Row], size: int) -> None:
        self._rows, self._size = rows, size

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if scores.shape[1] != self._size:
            raise InvalidRequest(
                f"the model has {scores.shape[1]} logits but the vocabulary has {self._size} tokens: "
                "make the adapter after resizing the embeddings"
            )
        if input_ids[:, -1].tolist() != [row.tokens[-1] for row in self._rows]:
            raise RuntimeError("generate did not read the tokens that the rules kept")
        for row, row_scores in zip(self._rows, scores, strict=True):
            row.constrain(row_scores)
        return scores
