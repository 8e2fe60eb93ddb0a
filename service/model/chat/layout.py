"""Rearranges a chat's tool calls, results and traces into the form that one template can render."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from service.model.chat import own_prompt
from service.model.chat.program import INSTRUCTING, Call, Message, Turn
from stopping.tools.probes import CallForm, named_id

# The `trace_key` of a template that takes the trace as a part of the content.
TRACE_PART = "content"
_NO_RESULT = "(no result)"


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What a template needs, as `ToolHabits` found it. The defaults are for a template that supports everything."""

    # None if the template writes no calls, and we write them into the assistant's text.
    form: CallForm | None
    trace_key: str = ""
    # If false, we write tool results into a user message.
    shows_results: bool = True
    # If false, we move the opening system message into the first user message.
    keeps_system: bool = True
    one_call_a_turn: bool = False
    # Where the text of a message with calls goes: with them, into its trace, or into a message before them.
    text_beside_calls: Literal["content", "trace", "apart"] = "content"
    # For ids that are a tool's name and a number: whether the number starts again in each message.
    counts_in_message: bool = False

    def arrange(self, turns: Sequence[Turn], syntax: str = "", instructions: str = "") -> list[Turn]:
        """Rearrange turns that have been through `link_results`. `instructions` are added to the system message."""
        results = {turn.call_id: turn for turn in turns if turn.role == "tool"}
        arranged: list[Turn] = []
        numbers, follows_results = itertools.count(), False
        for index, turn in enumerate(turns):
            if turn.calls:
                # Many templates pair calls and results by their order, so every call needs one, in that order.
                answers = [results.get(call.id) or Turn("tool", _NO_RESULT) for call in turn.calls]
                numbers = itertools.count() if self.counts_in_message else numbers
                if self.form and self.form.named_ids:
                    turn = turn._replace(
                        calls=tuple(c._replace(id=named_id(c.name, next(numbers))) for c in turn.calls)
                    )
                arranged += self._exchange(turn, answers if index + 1 < len(turns) else [], syntax)
            elif turn.role == "user" and follows_results and not self.shows_results:
                # Two messages of the user's in a row would be refused by a template whose roles must alternate.
                arranged[-1] = turn._replace(content=_join(arranged[-1].content, turn.content))
            elif turn.role != "tool":
                arranged.append(turn)
            follows_results = follows_results if turn.role == "tool" else bool(turn.calls)
        return self._instruct(arranged, instructions)

    def fill_in(self, messages: Sequence[Message], turns: Sequence[Turn]) -> list[Message]:
        """Add each turn's calls, call id and trace to its message."""
        filled = [message | self._extras(turn) for message, turn in zip(messages, turns, strict=True)]
        # Make each user message unique: Mistral Nemo's template lists the tools before each one that equals the last.
        return [
            message | {"position": index} if message["role"] == "user" else message
            for index, message in enumerate(filled)
        ]

    def _extras(self, turn: Turn) -> Message:
        extras: Message = {"tool_call_id": turn.call_id} if turn.call_id else {}
        if turn.calls and self.form:
            extras["tool_calls"] = [self.form.call(*call, call.arguments.json_text) for call in turn.calls]
            if not turn.content and self.form.no_content is None:
                extras["content"] = None
        if turn.reasoning and self.trace_key == TRACE_PART:
            extras["content"] = [
                {"type": "thinking", "thinking": turn.reasoning},
                {"type": "text", "text": turn.content},
            ]
        elif turn.reasoning and self.trace_key:
            extras[self.trace_key] = turn.reasoning
        return extras

    def _exchange(self, turn: Turn, answers: Sequence[Turn], syntax: str) -> Iterator[Turn]:
        if self.form is None:
            yield turn._replace(content=turn.content + own_prompt.calls_text(turn.calls, syntax), calls=())
            yield from self._results(turn.calls, answers)
            return
        if self.text_beside_calls == "trace":
            turn = turn._replace(content="", reasoning=_join(turn.reasoning, turn.content))
        elif self.text_beside_calls == "apart" and turn.content.strip():
            yield turn._replace(calls=())
            turn = Turn("assistant", "", turn.name, turn.calls)
        calls = turn.calls
        step = 1 if self.one_call_a_turn else len(calls)
        for at in range(0, len(calls), step):
            yield (Turn("assistant", "", turn.name) if at else turn)._replace(calls=calls[at : at + step])
            yield from self._results(calls[at : at + step], answers[at : at + step])

    def _results(self, calls: Sequence[Call], answers: Sequence[Turn]) -> list[Turn]:
        pairs = list(zip(calls, answers, strict=False))
        if self.shows_results or not pairs:
            return [answer._replace(name=call.name, call_id=call.id) for call, answer in pairs]
        return [Turn("user", own_prompt.results_text([(call.name, answer.content) for call, answer in pairs]))]

    def _instruct(self, turns: list[Turn], instructions: str) -> list[Turn]:
        if instructions:
            if not (turns and turns[0].role in INSTRUCTING):
                turns.insert(0, Turn("system", ""))
            turns[0] = turns[0]._replace(content=_join(turns[0].content, instructions))
        if self.keeps_system or not (opening := list(itertools.takewhile(lambda t: t.role in INSTRUCTING, turns))):
            return turns
        rest = turns[len(opening) :]
        user = rest.pop(0) if rest and rest[0].role == "user" else Turn("user", "")
        return [user._replace(content=_join(*(turn.content for turn in opening), user.content)), *rest]


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
