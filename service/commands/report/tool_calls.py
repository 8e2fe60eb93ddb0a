"""How many tool calls were delivered and how many were cut, by tool."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from service.commands.report.rows import NOT_LOGGED, UNNAMED, AnswerRecord

_MOST_TOOLS, _TOOLS_SHOWN = 4096, 12
_OTHERS = "(other tools)"


@dataclass(slots=True)
class CallCount:
    delivered: int = 0
    cut: int = 0

    @property
    def begun(self) -> int:
        return self.delivered + self.cut


class CallTally:
    def __init__(self) -> None:
        self.all = CallCount()
        # Answers that delivered a call, and were then cut inside another.
        self.cut_after_a_call = 0
        self._tools: defaultdict[str, CallCount] = defaultdict(CallCount)

    def add(self, row: AnswerRecord) -> None:
        for name, count in row.calls.items():
            self.all.delivered += count
            self._count_of(name).delivered += count
        if row.cut_call is not None:
            self.all.cut += 1
            self._count_of(row.cut_call).cut += 1
            self.cut_after_a_call += bool(row.calls)

    def most_cut(self) -> tuple[str, CallCount] | None:
        named = (tool for tool in self._ranked() if tool[0] not in (UNNAMED, NOT_LOGGED, _OTHERS))
        return next((tool for tool in named if tool[1].cut), None)

    def table(self) -> list[tuple[str, CallCount]]:
        """The tools that were cut most often, then those that were called most often, and the rest as one."""
        if self._tools.keys() == {NOT_LOGGED}:
            return []
        shown = [tool for tool in self._ranked() if tool[0] != _OTHERS][:_TOOLS_SHOWN]
        rest = CallCount(
            self.all.delivered - sum(count.delivered for _, count in shown),
            self.all.cut - sum(count.cut for _, count in shown),
        )
        return [*shown, (_OTHERS, rest)] if rest.begun else shown

    def as_json(self) -> dict[str, Any]:
        tools = {name: asdict(count) for name, count in self._ranked()}
        return asdict(self.all) | {"cut_after_a_call": self.cut_after_a_call, "tools": tools}

    def _ranked(self) -> list[tuple[str, CallCount]]:
        return sorted(self._tools.items(), key=lambda tool: (-tool[1].cut, -tool[1].delivered, tool[0]))

    def _count_of(self, name: str) -> CallCount:
        return self._tools[name if name in self._tools or len(self._tools) < _MOST_TOOLS else _OTHERS]
