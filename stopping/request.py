"""The inputs of a `Generation`: facts about the model, and the request's rules. Names follow the gRPC API."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple

from stopping.errors import excerpt, invalid
from stopping.formats import CompiledFormat, Format, FormatVocabulary, compile_format
from stopping.pretrained import read_context, read_end_tokens, read_tool_syntax, read_vocabulary
from stopping.regex import Patterns, compile_patterns
from stopping.text.vocabulary import Vocabulary
from stopping.tools import CompiledTool, Tools, compile_tools
from stopping.values import check_count, check_switch, check_texts


@dataclass(frozen=True)
class Model:
    """What the rules need to know about a model. Build one for each model: generations share its caches.

    `context` is the most tokens that a prompt and its output may have together.
    """

    vocabulary: Vocabulary
    end_tokens: frozenset[int]
    context: int
    _: KW_ONLY
    # The most tokens that any one generation may have. None leaves that to the context.
    cap: int | None = None
    # The name of the model's tool call syntax, used when `Tools.syntax` is empty.
    tool_syntax: str = ""

    @classmethod
    def from_transformers(cls, tokenizer: Any, config: Any, generation_config: Any) -> Model:
        """Build a `Model` from transformers' objects. `generation_config` may be None.

        End tokens come from both configs, the tokenizer and its chat template. Raises `InvalidRequest` if the tokenizer
        is not a fast one, or the config gives no context length.
        """
        vocabulary = read_vocabulary(tokenizer, config)
        end_tokens = read_end_tokens(vocabulary, tokenizer, config, generation_config)
        return cls(vocabulary, end_tokens, read_context(config), tool_syntax=read_tool_syntax(tokenizer))

    @cached_property
    def format_vocabulary(self) -> FormatVocabulary:
        return FormatVocabulary(self.vocabulary)


@dataclass(frozen=True, slots=True, kw_only=True)
class Repetition:
    """End the output when its last tokens are one block of at most `max_period` tokens, `repeats` times over."""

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
    """The markers around a reasoning trace, and the limits on the trace."""

    open: str
    close: str
    max_tokens: int | None = None
    # The trace is closed in time to leave this many tokens for the answer.
    answer_reserve: int = 0
    # Whether the prompt ends in the middle of a trace.
    already_open: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """One request's options for how its output ends. docs/stopping.md gives the meaning of each.

    Lists are accepted for the tuples. Most values are checked only when a `Generation` is built.
    """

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
    land_on_time: bool = False
    tools: Tools | None = None

    def __post_init__(self) -> None:
        _make_tuples(self, "stopping", "stop_strings", "stop_token_ids", "stop_patterns")
        if not isinstance(self.format, Format | None):
            raise invalid("format", f' is a {type(self.format).__name__}: give a Format("json_schema", text)')
        if not isinstance(self.tools, Tools | None):
            raise invalid("tools", f" is a {type(self.tools).__name__}: give Tools(definitions=[Tool(...)])")


@dataclass(frozen=True, slots=True, kw_only=True)
class Steer:
    """A change to a running generation: a new budget, more stop strings, or a request to end at a clean point."""

    max_tokens: int | None = None
    add_stop_strings: tuple[str, ...] = ()
    wrap_up: bool = False

    def __post_init__(self) -> None:
        _make_tuples(self, "steer", "add_stop_strings")
        check_texts("steer.add_stop_strings", self.add_stop_strings)
        check_switch("steer.wrap_up", self.wrap_up)
        if self.max_tokens is not None:
            check_count("steer.max_tokens", self.max_tokens)


def _make_tuples(record: Rules | Steer, part: str, *fields: str) -> None:
    """Convert lists to tuples. A lone string is refused, since each of its characters would become a stop."""
    for field in fields:
        if isinstance(value := getattr(record, field), str):
            raise invalid(f"{part}.{field}", f" is the string {excerpt(value)}: put it in a list")
        if not isinstance(value, Iterable):
            raise invalid(f"{part}.{field}", f" is {value!r}: give a list")
        object.__setattr__(record, field, tuple(value))


class Compiled(NamedTuple):
    """The result of `compile_rules`, which any number of generations may share."""

    patterns: Patterns | None = None
    format: CompiledFormat | None = None
    # One for each of `Tools.definitions`, in order.
    tools: tuple[CompiledTool, ...] = ()


def compile_rules(stop_patterns: tuple[str, ...], format: Format | None, tools: Tools | None = None) -> Compiled:
    """Do the costly part of setting up a generation. Raises `InvalidRequest`.

    This needs no model and its result can be pickled, so the server runs it in another process.
    """
    patterns = compile_patterns(stop_patterns) if stop_patterns else None
    return Compiled(patterns, compile_format(format) if format else None, compile_tools(tools) if tools else ())
