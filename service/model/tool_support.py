"""Whether a model takes tools, and in which syntax it calls them."""

from __future__ import annotations

from typing import NamedTuple

from service.errors import CannotStart
from service.model.chat import ChatTemplate
from service.model.chat.tool_chats import OWN_PROMPT
from stopping.tools.syntaxes import SYNTAXES


class ToolSupport(NamedTuple):
    # Empty if tools are refused.
    syntax: str
    # Why tools are refused, or else a note if the server's own prompt describes them.
    note: str


def tool_support(template: ChatTemplate | None, chosen: str | None) -> ToolSupport:
    """`chosen` is the operator's syntax. Raises `CannotStart`."""
    if chosen and chosen not in SYNTAXES:
        raise CannotStart(f"--tool-syntax is {chosen!r}: use one of {', '.join(SYNTAXES)}")
    if template and template.tool_source_fault:
        return ToolSupport("", template.tool_source_fault)
    learned = template.for_tools.tool_habits if template else None
    if syntax := chosen or (learned.syntax if learned else ""):
        return ToolSupport(syntax, OWN_PROMPT if learned and not learned.lists_tools else "")
    obstacle = learned.obstacle if learned else "the model has no chat template that could show how it calls a tool"
    return ToolSupport("", obstacle)
