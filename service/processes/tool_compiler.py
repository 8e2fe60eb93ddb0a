"""Compiling a request's tools. Each is cached alone: an agent sends the same ones at every turn, or one more."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import trio

from service.processes import workers
from service.processes.cache import Cache
from service.processes.workers import Done, Workers
from stopping import InvalidRequest, Tool, Tools
from stopping.errors import Field, Phrase, invalid
from stopping.tools import CompiledTool, schemas

# For all of one request's tools. Those in the cache count what they once took, so that every turn of a conversation is
# held to the same schemas, and none goes on with work that an earlier one gave up.
CPU_SECONDS_IN_ALL = 30
MOST_CACHED_BYTES = 32 << 20
# What an entry in a cache is taken to hold, beside its schema.
ENTRY_BYTES = 1024


class _Key(NamedTuple):
    """All that a compiled tool depends on."""

    name: str
    parameters: str
    syntax: str
    enforced: bool
    strict: bool

    def alone(self) -> Tools:
        return Tools((Tool(self.name, self.parameters, strict=self.strict),), enforce=self.enforced, syntax=self.syntax)

    def size(self) -> int:
        return ENTRY_BYTES + len(self.parameters)


class ToolCompiler:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._enforced: Cache[_Key, Done[CompiledTool]] = Cache(MOST_CACHED_BYTES)
        # Those that are not held to their schemas, by choice or for the cost. They are too cheap to need a worker.
        self._loose: Cache[_Key, CompiledTool] = Cache(MOST_CACHED_BYTES // 4)

    async def compile(self, tools: Tools) -> tuple[CompiledTool, ...]:
        """Raises `InvalidRequest`. If this is cancelled, the tools that are done stay in the cache."""
        places = {_key(tools, tool): index for index, tool in enumerate(tools.definitions)}
        # The strict ones come first, since only the others can do with less.
        enforced = sorted((key for key in places if key.enforced), key=lambda key: not key.strict)
        compiled = await self._enforce(enforced, places)
        compiled |= await self._loosen([key for key in places if key not in compiled], places)
        return tuple(compiled[key] for key in places)

    async def _enforce(self, keys: list[_Key], places: dict[_Key, int]) -> dict[_Key, CompiledTool]:
        """Leaves out those that are too costly, unless they are strict."""
        compiled, seconds = {}, 0.0
        async with (
            self._enforced.claiming(keys) as known,
            self._workers.batch(partial(_compile, key) for key in keys if key not in known) as batch,
        ):
            for key in keys:
                if seconds >= CPU_SECONDS_IN_ALL:
                    if key.strict:
                        limit = f" with the strict tools before it (the limit is {CPU_SECONDS_IN_ALL} s)"
                        raise _too_costly(places[key], limit)
                    break
                if (done := known.get(key)) is None:
                    done = await batch.next()
                    self._enforced.put(key, done, key.size() + done.size)
                seconds += done.seconds
                if isinstance(done.result, InvalidRequest):
                    raise _moved(done.result, places[key])
                if done.result:
                    compiled[key] = done.result
                elif key.strict:
                    raise _too_costly(places[key], f" (the limit is {workers.CPU_SECONDS} s)")
        return compiled

    async def _loosen(self, keys: list[_Key], places: dict[_Key, int]) -> dict[_Key, CompiledTool]:
        async with self._loose.claiming(keys) as known:
            if missing := {key: places[key] for key in keys if key not in known}:
                made = await trio.to_thread.run_sync(_compile_loosely, missing, abandon_on_cancel=True)
                for key, tool in made.items():
                    self._loose.put(key, tool, key.size())
                known |= made
        return known


def _key(tools: Tools, tool: Tool) -> _Key:
    enforced = tools.enforces(tool)
    return _Key(tool.name, tool.parameters, tools.syntax, enforced, enforced and tool.strict)


def _compile(key: _Key) -> CompiledTool:
    return schemas.compile_tool(key.alone(), 0)


def _compile_loosely(places: dict[_Key, int]) -> dict[_Key, CompiledTool]:
    made = {}
    for key, index in places.items():
        try:
            made[key] = schemas.loosely(key.alone(), 0) if key.enforced else _compile(key)
        except InvalidRequest as error:
            raise _moved(error, index) from None
    return made


def _too_costly(index: int, limit: str) -> InvalidRequest:
    tool = f"tools.definitions[{index}]"
    way_out = (": simplify it, or switch off ", Field(f"{tool}.strict"))
    return invalid(f"{tool}.parameters", f" is too costly to compile{limit}", *way_out)


def _moved(error: InvalidRequest, index: int) -> InvalidRequest:
    """An error about a tool that was compiled alone, under its index in this request."""
    alone, here = "tools.definitions[0]", f"tools.definitions[{index}]"
    parts = error.phrase.parts if error.phrase else (Field(f"{alone}.parameters"), f": {error}")
    return invalid(Phrase(*(Field(part.replace(alone, here)) if isinstance(part, Field) else part for part in parts)))
