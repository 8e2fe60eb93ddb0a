"""Finds the added tokens that a template uses to delimit turns, even if the tokenizer does not mark them special.

DeepSeek-R1's `<｜User｜>` is one, and a caller's text must never become it.

Other added tokens are ordinary text, and must still be found in a message: runs of white space, words, and the markers
around an old trace.
"""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping

from service.model.chat.habits import Habits
from service.model.chat.own_prompt import MARKERS
from service.model.chat.template import ChatTemplate
from stopping.segments.families import KNOWN_MARKERS
from stopping.tools.probes import ARGUMENTS, TOOL
from stopping.tools.syntaxes import SYNTAXES, write_calls

_WORDS = re.compile(r"[\w\s▁]*")
_IN_A_SENTENCE = re.compile(r"\w[,:]? \Z")
_MARKERS = {marker.strip() for pair in KNOWN_MARKERS for marker in pair}


def find_turn_tokens(habits: Habits, added: Mapping[str, int]) -> set[int]:
    """`added` has every added token by its spelling, special or not."""
    spelling = _spelling(added)
    found = {token for seams in habits.seams() for token in _between_turns(seams, spelling)}
    # A tool's result is a turn. A call is the assistant's own words.
    call, result = (Counter(spelling.findall(text)) for text in habits.around_tool_result())
    found.update(result - call)
    # A marker of several tokens may share some with every turn.
    in_markers = {token for marker in habits.markers or () for token in spelling.findall(marker)}
    found -= in_markers.difference(spelling.findall(habits.plain_history()))
    return {added[token] for token in found if not (is_ordinary(token) or _is_marker(token))}


def find_tool_tokens(template: ChatTemplate, added: Mapping[str, int]) -> set[int]:
    """The added tokens with which the template, our own prompt or any syntax lays out tools, calls and results."""
    spelling = _spelling(added)
    calls = [write_calls(syntax, [(TOOL.name, ARGUMENTS)] * 2) for syntax in SYNTAXES]
    found = {token for text in (template.tool_habits.sample(), *calls, *MARKERS) for token in spelling.findall(text)}
    found -= {token for marker in template.markers or () for token in spelling.findall(marker)}
    return {added[token] for token in found if not (is_ordinary(token) or _is_marker(token))}


def _spelling(added: Mapping[str, int]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)")


def is_ordinary(spelling: str) -> bool:
    """Whether a token's spelling is just words, or just punctuation, and so can occur in normal text."""
    return bool(_WORDS.fullmatch(spelling)) or not spelling.strip(string.punctuation + string.whitespace)


def _between_turns(seams: list[str], spelling: re.Pattern[str]) -> Iterator[str]:
    opening, *rest = seams
    tokens, spoken_until = list(spelling.finditer(opening)), -1
    for token in tokens:
        # A default system prompt may merely mention a token, or a pair of them, inside a sentence.
        is_spoken_of = token.start() == spoken_until or _IN_A_SENTENCE.search(opening[: token.start()][-3:])
        if is_spoken_of and token is not tokens[-1]:
            spoken_until = token.end()
        else:
            yield token[0]
    for seam in rest:
        yield from spelling.findall(seam)


def _is_marker(spelling: str) -> bool:
    return spelling.strip() in _MARKERS or "think" in spelling.lower()
