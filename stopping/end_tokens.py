"""Find a model's end tokens. A checkpoint may name them in four places, which often disagree, so all four count."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from stopping.text.vocabulary import Vocabulary

# Renders (role, content) pairs with the chat template, and no generation prompt. None if the template refuses them.
Render = Callable[[Sequence[tuple[str, str]]], str | None]

CONFIG, GENERATION, TOKENIZER, TEMPLATE = "config.json", "generation_config.json", "tokenizer", "chat template"
_QUESTION, _ANSWER, _NEXT = "probe-question", "probe-answer", "probe-next"


class Seams(NamedTuple):
    """The text that a chat template writes around the contents of a question, its answer and the next question."""

    before_question: str
    before_answer: str
    before_next: str
    # After an answer that is the last message.
    after_last: str


def find_end_tokens(
    vocabulary: Vocabulary,
    config: Mapping[str, Any],
    generation_config: Mapping[str, Any],
    tokenizer_eos: int | None,
    render: Render | None,
) -> dict[int, tuple[str, ...]]:
    """Each end token, with the places that name it."""
    places = configured_end_tokens(config, generation_config) | {
        TOKENIZER: _ids(tokenizer_eos),
        TEMPLATE: _ids(_turn_closer(vocabulary, find_seams(render)) if render else None),
    }
    tokens = sorted({token for named in places.values() for token in named if 0 <= token < len(vocabulary)})
    return {token: tuple(place for place, named in places.items() if token in named) for token in tokens}


def configured_end_tokens(config: Mapping[str, Any], generation_config: Mapping[str, Any]) -> dict[str, list[int]]:
    """The token ids that each of the two configs names, including any that are outside the vocabulary."""
    nested = text_config if isinstance(text_config := config.get("text_config"), Mapping) else {}
    both = _ids(config.get("eos_token_id")) + _ids(nested.get("eos_token_id"))
    return {CONFIG: list(dict.fromkeys(both)), GENERATION: _ids(generation_config.get("eos_token_id"))}


def find_seams(render: Render) -> Seams:
    turns = [("user", _QUESTION), ("assistant", _ANSWER), ("user", _NEXT)]
    before, _, after = (render(turns) or "").partition(_ANSWER)
    before_question, _, before_answer = before.partition(_QUESTION)
    after_last = (render(turns[:2]) or "").partition(_ANSWER)[2]
    return Seams(before_question, before_answer, after.partition(_NEXT)[0], after_last)


def _ids(value: object) -> list[int]:
    values: Iterable[object] = value if isinstance(value, list | tuple) else [value]
    return [item for item in values if isinstance(item, int) and not isinstance(item, bool)]


def _turn_closer(vocabulary: Vocabulary, seams: Seams) -> int | None:
    """The special token that the template writes right after an assistant's content, ignoring white space."""
    spelling, between, last = vocabulary.special_spelling, seams.before_next.lstrip(), seams.after_last.strip()
    # Some templates always end by opening the next assistant turn. That token is not an end token.
    reopens = last == seams.before_answer.strip() and not between.startswith(last)
    if (found := spelling.match(last)) and not reopens:
        return vocabulary.special_by_spelling[found[0]]
    # Some templates leave the last turn open. Then use the token after an earlier assistant turn, unless that token
    # opens the user's turn.
    if (found := spelling.match(between)) and not seams.before_question.endswith(between):
        return vocabulary.special_by_spelling[found[0]]
    return None
