"""An upper estimate of the memory that a request's stops, format and tools hold, made before they are built.

This has nothing to do with the model's weights. `python -m bench.rules` prints measurements beside these estimates.
"""

from __future__ import annotations

from stopping import Rules
from stopping.checks import MAX_PERIOD
from stopping.formats.originals import LARGE_GRAMMAR, is_large
from stopping.regex.scanner import cache_words
from stopping.request import Compiled
from stopping.text.automaton import automaton_bytes

# A generation with its segments, before its first token.
_GENERATION = 16 << 10
_STOP_TOKEN, _STOP_TOKEN_A_CHOICE = 200, 24
_PERIOD = 128
# For stop patterns: a word of the scanner's cache, and a range of characters that the patterns treat alike.
_CACHE_WORD, _BAND = 12, 256
# llguidance's tables after the first masks: a fixed part, a part for each character of the grammar, and a part for each
# byte of closing text that it has verified.
_MATCHER, _GRAMMAR_CHARACTER, _CLOSING_BYTE = 384 << 10, 100, 700
# The same for a copy of a large grammar's matcher, and what the copies add to the lexer that they share.
_COPY, _GRAMMAR_CHARACTER_A_COPY, _CLOSING_BYTE_A_COPY = 128 << 10, 4, 32
_SHARED_LEXER = 2 << 20
# The masks that a choice with tools keeps, a tool's place in their reader, and that reader's own cache.
_TOOL_MASKS, _TOOL, _READER = 128 << 10, 512, 512 << 10


def rule_bytes(rules: Rules, compiled: Compiled) -> tuple[int, int]:
    """The bytes that a request's choices share, and the bytes that each holds. Output is not counted."""
    shared, each = _STOP_TOKEN * len(rules.stop_token_ids), _GENERATION
    each += _STOP_TOKEN_A_CHOICE * len(rules.stop_token_ids)
    if strings := rules.stop_strings:
        shared += automaton_bytes(len(strings), sum(map(len, strings)))
    if rules.repetition:
        each += _PERIOD * min(int(rules.repetition.max_period), MAX_PERIOD)
    if patterns := compiled.patterns:
        shared += _BAND * (len(patterns.cuts) + len(patterns.onward))
        each += _CACHE_WORD * cache_words(patterns)
    # Of each grammar: its characters, the bytes of its first closing, and whether the choices share it.
    grammars = []
    if format := compiled.format:
        shared += format.held_bytes + format.matcher_bytes
        grammars.append((len(format.lark), format.shortest, is_large(format)))
    if tools := compiled.tools:
        shared += _READER + sum(_TOOL + tool.held_bytes for tool in tools)
        each += _TOOL_MASKS
        # A choice writes one tool call at a time, and a tool call never lands, so it has no closing text.
        largest = max((len(tool.enforced.lark) for tool in tools if tool.enforced), default=0)
        grammars.append((largest, 0, largest > LARGE_GRAMMAR))
    for characters, closing, is_shared in grammars:
        built = _MATCHER + _GRAMMAR_CHARACTER * characters + _CLOSING_BYTE * closing
        copied = _COPY + _GRAMMAR_CHARACTER_A_COPY * characters + _CLOSING_BYTE_A_COPY * closing
        shared, each = (shared + built + _SHARED_LEXER, each + copied) if is_shared else (shared, each + built)
    return shared, each
