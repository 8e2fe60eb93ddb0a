"""Renders a chat's prompt, and checks that the template used all of the chat.

A template may silently skip a message or a variable. So each chat is rendered a second time with tags in its messages,
tools and calls, and once more for each option, with another value.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from service.model.chat.allowance import check_time
from service.model.chat.draft import Draft, Tooling
from service.model.chat.habits import NONSENSE
from service.model.chat.marks import Marks, Place
from service.model.chat.options import EFFORT, KWARGS, ChatOptions, Setting, read_settings
from service.model.chat.program import TemplateFault, Turn
from service.model.chat.template import ChatTemplate
from stopping import InvalidRequest
from stopping.errors import Field, Phrase, invalid

_WORDS_SOUGHT = 8


class Prompt(NamedTuple):
    # It still has its marks: see `Marks.remove`.
    text: str
    warnings: tuple[Phrase, ...]


def write_prompt(
    template: ChatTemplate, marks: Marks, turns: Sequence[Turn], options: ChatOptions, tooling: Tooling | None
) -> Prompt:
    """Raises `InvalidRequest`."""
    settings, warnings = read_settings(options, template)
    prompting, continuing = options.add_generation_prompt, options.continue_final_message
    strftime = datetime.now().strftime
    draft = Draft(template, marks, tuple(turns), tuple(settings), prompting, continuing, strftime, tooling)
    # Callers send OpenAI's efforts to any model, and a template may take only some of them.
    effort = next((setting for setting in settings if setting.field == EFFORT and setting.opposite is None), None)
    if effort and (fault := _fault_of(effort, draft)):
        warnings.append(Phrase(EFFORT, f" has no effect: {fault}"))
        draft = draft.without(effort)
    try:
        checked = _Checked(draft)
    except InvalidRequest as refusal:
        if draft.opening_instructions < 2:
            raise
        try:
            checked = _Checked(replace(draft, joined=True))
        except InvalidRequest as other:
            raise (refusal if other.field == refusal.field else other) from None
        cause = "since this model's chat template shows only one system message"
        warnings.append(
            Phrase(Field("chat.messages"), f": the first {draft.opening_instructions} were joined, {cause}")
        )
    warned = {warning.parts[0] for warning in warnings}
    return Prompt(checked.text, (*warnings, *(w for w in checked.warnings() if w.parts[0] not in warned)))


class _Checked:
    """Renders a draft. Raises `InvalidRequest` if a message is lost, or a caller's text becomes a special token."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._marks = draft, draft.marks
        self._plain = self._write()
        if draft.continuing:
            self._keep_last_message()
        sealed = self._seal()
        self._tags = self._marks.tags_in(sealed or "")
        bare = self._marks.remove(self._plain)
        if sealed is None:
            search = _Search(bare)
            self._refuse_lost(lambda _, turn: search.finds(turn.content.strip()))
            self._refuse_lost_tools(lambda _, __, name: search.finds(name))
            self.text = self._plain
            return
        self._refuse_lost(self._is_tagged)
        self._refuse_lost_tools(lambda number, place, _: (number, place) in self._tags)
        if (bare_sealed := self._marks.remove(sealed)) == bare:
            self.text = sealed
            return
        # The template inspects the text, so the seals changed its output. Use the unsealed prompt, provided that it
        # loses no more messages and has no more special tokens than the sealed one.
        without, within = _Search(bare), _Search(bare_sealed)
        self._refuse_lost(lambda _, turn: turn.role == "assistant" or without.shows(turn) or not within.shows(turn))
        if forged := self._marks.tokens_in(self._plain) - self._marks.tokens_in(sealed):
            cause = f"the model's chat template would make the token {next(iter(forged))} of their text"
            tools = Phrase(" or ", Field("tools.definitions")) if draft.tooling and draft.tooling.listing else ""
            raise invalid("chat.messages", tools, f": {cause}: reword them")
        self.text = self._plain

    def warnings(self) -> Iterator[Phrase]:
        draft = self._draft
        for setting in draft.settings:
            if not any(map(self._differs, _contrasts(draft, setting))):
                yield Phrase(setting.field, " has no effect: this model's chat template does not use it in this chat")
        if not (draft.prompting or draft.continuing or self._differs(replace(draft, prompting=True))):
            cause = "this model's chat template writes the same prompt either way"
            yield Phrase(Field("chat.add_generation_prompt"), f" has no effect: {cause}")
        unseen = {i for i, turn in enumerate(draft.turns) if turn.name.strip() and (i, Place.NAME) not in self._tags}
        # A template may act on a name without showing it.
        nameless = tuple(turn._replace(name="") if i in unseen else turn for i, turn in enumerate(draft.turns))
        if unseen and not self._differs(replace(draft, turns=nameless)):
            others = f", nor {len(unseen) - 1} more" if len(unseen) > 1 else ""
            cause = f"this model's chat template does not show it{others}"
            yield Phrase(Field(f"chat.messages[{min(unseen)}].name"), f" has no effect: {cause}")
        traced = [index for index, turn in enumerate(draft.turns) if turn.reasoning.strip()]
        if traced and not draft.template.tool_habits.layout.trace_key:
            cause = "this model's chat template shows no earlier trace"
            yield Phrase(Field(f"chat.messages[{traced[0]}].reasoning"), f" has no effect: {cause}")
        for index, turn in enumerate(draft.turns):
            if turn.calls and turn.content.strip() and not self._is_tagged(index, turn):
                cause = "this model's chat template leaves out the text that comes with these calls"
                yield Phrase(Field(f"chat.messages[{index}].content"), f" has no effect: {cause}")
                break

    def _differs(self, other: Draft) -> bool:
        return other.attempt() != self._plain

    def _write(self) -> str:
        draft = self._draft
        try:
            return draft.write()
        except TemplateFault as fault:
            explain = fault.explain
        kwargs = [setting for setting in draft.settings if setting.field.startswith(KWARGS)]
        field: str = "chat.messages"
        if kwargs and draft.without(*kwargs).attempt() is not None:
            field = next((setting.field for setting in kwargs if draft.without(setting).attempt() is not None), KWARGS)
        given = "them" if field in ("chat.messages", KWARGS) else "it"
        raise invalid(field, f": {self._marks.remove(explain(given))}")

    def _keep_last_message(self) -> None:
        """Make the prompt end with the continued message. A template may drop, reformat or add to its trace."""
        last, bare = self._draft.turns[-1], self._marks.remove(self._plain).rstrip()
        if self._plain and bare.endswith(last.content.strip()):
            before = bare.removesuffix(last.content.strip())
            if self._draft.without_trace(before, last.content) == before:
                return
        if last.role == "assistant":
            self._draft = replace(self._draft, appended=True)
            self._plain = self._write()
        elif not self._plain:
            cause = f"this model's chat template does not show a last message whose role is {last.role}"
            raise invalid("chat.continue_final_message", f": {cause}")

    def _seal(self) -> str | None:
        """Render with all contents sealed, and also those names and variables for which sealing changes nothing."""
        draft = replace(self._draft, seals_contents=True)
        if (sealed := draft.attempt()) is None:
            return None
        further = [setting.variable for setting in draft.settings if setting.is_callers_text]
        for variable in [None] * any(turn.name for turn in draft.turns) + further:
            if variable is None:
                wider = replace(draft, seals_names=True)
            else:
                wider = replace(draft, sealed_variables=draft.sealed_variables | {variable})
            if (text := wider.attempt()) is not None and self._marks.remove(text) == self._marks.remove(sealed):
                draft, sealed = wider, text
        return sealed

    def _is_tagged(self, index: int, turn: Turn) -> bool:
        ends = ((index, Place.START) in self._tags, (index, Place.END) in self._tags)
        # An old trace may be cut from an assistant's message, at its start or, if it never closed, at its end.
        return any(ends) if turn.role == "assistant" else all(ends)

    def _refuse_lost(self, is_shown: Callable[[int, Turn], bool]) -> None:
        for index, turn in enumerate(self._draft.turns):
            if turn.content.strip() and not turn.calls and not is_shown(index, turn):
                instructs = turn.role in ("system", "developer") and index > 0
                way_out = "put its text in the first message" if instructs else "give its text in another message"
                cause = f"this model's chat template leaves all or part of this message out of the prompt: {way_out}"
                raise invalid(f"chat.messages[{index}].role", f" is {turn.role!r}, and {cause}")

    def _refuse_lost_tools(self, is_shown: Callable[[int, Place, str], bool]) -> None:
        """`is_shown` is given a tool's or a call's number, the part of it in question, and its name."""
        turns, tooling = self._draft.turns, self._draft.tooling
        cause = "this model's chat template leaves it out of the prompt for this chat"
        for index, name in enumerate(tooling.listing.names if tooling and tooling.listing else ()):
            if not is_shown(index, Place.TOOL, name):
                raise invalid(f"tools.definitions[{index}]", f": {cause}: serve it with another --chat-template")
        calls = ((index, at, call) for index, turn in enumerate(turns) for at, call in enumerate(turn.calls))
        for number, (index, at, call) in enumerate(calls):
            places = (Place.CALL, Place.ARGUMENTS) if call.arguments else (Place.CALL,)
            if not all(is_shown(number, place, call.name) for place in places):
                raise invalid(f"chat.messages[{index}].tool_calls[{at}]", f": {cause}: give it as text instead")


class _Search:
    """Finds texts in a prompt. Messages mostly come in order, so each search begins at the previous match."""

    def __init__(self, prompt: str) -> None:
        self._prompt, self._at = prompt, 0

    def finds(self, text: str) -> bool:
        check_time()
        if (at := self._prompt.find(text, self._at)) < 0 and (at := self._prompt.find(text)) < 0:
            return False
        self._at = at
        return True

    def shows(self, turn: Turn) -> bool:
        return any(self.finds(word[0]) for word in itertools.islice(re.finditer(r"\w+", turn.content), _WORDS_SOUGHT))


def _contrasts(draft: Draft, setting: Setting) -> Iterator[Draft]:
    """Variations of `draft`. If the template uses `setting`, at least one of them gives a different prompt."""
    if setting.opposite is not None:
        yield draft.with_value(setting, setting.opposite)
        return
    yield draft.without(setting)
    # The value may be the template's default.
    yield draft.with_value(setting, not setting.value if isinstance(setting.value, bool) else NONSENSE)


def _fault_of(setting: Setting, draft: Draft) -> str | None:
    """Why the template fails with this setting, if it does not fail without it."""
    try:
        draft.write()
    except TemplateFault as fault:
        if draft.without(setting).attempt() is not None:
            return draft.marks.remove(fault.explain("it"))
    return None
