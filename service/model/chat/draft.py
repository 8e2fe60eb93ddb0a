"""`Draft`: one rendering of a chat. `prompt` compares several drafts to see what the template really uses.

It is unrelated to the drafts of speculative decoding.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from service.model.chat import own_prompt
from service.model.chat.allowance import check_time, timed
from service.model.chat.listing import Listing
from service.model.chat.marks import Marks, Place
from service.model.chat.options import Setting
from service.model.chat.program import INSTRUCTING, Arguments, Call, TemplateFault, Turn
from service.model.chat.template import ChatTemplate


class Tooling(NamedTuple):
    """What a chat with tools or calls has besides its turns."""

    # None if no tool is declared.
    listing: Listing | None
    syntax: str
    may_call: bool


@dataclass(frozen=True)
class Draft:
    template: ChatTemplate
    marks: Marks
    turns: tuple[Turn, ...]
    settings: tuple[Setting, ...]
    prompting: bool
    continuing: bool
    # A frozen clock, so that a template that writes the time gives drafts that can be compared.
    strftime: Callable[[str], str]
    tooling: Tooling | None = None
    # Whether the system messages that open the chat are given as one.
    joined: bool = False
    # Whether the message to continue goes after the generation prompt, unseen by the template.
    appended: bool = False
    # Which of the caller's texts get `Marks.seal` and tags. All the others get only `Marks.wedge`.
    seals_contents: bool = False
    seals_names: bool = False
    sealed_variables: frozenset[str | None] = frozenset()

    @property
    def opening_instructions(self) -> int:
        closed = self.turns[:-1] if self.continuing else self.turns
        return sum(1 for _ in itertools.takewhile(lambda turn: turn.role in INSTRUCTING, closed))

    def without(self, *settings: Setting) -> Draft:
        return replace(self, settings=tuple(other for other in self.settings if other not in settings))

    def with_value(self, setting: Setting, value: Any) -> Draft:
        return replace(self, settings=(*self.without(setting).settings, replace(setting, value=value)))

    def attempt(self) -> str | None:
        """Like `write`, but None if the template fails."""
        try:
            return self.write()
        except TemplateFault:
            return None

    def write(self) -> str:
        """The prompt, still with its marks. Empty if the message to continue is missing. Raises `TemplateFault`."""
        turns = self._marked_turns()
        if not self.continuing:
            return self._run(turns, self.prompting)
        last = turns.pop()
        if self.appended:
            return self.without_trace(self._run(turns, True), last.content) + last.content
        # As transformers does: where the template trims the space after the mark, it would trim the message too.
        written = self._run([*turns, last._replace(content=f"{last.content}{self.marks.cut} ")], False)
        before, _, after = written.rpartition(self.marks.cut)
        return before if after.startswith(" ") else before.rstrip()

    def _marked_turns(self) -> list[Turn]:
        marks, turns, numbers = self.marks, [], itertools.count()
        for index, (role, content, name, calls, call_id, reasoning) in enumerate(timed(self.turns)):
            if self.seals_contents:
                content = marks.seal(content, marks.tag(index, Place.START), marks.tag(index, Place.END))
                reasoning = marks.seal(reasoning)
            else:
                content, reasoning = marks.wedge(content), marks.wedge(reasoning)
            name = marks.seal(name, marks.tag(index, Place.NAME)) if self.seals_names else marks.wedge(name)
            calls = tuple(self._marked_call(call, next(numbers)) for call in timed(calls))
            turns.append(Turn(role, content, name, calls, call_id, reasoning))
        if self.joined:
            count = self.opening_instructions
            text = "\n\n".join(turn.content for turn in turns[:count] if turn.content)
            turns[:count] = [turns[0]._replace(content=text)]
        word = next((setting.value for setting in self.settings if setting.variable is None), "")
        if word and (users := [index for index, turn in enumerate(turns) if turn.role == "user"]):
            turns[users[-1]] = turns[users[-1]]._replace(content=turns[users[-1]].content + word)
        return turns

    def _marked_call(self, call: Call, number: int) -> Call:
        marks = self.marks
        mark = marks.seal if self.seals_contents else marks.wedge
        tags = (marks.tag(number, place) if self.seals_contents else "" for place in (Place.CALL, Place.ARGUMENTS))
        name_tag, arguments_tag = tags
        values = {mark(key) + arguments_tag: self._marked(item, mark, mark) for key, item in call.arguments.items()}
        arguments = Arguments(values, mark(call.arguments.json_text) + arguments_tag)
        return Call(call.id, mark(call.name) + name_tag, arguments)

    def _run(self, turns: list[Turn], prompting: bool) -> str:
        variables: dict[str, Any] = {"add_generation_prompt": prompting, "strftime_now": self.strftime}
        for setting in self.settings:
            if setting.variable is not None:
                mark = self.marks.seal if setting.variable in self.sealed_variables else self.marks.wedge
                variables[setting.variable] = self._marked(setting.value, mark, self.marks.wedge)
        learned = self.template.tool_habits if self.tooling or any(turn.reasoning for turn in turns) else None
        if learned and self.tooling:
            listing, syntax, may_call = self.tooling
            listed, instructions = listing and (listing.sealed if self.seals_contents else listing.plain), ""
            if listed and learned.lists_tools:
                variables["tools"] = [json.loads(function) for function in timed(listed)]
            elif listed:
                instructions = own_prompt.instructions(f"[{', '.join(listed)}]", syntax, may_call)
            turns = learned.layout.arrange(turns, syntax, instructions)
        messages = self.template.habits.messages(turns, learned.layout if learned else None)
        return self.template.program.run(messages, **variables)

    def _marked(self, value: Any, mark: Callable[[str], str], mark_key: Callable[[str], str]) -> Any:
        check_time()
        if isinstance(value, dict):
            return {mark_key(key): self._marked(item, mark, mark_key) for key, item in value.items()}
        if isinstance(value, list):
            return [self._marked(item, mark, mark_key) for item in value]
        return mark(value) if isinstance(value, str) else value

    def without_trace(self, prompt: str, content: str) -> str:
        """Remove an open or empty trace from the end of `prompt`, if the continued `content` opens its own."""
        open, close = (marker.strip() for marker in self.template.markers or ("", ""))
        if not (open and self.marks.remove(content).lstrip().startswith(open)):
            return prompt
        for marker in (close, open):
            if prompt.rstrip().endswith(marker):
                prompt = prompt.rstrip().removesuffix(marker)
        return prompt
