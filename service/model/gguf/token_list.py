"""Reads a GGUF file's tokens, and corrects their types.

Converters have often typed a token such as `<|im_end|>` as ordinary text. It would then be split up in a prompt, and be
shown in an answer instead of ending it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

from service.errors import CannotStart
from stopping.errors import excerpt

T = TypeVar("T")

TOKENS, TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
# The converter drops the generation config's list of end tokens, so these are known by their spelling.
END_SPELLINGS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|end_of_turn|>",
    "<|EOT|>",
    "<｜end▁of▁sentence｜>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "</s>",
    "<eos>",
    "<EOT>",
    "▁<EOT>",
    "[EOS]",
    "[EOT]",
)
_MARKER = re.compile(r"<[^\s<>]+>|\[/?[A-Z_]+\]")
_BETWEEN_BARS = re.compile(r"<[|｜].+[|｜]>")
_PADDING = re.compile(r"\[PAD\d+\]")
_KIND_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


SPECIAL = frozenset({TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED})


def optional(metadata: Mapping[str, Any], key: str, kind: type[T]) -> T | None:
    value: T | None = metadata.get(key)
    if value is not None and type(value) not in _accepted(kind):
        shown = "a list" if isinstance(value, list) else excerpt(value) if isinstance(value, str) else value
        raise CannotStart(f"{key} is {shown}, and must be {_KIND_NAMES[kind]}: convert the model again")
    return value


def optional_list(metadata: Mapping[str, Any], key: str, kind: type[T], length: int | None = None) -> list[T] | None:
    if (values := metadata.get(key)) is None:
        return None
    if not isinstance(values, list) or not _accepted(kind).issuperset(map(type, values)):
        raise CannotStart(f"{key} must be a list in which each item is {_KIND_NAMES[kind]}: convert the model again")
    if length is not None and len(values) < length:
        raise CannotStart(f"{key} has {len(values)} items for {length} tokens: convert the model again")
    return values[:length]


def _accepted(kind: type) -> set[type]:
    return {int, float} if kind is float else {kind}


@dataclass
class TokenList:
    spellings: list[str]
    types: list[int]
    # Tokens that the file types as text, and that we treat as control tokens.
    retyped: list[int]
    # The special tokens that have one of `END_SPELLINGS`.
    ends: list[int]

    def of_types(self, types: Collection[int]) -> list[str]:
        return [spelling for spelling, kind in zip(self.spellings, self.types, strict=True) if kind in types]


def read_spellings(metadata: Mapping[str, Any]) -> list[str]:
    if not (spellings := optional_list(metadata, TOKENS, str)):
        raise CannotStart(f"{TOKENS} is missing or empty: convert the model again, with its tokenizer")
    return spellings


def read_token_list(
    metadata: Mapping[str, Any], named: Collection[int], closer: str, template: str, is_merged: Callable[[str], bool]
) -> TokenList:
    """`named` are the tokens that have a key of their own, and `closer` is what the template writes after an answer.

    `is_merged` says whether BPE merges can produce a token from plain text.
    """
    spellings = read_spellings(metadata)
    types = optional_list(metadata, TYPES, int, len(spellings)) or [TokenType.NORMAL] * len(spellings)
    if unknown := set(types).difference(TokenType):
        raise CannotStart(f"{TYPES} has the type {min(unknown)}, and the types are 1 to 6: convert the model again")
    tokens = TokenList(spellings, types, [], [])
    _drop_padding(tokens, named)
    written = set(_MARKER.findall(template))
    suspects = {*written, *END_SPELLINGS}
    for token, spelling in enumerate(spellings):
        if token in named or spelling in suspects:
            _correct_type(tokens, token, token in named or spelling == closer, spelling in written, is_merged)
            if types[token] == TokenType.CONTROL and spelling in END_SPELLINGS:
                tokens.ends.append(token)
    _make_distinct(tokens, named)
    return tokens


def _drop_padding(tokens: TokenList, named: Collection[int]) -> None:
    """Drop the dummy tokens that the converter adds for spare rows of the embedding matrix."""
    spellings, types = tokens.spellings, tokens.types
    while len(types) > 1 and len(types) - 1 not in named:
        if types[-1] != TokenType.UNUSED and not _PADDING.fullmatch(spellings[-1]):
            break
        del spellings[-1], types[-1]


def _correct_type(tokens: TokenList, token: int, named: bool, written: bool, is_merged: Callable[[str], bool]) -> None:
    spelling, kind = tokens.spellings[token], tokens.types[token]
    if kind not in (TokenType.NORMAL, TokenType.USER_DEFINED) or not _MARKER.fullmatch(spelling.removeprefix("▁")):
        return
    # Qwen has `</s>` as a piece of HTML.
    if kind == TokenType.NORMAL and is_merged(spelling):
        return
    if named or _BETWEEN_BARS.fullmatch(spelling) or (written and spelling in END_SPELLINGS):
        tokens.types[token] = TokenType.CONTROL
        tokens.retyped.append(token)
    elif written:
        # Such as `<think>`, which is one token and is shown.
        tokens.types[token] = TokenType.USER_DEFINED


def _make_distinct(tokens: TokenList, named: Collection[int]) -> None:
    """Rename duplicate and empty special tokens, since a tokenizer has one id for each spelling.

    Users never see them.
    """
    spellings, types = tokens.spellings, tokens.types
    if len(distinct := set(spellings)) == len(spellings) and "" not in distinct:
        return
    owners: dict[str, int] = {}
    for token in sorted(range(len(spellings)), key=lambda token: (types[token] in SPECIAL, token not in named)):
        spelling = spellings[token]
        if spelling and owners.setdefault(spelling, token) == token:
            continue
        if spelling and types[token] not in SPECIAL:
            raise CannotStart(
                f"{TOKENS} has {excerpt(spelling)} as both {owners[spelling]} and {token}: convert the model again"
            )
        spellings[token], types[token] = f"[TOKEN{token}]", TokenType.UNUSED
