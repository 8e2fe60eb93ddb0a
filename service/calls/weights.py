"""The memory that a request's rules hold while it runs, estimated from above before any of it is built.

`python -m bench.rules` measures the same, and says if an estimate is too low.
"""

from __future__ import annotations

from stopping import Rules
from stopping.checks import MAX_PERIOD
from stopping.regex.scanner import cache_words
from stopping.request import Compiled
from stopping.text.automaton import automaton_bytes

# A generation with its segments, before its first token.
_GENERATION = 16 << 10
_STOP_TOKEN, _STOP_TOKEN_A_CHOICE = 200, 24
_PERIOD = 128
# A word of a pattern scanner's cache, and a band of the patterns' characters.
_CACHE_WORD, _BAND = 12, 256
# llguidance's tables for any grammar, and for each of its characters. Choices share those of a large one.
_MATCHER, _GRAMMAR_CHARACTER = 640 << 10, 100
_GRAMMAR_CHARACTER_A_CHOICE = 4
# For each byte of the shortest document: its spelling in tokens, and the plans for what is left of it.
_CLOSING_BYTE, _CLOSING_BYTE_A_CHOICE = 700, 140
# The masks that a choice with tools keeps, and a tool's place in their reader.
_TOOL_MASKS, _TOOL = 192 << 10, 512


def rule_bytes(rules: Rules, compiled: Compiled) -> tuple[int, int]:
    """The bytes that all of a request's choices hold between them, and those that each holds. No output is counted."""
    shared, each = _STOP_TOKEN * len(rules.stop_token_ids), _GENERATION
    each += _STOP_TOKEN_A_CHOICE * len(rules.stop_token_ids)
    if strings := rules.stop_strings:
        shared += automaton_bytes(len(strings), sum(map(len, strings)))
    if rules.repetition:
        each += _PERIOD * min(int(rules.repetition.max_period), MAX_PERIOD)
    if patterns := compiled.patterns:
        shared += _BAND * (len(patterns.cuts) + len(patterns.onward))
        each += _CACHE_WORD * cache_words(patterns)
    grammars = []
    if format := compiled.format:
        shared += format.held_bytes
        grammars.append((len(format.lark), format.shortest))
    if tools := compiled.tools:
        shared += sum(_TOOL + tool.held_bytes for tool in tools)
        each += _TOOL_MASKS
        # A choice is in one call at a time, and a call has no plan.
        grammars.append((max((len(tool.enforced.lark) for tool in tools if tool.enforced), default=0), 0))
    for characters, closing in grammars:
        shared += _GRAMMAR_CHARACTER * characters + _CLOSING_BYTE * closing
        each += _MATCHER + _GRAMMAR_CHARACTER_A_CHOICE * characters + _CLOSING_BYTE_A_CHOICE * closing
    return shared, each
