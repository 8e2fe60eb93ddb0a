"""What a chat template does, learned once by rendering small chats."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from service.model.chat.layout import Layout
from service.model.chat.program import Message, Program, TemplateFault, Turn, Variables
from stopping.segments.families import family_of
from stopping.segments.probes import CALL_ID, TOOL_CALL, probe_markers

# The names that templates use for the reasoning effort.
EFFORT_NAMES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
# A role, or a value, that no template knows.
NONSENSE = "xyzzy"

_SYSTEM, _DEVELOPER, _USER, _ASSISTANT, _TOOL = (
    Turn(role, f"probe-{number}") for number, role in enumerate(("system", "developer", "user", "assistant", "tool"))
)
_NEXT = Turn("user", "probe-5")
_PROBE_WORDS = re.compile(r"probe-\d")


class Switch(NamedTuple):
    """How a template switches thinking on and off. With no `variable`, the values are appended to the user message."""

    variable: str | None
    on: Any
    off: Any


_SWITCHES = (
    Switch("enable_thinking", True, False),
    Switch("thinking", True, False),
    Switch("reasoning", True, False),
    Switch("thinking_mode", "enabled", "disabled"),
    Switch("thinking_mode", "thinking", "chat"),
    Switch("thinking_option", "on", "off"),
    Switch("thinking_budget", -1, 0),
)
_WORD_SWITCH = Switch(None, "/think", "/no_think")


class Habits:
    """A template's reasoning markers, thinking switch, roles and form of content."""

    def __init__(self, program: Program) -> None:
        self._program = program
        # Two probes must not differ by the time that they write.
        self._strftime = datetime.now().strftime
        self._in_parts = self._find_roles_in_parts()
        self.knows_developer = self._knows_developer()
        self.markers = probe_markers(self.render_in_own_form)
        self.effort_name = next((name for name in EFFORT_NAMES if name in program.variables), None)
        self.switch = self._find_switch()

    def messages(self, turns: Sequence[Turn], layout: Layout | None = None) -> list[Message]:
        """Each turn as the template wants it. `developer` is OpenAI's newer name for a system message."""
        if not self.knows_developer:
            turns = [turn._replace(role="system") if turn.role == "developer" else turn for turn in turns]
        messages = _messages(turns, self._in_parts)
        return layout.fill_in(messages, turns) if layout else messages

    def seams(self) -> Iterator[list[str]]:
        """For each of several probe chats, the text that the template writes before, between and after the messages."""
        chats = [[_USER], [_USER, _ASSISTANT], [_USER, _ASSISTANT, _NEXT], [_SYSTEM, _USER], [_DEVELOPER, _USER]]
        chats += [[_USER, _ASSISTANT, _SYSTEM, _NEXT], [_USER, _ASSISTANT, _TOOL, _TOOL, _ASSISTANT, _NEXT]]
        chats += [[_USER, _ASSISTANT, _TOOL], [turn._replace(name="probe") for turn in (_SYSTEM, _USER)]]
        options: list[Variables] = [{}]
        if self.switch and self.switch.variable:
            options += [{self.switch.variable: value} for value in (self.switch.on, self.switch.off)]
        for turns, prompting, variables in itertools.product(chats, (False, True), options):
            if written := self.render(self.messages(turns), add_generation_prompt=prompting, **variables):
                yield _PROBE_WORDS.split(written)

    def plain_history(self) -> str:
        return self.render(self.messages([_USER, _ASSISTANT, _NEXT]), add_generation_prompt=False) or ""

    def around_tool_result(self) -> tuple[str, str]:
        """A chat that ends in a tool call, and the same with its result. Some templates show no result without one."""
        call = self.messages([_USER, _ASSISTANT])
        call[-1]["tool_calls"] = [TOOL_CALL]
        result = self.messages([_TOOL])[0] | {"tool_call_id": CALL_ID}
        before, after = (self.render(chat, add_generation_prompt=False) for chat in (call, [*call, result]))
        return (before, after) if before and after else ("", "")

    def render(self, messages: Sequence[Message], /, **variables: Any) -> str | None:
        try:
            return self._program.run(messages, **{"strftime_now": self._strftime} | variables)
        except TemplateFault:
            return None

    def render_in_own_form(self, messages: Sequence[Message], /, **variables: Any) -> str | None:
        """Like `render`, with content as a list of parts for the roles for which the template needs that."""

        def in_own_form(message: Message) -> Message:
            wants_parts = message["role"] in self._in_parts and isinstance(message["content"], str)
            return message | {"content": _parts(message["content"])} if wants_parts else message

        return self.render([*map(in_own_form, messages)], **variables)

    def _prompt(self, turns: Sequence[Turn], variables: Variables) -> str | None:
        return self.render(self.messages(turns), **{"add_generation_prompt": True, **variables})

    def _shows(self, role: str, turns: Sequence[Turn], in_parts: Collection[str]) -> bool:
        written = self.render(_messages(turns, in_parts), add_generation_prompt=True) or ""
        return all(turn.content in written for turn in turns if turn.role == role)

    def _find_roles_in_parts(self) -> frozenset[str]:
        """The roles whose content must be a list of parts. Multimodal templates may fail on a string, or drop it."""
        roles: set[str] = set()
        chats = [[_USER], [_USER, _ASSISTANT, _NEXT], [_SYSTEM, _USER], [_DEVELOPER, _USER], [_USER, _ASSISTANT, _TOOL]]
        for role, turns in zip(("user", "assistant", "system", "developer", "tool"), chats, strict=True):
            if not self._shows(role, turns, roles) and self._shows(role, turns, roles | {role}):
                roles.add(role)
        return frozenset(roles)

    def _knows_developer(self) -> bool:
        """Whether `developer` is handled differently from a nonsense role.

        Many templates just write any role's name.
        """
        if not self._shows("developer", [_DEVELOPER, _USER], self._in_parts):
            return False
        in_parts = self._in_parts | {NONSENSE} if "developer" in self._in_parts else self._in_parts
        known, unknown = (
            (self.render(_messages([_DEVELOPER._replace(role=role), _USER], in_parts)) or "").lower()
            for role in ("developer", NONSENSE)
        )
        return known != unknown.replace(NONSENSE, "developer")

    def _find_switch(self) -> Switch | None:
        for switch in _SWITCHES:
            if switch.variable in self._program.variables and self._switches(switch):
                return switch
        if self.effort_name:
            for effort in ("none", "no_think", "minimal", "low"):
                if self._turns_thinking_off(self.effort_name, effort):
                    return Switch(self.effort_name, "high", effort)
        on, off = (self._prompt([Turn("user", _USER.content + word)], {}) for word in _WORD_SWITCH[1:])
        if on and off and on.partition(_USER.content)[2] != off.partition(_USER.content)[2]:
            return None if _USER.content + _WORD_SWITCH.off in off else _WORD_SWITCH
        return None

    def _switches(self, switch: Switch) -> bool:
        assert switch.variable
        for turns in ([_USER], [_SYSTEM, _USER]):
            on, off = (self._prompt(turns, {switch.variable: value}) for value in (switch.on, switch.off))
            if on and off and on != off:
                return True
        return False

    def _turns_thinking_off(self, name: str, effort: str) -> bool:
        """Whether this effort makes the template close the trace.

        Most templates only mention the effort in the prompt.
        """
        if not self.markers:
            return False
        end = family_of(*self.markers).end or self.markers[1]
        high, low = (self._prompt([_USER], {name: value}) or "" for value in ("high", effort))
        return bool(high) and low.count(end) > high.count(end)


def _parts(content: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": content}]


def _messages(turns: Sequence[Turn], in_parts: Collection[str]) -> list[Message]:
    return [
        {"role": role, "content": _parts(content) if role in in_parts else content} | ({"name": name} if name else {})
        for role, content, name, *_ in turns
    ]
