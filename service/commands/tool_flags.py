"""The flags for `Start.tools`. `chat` has none, since it cannot run a tool and return its result."""

from __future__ import annotations

import argparse
from typing import Any

from service.commands.start_flags import read_file, read_text, text
from service.commands.tool_files import read_tools

_CHOICES = ("auto", "required", "none")
_NAMES_SHOWN = 8
# The flags that need --tools, by their `dest`.
_NEED_TOOLS = {
    "tool_choice": "--tool-choice",
    "parallel_calls": "--parallel-calls or --no-parallel-calls",
    "enforce_tools": "--enforce-tools or --no-enforce-tools",
    "tool_syntax": "--tool-syntax",
}


def add_tool_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tools").add_argument
    switch = argparse.BooleanOptionalAction
    add("--tools", type=_definitions, metavar="FILE|JSON", help="the tools, in OpenAI's, Anthropic's or MCP's form")
    add("--tool-choice", type=text, metavar="CHOICE", help="auto (the default), required, none, or the tool to call")
    add("--parallel-calls", action=switch, help="allow more than one call in an answer (default: yes)")
    add("--enforce-tools", action=switch, help="hold every call to its schema (default: the server's)")
    add("--tool-syntax", type=text, metavar="NAME", help="how the model writes a call (default: the server's)")


def check_tool_flags(flags: argparse.Namespace) -> None:
    if flags.tools is None:
        for name, flag in _NEED_TOOLS.items():
            if getattr(flags, name) is not None:
                flags.refuse(f"{flag} needs --tools")
        return
    names = [tool["name"] for tool in flags.tools]
    if flags.tool_choice not in (None, *_CHOICES, *names):
        shown = ", ".join(f"{name!r:.60}" for name in names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
        flags.refuse(f"--tool-choice is {flags.tool_choice!r}: use auto, required, none, or one of {shown}")


def tools_from(flags: argparse.Namespace) -> dict[str, Any] | None:
    """The fields of a `Tools`. A flag that repeats a default is left unset, so that a batch can still carry on."""
    if flags.tools is None:
        return None
    choice, only = flags.tool_choice or "auto", []
    if choice not in _CHOICES:
        choice, only = "required", [choice]
    return {
        "definitions": flags.tools,
        "choice": None if choice == "auto" else f"TOOL_CHOICE_{choice.upper()}",
        "only": only,
        "parallel": False if flags.parallel_calls is False else None,
        "enforce": flags.enforce_tools,
        "syntax": flags.tool_syntax,
    }


def _definitions(value: str) -> list[dict[str, Any]]:
    inline = value.lstrip().startswith(("[", "{"))
    try:
        return read_tools(text(value) if inline else read_text(read_file(value), value))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error) if inline else f"{value}: {error}") from None
