"""What a chat template does with tools, calls, results and old traces, learned once by rendering small chats."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from service.model.chat.habits import Habits
from service.model.chat.layout import TRACE_PART, Layout
from service.model.chat.program import Arguments, Call, Turn
from stopping.tools.definitions import as_function
from stopping.tools.probes import ARGUMENTS, DEFAULT_SYNTAX, TOOL, named_id, probe_calls

_TRACE_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan", TRACE_PART)
_SYSTEM, _USER, _ANSWER = (Turn(role, f"probe-{role}") for role in ("system", "user", "assistant"))
_TEXT, _TRACE = "probe-text", "probe-trace"
_CALLS = tuple(Call(f"probe000{n}", f"probe_{n}", Arguments(ARGUMENTS, json.dumps(ARGUMENTS))) for n in (1, 2))
_RESULTS = tuple(Turn("tool", f"probe-result-{n}", call_id=call.id) for n, call in enumerate(_CALLS))
_ONE, _OTHER = ([Turn("assistant", "", calls=(call,)), result] for call, result in zip(_CALLS, _RESULTS, strict=True))
_BOTH = [Turn("assistant", "", calls=_CALLS), *_RESULTS]


class ToolHabits:
    def __init__(self, habits: Habits) -> None:
        self._habits = habits
        self.lists_tools, form, self.syntax, self.obstacle = probe_calls(habits.render_in_own_form)
        # The order matters: each probe chat is rendered with the layout that the earlier probes found.
        self.layout = Layout(form=form)
        knows_tools = self.lists_tools or form is not None
        self.layout = replace(self.layout, shows_results=knows_tools and _RESULTS[0].content in self._write(_ONE))
        self.layout = replace(self.layout, keeps_system=_SYSTEM.content in self._write(_ONE, [_SYSTEM]))
        self.layout = replace(self.layout, trace_key=next(filter(self._shows_trace, _TRACE_KEYS), ""))
        if form:
            self.layout = replace(self.layout, one_call_a_turn=not self._shows_both_calls())
            counts_in_message = form.named_ids and named_id(_CALLS[1].name, 0) in self._write([*_ONE, *_OTHER])
            self.layout = replace(self.layout, counts_in_message=counts_in_message)
            self.layout = self._place_text_beside_calls()
        closer = re.match(r"\s*(</[^<>\s]+>)", self._write(_ONE).partition(_RESULTS[0].content)[2])
        # The tag with which the template ends a result, if it has one.
        self.result_closer = closer[1] if closer else ""

    def sample(self) -> str:
        """Rendered chats that contain everything that the template writes about tools."""
        return self._write([*_BOTH, _ANSWER, _USER, *_ONE], [_SYSTEM]) + self._write(_ONE[:1], prompting=False)

    def _write(
        self, turns: Sequence[Turn], opening: Sequence[Turn] = (), layout: Layout | None = None, prompting: bool = True
    ) -> str:
        """Render `turns` after a user message. Empty if the template refuses them."""
        layout, switch = layout or self.layout, self._habits.switch
        messages = self._habits.messages(layout.arrange([*opening, _USER, *turns], DEFAULT_SYNTAX), layout)
        thinking = {switch.variable: switch.on} if switch and switch.variable else {}
        tools = [as_function(TOOL)]
        return self._habits.render(messages, tools=tools, add_generation_prompt=prompting, **thinking) or ""

    def _shows_trace(self, key: str) -> bool:
        layout = replace(self.layout, trace_key=key)
        for first, *rest in (_ONE, [_ANSWER]):
            written = self._write([first._replace(reasoning=_TRACE), *rest], layout=layout, prompting=bool(rest))
            # A template that expects a string may print a list of parts as its repr, with the trace in quotes.
            if _TRACE in written and f"'{_TRACE}'" not in written and f'"{_TRACE}"' not in written:
                return True
        return False

    def _shows_both_calls(self) -> bool:
        written = self._write(_BOTH)
        before = written.partition(_RESULTS[0].content)[0]
        return _RESULTS[1].content in written and all(call.name in before for call in _CALLS)

    def _place_text_beside_calls(self) -> Layout:
        """Find where the template shows text that comes with calls. If nowhere, such a chat gets a warning."""
        call, result = _ONE
        turns = [call._replace(content=_TEXT, reasoning=_TRACE), result]
        for place in ("content", "trace", "apart"):
            layout = replace(self.layout, text_beside_calls=place)
            before = self._write(turns, layout=layout).partition(result.content)[0]
            if _TEXT in before and _CALLS[0].name in before and self._write([*turns, _ANSWER, _USER], layout=layout):
                return layout
        return self.layout
