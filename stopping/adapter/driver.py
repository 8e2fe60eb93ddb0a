"""Run a batch through `model.generate`, with the rules hooked in as a logits processor and a stopping criterion.

The processor applies each row's constraint, and the criterion passes each sampled token to its row. A rule may replace
that token. The criterion receives the same tensor that the next step reads, so it writes the replacement there, and the
processor checks that the write took effect.

A format may instead ask for another sample at the same position. `generate` cannot repeat a step, so it is stopped and
called again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from stopping.adapter.row import Row
from stopping.errors import InvalidRequest
from stopping.events import Reason
from stopping.request import Model


class GenerateDriver:
    """Calls `model.generate` as many times as it takes to finish all the rows."""

    def __init__(self, model: Any, facts: Model, rows: Sequence[Row], options: Mapping[str, Any]) -> None:
        self._model, self._facts, self._rows, self._options = model, facts, rows, dict(options)
        self._processors = list(self._options.pop("logits_processor", None) or ())
        self._criteria = list(self._options.pop("stopping_criteria", None) or ())

    def run(self, like: Any) -> None:
        """Bring every row to its `Finish`. `like` is a tensor of token ids on the model's device."""
        # `generate` keeps feeding rows that have ended, and could run them past the model's last position. So one call
        # stops when the longest row fills the context, and shorter rows continue in another call.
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
        # The caller's criteria run after the rules, so that an answer which has just ended normally is not reported as
        # truncated.
        for criterion in self._criteria:
            reason = Reason.TIME if hasattr(criterion, "max_time") else Reason.CANCELLED
            # Some criteria give one bool for the whole batch.
            ends = input_ids.new_zeros(len(self._rows)).bool() | criterion(input_ids, scores, **more)
            for row, ended in zip(self._rows, ends.tolist(), strict=True):
                # A row that must sample again has no token in this step for a criterion to judge, so only a time limit
                # can end it.
                if ended and (reason is Reason.TIME or not row.chooses_again):
                    row.end(reason)
            # Landing on time may have added closing tokens to a row.
            self._write_kept(input_ids)
        restart = self._must_restart()
        return input_ids.new_tensor([restart or row.finish is not None for row in self._rows]).bool()

    def _must_restart(self) -> bool:
        return any(row.chooses_again and not row.finish for row in self._rows)

    def _write_kept(self, input_ids: Any) -> None:
        input_ids[:, -1] = input_ids.new_tensor([row.tokens[-1] for row in self._rows])


class _Constrain:
    """The logits processor. It is a class because transformers inspects the signature of `__call__`."""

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
