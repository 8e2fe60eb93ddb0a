"""One way to put a chat to its template, and the text that comes of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from service.model.chat.marks import Marks, Place
from service.model.chat.options import Setting
from service.model.chat.program import TemplateFault, Turn
from service.model.chat.template import ChatTemplate

_INSTRUCTIONS = ("system", "developer")


@dataclass(frozen=True)
class Draft:
    template: ChatTemplate
    marks: Marks
    turns: tuple[Turn, ...]
    settings: tuple[Setting, ...]
    prompting: bool
    continuing: bool
    # The same for all drafts of a chat, which are compared.
    strftime: Callable[[str], str]
    # Whether the system messages that open the chat are given as one.
    joined: bool = False
    # Whether the message to continue goes after the generation prompt, unseen by the template.
    appended: bool = False
    # What gets `Marks.seal`, and tags. All other text of the caller's only gets `Marks.wedge`.
    seals_contents: bool = False
    seals_names: bool = False
    sealed_variables: frozenset[str | None] = frozenset()

    @property
    def opening_instructions(self) -> int:
        closed = self.turns[:-1] if self.continuing else self.turns
        return sum(1 for _ in itertools.takewhile(lambda turn: turn.role in _INSTRUCTIONS, closed))

    def without(self, *settings: Setting) -> Draft:
        return replace(self, settings=tuple(other for other in self.settings if other not in settings))

    def with_value(self, setting: Setting, value: Any) -> Draft:
        return replace(self, settings=(*self.without(setting).settings, replace(setting, value=value)))

    def attempt(self) -> str | None:
        try:
            return self.write()
        except TemplateFault:
            return None

    def write(self) -> str:
        """The prompt, with marks in it. Empty if the message to continue does not show. Raises `TemplateFault`."""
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
        marks, turns = self.marks, []
        for index, (role, content, name) in enumerate(self.turns):
            if self.seals_contents:
                content = marks.seal(content, marks.tag(index, Place.START), marks.tag(index, Place.END))
            name = marks.seal(name, marks.tag(index, Place.NAME)) if self.seals_names else marks.wedge(name)
            turns.append(Turn(role, content if self.seals_contents else marks.wedge(content), name))
        if self.joined:
            count = self.opening_instructions
            text = "\n\n".join(turn.content for turn in turns[:count] if turn.content)
            turns[:count] = [turns[0]._replace(content=text)]
        word = next((setting.value for setting in self.settings if setting.variable is None), "")
        if word and (users := [index for index, turn in enumerate(turns) if turn.role == "user"]):
            turns[users[-1]] = turns[users[-1]]._replace(content=turns[users[-1]].content + word)
        return turns

    def _run(self, turns: list[Turn], prompting: bool) -> str:
        variables = {"add_generation_prompt": prompting, "strftime_now": self.strftime}
        for setting in self.settings:
            if setting.variable is not None:
                mark = self.marks.seal if setting.variable in self.sealed_variables else self.marks.wedge
                variables[setting.variable] = self._marked(setting.value, mark)
        return self.template.program.run(self.template.habits.messages(turns), **variables)

    def _marked(self, value: Any, mark: Callable[[str], str]) -> Any:
        if isinstance(value, dict):
            return {self.marks.wedge(key): self._marked(item, mark) for key, item in value.items()}
        if isinstance(value, list):
            return [self._marked(item, mark) for item in value]
        return mark(value) if isinstance(value, str) else value

    def without_trace(self, prompt: str, content: str) -> str:
        """A message that opens a trace itself must not follow one of the template's, open or empty."""
        open, close = (marker.strip() for marker in self.template.markers or ("", ""))
        if not (open and self.marks.remove(content).lstrip().startswith(open)):
            return prompt
        for marker in (close, open):
            if prompt.rstrip().endswith(marker):
                prompt = prompt.rstrip().removesuffix(marker)
        return prompt
