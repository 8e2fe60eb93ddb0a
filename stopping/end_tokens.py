"""Which tokens end a generation. A checkpoint may name them in four places, and often names different ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from stopping.vocabulary import Vocabulary

# Renders (role, content) pairs with the chat template, and no generation prompt. None if the template refuses them.
Render = Callable[[Sequence[tuple[str, str]]], str | None]

_QUESTION, _ANSWER, _NEXT = "probe-question", "probe-answer", "probe-next"


def find_end_tokens(
    vocabulary: Vocabulary,
    config: Mapping[str, Any],
    generation_config: Mapping[str, Any],
    tokenizer_eos: int | None,
    render: Render | None,
) -> dict[int, tuple[str, ...]]:
    """Each end token, with the places that name it."""
    nested = text_config if isinstance(text_config := config.get("text_config"), Mapping) else {}
    places = {
        "config.json": [*_ids(config.get("eos_token_id")), *_ids(nested.get("eos_token_id"))],
        "generation_config.json": _ids(generation_config.get("eos_token_id")),
        "tokenizer": _ids(tokenizer_eos),
        "chat template": _ids(_turn_closer(vocabulary, render) if render else None),
    }
    tokens = sorted({token for named in places.values() for token in named if 0 <= token < len(vocabulary)})
    return {token: tuple(place for place, named in places.items() if token in named) for token in tokens}


def _ids(value: object) -> list[int]:
    values: Iterable[object] = value if isinstance(value, list) else [value]
    return [item for item in values if isinstance(item, int) and not isinstance(item, bool)]


def _turn_closer(vocabulary: Vocabulary, render: Render) -> int | None:
    """The special token that comes straight after an assistant's words, white space aside."""
    turns = [("user", _QUESTION), ("assistant", _ANSWER), ("user", _NEXT)]
    spelling = vocabulary.special_spelling
    before, _, after = (render(turns) or "").partition(_ANSWER)
    between = after.partition(_NEXT)[0].lstrip()
    last = (render(turns[:2]) or "").partition(_ANSWER)[2].strip()
    # Some templates always end by opening the assistant's next turn, which closes nothing.
    reopens = last == before.partition(_QUESTION)[2].strip() and not between.startswith(last)
    if (found := spelling.match(last)) and not reopens:
        return vocabulary.special_by_spelling[found[0]]
    # Some templates leave the last turn open. What follows an earlier one closes it, unless it opens the user's.
    if (found := spelling.match(between)) and not before.partition(_QUESTION)[0].endswith(between):
        return vocabulary.special_by_spelling[found[0]]
    return None
