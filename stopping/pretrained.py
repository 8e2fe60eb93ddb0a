"""Read a model's vocabulary, end tokens, context and tool syntax from transformers' objects, without importing it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from stopping.end_tokens import find_end_tokens
from stopping.errors import InvalidRequest
from stopping.text.vocabulary import Vocabulary
from stopping.tools.probes import probe_calls


def read_vocabulary(tokenizer: Any, config: Any) -> Vocabulary:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InvalidRequest(
            f"tokenizer is a {type(tokenizer).__name__}, which has no backend_tokenizer: "
            "give the fast tokenizer that AutoTokenizer loads"
        )
    return Vocabulary.from_tokenizer(tokenizer.backend_tokenizer, config.get_text_config().vocab_size)


def read_end_tokens(vocabulary: Vocabulary, tokenizer: Any, config: Any, generation_config: Any) -> frozenset[int]:
    render = partial(_render, tokenizer) if tokenizer.chat_template else None
    generation = {} if generation_config is None else generation_config.to_dict()
    return frozenset(find_end_tokens(vocabulary, config.to_dict(), generation, tokenizer.eos_token_id, render))


def read_tool_syntax(tokenizer: Any) -> str:
    """The name of the syntax in which the chat template writes a call. Empty if there is no template, or none fits."""
    return probe_calls(partial(render_chat, tokenizer)).syntax if tokenizer.chat_template else ""


def read_context(config: Any) -> int:
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(context, int) or context < 1:
        raise InvalidRequest("the model's config does not give its context: set config.max_position_embeddings")
    return context


def render_chat(tokenizer: Any, messages: list[dict[str, Any]], **options: Any) -> str | None:
    """Render messages with the chat template. None if there is no template, or it raises an error."""
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
    except Exception:  # A template is a program, and may raise anything.
        return None


def _render(tokenizer: Any, turns: Sequence[tuple[str, str]]) -> str | None:
    return render_chat(tokenizer, [{"role": role, "content": content} for role, content in turns])
