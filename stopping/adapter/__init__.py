"""Run transformers' `generate` under the stopping rules.

`options` checks `generate`'s keywords, `row` holds one generation of the batch, and `driver` calls the model. They use
only methods of the caller's model and tensors, so importing them does not import torch.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from stopping.adapter.driver import GenerateDriver
from stopping.adapter.options import read_options
from stopping.adapter.row import Row
from stopping.errors import InvalidRequest
from stopping.events import Progress, Snapshot
from stopping.generation import Generation
from stopping.pretrained import render_chat
from stopping.request import Model, Reasoning, Rules, compile_rules
from stopping.segments.probes import probe_markers


class TransformersAdapter:
    """Generates with a decoder-only transformers model, under the server's stopping rules.

    Building one reads the whole vocabulary, so keep one for each model. `tokenizer` is the model's own tokenizer, or a
    `Model` that gives its vocabulary, end tokens and context. Raises `InvalidRequest` for a model or tokenizer that is
    not supported.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        name = type(model).__name__
        if not hasattr(model, "generate"):
            raise InvalidRequest(f"model is a {name}, which cannot generate: load it with AutoModelForCausalLM")
        if getattr(model.config, "is_encoder_decoder", False):
            raise InvalidRequest(f"model is a {name}, an encoder-decoder: only decoder-only models are supported")
        self._model = model
        self._facts = (
            tokenizer
            if isinstance(tokenizer, Model)
            else Model.from_transformers(tokenizer, model.config, model.generation_config)
        )
        markers = probe_markers(partial(render_chat, tokenizer)) if getattr(tokenizer, "chat_template", None) else None
        self._reasoning = markers and Reasoning(open=markers[0], close=markers[1])

    def generate(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        rules: Rules | Sequence[Rules],
        on_progress: Callable[[int, Progress], object] | None = None,
        resume: Sequence[Snapshot | None] | None = None,
        **options: Any,
    ) -> list[Progress]:
        """Generate every row to its end, and return each row's whole output with its `Finish`.

        `rules` is one `Rules` for all rows, or one for each. `on_progress` is called with a row's index and each new
        `Progress`, and an exception from it abandons the call. `resume` has `None` or a `Finish.snapshot` for each row.
        `options` go to the model's `generate`.

        Raises `InvalidRequest` for invalid rules or options, before the model runs.
        """
        options = read_options(options, self._model.generation_config)
        prompts = _read_prompts(input_ids, attention_mask)
        rules = [rules] * len(prompts) if isinstance(rules, Rules) else rules
        resume = [None] * len(prompts) if resume is None else resume
        for name, values in (("rules", rules), ("resume", resume)):
            if not isinstance(values, Sequence) or len(values) != len(prompts):
                raise InvalidRequest(f"{name} must be a list with an item for each of the {len(prompts)} rows")
        rows, compiled, tell = [], cache(compile_rules), on_progress or (lambda *_: None)
        for index, (prompt, own, snapshot) in enumerate(zip(prompts, rules, resume, strict=True)):
            own = replace(own, reasoning=own.reasoning or self._reasoning)
            try:
                shared = compiled(own.stop_patterns, own.format)
                generation = Generation(self._facts, own, prompt, resume=snapshot, compiled=shared)
            except InvalidRequest as error:
                raise InvalidRequest(f"row {index}: {error}" if len(prompts) > 1 else str(error)) from None
            rows.append(Row(generation, [*prompt, *(snapshot.tokens if snapshot else ())], partial(tell, index)))
        for warning in dict.fromkeys(warning for row in rows for warning in row.generation.warnings):
            warnings.warn(warning, stacklevel=2)
        has_time = any(hasattr(criterion, "max_time") for criterion in options.get("stopping_criteria") or ())
        if not has_time and any(row.generation.lands_on_time for row in rows):
            way_out = "pass stopping_criteria=[MaxTimeCriteria(seconds)]"
            warnings.warn(f"stopping.land_on_time has no time to keep: {way_out}", stacklevel=2)
        for row in rows:
            row.start()
        GenerateDriver(self._model, self._facts, rows, options).run(input_ids)
        return [row.joined() for row in rows]


def _read_prompts(input_ids: Any, attention_mask: Any) -> list[list[int]]:
    """Each row's tokens without padding, which must not count against the context."""
    if isinstance(input_ids, Mapping):
        raise InvalidRequest("input_ids is all that the tokenizer returned: pass that with ** before it")
    if not hasattr(input_ids, "new_tensor") or input_ids.ndim != 2 or input_ids.is_floating_point():
        raise InvalidRequest('input_ids must be a tensor with a row of token ids a prompt: use return_tensors="pt"')
    if attention_mask is None:
        if len(input_ids) > 1:
            raise InvalidRequest("attention_mask is missing, so a batch's padding cannot be told from its prompts")
        return list(input_ids.tolist())
    if getattr(attention_mask, "shape", None) != input_ids.shape:
        raise InvalidRequest(f"attention_mask must be a tensor of input_ids' shape, {tuple(input_ids.shape)}")
    return [tokens[kept != 0].tolist() for tokens, kept in zip(input_ids, attention_mask, strict=True)]
