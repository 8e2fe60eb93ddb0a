"""The pre-tokenizer for each name in `tokenizer.ggml.pre`. A GGUF file gives only the name, and not the patterns.

Each row follows the model's own tokenizer.json, which it was trained with. llama.cpp differs in places: for example, it
does not apply NFC for Qwen.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

PRE = "tokenizer.ggml.pre"


class PreTokenizer(NamedTuple):
    # Each cuts the words that the one before it left, at both ends of every match.
    patterns: tuple[str, ...]
    # A word that is a token is taken whole, whatever the merges would make of it.
    whole_words: bool = False
    # Unicode's NFC.
    composes: bool = False
    # The default, if tokenizer.ggml.add_bos_token is missing.
    adds_bos: bool = False


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_CJK = r"[\x{4e00}-\x{9fa5}\x{800}-\x{4e00}\x{ac00}-\x{d7ff}]+"


def _like_gpt4(number: str, symbols: str = r" ?[^\s\p{L}\p{N}]+[\r\n]*", letter: str = r"\p{L}") -> str:
    return "|".join((_CONTRACTION, f"{_LEAD}{letter}+", number, symbols, _SPACES))


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return "|".join((*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


_ROWS = {
    "gpt-2 phi-2 gigachat mellum a.x-4.0 trillion granite-docling exaone4": PreTokenizer((_GPT2,)),
    "mpt olmo": PreTokenizer((_GPT2,), composes=True),
    "smollm starcoder refact codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0": PreTokenizer(
        (_like_gpt4(_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe": PreTokenizer((_like_gpt4(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_like_gpt4(_DIGIT),), composes=True),
    "megrez stablelm2 kormo f2llmv2": PreTokenizer((_like_gpt4(_DIGIT),)),
    "qwen35": PreTokenizer((_like_gpt4(_DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", r"[\p{L}\p{M}]"),), composes=True),
    "seed-coder": PreTokenizer((_like_gpt4(_DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+"),)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _like_gpt4(r"\p{N}+")), whole_words=True),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2": PreTokenizer((_by_case(_THREE_DIGITS, _CONTRACTION + "?"),)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "poro-chat bloom gpt3-finnish": PreTokenizer((r" ?[^(\s|.,!?…。，、।۔،)]+",)),
    "viking": PreTokenizer((r" ?[^(\s|.,!?…。，、।۔،)]+", _DIGIT)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            # The model lists the letters that have a case, and leaves some scripts out.
            r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}"
            r"\x{a790}-\x{ab68}\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]+",
            r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
            r"\s+$",
            _DEEPSEEK_CJK,
            _DIGIT,
        )
    ),
    "deepseek-v3 joyai-llm": PreTokenizer(
        (
            _THREE_DIGITS,
            r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        )
    ),
}
PRE_TOKENIZERS = {name: row for names, row in _ROWS.items() for name in names.split()}

# A token that only one family has at that id.
_LANDMARKS = (
    (128000, "<|begin_of_text|>", "llama-bpe"),
    (151643, "<|endoftext|>", "qwen2"),
    (100000, "<｜begin▁of▁sentence｜>", "deepseek-llm"),
    (32013, "<｜begin▁of▁sentence｜>", "deepseek-coder"),
)


def likeliest_name(spellings: Sequence[str]) -> str:
    """Guess the pre-tokenizer from the vocabulary, for a file that is older than `tokenizer.ggml.pre`."""
    return next((name for at, spelling, name in _LANDMARKS if spelling in spellings[at : at + 1]), "gpt-2")
