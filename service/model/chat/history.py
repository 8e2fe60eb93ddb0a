"""Matches the tool results in a chat to their calls.

A caller's ids may come from any provider, be missing, or be reused in a later message. So each call gets a unique id.
It depends on nothing later in the chat, so that the next turn's prompt has the same prefix.
"""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Sequence

from service.model.chat.program import Call, Turn
from stopping.errors import Field, Phrase, excerpt, invalid

# The form of id that Mistral's templates demand. All others accept it.
_ID = re.compile("[A-Za-z0-9]{9}")


def link_results(turns: Sequence[Turn]) -> tuple[list[Turn], list[Phrase]]:
    """The turns, with each result's `call_id` the id of exactly one call, and warnings. Raises `InvalidRequest`."""
    calls, linked, misnamed = _Calls(), [], []
    for index, turn in enumerate(turns):
        field = f"chat.messages[{index}]"
        if turn.calls:
            turn = turn._replace(calls=calls.add(field, turn.calls))
        elif turn.role == "tool":
            call = calls.answer(field, turn)
            if turn.name not in ("", call.name):
                misnamed.append(Phrase(Field(f"{field}.name"), " has no effect: a result has the name of its call"))
            turn = turn._replace(call_id=call.id, name="")
        linked.append(turn)
    awaited = {call.id for call in linked[-1].calls} if linked else set()
    unanswered = [field for id, field in calls.open.items() if id not in awaited]
    warnings = [Phrase(Field(field), " has no result, and the model is told so") for field in unanswered[:1]]
    return linked, misnamed[:1] + warnings


class _Calls:
    def __init__(self) -> None:
        self._ids: set[str] = set()
        # The latest call with each of the caller's ids.
        self._given: dict[str, Call] = {}
        # The last message's calls, for results that have no id: all of them under "", and each under its name.
        self._latest: dict[str, deque[Call]] = {}
        # The field of each call that has no result yet, by our id.
        self.open: dict[str, str] = {}

    def add(self, message: str, calls: Sequence[Call]) -> tuple[Call, ...]:
        seen: dict[str, str] = {}
        self._latest = defaultdict(deque)
        for index, given in enumerate(calls):
            field = f"{message}.tool_calls[{index}]"
            call = given._replace(id=self._new_id(given.id))
            if given.id:
                if (first := seen.setdefault(given.id, field)) != field:
                    other = Field(f"{first}.id")
                    raise invalid(f"{field}.id", f" is {excerpt(given.id)}, and so is ", other, ": give each its own")
                self._given[given.id] = call
            self.open[call.id] = field
            self._latest[""].append(call)
            self._latest[call.name].append(call)
        return tuple(self._latest[""])

    def answer(self, message: str, result: Turn) -> Call:
        field = f"{message}.tool_call_id"
        if not result.call_id:
            call = self._next(result.name) or self._next("")
            if call is None:
                raise invalid(field, " is missing, and no call awaits a result: put the call in a message before it")
        elif (call := self._given.get(result.call_id)) is None:
            way_out = "send the assistant's message that made the call, before its result"
            raise invalid(field, f" is {excerpt(result.call_id)}, which no earlier call has as its id: {way_out}")
        if self.open.pop(call.id, None) is None:
            raise invalid(field, f" is {excerpt(result.call_id)}, a call that already has a result: join the two")
        return call

    def _next(self, name: str) -> Call | None:
        waiting = self._latest.get(name, deque())
        while waiting and waiting[0].id not in self.open:
            waiting.popleft()
        return waiting[0] if waiting else None

    def _new_id(self, id: str) -> str:
        while id in self._ids or not _ID.fullmatch(id):
            id = hashlib.sha256(f"{len(self._ids)} {id}".encode()).hexdigest()[:9]
        self._ids.add(id)
        return id
