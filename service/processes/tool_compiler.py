"""Compiles a request's tools. Each is cached separately, since an agent sends nearly the same set at every turn."""

from __future__ import annotations

import sys
from typing import NamedTuple

from service.processes.cache import Cache
from service.processes.workers import LIMITS, Done, Workers
from stopping import InvalidRequest, Tool, Tools
from stopping.errors import Field, Phrase, invalid
from stopping.tools.schemas import CompiledTool, compile_tool, loosely

# The limits for all of one request's tools. A cached tool counts what it once took. So every turn of a conversation
# enforces the same schemas, and none retries work that an earlier turn gave up.
CPU_SECONDS_IN_ALL = 30
MOST_BYTES_IN_ALL = 96 << 20
MOST_CACHED_BYTES = 112 << 20
# What an entry in the cache is taken to hold, beside its schema.
ENTRY_BYTES = 1024


class _Key(NamedTuple):
    """All that a compiled tool depends on."""

    name: str
    parameters: str
    syntax: str
    enforced: bool
    strict: bool

    def compile(self) -> CompiledTool:
        tool = Tool(self.name, self.parameters, strict=self.strict)
        return compile_tool(Tools((tool,), enforce=self.enforced, syntax=self.syntax), 0)


class ToolCompiler:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._cache: Cache[_Key, Done[CompiledTool]] = Cache(MOST_CACHED_BYTES)

    async def compile(self, tools: Tools, caller: str) -> tuple[CompiledTool, ...]:
        """Raises `InvalidRequest`. If this is cancelled, the tools that are done stay in the cache."""
        places = {_key(tools, tool): index for index, tool in enumerate(tools.definitions)}
        compiled = await self._compile_in_time(places, caller)
        return tuple(compiled.get(key) or loosely(tools, index) for key, index in places.items())

    async def _compile_in_time(self, places: dict[_Key, int], caller: str) -> dict[_Key, CompiledTool]:
        """Compile within the limits. A tool that is too costly is left out, or is refused if it is strict."""
        # Strict tools first, since only the others can fall back to loose checking. Then those that are cheap.
        keys = sorted(places, key=lambda key: (not key.strict, key.enforced))
        compiled, seconds, held = {}, 0.0, 0
        async with (
            self._cache.claiming(keys, caller) as known,
            self._workers.batch((key.compile for key in keys if key not in known), caller) as batch,
        ):
            for key in keys:
                if seconds >= CPU_SECONDS_IN_ALL or held >= MOST_BYTES_IN_ALL:
                    if key.strict:
                        is_slow = seconds >= CPU_SECONDS_IN_ALL
                        limit = f"{CPU_SECONDS_IN_ALL} s" if is_slow else f"{MOST_BYTES_IN_ALL >> 20} MiB"
                        raise _too_costly(places[key], f" with the strict tools before it (the limit is {limit})")
                    break
                if (done := known.get(key)) is None:
                    done = await batch.next()
                    self._cache.put(key, done, ENTRY_BYTES + sys.getsizeof(key.parameters) + _held(done), caller)
                seconds, held = seconds + done.seconds, held + _held(done)
                if isinstance(done.result, InvalidRequest):
                    raise _moved(done.result, places[key])
                if done.result:
                    compiled[key] = done.result
                elif key.strict:
                    raise _too_costly(places[key], f" ({LIMITS})")
        return compiled


def _held(done: Done[CompiledTool]) -> int:
    return done.result.held_bytes if isinstance(done.result, CompiledTool) else done.size


def _key(tools: Tools, tool: Tool) -> _Key:
    enforced = tools.enforces(tool)
    return _Key(tool.name, tool.parameters, tools.syntax, enforced, enforced and tool.strict)


def _too_costly(index: int, limit: str) -> InvalidRequest:
    tool = f"tools.definitions[{index}]"
    way_out = (": simplify it, or switch off ", Field(f"{tool}.strict"))
    return invalid(f"{tool}.parameters", f" is too costly to compile{limit}", *way_out)


def _moved(error: InvalidRequest, index: int) -> InvalidRequest:
    """Renumber an error about a tool that was compiled alone, as index 0, to its index in this request."""
    alone, here = "tools.definitions[0]", f"tools.definitions[{index}]"
    parts = error.phrase.parts if error.phrase else (Field(f"{alone}.parameters"), f": {error}")
    return invalid(Phrase(*(Field(part.replace(alone, here)) if isinstance(part, Field) else part for part in parts)))
