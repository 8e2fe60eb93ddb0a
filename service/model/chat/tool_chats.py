"""Renders the prompt of a chat that has tools or tool calls."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from service.model.chat import own_prompt
from service.model.chat.allowance import timed
from service.model.chat.draft import Tooling
from service.model.chat.history import link_results
from service.model.chat.listing import Listings
from service.model.chat.marks import Marks
from service.model.chat.options import ChatOptions
from service.model.chat.program import Turn
from service.model.chat.prompt import Prompt, write_prompt
from service.model.chat.template import ChatTemplate
from stopping.errors import Field, Phrase, invalid
from stopping.tools.probes import DEFAULT_SYNTAX

OWN_PROMPT = "this model's chat template does not show tools, so the server describes them in the system message"
_OWN_CALLS = "this model's chat template does not show calls, so the server writes them into the assistant's text"
# A JSON escape in a model's earlier arguments can give half of a surrogate pair, which cannot be tokenized.
_SURROGATE = re.compile("[\ud800-\udfff]")


class ToolChats:
    def __init__(self, template: ChatTemplate, marks: Marks) -> None:
        self._template, self._marks, self._learned = template, marks, template.tool_habits
        self._listings = Listings(template, marks)
        # A result must not forge the tag that closes it. If that tag is a reserved token, the marks already see to it.
        self._closer = "" if marks.spelling.search(closer := self._learned.result_closer) else closer

    def write(self, turns: Sequence[Turn], options: ChatOptions) -> Prompt:
        """Raises `InvalidRequest`."""
        if options.continue_final_message and (turns[-1].calls or turns[-1].role == "tool"):
            raise invalid("chat.continue_final_message", ": the last message has a call or a result: leave it out")
        tools, learned = options.tools, self._learned
        linked, warnings = link_results(turns)
        if tools and not learned.lists_tools:
            warnings.append(Phrase(Field("tools"), f": {OWN_PROMPT}"))
        elif not learned.layout.form and any(turn.calls for turn in turns):
            warnings.append(Phrase(Field("chat.messages"), f": {_OWN_CALLS}"))
        tooling = Tooling(
            listing=self._listings.of(tools.definitions) if tools else None,
            syntax=options.tool_syntax or learned.syntax or DEFAULT_SYNTAX,
            may_call=tools is not None and tools.choice != "none",
        )
        text, others = write_prompt(self._template, self._marks, [*map(self._escaped, timed(linked))], options, tooling)
        return Prompt(_SURROGATE.sub("\ufffd", text), (*warnings, *others))

    def _escaped(self, turn: Turn) -> Turn:
        layout = self._learned.layout
        if turn.role == "tool" and not layout.shows_results:
            return turn._replace(content=own_prompt.as_json(turn.content))
        if turn.role == "tool" and self._closer and self._closer in turn.content:
            return turn._replace(content=json.dumps(turn.content, ensure_ascii=False).replace("<", r"\u003c"))
        return turn if layout.form else turn._replace(calls=tuple(map(own_prompt.escape_call, turn.calls)))
