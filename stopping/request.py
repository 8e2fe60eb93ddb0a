"""What a generation is given: facts about the model, and the caller's rules. Names follow the gRPC API."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from stopping.formats import CompiledFormat, Format, FormatVocabulary, compile_format
from stopping.patterns import Patterns, compile_patterns
from stopping.vocabulary import Vocabulary


@dataclass(frozen=True)
class Model:
    vocabulary: Vocabulary
    end_tokens: frozenset[int]
    context: int
    # The most tokens that any one generation may have. None leaves that to the context.
    cap: int | None = None

    @cached_property
    def format_vocabulary(self) -> FormatVocabulary:
        return FormatVocabulary(self.vocabulary)


@dataclass(frozen=True, slots=True, kw_only=True)
class Repetition:
    max_period: int
    repeats: int


@dataclass(frozen=True, slots=True, kw_only=True)
class EosRamp:
    """A bias on the end tokens that is 0 up to `start_tokens`, reaches `bias` at `target_tokens`, and keeps rising."""

    target_tokens: int
    bias: float
    start_tokens: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Reasoning:
    open: str
    close: str
    max_tokens: int | None = None
    answer_reserve: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    max_tokens: int | None = None
    min_tokens: int = 0
    stop_strings: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    stop_patterns: tuple[str, ...] = ()
    include_stop: bool = False
    ignore_eos: bool = False
    land_within: int = 0
    repetition: Repetition | None = None
    eos_bias: float = 0.0
    eos_ramp: EosRamp | None = None
    reasoning: Reasoning | None = None
    format: Format | None = None
    resumable: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Steer:
    max_tokens: int | None = None
    add_stop_strings: tuple[str, ...] = ()
    wrap_up: bool = False


class Compiled(NamedTuple):
    patterns: Patterns | None = None
    format: CompiledFormat | None = None


def compile_rules(stop_patterns: tuple[str, ...], format: Format | None) -> Compiled:
    """The costly part of setting up a generation. It needs no model and can be pickled, so it can run elsewhere."""
    patterns = compile_patterns(stop_patterns) if stop_patterns else None
    return Compiled(patterns, compile_format(format) if format else None)
