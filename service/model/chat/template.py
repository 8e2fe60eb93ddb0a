"""A checkpoint's chat template: its program, and what probes have shown of it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from service.errors import CannotStart
from service.model.chat.habits import Habits
from service.model.chat.program import Program, TemplateFault, Turn, Variables
from service.model.chat.tool_habits import ToolHabits
from stopping import InvalidRequest
from stopping.errors import invalid

Turns = Sequence[tuple[str, str] | Turn]


class ChatTemplate:
    """`render` is for the server's own probes. A caller's chat goes through `ChatEncoder`, which checks the result."""

    def __init__(self, source: str, named_tokens: Variables, tool_source: str | None = None) -> None:
        """`tool_source` is the separate template for chats with tools, if the checkpoint has one."""
        self.program = Program(source, named_tokens)
        self.habits = Habits(self.program)
        self.markers = self.habits.markers
        self.for_tools, self.tool_source_fault = self, ""
        try:
            if tool_source:
                self.for_tools = ChatTemplate(tool_source, {**named_tokens, "tools": ()})
        except CannotStart as error:
            # Chats without tools can still be served.
            self.tool_source_fault = f"in the model's tool_use template, {error}"

    @cached_property
    def tool_habits(self) -> ToolHabits:
        return ToolHabits(self.habits)

    def render(self, turns: Turns, prompting: bool) -> str:
        """Raises `InvalidRequest`."""
        try:
            return self._render(turns, prompting)
        except TemplateFault as fault:
            raise invalid("chat.messages", f": {fault.explain('them')}") from None

    def render_history(self, turns: Turns) -> str | None:
        """Render without a generation prompt. None if the template fails."""
        try:
            return self.render(turns, prompting=False)
        except InvalidRequest:
            return None

    def fault(self) -> str | None:
        """Why even the simplest chat cannot be served, if it cannot."""
        try:
            shown = "probe-question" in self._render([("user", "probe-question")], prompting=True)
        except TemplateFault as fault:
            return fault.explain("one user message")
        return None if shown else "the model's chat template leaves a user's message out of the prompt"

    def _render(self, turns: Turns, prompting: bool) -> str:
        messages = self.habits.messages([Turn(*turn) for turn in turns])
        return self.program.run(messages, add_generation_prompt=prompting)
